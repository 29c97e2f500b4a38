"""From what a user calls an adapter (a folder, a file or a hub name) to its opened tensors."""

import math
import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from visum.adapters.changes import Adapter
from visum.adapters.gguf_adapter import read_gguf_adapter
from visum.adapters.peft_folder import ADAPTER_WEIGHTS, no_adapter_weights, read_config, read_peft
from visum.checkpoint.folder import ADAPTER_CONFIG
from visum.checkpoint.gguf_file import gguf_files
from visum.checkpoint.hub_cache import cached_snapshot
from visum.errors import ModelError, RequestError

_Name = str | os.PathLike[str]
Lora = _Name | Sequence[_Name] | Mapping[str, float] | Mapping[Path, float]

_HUB_NAME = re.compile(r"(?:hf:)?(\w[\w.-]*/\w[\w.-]*)(?:@(\w[\w.+-]*(?:/\w[\w.+-]*)*))?", re.ASCII)
_PEFT_FILES = [ADAPTER_CONFIG, ADAPTER_WEIGHTS]


def strengths(lora: Lora | None) -> list[tuple[_Name, float]]:
    """Each adapter that `visum.load`'s argument names, and what its change is multiplied by."""
    names: Any = [] if lora is None else lora if isinstance(lora, list | tuple) else [lora]
    pairs: list[Any] = list(lora.items()) if isinstance(lora, Mapping) else [(name, 1) for name in names]
    for name, strength in pairs:
        if not isinstance(name, str | os.PathLike) or not os.fspath(name):
            raise RequestError(f"lora must be an adapter's path or hub name, or several, not {name!r}.")
        if isinstance(strength, bool) or not isinstance(strength, int | float) or not math.isfinite(strength):
            raise RequestError(f"the scale of the adapter {name} must be a number, not {strength!r}.")
    return [(name, float(strength)) for name, strength in pairs]


def open_adapters(lora: Lora | None, progress: bool = False, refresh: bool = False) -> list[Adapter]:
    return [_open(name, strength, progress, refresh) for name, strength in strengths(lora)]


def _open(name: _Name, strength: float, progress: bool, refresh: bool) -> Adapter:
    try:
        path = _find(name, progress, refresh)
        if path.is_dir() and not (path / ADAPTER_CONFIG).exists() and len(found := gguf_files(path)) == 1:
            path = found[0]
        if path.is_dir() or path.name in (*_PEFT_FILES, "adapter_model.bin"):
            adapter = read_peft(path if path.is_dir() else path.parent, strength)
        else:
            adapter = read_gguf_adapter(path, strength)
    except OSError as error:
        raise ModelError(f"{name}: cannot be read ({error.strerror}). Check the path and its permissions.") from error
    if not adapter.deltas and not adapter.replacements:
        raise ModelError(f"{name}: the adapter holds no tensors. Save it again.")
    return adapter


def _find(name: _Name, progress: bool, refresh: bool) -> Path:
    path = Path(os.path.expanduser(name))  # noqa: PTH111 (pathlib's raises for an unknown user)
    if path.exists():
        return path
    match = _HUB_NAME.fullmatch(name) if isinstance(name, str) else None
    if not match or path.suffix.lower() in (".gguf", ".safetensors", ".json", ".bin"):
        raise ModelError(f"{name}: no such adapter. Check the path.")
    repo, revision = match[1], match[2] or "main"
    cached = cached_snapshot(repo, revision)
    if cached and not refresh and set(_PEFT_FILES) <= set(cached.present()):
        return cached.folder
    if not cached and Path(repo).parent.is_dir() and not os.fspath(name).startswith("hf:"):
        raise ModelError(f"{name}: no such adapter in {path.parent.absolute()}. Check the path, or write hf:{name}.")

    from visum.checkpoint.hub_client import Commit

    commit = Commit(repo, revision, progress)
    if not set(_PEFT_FILES) <= commit.files.keys():
        raise no_adapter_weights(repo, list(commit.files))
    read_config(commit.download([ADAPTER_CONFIG]))
    folder = commit.download([ADAPTER_WEIGHTS])
    commit.adopt()
    return folder
