"""The files that `visum read` writes: one for each document, its figures, and the review page."""

import hashlib
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import lru_cache
from itertools import chain, count
from pathlib import Path

from PIL import Image

from visum.batch.job import Line
from visum.batch.reading import page_of
from visum.batch.storage import check_target, replacing, writing
from visum.documents.disk_set import DiskMap, DiskSet
from visum.documents.forms import FORMS, Form, ReadPage
from visum.documents.html import END, GENERATOR
from visum.documents.inputs import FIGURES_MARK, Item
from visum.documents.pages import Page
from visum.documents.review import cut_out, problem_link, review_page, start_review
from visum.errors import ImageError, RequestError
from visum.media.pages import Document
from visum.media.resolution import PreferredDpi

_OTHER_FORMS = (".pdf", ".doc", ".docx", ".odt", ".rtf", ".tex", ".epub", ".csv", ".xls", ".xlsx")


def form_of(output: Path) -> str | None:
    """The form that a file of this name holds. None for a folder."""
    if output.is_dir():
        return None
    if output.suffix.lower() in _OTHER_FORMS:
        raise RequestError(f"{output}: visum writes .md, .html, .txt and .json files. Name one of those, or a folder.")
    form = next((name for name, form in FORMS.items() if output.suffix.lower() in form.suffixes), None)
    if form is None and output.exists():
        raise RequestError(f"{output} is not a folder, nor a .md, .html, .txt or .json file. Choose another output.")
    return form


class Pictures:
    """Draws pages again as the model saw them."""

    def __init__(self) -> None:
        self._open = lru_cache(1)(Document)

    def draw(self, item: Item, line: Line) -> Image.Image:
        dpi = line["dpi"] if line["dpi_given"] else PreferredDpi(line["dpi"])
        return Image.fromarray(self._open(item.path, item.file).render(line["page"], dpi))


class DocumentFiles:
    """Names each document's file, and refuses at once a name that would replace someone's own work."""

    def __init__(self, output: Path, form: Form, documents: Iterable[Item]) -> None:
        """`documents` holds one item of each."""
        self._form, self._pictures, single = form, Pictures(), form_of(output) is not None
        self._has_figures = form is not FORMS["text"]
        self._folder = output.parent if single else output
        self.state = self._folder / ".visum-read"  # the journals, and an empty file named for each file's digest
        self._names, taken = DiskMap(), DiskSet()
        for item in documents:
            if single and taken:
                raise RequestError(f"{output} is one file, and there are several documents. Give -o a folder.")
            names = [output.name] if single else _names_for(Path(item.relative), form.suffixes[0])
            name = next(name for name in names if taken.add(name.casefold()))
            self._check(self._folder / name)
            self._names.add(item.path, name)
        with writing(output):
            self.state.mkdir(parents=True, exist_ok=True)

    def write(self, items: Sequence[Item], line_of: Callable[[Item], Line]) -> None:
        """One document, whose pages have all been read."""
        path, file = self._folder / self._names.get(items[0].path), items[0].file
        figures, digest = _figures_folder(path), hashlib.sha256()
        with writing(path):
            path.parent.mkdir(parents=True, exist_ok=True)
            self._check(path)
            for earlier in figures.glob("page-*.png") if self._has_figures else ():
                earlier.unlink()
        pages = (self._with_figures(item, line_of(item), figures) for item in items)
        with replacing(check_target(path)) as draft:
            for text in chain([self._form.start(file)], self._form.pages(file, pages), [self._form.end]):
                digest.update(data := text.encode(errors="backslashreplace"))
                draft.write(data)
            (self.state / digest.hexdigest()).touch()

    def _with_figures(self, item: Item, line: Line, folder: Path) -> ReadPage:
        page, figures = page_of(item, line), {}
        boxes = {index: block.box for index, block in enumerate(page.blocks) if block.kind == "picture" and block.box}
        if boxes and self._has_figures:
            folder.mkdir(exist_ok=True)
            (folder / FIGURES_MARK).touch()
            picture = self._pictures.draw(item, line)
            for number, (index, box) in enumerate(boxes.items(), 1):
                name = f"page-{page.number}-{number}.png"
                cut_out(picture, box).save(folder / name)
                figures[index] = f"{folder.name}/{name}"
        return ReadPage(page, line, figures)

    def _check(self, path: Path) -> None:
        with writing(path):
            if path.exists() and check_target(path).stat().st_size:
                with path.open("rb") as file:
                    if not (self.state / hashlib.file_digest(file, "sha256").hexdigest()).exists():
                        raise RequestError(
                            f"{path} exists and is not an unchanged result of visum read. "
                            "Move it, or choose another output."
                        )
            figures = _figures_folder(path)
            if os.path.lexists(figures) and not (figures / FIGURES_MARK).exists():
                raise RequestError(f"{figures} exists and visum did not make it. Move it, or choose another output.")


def _names_for(relative: Path, suffix: str) -> Iterator[str]:
    """a.pdf gets a.md, and then a.png gets a.png.md."""
    yield str(relative.with_suffix(suffix))
    yield f"{relative}{suffix}"
    yield from (f"{relative}-{number}{suffix}" for number in count(2))


def _figures_folder(path: Path) -> Path:
    return path.with_name(f"{path.stem}-figures")


def check_review(path: Path, output: Path | None) -> None:
    """A review page replaces only another page of visum's."""
    if path.suffix.lower() not in FORMS["html"].suffixes:
        raise RequestError(f"{path}: --review writes a web page. End the name with .html.")
    if output:
        if os.path.realpath(output) == os.path.realpath(path):
            raise RequestError("-o and --review name the same file. Give each its own.")
        folder = output.parent if form_of(output) else output
        if not folder.exists() and os.path.realpath(folder) == os.path.realpath(path.parent):
            return  # the job makes that folder
    with writing(path):
        if check_target(path).exists():
            with path.open("rb") as file:
                head = file.read(256)
            if head and GENERATOR.encode() not in head:
                raise RequestError(f"{path} exists and visum did not write it. Move it, or choose another name.")


def write_review(path: Path, items: Iterable[Item], line_of: Callable[[Item], Line]) -> None:
    """`items` is read twice."""
    pictures = Pictures()

    def pages() -> Iterator[tuple[Item, Line, Page]]:
        return ((item, line := line_of(item), page_of(item, line)) for item in items)

    def section(index: int, item: Item, line: Line, page: Page) -> str:
        try:
            return review_page(page, pictures.draw(item, line) if page.size else None, index)
        except ImageError:  # the file has gone since it was read
            return review_page(page, None, index)

    links = (problem_link(page, index) for index, (*_, page) in enumerate(pages()) if page.problem)
    sections = (section(index, *entry) for index, entry in enumerate(pages()))
    with replacing(check_target(path)) as file:
        for text in chain([start_review(path.stem)], links, sections, [END]):
            file.write(text.encode(errors="backslashreplace"))
