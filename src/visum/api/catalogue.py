"""The models on this machine that visum runs. Nothing here uses the network or reads a weight."""

import contextlib
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

from visum.checkpoint.folder import Checkpoint
from visum.checkpoint.hub import HubModel
from visum.checkpoint.hub_cache import cached_revisions, cached_snapshot
from visum.checkpoint.hub_gguf import choose_pair, quant_of, text_models
from visum.checkpoint.ollama import stored_names
from visum.checkpoint.sources import open_model
from visum.errors import ModelError
from visum.families.registry import open_family

_Paths = tuple[str, str | None]  # the first two arguments of `visum.load`


@dataclass(frozen=True)
class Installed:
    """`visum.load(model, mmproj)` loads it, and can start no download."""

    name: str  # as a user would give it to -m
    model: str
    mmproj: str | None
    family: str
    context: int  # the trained length
    file_bytes: int  # of the weights
    modified: float  # seconds since the epoch


def installed() -> list[Installed]:
    """The hub cache's checkpoints and GGUF pairs, then Ollama's. What is incomplete or unsupported is left out."""
    found = []
    with warnings.catch_warnings(action="ignore"):  # loading the model gives them
        for name, paths in _candidates():
            with contextlib.suppress(ModelError, OSError):
                found.append(_describe(name, *paths()))
    return found


def _candidates() -> Iterator[tuple[str, Callable[[], _Paths]]]:
    for repo, revision in cached_revisions():
        at = "" if revision == "main" else f"@{revision}"
        with contextlib.suppress(OSError):  # another user's download
            if not (snapshot := cached_snapshot(repo, revision)):
                continue
            present = snapshot.present()
            if any(name.endswith(".safetensors") for name in present):
                yield repo + at, partial(_checkpoint_folder, HubModel(repo, revision, None, False, None))
            for text in text_models(present):
                quant = quant_of(text, snapshot.listed or present)
                if (pair := choose_pair(present, quant, True)) and pair[0] == text:
                    yield f"hf:{repo}:{quant}{at}", partial(_as_given, *(str(snapshot.folder / name) for name in pair))
    for name in stored_names():
        yield f"ollama:{name}", partial(_as_given, f"ollama:{name}")


def _checkpoint_folder(model: HubModel) -> _Paths:
    if not isinstance(checkpoint := model.offline(), Checkpoint):
        raise ModelError(f"{model.repo} is no checkpoint.")
    return str(checkpoint.folder), None


def _as_given(model: str, mmproj: str | None = None) -> _Paths:
    return model, mmproj


def _describe(name: str, model: str, mmproj: str | None) -> Installed:
    source = open_model(model, mmproj)
    family = open_family(source)
    family.record()  # every tensor's name, type and shape
    files = [path.stat() for path in set(source.weight_paths())]
    size, modified = sum(file.st_size for file in files), max(file.st_mtime for file in files)
    return Installed(name, model, mmproj, family.name, family.decoder.context, size, modified)
