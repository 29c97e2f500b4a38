"""From what a user calls a model (a path, a hub name or an Ollama name) to its opened files."""

import os
import re
from pathlib import Path

from visum.checkpoint.folder import ADAPTER_CONFIG, CONFIG, Checkpoint
from visum.checkpoint.gguf_file import gguf_files, is_gguf
from visum.checkpoint.hub import HUB_NAME, GgufPaths, HubModel
from visum.checkpoint.ollama import find_blobs
from visum.checkpoint.pairing import GgufPair, find_text_model, open_pair
from visum.errors import ModelError

__all__ = ["GgufPair", "open_model"]

_FILE_SUFFIXES = (".gguf", ".safetensors", ".json", ".bin", ".pt", ".pth")
_CHECKPOINT_SUFFIXES = (".safetensors", ".json")
_HUB_ADDRESS = re.compile(rf"(?:https?://)?(?:www\.)?(?:huggingface|hf)\.co/({HUB_NAME.pattern})", re.ASCII)
_OLLAMA_NAME = re.compile(r"\w[\w.-]+:[\w.-]+")  # one letter would be a drive


def open_model(
    model: str | os.PathLike[str], mmproj: str | os.PathLike[str] | None = None, *, progress: bool = False
) -> Checkpoint | GgufPair:
    """Open a checkpoint or a GGUF pair: a path, `user/repo`, `hf:user/repo[:quant]` or `ollama:name[:tag]`."""
    try:
        projector = None if mmproj is None else _existing(mmproj)
        found = _locate(model, projector is None, progress)
        if not isinstance(found, Checkpoint):
            return open_pair(found[0], projector or found[1])
    except OSError as error:
        raise ModelError(
            f"{error.filename or model}: cannot be read ({error.strerror}). Check the path and its permissions."
        ) from error
    if projector is not None:
        raise ModelError(f"{model}: this is a checkpoint, which holds its own projector. Leave out --mmproj.")
    return found


def _locate(model: str | os.PathLike[str], need_projector: bool, progress: bool) -> Checkpoint | GgufPaths:
    if not isinstance(model, str) or Path(model).exists():
        return _local(_existing(model))
    if model.startswith("ollama:"):
        return find_blobs(model.removeprefix("ollama:"), need_projector=need_projector)
    explicit = model.startswith("hf:")
    match = HUB_NAME.fullmatch(model.removeprefix("hf:"))
    if address := _HUB_ADDRESS.match(model.removeprefix("hf:")):
        raise ModelError(f"{address.string}: this is a web address. Give the repository's name: {address[1]}")
    if not explicit and _OLLAMA_NAME.fullmatch(model):
        raise ModelError(f"{model}: no such file or folder. For a model that Ollama has pulled, write ollama:{model}")
    if explicit and not match:
        raise ModelError(f"{model.removeprefix('hf:')}: not a hub name. Write USER/REPO or USER/REPO:QUANT.")
    if not match or (not explicit and model.lower().endswith(_FILE_SUFFIXES)):
        return _local(_existing(model))
    repo, quant = match.groups()
    wanted = HubModel(repo, quant, explicit or quant is not None or not need_projector, need_projector)
    if cached := wanted.cached():
        return cached
    if not explicit and Path(repo).parent.is_dir():
        raise ModelError(
            f"{model}: no such file or folder in {Path(repo).parent.absolute()}. Check the path; "
            "to download a hub repository of this name, run from another folder."
        )
    return wanted.download(progress)


def _existing(name: str | os.PathLike[str]) -> Path:
    if not isinstance(name, str | os.PathLike):
        raise ModelError(f"a model's file cannot be of type {type(name).__name__}. Give its path or its name.")
    path = Path(os.path.expanduser(name))  # noqa: PTH111 (pathlib's raises for an unknown user)
    if not os.fspath(name) or not path.exists():
        raise ModelError(f"{os.fspath(name) or repr('')}: no such file or folder. Check the path.")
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
