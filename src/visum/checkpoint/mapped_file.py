"""A weights file as a read-only memory map."""

import contextlib
import errno
import math
import mmap
from pathlib import Path

import numpy as np

from visum.errors import ModelError
from visum.ops.tensor import Tensor
from visum.ops.weight_types import WeightType

_LFS_POINTER = b"version https://git-lfs"


class TruncatedError(ModelError):
    needed = 0  # bytes


class UnmappableError(ModelError):
    path = Path()


def truncated(path: Path, size: int, needed: int) -> TruncatedError:
    error = TruncatedError(
        f"{path}: the file is truncated or damaged: it has {size:,} bytes and its header calls for at least "
        f"{needed:,}. Download it again."
    )
    error.needed = needed
    return error


def _unmappable(path: Path) -> UnmappableError:
    error = UnmappableError(
        f"{path}: too little address space is left to map its {path.stat().st_size:,} bytes. "
        "Raise the limit (ulimit -v), or use a smaller file."
    )
    error.path = path
    return error


class MappedFile:
    """The map lives for as long as any tensor that views it."""

    def __init__(self, path: Path) -> None:
        self.path = path
        try:
            if path.exists() and not path.is_file():
                raise ModelError(f"{path}: not a regular file. Name the model's file itself.")
            with path.open("rb") as file:
                self.data: mmap.mmap | bytes = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        except FileNotFoundError as error:
            raise ModelError(f"{path}: no such file. Check the path.") from error
        except OSError as error:
            if error.errno == errno.ENOMEM:
                raise _unmappable(path) from error
            raise ModelError(f"{path}: cannot be read ({error.strerror}). Check the file's permissions.") from error
        except ValueError as error:
            raise ModelError(f"{path}: the file is empty. Download it again.") from error
        if self.data[: len(_LFS_POINTER)] == _LFS_POINTER:
            raise ModelError(f"{path}: this is a Git LFS pointer, not the weights. Run `git lfs pull` in its folder.")

    def tensor(self, weight_type: WeightType, shape: tuple[int, ...], start: int) -> Tensor:
        size = weight_type.size(math.prod(shape))
        if start + size > len(self.data):
            raise truncated(self.path, len(self.data), start + size)
        return Tensor(weight_type, shape, np.frombuffer(self.data, np.uint8, size, start), self.release)

    def release(self) -> None:
        """Drop the whole file's pages: the kernel maps a page's neighbours too, so a tensor's own range would leak."""
        if hasattr(mmap, "MADV_DONTNEED") and isinstance(self.data, mmap.mmap):
            with contextlib.suppress(OSError):  # only advice; locked pages refuse it
                self.data.madvise(mmap.MADV_DONTNEED)
