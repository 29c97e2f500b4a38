"""A page and a document that have been read, in each of their forms."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from html import escape
from typing import Any

from visum.documents.blocks import FURNITURE, Block
from visum.documents.html import CHECKBOXES, END, start_html, write_html
from visum.documents.markdown import link_figures, write_markdown
from visum.engine.results import Answer

_JOINED = ("prompt_ids", "output_ids", "logprobs")
_SUMMED = ("image_tokens", "forward_passes")


@dataclass(frozen=True)
class Page:
    """If `problem` is set, the page is incomplete or wrong, and each of its forms starts by saying so."""

    file: str
    number: int  # from 1
    size: tuple[int, int] | None = None  # width and height in pixels; None if the page cannot be drawn
    blocks: list[Block] = field(default_factory=list)
    problem: str | None = None
    attempts: int = 0  # none for a blank page
    answers: list[Answer] = field(default_factory=list, repr=False)  # of the attempt that was kept
    _written: str | None = field(default=None, repr=False)  # the Markdown, if the recipe gave its own

    @property
    def markdown(self) -> str:
        return page_markdown(self)

    @property
    def html(self) -> str:
        return page_html(self)

    @property
    def text(self) -> str:
        shown = (block for block in self.blocks if block.text and block.kind not in FURNITURE)
        texts = (f"{CHECKBOXES.get(b.kind, '')}{b.marker and b.marker + ' '}{b.text}" for b in shown)
        return "\n\n".join([*([f"[{warning(self)}]"] if self.problem else []), *texts])

    def _repr_markdown_(self) -> str:
        """For a notebook, which would run the HTML in a model's own Markdown. That made from blocks is escaped."""
        return page_markdown(replace(self, _written=None))

    def as_json(self) -> dict[str, Any]:
        """Where a page took several requests, the keys of `visum run --json` cover them all."""
        answers = self.answers
        width, height = self.size or (None, None)
        stages = dict.fromkeys(stage for answer in answers for stage in answer.timings)
        return {
            "page": self.number,
            "width": width,
            "height": height,
            "markdown": self.markdown,
            "blocks": [block.as_json() for block in self.blocks],
            "problem": self.problem,
            "attempts": self.attempts,
            "text": "\n".join(answer.text for answer in answers),
            "finish_reason": next((a.finish_reason for a in answers if a.finish_reason != "stop"), "stop"),
            **{key: [value for answer in answers for value in getattr(answer, key)] for key in _JOINED},
            **{key: sum(getattr(answer, key) for answer in answers) for key in _SUMMED},
            "backend": answers[0].backend if answers else {},
            "timings": {stage: max(answer.timings.get(stage, 0) for answer in answers) for stage in stages},
        }


@dataclass(frozen=True)
class Document:
    """Made by `Model.read`."""

    file: str
    pages: list[Page]

    @property
    def markdown(self) -> str:
        return "\n\n".join(filter(None, (page.markdown for page in self.pages)))

    @property
    def html(self) -> str:
        """A whole HTML file."""
        return start_html(self.file) + "".join(f"{page.html}\n" for page in self.pages) + END

    @property
    def text(self) -> str:
        return "\n\n".join(filter(None, (page.text for page in self.pages)))

    def _repr_markdown_(self) -> str:
        return "\n\n".join(filter(None, (page._repr_markdown_() for page in self.pages)))

    def as_json(self) -> dict[str, Any]:
        return {"file": self.file, "pages": [page.as_json() for page in self.pages]}


def page_from_json(file: str, fields: Mapping[str, Any]) -> Page:
    """Without its answers."""
    size, blocks = (fields["width"], fields["height"]), [Block.from_json(block) for block in fields["blocks"]]
    return Page(file, fields["page"], size, blocks, fields["problem"], fields["attempts"], [], fields["written"])


def warning(page: Page) -> str:
    return f"Warning: page {page.number} was not read well: {page.problem}"


def page_markdown(page: Page, figures: Mapping[int, str] = {}) -> str:
    """`figures` holds the path of a picture's file under the index of its block."""
    mark = page.problem and f"> {write_markdown([Block('text', ' '.join(warning(page).split()))])}"
    body = (
        write_markdown(page.blocks, figures)
        if page._written is None
        else link_figures(page._written, page.blocks, figures)
    )
    return "\n\n".join(filter(None, (mark, body)))


def page_html(page: Page, figures: Mapping[int, str] = {}) -> str:
    mark = page.problem and f'<p class="problem">{escape(warning(page))}</p>'
    return "\n".join(filter(None, (mark, write_html(page.blocks, figures))))
