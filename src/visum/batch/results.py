"""The results file and the record of its settings. docs/batch.md specifies both."""

import hashlib
import io
import json
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from itertools import chain
from pathlib import Path
from typing import Any, BinaryIO, Self, TextIO

from filelock import FileLock, Timeout

from visum.batch.footage import VIDEO_SETTINGS
from visum.batch.job import Line
from visum.batch.storage import check_target, replacing, sync_folder, writing
from visum.documents.disk_set import DiskMap, DiskSet
from visum.errors import RequestError

FORMAT, VERSION = "visum-batch", 1
LONGEST_LINE = 64 << 20
_REMEMBERED_EXPORTS = 16
_ADDED_SETTINGS = ("backend", "modelfile")  # visum 0.1.0 did not record these, and its jobs must resume
# JSON allows these raw, but some readers end a line at them.
_LINE_BREAKS = {code: f"\\u{code:04x}" for code in (0x85, 0x2028, 0x2029)}


class Results:
    """Entering it takes the lock and reads what earlier runs wrote. Nothing changes before `begin`."""

    def __init__(self, path: Path) -> None:
        self.path = check_target(path)
        self.record_path = check_target(self.path.with_name(f"{self.path.name}.settings.json"))
        self.lock_path = self.path.with_name(f".{self.path.name}.lock")
        self.contents_path = self.path.with_name(f"{self.path.name}.sha256.jsonl")
        self.ledger_path = self.path.with_name(f"{self.path.name}.sidecars.jsonl")
        self.own_files = [self.path, self.record_path, self.lock_path, self.contents_path, self.ledger_path]
        self._name = path
        self.answered = DiskSet()  # (path, page)
        self.files = DiskMap()  # for the path of each file with an answer: its name, and its SHA-256 if that is known
        self._record: dict[str, Any] = {"format": FORMAT, "version": VERSION, "settings": {}, "exports": []}
        self._whole_bytes = 0  # of the lines before a torn one
        self._any_cut_short = self._any_video = False

    def __enter__(self) -> Self:
        with ExitStack() as resources, writing(self._name):
            try:
                resources.enter_context(FileLock(self.lock_path, blocking=False))
            except Timeout:
                raise RequestError(
                    f"{self._name} is being written by another visum batch. Wait for it, or choose another output."
                ) from None
            if _has_content(self.record_path):
                self._record = self._read_record()
            elif _has_content(self.path):
                raise RequestError(
                    f"{self._name} exists, and without {self.record_path.name} beside it visum cannot continue it. "
                    "Choose another output, or put that file back."
                )
            contents = self._read_contents()
            for line in self:
                if "text" in line:
                    if line["path"] not in self.files:
                        self.files.add(line["path"], (line["file"], line.get("sha256") or contents.get(line["path"])))
                    self.answered.add((line["path"], line["page"]))
                    self._any_cut_short |= line.get("finish_reason") == "length"
                    self._any_video |= "start" in line
            self._resources = resources.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._resources.close()

    def __iter__(self) -> Iterator[Line]:
        """Every whole line."""
        if not self.path.exists():
            return
        with self.path.open("rb") as file:
            for number, text in enumerate(iter(lambda: file.readline(LONGEST_LINE), b""), 1):
                if line := _parse(text):
                    yield line
                elif not text.endswith(b"\n") and len(text) < LONGEST_LINE and _is_torn(text, number):
                    return
                elif text.strip():
                    raise RequestError(
                        f"{self._name}, line {number}: this is not a result of visum batch. "
                        "Remove the line, or choose another output."
                    )
                self._whole_bytes = file.tell()

    @property
    def predates_videos(self) -> bool:
        """Whether a release that passed over videos began the job."""
        return bool(self.answered) and not self._record.get("reads_videos")

    def check_settings(self, settings: Mapping[str, Any]) -> None:
        """They may differ from the recorded ones only while there is no answer that they could have changed."""
        old = self._record["settings"]
        # Compared as text, because the order of a schema's properties is that of the answer's.
        changed = sorted(
            name for name in {*old, *settings} if json.dumps(old.get(name)) != json.dumps(settings.get(name))
        )
        changed = [name for name in changed if name not in _ADDED_SETTINGS or (name in old and name in settings)]
        changed = [name for name in changed if name not in VIDEO_SETTINGS or self._any_video]
        # An answer that ended by itself is the same under a higher limit, which those cut short by a schema need.
        if 0 < old.get("max_tokens", 0) < settings.get("max_tokens", 0) and not self._any_cut_short:
            changed.remove("max_tokens")
        if changed and self.answered:
            raise RequestError(
                f"{self._name} holds answers that were made with other settings ({', '.join(changed)}). "
                f"Use those in {self.record_path.name}, choose another output, or delete this one to start again."
            )

    def begin(self, settings: Mapping[str, Any], revise: Callable[[Line], Line | None]) -> None:
        """Record the settings, drop a torn last line, and put in each line's place what `revise` gives for it."""
        self.check_settings(settings)
        if not self.answered:
            self._write_record(settings=settings, reads_videos=True)
        elif any(settings.get(name) != self._record["settings"].get(name) for name in ("max_tokens", *VIDEO_SETTINGS)):
            self._write_record(settings=settings)
        with writing(self._name):
            if any(revise(line) != line for line in self):
                with replacing(self.path) as file:
                    file.writelines(map(_encode, filter(None, map(revise, self))))
                self._whole_bytes = self.path.stat().st_size
            self._file = self._resources.enter_context(self.path.open("a+b", buffering=0))
            sync_folder(self.path.parent)
            self._file.truncate(self._whole_bytes)
            self._file.seek(max(self._whole_bytes - 1, 0))
            if self._file.read(1) not in (b"", b"\n"):
                self._append(b"\n")

    def record_contents(self, contents: Iterable[tuple[str, str]]) -> None:
        """The paths and SHA-256 of files whose lines have none, which are those of visum 0.1.0. The lines stay."""
        with replacing(self.contents_path) as file:
            file.writelines(map(_encode, chain(self._read_contents().items(), contents)))

    def write(self, line: Line) -> None:
        """The line is on the disk when this returns, and not in the file at all if this raises."""
        with writing(self._name):
            self._append(_encode(line))

    def check_export(self, path: Path) -> Path:
        """An export replaces only an earlier export of these results that nobody has changed."""
        real = check_target(path)
        if real in self.own_files:
            raise RequestError(f"{path} is where the results or their settings go. Export to another file.")
        with writing(path):
            if _has_content(real):
                with real.open("rb") as file:
                    if _digest(file) not in self._record["exports"]:
                        raise RequestError(
                            f"{path} exists and is not an unchanged export of {self._name}. "
                            "Move it, or choose another name."
                        )
        return real

    @contextmanager
    def exporting(self, path: Path) -> Iterator[TextIO]:
        with replacing(self.check_export(path)) as file:
            text = io.TextIOWrapper(file, "utf-8", "backslashreplace", newline="", write_through=True)
            yield text
            digest = _digest(text.detach())
            earlier = [other for other in self._record["exports"] if other != digest]
            self._write_record(exports=[*earlier, digest][-_REMEMBERED_EXPORTS:])

    def _append(self, data: bytes) -> None:
        end = self._file.seek(0, os.SEEK_END)
        try:
            while data:
                data = data[self._file.write(data) :]
            os.fsync(self._file.fileno())
        except OSError:
            self._file.truncate(end)
            raise

    def _read_contents(self) -> DiskMap:
        contents = DiskMap()
        if self.contents_path.exists():
            with self.contents_path.open("rb") as file:
                try:
                    for path, sha256 in map(json.loads, file):
                        contents.add(path, sha256)
                except (ValueError, TypeError, RecursionError):
                    raise RequestError(f"{self.contents_path} is damaged. Remove it.") from None
        return contents

    def _read_record(self) -> dict[str, Any]:
        try:
            with self.record_path.open("rb") as file:
                record = json.loads(file.read(LONGEST_LINE))
        except (ValueError, RecursionError):
            record = None
        match record:
            case {"format": name, "version": int(version)} if name == FORMAT and version > VERSION:
                raise RequestError(f"a newer visum wrote {self._name}. Upgrade visum, or choose another output.")
            case {"format": name, "version": int(), "settings": dict(), "exports": list()} if name == FORMAT:
                return dict(record)
        raise RequestError(f"{self.record_path} is damaged, or visum did not write it. Choose another output.")

    def _write_record(self, **changes: object) -> None:
        self._record |= changes
        with replacing(self.record_path) as file:
            file.write(_encode(self._record, indent=2))


def _has_content(path: Path) -> bool:
    return path.exists() and path.stat().st_size > 0


def _digest(file: BinaryIO) -> str:
    file.seek(0)
    return hashlib.file_digest(file, "sha256").hexdigest()  # type: ignore[call-overload,no-any-return]


def _encode(value: object, indent: int | None = None) -> bytes:
    """A byte of a file name that is not UTF-8 becomes an escape such as \\udcff, which Python reads back as it was."""
    text = json.dumps(value, ensure_ascii=False, indent=indent).translate(_LINE_BREAKS)
    return f"{text}\n".encode(errors="backslashreplace")


def _parse(text: bytes) -> Line | None:
    try:
        line = json.loads(text.decode("utf-8-sig"))
    except (ValueError, RecursionError):
        return None
    match line:
        case {"file": str(), "path": str(), "page": int() | None} if ("text" in line) != ("error" in line):
            return dict(line)
    return None


def _is_torn(text: bytes, number: int) -> bool:
    """Whether an unfinished last line is visum's own. After a power cut, its end can read as zeros."""
    return number > 1 or b'{"file": "'.startswith(text.rstrip(b"\0")[:10])
