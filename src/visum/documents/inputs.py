"""From the files, folders, patterns and lists that a user names to the pictures and pages in them."""

import os
import re
import stat
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from visum.documents.disk_set import DiskSet
from visum.errors import ImageError, RequestError
from visum.media.files import FileSource, detect_format, open_file
from visum.media.pages import Document, PageRanges, parse_pages

LONGEST_LIST_LINE = 32_768
FIGURES_MARK = ".visum-figures"  # in a folder of figures that `visum read` cut out

_STDIN = 0
_PICTURE_SUFFIX = re.compile(
    r"\.(jpe?g|jpe|jfif|png|webp|gif|bmp|tiff?|avif|hei[cf]|hif|jp2|j2k|jxl|p[bgpn]m|pdf)", re.I
)
# Archives and mail can look like a PDF, camera raw files like a TIFF, and plain text like a PNM.
_WEAK_SIGNATURES = ("PDF", "TIFF", "PNM")
_SYSTEM_NAMES = {"__macosx", "$recycle.bin", "#recycle", "system volume information", "lost+found", "@eadir"}
_SYSTEM_NAMES |= {"thumbs.db", "desktop.ini"}
_WILDCARD = re.compile(r"[*?[]")


class Item(NamedTuple):
    """One picture, page or stretch of a video."""

    file: str  # as the user named it
    path: str  # absolute, with links resolved
    page: int | None  # None if the file or folder cannot be opened
    error: str | None = None  # why not
    sha256: str | None = None  # of the file, in a job whose results are kept
    relative: str = ""  # its path under the folder that the user named, or else its name
    times: tuple[float, float] | None = None  # a stretch's start and end, in seconds. Its number is its `page`


class Inputs:
    """The items under some names, once each and in order. Iterate once."""

    def __init__(self, pages: str | None = None, *, exclude: Iterable[Path] = (), figures: bool = True) -> None:
        self._figures = figures
        self._pages = None if pages is None else parse_pages(pages)
        self._excluded = {os.path.realpath(path) for path in exclude}
        self._names = DiskSet()
        self.visited = DiskSet()  # the paths of the files and folders met so far
        self.passed_over = 0  # files in folders that are no pictures

    def add(self, name: str | os.PathLike[str]) -> None:
        """A file, a folder or a pattern, which must name something."""
        name = os.path.expanduser(name)  # noqa: PTH111 (pathlib's raises for an unknown user)
        if os.path.lexists(name):
            self._names.add((name, True))
            return
        if "://" in name:
            raise RequestError(f"{name} is a URL, not a file. Download it or mount its storage, then give the path.")
        matches = DiskSet()
        for match in _expand(name):
            matches.add(match)
        if not matches:
            cause = "no such file or folder" + (", and nothing matches it" if _WILDCARD.search(name) else "")
            braces = re.search(r"\{.*,.*\}", name)
            remedy = "Braces are not expanded, so give a pattern for each choice." if braces else "Check the path."
            raise RequestError(f"{name or repr('')}: {cause}. {remedy}")
        for match in matches.sorted():
            self._names.add((match, False))

    def add_list(self, listing: Path) -> None:
        """A file of one path a line. A path that is missing becomes an item with an error, unless all are."""
        first, any_exists = None, False
        for line in _read_list(listing):
            name = _listed_path(line, listing)
            self._names.add((name, True))
            first, any_exists = first or name, any_exists or os.path.lexists(name)
        if first is None:
            raise RequestError(f"{listing} lists no files. Write one path on each line.")
        if not any_exists:
            raise RequestError(
                f"{listing}: none of the paths exists; the first is {first[:200]!r}. Write one path on each line, "
                "absolute or relative to the working folder or to the list."
            )

    def __iter__(self) -> Iterator[Item]:
        levels: list[Iterator[tuple[str, bool]]] = [iter(self._names)]  # a name, and whether the user gave it in full
        while levels:
            if (entry := next(levels[-1], None)) is None:
                levels.pop()
                continue
            name, named = entry
            if len(levels) == 1:
                top = name
            path = os.path.realpath(name)
            if path in self._excluded or path in self.visited:
                continue
            is_folder = os.path.isdir(path)  # noqa: PTH112 (Path's can raise)
            if not (is_folder or named or self._takes(name)):
                continue
            self.visited.add(path)
            if not is_folder:
                relative = os.path.relpath(name, top) if len(levels) > 1 else Path(name).name
                yield from (item._replace(relative=relative) for item in self._items(name, path))
                continue
            if not (self._figures or named) and os.path.lexists(Path(path, FIGURES_MARK)):
                continue
            try:
                levels.append(_children(name))
            except OSError as error:
                message = f"the folder {name} cannot be read ({error.strerror}). Give this user read access to it."
                yield Item(name, path, None, message)

    def _takes(self, name: str) -> bool:
        """Of a file that a folder or a pattern gave."""
        taken = _is_picture(name)
        self.passed_over += not taken
        return taken

    def _items(self, name: str, path: str) -> Iterator[Item]:
        try:
            pages = choose_pages(name, self._pages)
        except (ImageError, RequestError) as error:
            yield Item(name, path, None, str(error))
        else:
            yield from (Item(name, path, page) for page in pages)


