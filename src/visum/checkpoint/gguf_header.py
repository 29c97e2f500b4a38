"""The header of one GGUF file. Every count and length is checked against the file before anything is allocated."""

import struct
from collections.abc import Iterator
from typing import Any

from visum.checkpoint.mapped_file import MappedFile, truncated
from visum.checkpoint.widening import FILE_TYPES, widen
from visum.errors import ModelError
from visum.ops.tensor import Tensor
from visum.ops.weight_types import WeightType

MAGIC = b"GGUF"
MAX_HEADER_BYTES = 128 << 20  # the largest vocabularies take about 15 MB
MAX_ARRAY_ITEMS = 1 << 22  # in all arrays together
MAX_ENTRIES = 1 << 16  # of metadata, and of tensors
MAX_NESTING = 8
MAX_DIMENSIONS = 4

_OLD_MAGICS = {b"lmgg": "GGML", b"fmgg": "GGMF", b"tjgg": "GGJT", b"algg": "GGLA"}
_SCALARS = {0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", 7: "?", 10: "Q", 11: "q", 12: "d"}
_STRING, _ARRAY = 8, 9
_LENGTH = struct.Struct("<Q")
_CONVERT_AGAIN = "Download a current GGUF file, or make one with `visum convert`."


class HeaderReader:
    """Reads in the file's order: all of `metadata`, then `tensors`."""

    def __init__(self, file: MappedFile) -> None:
        self._file = file
        self._end = min(len(file.data), MAX_HEADER_BYTES)
        self._position = 0
        self._items_left = MAX_ARRAY_ITEMS
        self._check_format()
        self._tensor_count = self._count("tensors", MAX_ENTRIES, item_bytes=24)
        self._metadata_count = self._count("metadata entries", MAX_ENTRIES, item_bytes=13)

    def metadata(self) -> Iterator[tuple[str, Any]]:
        seen = set()
        for _ in range(self._metadata_count):
            key = self._strings(1)[0]
            if key in seen:
                raise self._damaged(f"the key {key[:80]!r} appears twice")
            seen.add(key)
            yield key, self._values(self._integer("I"), 1, depth=0)[0]

    def tensors(self, alignment: int) -> dict[str, Tensor]:
        if alignment & (alignment - 1):
            raise self._damaged(f"the alignment {alignment} is not a power of two")
        entries = [self._tensor_entry() for _ in range(self._tensor_count)]
        start = -(-self._position // alignment) * alignment
        tensors: dict[str, Tensor] = {}
        end = 0
        for name, weight_type, shape, offset in sorted(entries, key=lambda entry: entry[3]):
            if name in tensors:
                raise self._damaged(f"the tensor {name[:80]!r} appears twice")
            if offset % alignment or offset < end:
                raise self._damaged(f"the tensor {name[:80]!r} is misaligned or overlaps another")
            stored = self._file.tensor(weight_type, shape, start + offset)
            tensors[name], end = widen(stored), offset + stored.nbytes
        return tensors

    def _check_format(self) -> None:
        path, magic = self._file.path, self._file.data[:4]
        if magic in _OLD_MAGICS:
            raise ModelError(f"{path}: this is the old {_OLD_MAGICS[magic]} format, from before GGUF. {_CONVERT_AGAIN}")
        if not MAGIC.startswith(magic):
            raise ModelError(
                f"{path}: not a GGUF file (it starts with {magic!r}). Check the path, or download it again."
            )
        self._position = len(MAGIC)
        version = self._integer("I")
        if version and not version & 0xFFFF:
            raise ModelError(f"{path}: this GGUF file is big-endian, which is unsupported. Use a little-endian file.")
        if version not in (2, 3):
            raise ModelError(f"{path}: GGUF version {version} is unsupported; 2 and 3 are read. {_CONVERT_AGAIN}")

    def _tensor_entry(self) -> tuple[str, WeightType, tuple[int, ...], int]:
        name = self._strings(1)[0]
        dimensions = self._integer("I")
        if dimensions > MAX_DIMENSIONS:
            raise self._damaged(f"the tensor {name[:80]!r} has {dimensions} dimensions")
        shape = tuple(reversed(self._scalars("Q", dimensions))) or (1,)
        code, offset = self._integer("I"), self._integer("Q")
        if code not in FILE_TYPES:
            raise ModelError(
                f"{self._file.path}: the tensor {name[:80]!r} has the unsupported weight type {_type_name(code)}. "
                "Use a file of another type, such as Q4_K_M."
            )
        weight_type = FILE_TYPES[code]
        if 0 in shape or shape[-1] % weight_type.block:
            raise self._damaged(f"the shape {shape} of {name[:80]!r} does not fill whole {weight_type.name} blocks")
        return name, weight_type, shape, offset

    def _values(self, kind: int, count: int, depth: int) -> list[Any]:
        if kind in _SCALARS:
            return list(self._scalars(_SCALARS[kind], count))
        if kind == _STRING:
            return self._strings(count)
        if kind != _ARRAY:
            raise self._damaged(f"a metadata value has the unknown type {kind}")
        if depth == MAX_NESTING:
            raise self._damaged(f"arrays are nested more than {MAX_NESTING} deep")
        return [self._array(depth + 1) for _ in range(count)]

    def _array(self, depth: int) -> list[Any]:
        kind, count = self._integer("I"), self._count("more array items", self._items_left, item_bytes=1)
        self._items_left -= count
        return self._values(kind, count, depth)

    def _strings(self, count: int) -> list[str]:
        """A vocabulary takes this loop some 300,000 times, so it calls no method of ours."""
        data, position, end, read_length = self._file.data, self._position, self._end, _LENGTH.unpack_from
        strings = []
        for _ in range(count):
            start = position + 8
            if start > end or (position := start + read_length(data, position)[0]) > end:
                raise self._overrun(max(start, position))
            strings.append(data[start:position].decode("utf-8", "replace"))
        self._position = position
        return strings

    def _scalars(self, code: str, count: int) -> tuple[Any, ...]:
        layout, start = f"<{count}{code}", self._position
        self._position += struct.calcsize(layout)
        if self._position > self._end:
            raise self._overrun(self._position)
        return struct.unpack_from(layout, self._file.data, start)

    def _integer(self, code: str) -> int:
        return int(self._scalars(code, 1)[0])

    def _count(self, what: str, limit: int, item_bytes: int) -> int:
        count = self._integer("Q")
        if count > limit:
            raise self._damaged(f"it claims {count:,} {what} and the limit is {limit:,}")
        if self._position + count * item_bytes > self._end:
            raise self._overrun(self._position + count * item_bytes)
        return count

    def _overrun(self, needed: int) -> ModelError:
        if needed > len(self._file.data):
            return truncated(self._file.path, len(self._file.data), needed)
        return self._damaged(f"the header is over the limit of {MAX_HEADER_BYTES >> 20} MiB")

    def _damaged(self, cause: str) -> ModelError:
        return ModelError(f"{self._file.path}: the GGUF file is damaged: {cause}. Download or convert it again.")


def _type_name(code: int) -> str:
    from gguf.constants import GGMLQuantizationType

    return next((known.name for known in GGMLQuantizationType if known.value == code), f"number {code}")
