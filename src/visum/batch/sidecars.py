"""Captions for training: each answer as photo.txt beside its picture."""

import hashlib
import json
import os
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from contextlib import suppress
from enum import Enum
from pathlib import Path

from visum.batch.job import Line
from visum.batch.results import LONGEST_LINE
from visum.batch.storage import check_target, sync_folder, writing
from visum.documents.disk_set import DiskMap, DiskSet
from visum.documents.inputs import Item, has_picture_suffix
from visum.errors import RequestError
from visum.media.pages import is_paged

_SUFFIX = ".txt"
_NAMES_SHOWN = 3


class Outcome(Enum):
    WRITTEN = "written"
    REPLACED = "replaced"
    CURRENT = "already there"
    FOREIGN = "left alone, as this job did not write the .txt or it was edited. Delete one to have it written"
    PAGED = "not written for a PDF or a multi-page TIFF, whose pages have no file of their own"
    SHARED = "not written, as another picture in the folder would share the .txt. Rename one, and run this again"
    UNUSABLE = "not written, as the answer is empty, repeats itself or filled the context"
    UNWRITABLE = "not written, as the system refused"


_USUAL = Outcome.WRITTEN, Outcome.REPLACED, Outcome.CURRENT
_FAILURES = Outcome.SHARED, Outcome.UNUSABLE, Outcome.UNWRITABLE


class Outcomes:
    """How many files met each outcome, and the first few of them."""

    def __init__(self) -> None:
        self._counts: Counter[Outcome] = Counter()
        self._names: dict[Outcome, list[str]] = defaultdict(list)

    def add(self, outcome: Outcome, name: str) -> None:
        self._counts[outcome] += 1
        if self._counts[outcome] <= _NAMES_SHOWN:
            self._names[outcome].append(name)

    @property
    def failed(self) -> bool:
        return any(self._counts[outcome] for outcome in _FAILURES)

    def messages(self) -> Iterator[str]:
        if usual := [f"{self._counts[outcome]:,} {outcome.value}" for outcome in _USUAL if self._counts[outcome]]:
            yield f"captions: {', '.join(usual)}."
        for outcome in Outcome:
            if outcome not in _USUAL and (count := self._counts[outcome]):
                more = f" and {count - _NAMES_SHOWN:,} more" if count > _NAMES_SHOWN else ""
                yield f"captions: {count:,} {outcome.value}: {', '.join(self._names[outcome])}{more}."


class Sidecars:
    """Making it writes nothing, and refuses a folder that cannot take its captions.

    A file is the job's own only while it holds what the job last wrote there. `ledger` has a line for each such
    write, added after it, so a crash can lose a claim and never make a false one.
    """

    def __init__(self, items: Iterable[Item], ledger: Path, prefix: str, *, limited: bool) -> None:
        """`limited` says that the user set a length, so an answer that reached it is what they asked for."""
        self._ledger, self._prefix, self._limited = check_target(ledger), prefix, limited
        self._draft_name = f".visum-{_digest(os.fsencode(self._ledger))[:16]}.part"
        self._own, self._torn = DiskMap(), False
        self._read_ledger()
        self._places = DiskMap()  # for each picture's path: its name, and the path of its caption
        self.foreseen, self.outcomes = Outcomes(), Outcomes()
        self._plan(items)

    def write(self, line: Line) -> None:
        """Any line of the results. Only an answer about one of this run's pictures has an effect."""
        if "text" not in line or not (place := self._places.pop(line["path"])):
            return
        file, target = place
        cut = line.get("finish_reason") == "loop" or (line.get("finish_reason") == "length" and not self._limited)
        if cut or not line["text"].strip():
            self.outcomes.add(Outcome.UNUSABLE, file)
            return
        # One line, because trainers such as kohya's sd-scripts read only the first.
        caption = " ".join(filter(None, map(str.strip, (self._prefix, *line["text"].splitlines()))))
        try:
            self.outcomes.add(self._store(Path(target), f"{caption}\n".encode(errors="replace")), file)
        except OSError as error:
            self.outcomes.add(Outcome.UNWRITABLE, f"{file} ({error.strerror})")

    def _plan(self, items: Iterable[Item]) -> None:
        folders, seen, files = _Folders(), DiskSet(), DiskSet()
        for item in items:
            if item.page is not None and seen.add(item.path):
                # Beside a link and not beside what it points to: the link is what a trainer will find.
                picture = Path(os.path.realpath(Path(item.file).parent), Path(item.file).name)
                if is_paged(item.path):
                    self._rule_out(Outcome.PAGED, item.file)
                else:
                    folders.add(picture)
                    files.add((item.path, item.file, str(picture)))

        for path, file, name in files:
            target = Path(name).with_suffix(_SUFFIX)
            if folders.is_shared(target):
                self._rule_out(Outcome.SHARED, file)
            elif folders.is_spelt_otherwise(target):
                self._rule_out(Outcome.FOREIGN, file)
            else:
                self._places.add(path, (file, str(target)))
                if not os.path.lexists(target):
                    _check_folder(target.parent)
                elif not self._is_own(target):
                    self.foreseen.add(Outcome.FOREIGN, file)

    def _rule_out(self, outcome: Outcome, file: str) -> None:
        self.foreseen.add(outcome, file)
        self.outcomes.add(outcome, file)

    def _store(self, target: Path, caption: bytes) -> Outcome:
        replaces = os.path.lexists(target)
        if replaces and _content(target) == caption:
            return Outcome.CURRENT
        if replaces and not self._is_own(target):
            return Outcome.FOREIGN
        draft = target.with_name(self._draft_name)
        try:
            draft.unlink(missing_ok=True)  # left by a run that was killed
            with draft.open("xb") as file:
                file.write(caption)
                file.flush()
                os.fsync(file.fileno())
            if replaces and self._is_own(target):  # still, after the wait for the disk
                draft.replace(target)
            elif not _create_from(draft, target):
                return Outcome.FOREIGN
        finally:
            draft.unlink(missing_ok=True)
        sync_folder(target.parent)
        self._claim(target, caption)
        return Outcome.REPLACED if replaces else Outcome.WRITTEN

    def _is_own(self, target: Path) -> bool:
        content = _content(target)
        return content is not None and _digest(content) == self._own.get(str(target))

    def _claim(self, target: Path, caption: bytes) -> None:
        with writing(self._ledger), self._ledger.open("a", encoding="ascii") as file:
            file.write("\n" * self._torn + json.dumps([str(target), _digest(caption)]) + "\n")
        self._torn = False

    def _read_ledger(self) -> None:
        with suppress(FileNotFoundError), self._ledger.open("rb") as file:
            for text in file:
                self._torn = not text.endswith(b"\n")
                with suppress(ValueError, TypeError, RecursionError):
                    target, digest = json.loads(text)
                    self._own.pop(target)
                    self._own.add(target, digest)


