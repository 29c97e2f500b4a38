"""From what a user calls a model (a path, a hub name or an Ollama name) to its opened files."""

import contextlib
import os
import re
from collections.abc import Callable
from pathlib import Path

from visum.checkpoint.catalogue import did_you_mean, long_name
from visum.checkpoint.folder import ADAPTER_CONFIG, CONFIG, Checkpoint
from visum.checkpoint.gguf_file import gguf_files, is_gguf
from visum.checkpoint.hub import Check, GgufPaths, HubModel
from visum.checkpoint.hub_cache import cached_snapshot
from visum.checkpoint.mapped_file import UnmappableError
from visum.checkpoint.ollama import open_ollama
from visum.checkpoint.pairing import GgufPair, find_text_model, open_pair, pair_with
from visum.errors import ModelError

__all__ = ["GgufPair", "open_model"]

_FILE_SUFFIXES = (".gguf", ".safetensors", ".json", ".bin", ".pt", ".pth")
_CHECKPOINT_SUFFIXES = (".safetensors", ".json")
_REPO = r"\w[\w.-]*/\w[\w.-]*"
_HUB_NAME = re.compile(rf"({_REPO})(?::([\w.-]+))?(?:@(\w[\w.+-]*(?:/\w[\w.+-]*)*)(?(2)|(?::([\w.-]+))?))?", re.ASCII)
_HUB_ADDRESS = re.compile(rf"(?:https?://)?(?:www\.)?(?:huggingface|hf)\.co/({_REPO}(?::[\w.-]+)?)", re.ASCII)
_OLLAMA_NAME = re.compile(r"\w[\w.-]+:[\w.-]+")  # one letter would be a drive


def open_model(
    model: str | os.PathLike[str],
    mmproj: str | os.PathLike[str] | None = None,
    *,
    progress: bool = False,
    refresh: bool = False,
    check: Check | None = None,
    weights: bool = True,
) -> Checkpoint | GgufPair:
    """Open a path, a catalogue's name, `[hf:]user/repo[:quant][@revision]` or `ollama:name[:tag]`.

    With `refresh`, the hub is asked for a newer commit than the cached one. Before any weights are downloaded, `check`
    gets the model with zeros in their place, and may raise. So it does if a file is too large to map. Without
    `weights`, that preview is the result, and none are downloaded.
    """
    typed, model = model, long_name(model)
    found: Checkpoint | GgufPaths | GgufPair
    try:
        projector = None if mmproj is None else _existing(mmproj)
        if not isinstance(model, str) or Path(model).exists():
            found = _local(_existing(model))
        elif model.startswith("ollama:"):
            return open_ollama(model.removeprefix("ollama:"), projector)
        elif wanted := _hub_model(model, projector):
            found = _from_hub(str(typed), wanted, progress, refresh, check, weights)
        else:
            found = _local(_existing(model, did_you_mean))
        if isinstance(found, GgufPair):
            return found
        if not isinstance(found, Checkpoint):
            return open_pair(found[0], projector or found[1])
    except UnmappableError as error:
        if check and is_gguf(error.path):
            _check_unmapped(error.path, projector, check)
        raise
    except OSError as error:
        raise ModelError(
            f"{error.filename or model}: cannot be read ({error.strerror}). Check the path and its permissions."
        ) from error
    if projector is not None:
        raise ModelError(f"{model}: this is a checkpoint, which holds its own projector. Leave out --mmproj.")
    return found


def hub_model(model: object) -> HubModel | None:
    """What an opened model's name stood for on the hub."""
    model = long_name(model) if isinstance(model, str) else model
    local = not isinstance(model, str) or Path(model).expanduser().exists() or model.startswith("ollama:")
    return None if local else _hub_model(str(model), None)


def _check_unmapped(path: Path, projector: Path | None, check: Check) -> None:
    from visum.checkpoint.preview import Folder, GgufPreview

    preview = None
    with contextlib.suppress(ModelError, OSError):
        preview = pair_with(GgufPreview(Folder(path.parent), path.name), projector)
    if preview:
        check(preview)


def _hub_model(model: str, projector: Path | None) -> HubModel | None:
    """None for a name that can only be a path."""
    explicit, name = model.startswith("hf:"), model.removeprefix("hf:")
    match = _HUB_NAME.fullmatch(name)
    if address := _HUB_ADDRESS.match(name):
        raise ModelError(f"{name}: this is a web address. Give the repository's name: {address[1]}")
    if not explicit and _OLLAMA_NAME.fullmatch(model):
        remedy = f"For a model that Ollama has pulled, write ollama:{model}"
        raise ModelError(f"{model}: no such file or folder.{did_you_mean(model)} {remedy}")
    if explicit and not match:
        raise ModelError(f"{name}: not a hub name. Write USER/REPO[:QUANT][@REVISION].")
    if not match or (not explicit and model.lower().endswith(_FILE_SUFFIXES)):
        return None
    quant = match[2] or match[4]
    return HubModel(match[1], match[3] or "main", quant, bool(explicit or quant or projector), projector)


def _from_hub(
    name: str, model: HubModel, progress: bool, refresh: bool, check: Check | None, weights: bool
) -> Checkpoint | GgufPaths | GgufPair:
    if not refresh and (cached := model.cached()):
        return cached
    folder = Path(model.repo).parent
    if name.startswith(model.repo) and folder.is_dir() and not cached_snapshot(model.repo, model.revision):
        raise ModelError(
            f"{name}: no such file or folder in {folder.absolute()}. Check the path; "
            "to download a hub repository of this name, run from another folder."
        )
    return model.download(progress, check, refresh, weights)


def _existing(name: str | os.PathLike[str], advice: Callable[[str], str] = lambda name: "") -> Path:
    if not isinstance(name, str | os.PathLike):
        raise ModelError(f"a model's file cannot be of type {type(name).__name__}. Give its path or its name.")
    path = Path(os.path.expanduser(name))  # noqa: PTH111 (pathlib's raises for an unknown user)
    if not os.fspath(name) or not path.exists():
        raise ModelError(
            f"{os.fspath(name) or repr('')}: no such file or folder. Check the path.{advice(os.fspath(name))}"
        )
    return path


def _local(path: Path) -> Checkpoint | GgufPaths:
    if path.is_dir():
        if not _holds_checkpoint(path):
            return find_text_model(path), None
        return _checkpoint(path)
    if is_gguf(path) or path.suffix.lower() not in _CHECKPOINT_SUFFIXES:
        return path, None
    checkpoint = _checkpoint(path.parent)
    if path.suffix.lower() == ".safetensors" and path.name not in checkpoint.weight_files():
        raise ModelError(
            f"{path}: not one of this checkpoint's weight files ({', '.join(checkpoint.weight_files())}). "
            "Name the folder, or rename the file."
        )
    return checkpoint


def _holds_checkpoint(folder: Path) -> bool:
    """GGUF repositories often carry a config.json too."""
    signs = [any((folder / name).is_file() for name in (CONFIG, ADAPTER_CONFIG)), any(folder.glob("*.safetensors"))]
    return all(signs) or (any(signs) and not gguf_files(folder))


def _checkpoint(folder: Path) -> Checkpoint:
    parts = folder.resolve().parts
    in_hub_cache = len(parts) > 3 and parts[-2] == "snapshots" and parts[-3].startswith("models--")
    return Checkpoint(folder, parts[-3].split("--")[-1] if in_hub_cache else parts[-1])
