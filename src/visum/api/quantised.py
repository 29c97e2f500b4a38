"""`load(quantize=...)`: a checkpoint's text model in a smaller type, made once and kept."""

import contextlib
import copy
import hashlib
import re
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from filelock import FileLock

from visum.adapters.changes import Adapter
from visum.api.convert import stored_types, tensors_of
from visum.backends.cpu.packed_cache import cache_home
from visum.checkpoint.fingerprint import digest_of
from visum.checkpoint.folder import CONFIG, Checkpoint
from visum.checkpoint.gguf_file import GgufFile
from visum.checkpoint.gguf_writer import Tensors, write_gguf
from visum.errors import ModelError, RequestError
from visum.families.base import Family
from visum.ops.tensor import Tensor
from visum.ops.weight_types import WeightType
from visum.quantising.search import Quantiser

_RECIPE = 1  # raised whenever the same files would give other weights, so that older results are not taken


def cache_folder() -> Path:
    return cache_home() / "quantised"


def _checkpoint_of(family: Family) -> Checkpoint:
    if not isinstance(family.source, Checkpoint):
        raise RequestError(
            f"{family.origin}: quantize is for a checkpoint, and this model is GGUF. Leave it out, and choose a file "
            "of the type that you want."
        )
    return family.source


def as_if_quantised(family: Family, mix: str) -> Family:
    """A copy with the types that `quantise` will give, so that its size is known before the work is done."""

    def lazily(tensor: Tensor, kind: WeightType) -> Tensor:
        return Tensor.derived(
            kind, tensor.shape, lambda rows: Quantiser()(tensor.to_float(rows), kind).reshape(len(rows), -1), [tensor]
        )

    _checkpoint_of(family)
    wanted = stored_types(family, tensors_of(family, mmproj=False), mix)
    planned = copy.copy(family)
    planned.files = copy.copy(family.files)
    planned.files.tensors = family.files.tensors | {
        name: lazily(tensor, kind) for name, (tensor, kind) in wanted.items() if len(tensor.shape) > 1
    }
    return planned


def quantise(family: Family, mix: str, adapters: Sequence[Adapter], threads: int | None, progress: bool) -> None:
    """Swap the decoder's tensors for quantised ones. The tower, the tokenizer and all settings stay the checkpoint's.

    `adapters` are those that have been merged into the family.
    """
    checkpoint = _checkpoint_of(family)
    wanted = stored_types(family, tensors_of(family, mmproj=False), mix)
    name = re.sub(r"[^\w.-]", "_", checkpoint.name)[:64]
    path = cache_folder() / f"{name}-{mix}-{_key(checkpoint, adapters)}.gguf"
    if not (tensors := _kept(path, wanted)):
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            with FileLock(path.with_suffix(".lock")):  # of several workers, one quantises and the others wait
                if not _kept(path, wanted):
                    with _bar(f"Quantising to {mix.upper()}", progress) as show:
                        write_gguf(path, "visum-weights", {}, wanted, show, Quantiser(threads))
        except OSError as error:
            raise ModelError(
                f"{path.parent}: the quantised weights cannot be kept here ({error.strerror}). Set XDG_CACHE_HOME to a "
                "folder that is writable."
            ) from error
        tensors = GgufFile(path).tensors
    family.files.tensors |= tensors
    family.quantised_to = mix


def _key(checkpoint: Checkpoint, adapters: Sequence[Adapter]) -> str:
    """A digest samples a large file, so the time of its last change counts too."""
    weights = checkpoint.weight_paths()
    times = [path.stat().st_mtime_ns for path in weights]
    parts = _RECIPE, digest_of([checkpoint.folder / CONFIG, *weights]), times, [a.identity() for a in adapters]
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:24]


def _kept(path: Path, wanted: Tensors) -> dict[str, Tensor]:
    """Empty if the file is absent or damaged, or holds anything else."""
    try:
        tensors = GgufFile(path).tensors
    except ModelError:
        return {}
    held = {name: (tensor.shape, tensor.type) for name, tensor in tensors.items()}
    return tensors if held == {name: (tensor.shape, kind) for name, (tensor, kind) in wanted.items()} else {}


@contextlib.contextmanager
def _bar(title: str, shown: bool) -> Iterator[Callable[[int, int], None] | None]:
    if not shown:
        yield None
        return
    from rich.console import Console
    from rich.progress import Progress

    with Progress(console=Console(stderr=True), transient=True) as bar:
        task = bar.add_task(title)
        yield lambda done, total: bar.update(task, completed=done, total=total)
