"""A model with its real headers and zeros for weights: enough to tell whether it is worth downloading or mapping."""

import json
import math
from pathlib import Path
from typing import Protocol

import numpy as np

from visum.checkpoint.folder import Checkpoint, safetensors_views
from visum.checkpoint.gguf_file import GgufFile, read_gguf
from visum.checkpoint.gguf_header import MAX_HEADER_BYTES
from visum.checkpoint.mapped_file import MappedFile, TruncatedError, truncated
from visum.checkpoint.settings import Settings
from visum.errors import ModelError
from visum.ops.tensor import Tensor
from visum.ops.weight_types import WeightType

_FIRST_BYTES = 1 << 16


class Store(Protocol):
    """A commit on the hub, or a folder."""

    repo: str
    files: dict[str, int]  # the size of each

    def read(self, name: str, start: int, end: int) -> bytes: ...


class Folder:
    def __init__(self, folder: Path) -> None:
        self.repo = str(folder)
        self.files = {path.name: path.stat().st_size for path in folder.iterdir() if path.is_file()}

    def read(self, name: str, start: int, end: int) -> bytes:
        with Path(self.repo, name).open("rb") as file:
            file.seek(start)
            return file.read(end - start)


class CheckpointPreview(Checkpoint):
    """`folder` has the small files. The weights' headers are fetched only if `tensors` is asked for."""

    def __init__(self, folder: Path, name: str, store: Store) -> None:
        super().__init__(folder, name)
        self.store = store

    def _read(self, name: str) -> dict[str, Tensor]:
        head = _Head(self.store, name)
        head.extend(8)
        start = 8 + int.from_bytes(head.data[:8], "little")
        head.extend(start)
        try:
            return safetensors_views(head, json.loads(head.data[8:start]), start)
        except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
            raise ModelError(f"{head.path}: the file on the hub is damaged. Use another revision or model.") from error


class GgufPreview(GgufFile):
    def __init__(self, store: Store, name: str) -> None:
        self.store = store
        super().__init__(Path(store.repo, name))

    def _read(self, path: Path) -> tuple[Settings, dict[str, Tensor]]:
        head = _Head(self.store, path.relative_to(self.store.repo).as_posix())
        head.extend(4)
        while True:
            try:
                return read_gguf(head)
            except TruncatedError as error:
                head.extend(error.needed)

    def _exists(self, path: Path) -> bool:
        return path.relative_to(self.store.repo).as_posix() in self.store.files


class _Head(MappedFile):
    """The start of a file."""

    def __init__(self, store: Store, name: str) -> None:
        self.path, self.data = Path(store.repo, name), b""
        self._store, self._name, self._size = store, name, store.files[name]

    def extend(self, needed: int) -> None:
        """It grows fourfold at least, since a GGUF header's length shows only as it is read."""
        if needed > min(self._size, MAX_HEADER_BYTES):
            raise truncated(self.path, self._size, needed)
        if needed > (have := len(self.data)):
            end = min(self._size, MAX_HEADER_BYTES, max(needed, 4 * have, _FIRST_BYTES))
            self.data = self.data[:] + self._store.read(self._name, have, end)

    def tensor(self, weight_type: WeightType, shape: tuple[int, ...], start: int) -> Tensor:
        size = weight_type.size(math.prod(shape))
        if start + size > self._size:
            raise truncated(self.path, self._size, start + size)
        return Tensor(weight_type, shape, np.broadcast_to(np.uint8(0), size))  # not even address space

    def release(self) -> None:
        """Nothing is mapped."""
