"""For soak.py: requests that could stall or kill a server, with the statuses that each may get."""

import base64
import io
from collections.abc import Callable
from functools import cache
from typing import Any

from PIL import Image

Json = dict[str, Any]


def request_for(text: str, picture: bytes | None, *, paged: bool = False, **fields: Any) -> Json:
    content: list[Json] = [{"type": "text", "text": text}]
    if picture is not None:
        url = "data:;base64," + base64.b64encode(picture).decode()
        part = {"type": "file", "file": {"file_data": url}} if paged else {"type": "image_url", "image_url": url}
        content.insert(0, part)
    return {"messages": [{"role": "user", "content": content}], "logprobs": True, "max_tokens": 12} | fields


@cache
def blank(width: int, height: int, kind: str = "PNG", pages: int = 1) -> bytes:
    page, file = Image.new("L", (width, height), 200), io.BytesIO()
    page.save(file, kind, **({"save_all": True, "append_images": [page] * (pages - 1)} if pages > 1 else {}))
    return file.getvalue()


def nested_forms(levels: int = 8) -> bytes:
    """A PDF of 2 kB. Each form draws the next ten times, so its page has 10 ** levels objects."""

    def stream(keys: str, content: str) -> str:
        return f"<<{keys}/Length {len(content)}>>stream\n{content}\nendstream"

    def using(number: int) -> str:
        return f"/Resources<</XObject<</X {number} 0 R>>>>"

    form = "/Type/XObject/Subtype/Form/BBox[0 0 72 72]"
    objects = [
        "<</Type/Catalog/Pages 2 0 R>>",
        "<</Type/Pages/Count 1/Kids[3 0 R]>>",
        f"<</Type/Page/Parent 2 0 R/MediaBox[0 0 72 72]/Contents 4 0 R{using(5)}>>",
        stream("", "/X Do"),
        *(stream(form + using(6 + level), "/X Do " * 10) for level in range(levels)),
        stream(form, "0 0 9 9 re f"),
    ]
    text, table = "%PDF-1.4\n", f"xref\n0 {len(objects) + 1}\n0000000000 65535 f \n"
    for number, source in enumerate(objects, 1):
        table += f"{len(text):010} 00000 n \n"
        text += f"{number} 0 obj\n{source}\nendobj\n"
    return f"{text}{table}trailer\n<</Size {len(objects) + 1}/Root 1 0 R>>\nstartxref\n{len(text)}\n%%EOF\n".encode()


def _slow_schema() -> Json:
    return {"type": "object", "required": [f"p{number}" for number in range(20_000)]}


# Whether a picture's tokens fit the context depends on the family.
COSTLY: dict[str, tuple[Callable[[], Json], tuple[int, ...]]] = {
    "3.99 million CJK characters": (lambda: request_for("漢字仮名" * 997_500, None), (400,)),
    "3.99 million English characters": (lambda: request_for("word " * 798_000, None), (400,)),
    "a picture of 100x30,000": (lambda: request_for("Read it.", blank(100, 30_000)), (200, 400)),
    "a picture of 1x200,000": (lambda: request_for("Read it.", blank(1, 200_000)), (200, 400)),
    "a picture of 100 megapixels": (lambda: request_for("Read it.", blank(10_000, 10_000)), (200, 400)),
    "a PDF of nested forms": (lambda: request_for("Read it.", nested_forms(), paged=True), (400,)),
    "a PDF of 64 pages": (lambda: request_for("Read it.", blank(300, 400, "PDF", 64), paged=True), (200, 400)),
    "a slow schema": (lambda: request_for("Go on.", None, json_schema=_slow_schema()), (400,)),
}
