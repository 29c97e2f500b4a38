"""The forms in which `visum read` writes a document, a page at a time."""

import json
from collections.abc import Callable, Iterable, Iterator, Mapping
from html import escape
from typing import Any, NamedTuple

from visum.documents.html import END, start_html
from visum.documents.pages import Page, page_html, page_markdown


class ReadPage(NamedTuple):
    page: Page
    record: Mapping[str, Any]  # its JSON, with the model's answers that `page` no longer has
    figures: Mapping[int, str]  # the path of a picture's file under the index of its block


class Form(NamedTuple):
    suffixes: tuple[str, ...]  # the first is given to new files
    pages: Callable[[str, Iterable[ReadPage]], Iterator[str]]  # of a document with this name
    heading: Callable[[str], str]  # what sets a document apart from others in one stream
    start: Callable[[str], str] = lambda title: ""
    end: str = ""


def _paragraphs(texts: Iterable[str]) -> Iterator[str]:
    for index, text in enumerate(filter(None, texts)):
        yield f"\n{text}\n" if index else f"{text}\n"


def _markdown(name: str, pages: Iterable[ReadPage]) -> Iterator[str]:
    return _paragraphs(page_markdown(read.page, read.figures) for read in pages)


def _text(name: str, pages: Iterable[ReadPage]) -> Iterator[str]:
    return _paragraphs(read.page.text for read in pages)


def _html(name: str, pages: Iterable[ReadPage]) -> Iterator[str]:
    return (f"{page_html(read.page, read.figures)}\n" for read in pages)


def _json(name: str, pages: Iterable[ReadPage]) -> Iterator[str]:
    yield f'{{"file": {json.dumps(name)}, "pages": ['
    for index, (page, record, figures) in enumerate(pages):
        fields = {key: record.get(key, value) for key, value in page.as_json().items()}
        yield (", " if index else "") + json.dumps(fields | {"markdown": page_markdown(page, figures)})
    yield "]}\n"


FORMS = {
    "markdown": Form((".md", ".markdown"), _markdown, lambda name: f"\n<!-- {escape(name, quote=False)} -->\n\n"),
    "html": Form((".html", ".htm"), _html, lambda name: f"<hr>\n<h1>{escape(name)}</h1>\n", start_html, END),
    "text": Form((".txt",), _text, lambda name: f"\n==> {name} <==\n\n"),
    "json": Form((".json", ".jsonl"), _json, lambda name: ""),
}