class _Folders:
    """The names in the pictures' folders, as macOS and Windows compare them: a data set may be copied there."""

    def __init__(self) -> None:
        self._listed, self._pictures, self._texts = DiskSet(), DiskSet(), DiskSet()
        self._claimed, self._shared = DiskSet(), DiskSet()

    def add(self, picture: Path) -> None:
        """Its neighbours count too, whether or not the job takes them."""
        self._add_picture(picture)
        if self._listed.add(str(picture.parent)):
            with suppress(OSError), os.scandir(picture.parent) as entries:
                for entry in entries:
                    if entry.name.lower().endswith(_SUFFIX):
                        self._texts.add(_key(Path(entry.path)))
                    elif has_picture_suffix(entry.name) and not entry.name.lower().endswith(".pdf"):
                        self._add_picture(Path(entry.path))

    def is_shared(self, target: Path) -> bool:
        return _key(target) in self._shared

    def is_spelt_otherwise(self, target: Path) -> bool:
        """Whether photo.TXT is there, and is not photo.txt to this file system."""
        return _key(target) in self._texts and not os.path.lexists(target)

    def _add_picture(self, picture: Path) -> None:
        # A name that was typed in another case than the folder lists it is still one file.
        with suppress(OSError):
            status = picture.lstat()
            spelling = unicodedata.normalize("NFC", picture.name).casefold()
            if self._pictures.add((_key(picture), spelling, status.st_ino)) and not self._claimed.add(_key(picture)):
                self._shared.add(_key(picture))


def _key(file: Path) -> tuple[str, str]:
    return str(file.parent), unicodedata.normalize("NFC", file.stem).casefold()


def _check_folder(folder: Path) -> None:
    if not os.access(folder, os.W_OK | os.X_OK):
        raise RequestError(
            f"{folder} is read-only, so --sidecar cannot write captions there. "
            "Give this user write access to it, or work on a copy."
        )


def _content(file: Path) -> bytes | None:
    """None for a link, a folder, a pipe and whatever else the job cannot have written."""
    with suppress(OSError):
        if not file.is_symlink() and file.is_file() and file.stat().st_size <= LONGEST_LINE:
            return file.read_bytes()
    return None


def _create_from(draft: Path, target: Path) -> bool:
    """Unlike a rename, a hard link fails if the name is taken."""
    try:
        os.link(draft, target)
    except OSError:  # the name is taken, or the file system has no links, like a camera's card
        if os.path.lexists(target):
            return False
        draft.rename(target)
    return True


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()
