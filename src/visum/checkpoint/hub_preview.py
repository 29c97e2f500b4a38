"""A model on the hub with its real headers and zeros for weights: enough to tell whether it is worth downloading."""

import json
import math
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from visum.checkpoint.folder import Checkpoint, safetensors_views
from visum.checkpoint.gguf_file import GgufFile, read_gguf
from visum.checkpoint.gguf_header import MAX_HEADER_BYTES
from visum.checkpoint.mapped_file import MappedFile, TruncatedError, truncated
from visum.checkpoint.settings import Settings
from visum.errors import ModelError
from visum.ops.tensor import Tensor
from visum.ops.weight_types import WeightType

if TYPE_CHECKING:
    from visum.checkpoint.hub_client import Commit

_FIRST_BYTES = 1 << 16


class CheckpointPreview(Checkpoint):
    """`folder` has the small files. The weights' headers are fetched only if `tensors` is asked for."""

    def __init__(self, folder: Path, name: str, commit: "Commit") -> None:
        super().__init__(folder, name)
        self._commit = commit

    def _read(self, name: str) -> dict[str, Tensor]:
        head = _Head(self._commit, name)
        head.extend(8)
        start = 8 + int.from_bytes(head.data[:8], "little")
        head.extend(start)
        try:
            return safetensors_views(head, json.loads(head.data[8:start]), start)
        except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
            raise ModelError(f"{head.path}: the file on the hub is damaged. Use another revision or model.") from error


class GgufPreview(GgufFile):
    def __init__(self, commit: "Commit", name: str) -> None:
        self._commit = commit
        super().__init__(Path(commit.repo, name))

    def _read(self, path: Path) -> tuple[Settings, dict[str, Tensor]]:
        head = _Head(self._commit, path.relative_to(self._commit.repo).as_posix())
        head.extend(4)
        while True:
            try:
                return read_gguf(head)
            except TruncatedError as error:
                head.extend(error.needed)

    def _exists(self, path: Path) -> bool:
        return path.relative_to(self._commit.repo).as_posix() in self._commit.files


class _Head(MappedFile):
    """The start of a file on the hub."""

    def __init__(self, commit: "Commit", name: str) -> None:
        self.path, self.data = Path(commit.repo, name), b""
        self._commit, self._name, self._size = commit, name, commit.files[name]

    def extend(self, needed: int) -> None:
        """It grows fourfold at least, since a GGUF header's length shows only as it is read."""
        if needed > min(self._size, MAX_HEADER_BYTES):
            raise truncated(self.path, self._size, needed)
        if needed > (have := len(self.data)):
            end = min(self._size, MAX_HEADER_BYTES, max(needed, 4 * have, _FIRST_BYTES))
            self.data = self.data[:] + self._commit.read(self._name, have, end)

    def tensor(self, weight_type: WeightType, shape: tuple[int, ...], start: int) -> Tensor:
        size = weight_type.size(math.prod(shape))
        if start + size > self._size:
            raise truncated(self.path, self._size, start + size)
        return Tensor(weight_type, shape, np.zeros(size, np.uint8))  # pages that nothing writes take no memory

    def release(self) -> None:
        """Nothing is mapped."""
