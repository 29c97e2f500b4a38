"""Writing a GGUF file, a slice of one tensor at a time, so that memory does not grow with the model."""

import contextlib
import math
import os
import shutil
import time
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from numpy.typing import NDArray

from visum.errors import ModelError
from visum.ops.tensor import Floats, Tensor
from visum.ops.weight_types import BF16, F32, Q8_0, WeightType

_SLICE_VALUES = 1 << 20
_ABANDONED_SECONDS = 3600  # a running conversion writes many times a second
_F16_LIMIT = 65520.0  # the smallest value that rounds to infinity
_LIMITS = {Q8_0: _F16_LIMIT * 127}  # a block's scale is an F16. In other types a minimum may be too

Tensors = Mapping[str, tuple[Tensor, WeightType]]
Encoder = Callable[[Floats, WeightType], NDArray[Any]]


def round_to(values: Floats, kind: WeightType) -> NDArray[Any]:
    """For the types that need no search."""
    return gguf.quantize(values, gguf.GGMLQuantizationType(kind.code))


def write_gguf(
    path: Path,
    architecture: str,
    metadata: Mapping[str, Any],
    tensors: Tensors,
    progress: Callable[[int, int], None] | None = None,
    encode: Encoder = round_to,
) -> None:
    """Store each tensor as the type beside it. `progress` gets the bytes of weights written, and their total.

    `path` changes only once the new file is complete.
    """
    writer = _describe(path, architecture, metadata, tensors)
    total = sum(target.size(math.prod(tensor.shape)) for tensor, target in tensors.values())
    temporary = path.parent / f".visum-{os.urandom(6).hex()}.partial"
    try:
        _remove_abandoned(path.parent)
        _check_destination(path, total)
        try:
            temporary.touch(exist_ok=False)
            _write_header(writer, temporary)
            with temporary.open("ab") as file:
                done = 0
                for name, (tensor, target) in tensors.items():
                    writer.write_padding(file, file.tell())
                    for piece in _converted(path, name, tensor, target, encode):
                        done += file.write(piece.tobytes())
                        tensor.release()
                        if progress:
                            progress(done, total)
                writer.write_padding(file, file.tell())
                file.flush()
                os.fsync(file.fileno())
            temporary.replace(path)
        finally:
            temporary.unlink(missing_ok=True)
    except OSError as error:
        raise ModelError(
            f"{path}: cannot be written ({error.strerror}). Choose a folder that exists, is writable and has room."
        ) from error


def _remove_abandoned(folder: Path) -> None:
    """A process that is killed outright cannot remove its own unfinished file."""
    for path in folder.glob(".visum-*.partial"):
        with contextlib.suppress(OSError):
            if time.time() - path.stat().st_mtime > _ABANDONED_SECONDS:
                path.unlink()


def _check_destination(path: Path, size: int) -> None:
    if path.exists() and not path.is_file():
        raise ModelError(f"{path}: exists and is not a regular file. Choose another name.")
    free = shutil.disk_usage(path.parent).free
    if free < size:
        raise ModelError(
            f"{path}: the file needs {size / 1e6:,.1f} MB and the disk has {free / 1e6:,.1f} MB free. "
            "Make room, or choose another folder or a smaller type."
        )


def _describe(path: Path, architecture: str, metadata: Mapping[str, Any], tensors: Tensors) -> gguf.GGUFWriter:
    writer = gguf.GGUFWriter(None, architecture)
    for key, value in metadata.items():
        if not isinstance(value, list | tuple):
            writer.add_key_value(key, value, _value_type(path, key, [value], signed=False))
        elif value:  # the library cannot write an empty array
            writer.add_key_value(key, value, gguf.GGUFValueType.ARRAY, _value_type(path, key, value, signed=True))
    for name, (tensor, target) in tensors.items():
        if tensor.shape[-1] % target.block:
            raise ModelError(
                f"{path}: the rows of {name} have {tensor.shape[-1]} values, and {target.name} needs a multiple of "
                f"{target.block}. Choose F16, BF16 or F32."
            )
        size = target.size(math.prod(tensor.shape))
        writer.add_tensor_info(name, tensor.shape, np.dtype(np.float32), size, gguf.GGMLQuantizationType(target.code))
    return writer


def _value_type(path: Path, key: str, items: list[Any] | tuple[Any, ...], signed: bool) -> gguf.GGUFValueType:
    if all(isinstance(item, str) for item in items):
        return gguf.GGUFValueType.STRING
    if all(isinstance(item, bool) for item in items):
        return gguf.GGUFValueType.BOOL
    if all(isinstance(item, int) for item in items):
        if not signed and 0 <= items[0] < 1 << 32:
            return gguf.GGUFValueType.UINT32
        if all(-1 << 31 <= item < 1 << 31 for item in items):
            return gguf.GGUFValueType.INT32
    elif all(isinstance(item, int | float) for item in items):
        return gguf.GGUFValueType.FLOAT32
    raise ModelError(f"{path}: the value of {key} does not fit a 32-bit GGUF field. Check the model's configuration.")


def _write_header(writer: gguf.GGUFWriter, path: Path) -> None:
    try:
        writer.write_header_to_file(path)
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
    finally:
        writer.close()


def _converted(path: Path, name: str, tensor: Tensor, target: WeightType, encode: Encoder) -> Iterator[NDArray[Any]]:
    step = max(1, _SLICE_VALUES // math.prod(tensor.shape[1:])) if len(tensor.shape) > 1 else tensor.shape[0]
    for start in range(0, tensor.shape[0], step):
        rows = slice(start, start + step)
        if tensor.type == target:
            yield tensor.stored(rows)
            continue
        values = tensor.to_float(rows)
        if target not in (F32, BF16) and not (peak := float(np.abs(values).max())) < _LIMITS.get(target, _F16_LIMIT):
            raise ModelError(f"{path}: {name} holds {peak:g}, which overflows {target.name}. Choose BF16 or F32.")
        yield encode(values, target)
