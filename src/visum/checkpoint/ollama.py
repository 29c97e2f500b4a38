"""Models in Ollama's store, read-only: manifests/HOST/NAMESPACE/MODEL/TAG lists layers kept as blobs/sha256-HEX."""

import os
import re
from pathlib import Path

from visum.checkpoint.settings import Settings
from visum.errors import ModelError

_LINUX_SERVICE_STORE = Path("/usr/share/ollama/.ollama/models")
_NAME = re.compile(r"(?:(?:(\w[\w.:-]*)/)?(\w[\w-]*)/)?(\w[\w.-]*)(?::(\w[\w.-]*))?", re.ASCII)
_DEFAULT_PARTS = ("registry.ollama.ai", "library", "", "latest")
_DIGEST = re.compile(r"sha256[:-]([0-9a-fA-F]{64})")
_MEDIA_TYPE = "application/vnd.ollama.image."


def find_blobs(name: str, *, need_projector: bool) -> tuple[Path, Path | None]:
    """The text model and the projector of `[[host/]namespace/]model[:tag]`."""
    store, path = _find_manifest(name)
    layers = Settings.from_json(path).values.get("layers")
    if not isinstance(layers, list) or not all(isinstance(layer, dict) for layer in layers):
        raise ModelError(f"{path}: the manifest has no list of layers. Run `ollama pull {name}` again.")
    digests = {str(layer.get("mediaType")).removeprefix(_MEDIA_TYPE): layer.get("digest") for layer in layers}
    if "adapter" in digests:
        raise ModelError(f"ollama:{name}: LoRA adapters are unsupported. Use a model with the adapter merged in.")
    if "model" not in digests or (need_projector and "projector" not in digests):
        raise ModelError(
            f"ollama:{name}: the manifest has no {'projector' if 'model' in digests else 'GGUF model'} layer, so this "
            "is a text-only model or one in Ollama's own format. Use a GGUF pair from the hub, with -hf."
        )

    def blob(kind: str) -> Path:
        match = _DIGEST.fullmatch(str(digests[kind]))
        if not match:
            raise ModelError(f"{path}: the {kind} layer's digest is not valid. Run `ollama pull {name}` again.")
        file = store / "blobs" / f"sha256-{match[1]}"
        if not file.is_file():
            raise ModelError(f"{file}: the {kind} blob is missing. Run `ollama pull {name}` again.")
        return file

    return blob("model"), blob("projector") if need_projector else None


def _find_manifest(name: str) -> tuple[Path, Path]:
    match = _NAME.fullmatch(name)
    if not match:
        raise ModelError(f"ollama:{name}: not a model name. Write ollama:NAME[:TAG], as `ollama list` shows it.")
    wanted = tuple((part or default).lower() for part, default in zip(match.groups(), _DEFAULT_PARTS, strict=True))
    chosen = os.environ.get("OLLAMA_MODELS")
    stores = [Path(chosen).expanduser()] if chosen else [Path.home() / ".ollama" / "models", _LINUX_SERVICE_STORE]
    tags = []
    for store in stores:
        for path in sorted(store.glob("manifests/*/*/*/*")):
            parts = tuple(part.lower() for part in path.parts[-4:])  # Ollama's names ignore letter case
            if parts == wanted:
                return store, path
            if parts[:3] == wanted[:3]:
                tags.append(path.name)
    found = f" (it has the tags {', '.join(tags)})" if tags else ""
    raise ModelError(
        f"ollama:{name}: no such model in {' or '.join(map(str, stores))}{found}. "
        f"Run `ollama pull {name}`, or set OLLAMA_MODELS to a store that you may read."
    )
