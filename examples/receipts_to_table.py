"""Receipts to a table, with a confidence for each field, so that you know which rows to check.

    python examples/receipts_to_table.py receipts/ receipts.csv

It needs Pydantic. Change `Receipt` to change the columns.
"""

import argparse
import csv
from pathlib import Path

from pydantic import BaseModel, Field

import visum
from visum.batch import answer_files

PROMPT = "Read this receipt."


class Receipt(BaseModel):
    shop: str = Field(max_length=40, description="the name at the top")
    total: float = Field(description="the amount to pay")


def cell(value: object) -> object:
    """A spreadsheet would run a text such as =1+1 as a formula."""
    return f"'{value}" if isinstance(value, str) and value.lstrip().startswith(tuple("=+-@")) else value


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("receipts", help="a picture, a PDF or a folder of them")
    parser.add_argument("table", type=Path, help="the CSV file to make")
    parser.add_argument("-m", "--model", default="HuggingFaceTB/SmolVLM-500M-Instruct")
    arguments = parser.parse_args()
    if arguments.table.exists():
        parser.error(f"{arguments.table} exists. Choose another name.")

    fields = list(Receipt.model_fields)
    with visum.load(arguments.model) as model:
        lines = answer_files(model, arguments.receipts, PROMPT, videos="off", schema=Receipt, show_schema=True)
        with arguments.table.open("x", encoding="utf-8-sig", errors="backslashreplace", newline="") as file:
            table = csv.DictWriter(file, ["file", "page", *fields, *(f"confidence.{name}" for name in fields), "error"])
            table.writeheader()
            for line in lines:
                row = {"file": line["file"], "page": line["page"], "error": line.get("error")}
                if "text" in line:
                    row |= Receipt.model_validate_json(line["text"]).model_dump()
                    row |= {f"confidence.{name}": round(line["confidence"][name], 3) for name in fields}
                table.writerow({name: cell(value) for name, value in row.items()})


if __name__ == "__main__":
    try:
        main()
    except (visum.Error, OSError) as error:
        raise SystemExit(error) from None
