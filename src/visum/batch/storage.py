"""Writing files so that neither a full disk nor a power cut damages what they held."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from visum.errors import RequestError


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Turn the system's errors into visum's."""
    try:
        yield
    except OSError as error:
        raise RequestError(
            f"{path} cannot be written ({error.strerror}). The results so far are kept. "
            "Free some space or correct the permissions, then run the same command again."
        ) from error


@contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """A hidden file that takes the place of `path` once it is whole and on the disk."""
    draft = path.with_name(f".{path.name}.part")
    with writing(path):
        draft.unlink(missing_ok=True)  # left by a run that was killed
        try:
            with draft.open("x+b") as file:
                with suppress(OSError):  # there is no old file, or the file system has no modes
                    shutil.copymode(path, draft)
                yield file
                file.flush()
                os.fsync(file.fileno())
            draft.replace(path)
        finally:
            draft.unlink(missing_ok=True)
        sync_folder(path.parent)


def sync_folder(folder: Path) -> None:
    """A new name survives a power cut only once its folder is on the disk."""
    with suppress(OSError):  # Windows and some network file systems cannot do this
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def check_target(path: Path) -> Path:
    """The file that writing to `path` would reach."""
    if str(path) in ("-", "/dev/stdout"):
        raise RequestError(f"{path}: a job reads its files back, so it cannot write to standard output. Name a file.")
    real = Path(os.path.realpath(path))
    with writing(path):
        if path.exists() and not path.is_file():
            raise RequestError(f"{path} is a folder, a pipe or a device. Name an ordinary file to write to.")
        if not real.parent.is_dir():
            raise RequestError(f"{path}: the folder {real.parent} does not exist. Create it.")
        if not os.access(real.parent, os.W_OK) or (real.exists() and not os.access(real, os.W_OK)):
            raise RequestError(f"{path} cannot be written: permission denied. Choose another place.")
    return real