def choose_pages(file: FileSource, ranges: PageRanges | None) -> Iterator[int]:
    """The chosen pages of a document, or page 1 of a plain picture."""
    if isinstance(file, str) and os.path.exists(file) and not (os.path.isfile(file) or os.path.isdir(file)):  # noqa: PTH110, PTH112, PTH113
        raise ImageError(f"{file} is a pipe or a device, which cannot be read twice. Save it as a file.")
    with Document(file) as document:
        return document.select(ranges if document.paged else None)


def _children(folder: str) -> Iterator[tuple[str, bool]]:
    """Links come last, so that a file is known by its own name where it has one."""
    children = DiskSet()
    with os.scandir(folder) as entries:
        for entry in entries:
            if not _is_hidden(entry.name) and not _has_hidden_attribute(entry):
                children.add((entry.is_symlink(), entry.path))
    return ((name, False) for _, name in children.sorted())


def _is_hidden(name: str) -> bool:
    return name.startswith(".") or name.lower() in _SYSTEM_NAMES


def _has_hidden_attribute(entry: os.DirEntry[str]) -> bool:
    hidden = stat.FILE_ATTRIBUTE_HIDDEN | stat.FILE_ATTRIBUTE_SYSTEM
    return os.name == "nt" and bool(getattr(entry.stat(follow_symlinks=False), "st_file_attributes", 0) & hidden)


def has_picture_suffix(name: str) -> bool:
    return bool(_PICTURE_SUFFIX.fullmatch(Path(name).suffix))


def _is_picture(name: str) -> bool:
    """By its extension, so that a broken picture is reported, or else by its content."""
    if has_picture_suffix(name):
        return True
    if not os.path.isfile(name):  # noqa: PTH113
        return False
    try:
        with open_file(name, name) as stream:
            return detect_format(stream, name) not in _WEAK_SIGNATURES or not Path(name).suffix[1:].isalpha()
    except ImageError:
        return False


def _expand(pattern: str) -> Iterator[str]:
    """A pattern's matches in any letter case. Its leading folders, where they exist, are taken as they are spelled."""
    folder = next((parent for parent in Path(pattern).parents if os.path.isdir(parent)), None)  # noqa: PTH112
    if folder is None or not _WILDCARD.search(rest := str(Path(pattern).relative_to(folder))):
        return
    any_case = re.sub(r"\[.+?\]|[^\W\d_]", lambda m: m[0] if m[0][1:] else f"[{m[0]}{m[0].swapcase()[0]}]", rest)
    try:
        for match in folder.glob(any_case):
            if not any(_is_hidden(part) for part in match.relative_to(folder).parts if part != ".."):
                yield str(match)
    except (OSError, ValueError) as error:
        raise RequestError(f"{pattern}: the pattern cannot be used ({error}). Correct it.") from error


def _read_list(listing: Path) -> Iterator[str]:
    try:
        source = _STDIN if str(listing) == "-" else listing
        with open(source, encoding="utf-8-sig", errors="surrogateescape", closefd=source != _STDIN) as file:
            for number, line in enumerate(iter(lambda: file.readline(LONGEST_LIST_LINE), ""), 1):
                if "\0" in line or len(line) == LONGEST_LIST_LINE:
                    raise RequestError(f"{listing}, line {number}: this is not a path. Save the list as UTF-8 text.")
                if line.strip():
                    yield os.fsdecode(line.removesuffix("\n").encode(errors="surrogateescape"))  # in any locale
    except OSError as error:
        raise RequestError(f"{listing}: the list cannot be read ({error.strerror}). Check the path.") from error


def _listed_path(line: str, listing: Path) -> str:
    """Editors leave spaces around a path, and Windows' "Copy as path" and spreadsheets put it in quotes."""
    tidy = os.path.expanduser(line.strip().strip('"'))  # noqa: PTH111
    return next(filter(os.path.lexists, (line, tidy, str(listing.parent / tidy))), tidy)
