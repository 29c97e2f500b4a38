"""A GGUF model: its metadata and memory-mapped tensors, from one file or from the parts of a split one."""

import re
from pathlib import Path

from visum.checkpoint.gguf_header import MAGIC, HeaderReader
from visum.checkpoint.mapped_file import MappedFile
from visum.checkpoint.settings import Settings
from visum.errors import ModelError
from visum.ops.tensor import Tensor

_ARCHITECTURE = "general.architecture"
_DEFAULT_ALIGNMENT = 32
_PART_NAME = re.compile(r"(.*)-\d{5}(-of-)(\d{5})(\.gguf)", re.IGNORECASE | re.ASCII)
# From `visum convert`, browsers, llama.cpp and huggingface_hub.
_UNFINISHED = (".partial", ".part", ".crdownload", ".downloadinprogress", ".incomplete")


class GgufFile:
    """For a split model, `path` is the first part, whichever was named."""

    def __init__(self, path: Path) -> None:
        self.path = Path(path)
        self.metadata, self.tensors = self._read(self.path)
        if _split_value(self.metadata, "count") > 1:
            self._join_parts()
        self.architecture: str = self.metadata.string(_ARCHITECTURE)

    def _read(self, path: Path) -> tuple[Settings, dict[str, Tensor]]:
        return read_gguf(MappedFile(path))

    def _exists(self, path: Path) -> bool:
        return path.is_file()

    def _join_parts(self) -> None:
        count = _split_value(self.metadata, "count")
        paths = [self.path.with_name(name) for name in part_names(self.path.name)]
        if len(paths) != count:
            raise ModelError(
                f"{self.path}: this is one of {count} parts of a split model, and its name does not say so. "
                f"Name the parts NAME-00001-of-{count:05}.gguf and so on, in one folder."
            )
        parts = []
        for path in paths:
            if not self._exists(path):
                raise ModelError(f"{path}: this part of a split model is missing. Download all {count} parts.")
            parts.append((self.metadata, self.tensors) if path == self.path else self._read(path))
        self.path, self.metadata = paths[0], parts[0][0]
        self.tensors = {name: tensor for _, tensors in parts for name, tensor in tensors.items()}
        places = [(_split_value(metadata, "no"), _split_value(metadata, "count")) for metadata, _ in parts]
        totals = {_split_value(metadata, "tensors.count") for metadata, _ in parts}
        if places != [(index, count) for index in range(count)] or totals != {len(self.tensors)}:
            raise ModelError(f"{self.path}: the {count} parts do not belong together. Download all of them again.")


def is_gguf(path: Path) -> bool:
    try:
        if not path.is_file():
            return False
        with path.open("rb") as file:
            return file.read(len(MAGIC)) == MAGIC
    except OSError:
        return False


def gguf_files(folder: Path) -> list[Path]:
    """A folder's GGUF files, but for those that a program is writing, or was writing when it died."""
    return sorted(path for path in folder.iterdir() if path.suffix.lower() not in _UNFINISHED and is_gguf(path))


def peek_architecture(path: Path) -> str | None:
    """The architecture, without reading the vocabulary that follows it. Later parts of a split model have none."""
    return next((str(value) for key, value in HeaderReader(MappedFile(path)).metadata() if key == _ARCHITECTURE), None)


def part_names(name: str) -> list[str]:
    """The names of all the parts, given that of any one; an unsplit file is its only part."""
    match = _PART_NAME.fullmatch(name)
    if not match or not int(match[3]):
        return [name]
    stem, of, count, suffix = match.groups()
    return [f"{stem}-{index + 1:05}{of}{count}{suffix}" for index in range(int(count))]


def read_gguf(file: MappedFile) -> tuple[Settings, dict[str, Tensor]]:
    header = HeaderReader(file)
    metadata = Settings(dict(header.metadata()), str(file.path))
    alignment = metadata.integer("general.alignment") if "general.alignment" in metadata else _DEFAULT_ALIGNMENT
    tensors = header.tensors(alignment)
    file.release()
    return metadata, tensors


def _split_value(metadata: Settings, name: str) -> int:
    key = f"split.{name}"
    return metadata.integer(key, minimum=0) if key in metadata else 0
