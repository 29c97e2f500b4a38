"""How each model reads a page, as its makers do. To add one, define its recipe and list it in RECIPES."""

import re
from collections.abc import Callable
from dataclasses import dataclass

from visum.documents.blocks import Block, Content
from visum.documents.dialects import from_markdown
from visum.documents.doctags import read_doctags
from visum.documents.markdown import unfence
from visum.documents.recipe import DOCLING_CORE, Recipe, Traits
from visum.documents.regions import RegionRecipe, trim_formula
from visum.documents.sheet import Ask, Layout, Sheet
from visum.engine.options import Options, speculates
from visum.errors import RequestError

DOCLING_MODEL = "ibm-granite/granite-docling-258M"


def _family(*prefixes: str, named: str = "") -> Callable[[Traits], bool]:
    """A fine-tune has its base's vocabulary, so only its name can tell it."""
    return lambda model: model.family.startswith(prefixes) and bool(re.search(named, model.name, re.I))


DOCLING = Recipe(
    "granite-docling",
    (None, "Convert this page to docling."),
    suits=lambda model: model.has_token("<doctag>"),
    parse=lambda answer, size: Content(*read_doctags(answer, size)),
    options={"temperature": 0, "stop": "</doctag>"},
    needs=DOCLING_CORE,
)


def docling_layout(asking: Ask) -> Layout:
    """The boxes of a DocTags model. It has no way to give them without the text."""

    def layout(sheet: Sheet) -> tuple[list[Block], bool]:
        switch = Options(speculate=speculates(sheet.options))
        answer = sheet.ask(DOCLING.question(sheet), asking, DOCLING.options | sheet.change | switch)
        return read_doctags(answer.text, sheet.size)

    return layout


def _doctags_text(answer: str) -> str:
    blocks, _ = read_doctags(f"<text>{re.sub(r'<_[^<>]+_>', '', answer)}</text>", (1, 1))
    return "".join(block.text for block in blocks)


# Shown one block, the model reads it and then invents the rest of a page, so the answer ends with its first element.
_ELEMENTS = "doctag text title list_item footnote page_header page_footer formula code otsl caption"
_ENDS_OF_ELEMENTS = [*(f"</{name}>" for name in _ELEMENTS.split()), "</section_header_level_"]


DOCLING_REGIONS = RegionRecipe(
    "granite-docling-regions",
    DOCLING.prompt,
    suits=lambda model: False,
    prompts={
        "table": "Convert table to OTSL.",
        "formula": "Convert formula to LaTeX.",
        "code": "Convert code to text.",
    },
    text_of=_doctags_text,
    options={"temperature": 0, "stop": _ENDS_OF_ELEMENTS},
)
PADDLE_OCR = RegionRecipe(
    "paddleocr-vl",
    (None, "OCR:"),
    suits=_family("PaddleOCR-VL"),
    prompts={"table": "Table Recognition:", "formula": "Formula Recognition:"},
    prepare=trim_formula,
    options={"temperature": 0, "max_tokens": 4096},
)
GLM_OCR = RegionRecipe(
    "glm-ocr",
    (None, "Text Recognition:"),
    suits=_family("GLM-OCR"),
    prompts={"table": "Table Recognition:", "formula": "Formula Recognition:"},
    dpi=200,
    long_side=3500,
    options={"temperature": 0, "repeat_penalty": 1.1, "max_tokens": 8192},
)


def _from_lighton(answer: str, size: tuple[int, int]) -> Content:
    """It escapes the dollars of some formulas as it does those of prices."""
    return from_markdown(re.sub(r"\\\$(?!\s)([^$\n]+?)(?<!\s)\\\$(?![0-9])", r"$\1$", answer), size)


LIGHTON_OCR = Recipe(
    "lightonocr",
    (None,),
    suits=_family("LightOnOCR"),
    parse=_from_lighton,
    dpi=200,
    long_side=1540,
    options={"temperature": 0.2, "top_p": 0.9, "max_tokens": 4096},
    retries=({"temperature": 0.4}, {"temperature": 0.7}),
)


@dataclass(frozen=True)
class _OlmOcr(Recipe):
    """The answer opens with fields between rules, which may ask for the page to be turned and shown again."""

    def read(self, sheet: Sheet) -> Content:
        turns, tried = 0, set[int]()
        while turns not in tried:
            tried.add(turns)
            sheet.answers.clear()  # an answer about a page on its side does not count
            answer = unfence(sheet.ask(self.question(sheet, turns)).text)
            if not (front := re.match(r"---\n(.*?)\n---(?:\n|\Z)", answer, re.S)):
                return self.parse(answer, sheet.size)._replace(parsed=False)
            if re.search(r"^is_rotation_valid: *false", front[1], re.I | re.M):
                angle = re.search(r"^rotation_correction: *(90|180|270)\b", front[1], re.M)
                turns = (turns + (int(angle[1]) // 90 if angle else 0)) % 4
            else:
                return self.parse(answer[front.end() :], sheet.size)
        return self.parse(answer[front.end() :] if front else answer, sheet.size)._replace(parsed=False)


# The prompts of olmOCR-2 and Nanonets are those that the models were trained on, spelling included.
OLM_OCR = _OlmOcr(
    "olmocr",
    (
        "Attached is one page of a document that you must process. Just return the plain text representation of this "
        "document as if you were reading it naturally. Convert equations to LateX and tables to HTML.\nIf there are "
        "any figures or charts, label them with the following markdown syntax ![Alt text describing the contents of "
        "the figure](page_startx_starty_width_height.png)\nReturn your output as markdown, with a front matter "
        "section on top specifying values for the primary_language, is_rotation_valid, rotation_correction, is_table, "
        "and is_diagram parameters.",
        None,
    ),
    suits=_family("Qwen2.5-VL", named=r"olmocr-?2"),
    long_side=1288,
    options={"temperature": 0.1, "max_tokens": 8000},
    retries=[{"temperature": temperature} for temperature in (0.1, 0.2, 0.3, 0.5, 0.8, 0.9, 1.0)],
    opening="---\nprimary_language: en\nis_rotation_valid: True\nrotation_correction: 0\nis_table: False\n"
    "is_diagram: False\n---\n",
)
NANONETS = Recipe(
    "nanonets",
    (
        None,
        "Extract the text from the above document as if you were reading it naturally. Return the tables in html "
        "format. Return the equations in LaTeX representation. If there is an image in the document and image caption "
        "is not present, add a small description of the image inside the <img></img> tag; otherwise, add the image "
        "caption inside <img></img>. Watermarks should be wrapped in brackets. Ex: <watermark>OFFICIAL COPY"
        "</watermark>. Page numbers should be wrapped in brackets. Ex: <page_number>14</page_number> or <page_number>"
        "9/22</page_number>. Prefer using \N{BALLOT BOX} and \N{BALLOT BOX WITH CHECK} for check boxes.",
    ),
    suits=_family("Qwen2.5-VL", named=r"nanonets.?ocr"),
    system="You are a helpful assistant.",
    long_side=2048,
    options={"temperature": 0, "max_tokens": 15000},
)
QWEN3_VL = Recipe(
    "qwen3-vl",
    (None, "qwenvl markdown"),
    suits=_family("Qwen3-VL"),
    options={"temperature": 0, "image_max_tokens": 2048, "max_tokens": 8192, "think": False},
)
QWEN = Recipe(
    "qwen",
    (
        None,
        "Transcribe this page as Markdown, in reading order. Write tables as Markdown tables and formulas as LaTeX "
        "between dollar signs. Write nothing else.",
    ),
    suits=_family("Qwen"),
    options=QWEN3_VL.options,
)
PLAIN = Recipe(
    "plain",
    (None, "Transcribe all the text on this page as Markdown, in reading order. Write nothing else."),
    suits=lambda model: True,
)

# A model gets the first that suits it.
_IN_ORDER = DOCLING, DOCLING_REGIONS, PADDLE_OCR, GLM_OCR, LIGHTON_OCR, OLM_OCR, NANONETS, QWEN3_VL, QWEN, PLAIN
RECIPES = {recipe.name: recipe for recipe in _IN_ORDER}


def named_recipe(name: str) -> Recipe:
    if not isinstance(name, str) or name.lower() not in RECIPES:
        raise RequestError(f"there is no recipe {name!r}. Choose from {', '.join(RECIPES)}.")
    return RECIPES[name.lower()]


def choose_recipe(model: Traits, name: str | None) -> Recipe:
    return next(recipe for recipe in RECIPES.values() if recipe.suits(model)) if name is None else named_recipe(name)
