"""Models in Ollama's store, read-only. A manifest lists layers, which are kept as blobs/sha256-HEX."""

import contextlib
import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from visum.checkpoint.gguf_file import GgufFile
from visum.checkpoint.ollama_preset import Preset, read_preset
from visum.checkpoint.pairing import GgufPair, holds_tower, pair_with
from visum.checkpoint.settings import Settings
from visum.errors import ModelError

_LINUX_SERVICE_STORE = Path("/usr/share/ollama/.ollama/models")
_LAYOUTS = ("manifests-v2", "manifests")  # each holds HOST/NAMESPACE/MODEL/TAG; Ollama looks in this order
_NAME = re.compile(r"(?:(?:(\w[\w.:-]*)/)?(\w[\w-]*)/)?(\w[\w.-]*)(?::(\w[\w.-]*))?", re.ASCII)
_DEFAULT_PARTS = ("ollama.com", "library", "", "latest")
_OLDER_HOSTS = {"registry.ollama.ai": "ollama.com"}
_DIGEST = re.compile(r"sha256[:-]([0-9a-fA-F]{64})")
_MEDIA_TYPE = "application/vnd.ollama.image."
_RUNNERS = ("llamacpp", "ggml")  # those whose files are GGUF; the first has llama.cpp's keys and tensor names
# Ollama's own builds whose Go template spells the maker's chat format. Later ones name a renderer instead.
_MAKERS_FORMAT = ("gemma3", "qwen2.5vl", "mistral-small3.1", "mistral-small3.2", "ministral-3")


@dataclass(frozen=True, kw_only=True)
class OllamaPair(GgufPair):
    preset: Preset


def open_ollama(name: str, projector: Path | None) -> OllamaPair:
    """Open `[[host/]namespace/]model[:tag]`, with its own projector unless one is given."""
    store, path = _find_manifest(name)
    manifest = _Manifest(name, store, path)
    digests = manifest.layers()
    if "adapter" in digests:
        raise ModelError(f"ollama:{name}: LoRA adapters are unsupported. Use a model with the adapter merged in.")
    if "model" not in digests:
        raise ModelError(
            f"ollama:{name}: the manifest has no GGUF model layer. Use a GGUF pair from the hub, with -hf."
        )

    def blob(kind: str) -> Path:
        return manifest.blob(kind, digests[kind])

    text = GgufFile(blob("model"))
    projector = projector or (blob("projector") if "projector" in digests else None)
    if not (projector or holds_tower(text)):
        raise ModelError(
            f"ollama:{name}: the manifest has no projector layer and the model's file has no tower, so this is a "
            "text-only model. Pull a tag that takes pictures."
        )
    pair = pair_with(text, projector)
    if not holds_tower(text) and text.architecture.startswith("qwen3"):
        from visum.checkpoint.ollama_layouts import tidy_pair

        pair = GgufPair(*tidy_pair(pair.text, pair.mmproj))
    host, namespace, model, _ = _canonical(*path.parts[-4:])
    official = (host, namespace) == _DEFAULT_PARTS[:2] and model in _MAKERS_FORMAT and holds_tower(text)
    layers = digests.keys() - {"template"} if official or manifest.has_renderer(digests) else digests.keys()
    system, params = (blob(kind) if kind in digests else None for kind in ("system", "params"))
    return OllamaPair(**vars(pair), preset=read_preset(system, params, layers))


def stored_names() -> list[str]:
    """As `ollama list` shows them, whether or not they take pictures."""
    names = set()
    for store in _stores():
        with contextlib.suppress(OSError):  # the service's store may be closed to this user
            for path in _manifests(store):
                name = "{}/{}/{}:{}".format(*_canonical(*path.parts[-4:]))
                names.add(re.sub(r"^ollama\.com/(library/)?", "", name))
    return sorted(names)


@dataclass(frozen=True)
class _Manifest:
    name: str
    store: Path
    path: Path

    def layers(self) -> dict[str, Any]:
        """The digest of each kind of layer."""
        manifest = Settings.from_json(self.path).values
        if manifest.get("manifests"):
            manifest = self._choose(self._objects(manifest, "manifests"))
        layers = self._objects(manifest, "layers")
        digests = {str(layer.get("mediaType")).removeprefix(_MEDIA_TYPE): layer.get("digest") for layer in layers}
        config = manifest.get("config")
        return digests | ({"config": config.get("digest")} if isinstance(config, dict) else {})

    def has_renderer(self, digests: dict[str, Any]) -> bool:
        """A renderer is the maker's chat format, built into Ollama. The template is then a placeholder."""
        with contextlib.suppress(ModelError):  # nothing else needs the config
            return bool(Settings.from_json(self.blob("config", digests.get("config"))).values.get("renderer"))
        return False

    def blob(self, kind: str, digest: Any) -> Path:
        file = self._file(kind, digest)
        if not file.is_file():
            raise ModelError(f"{file}: the {kind} blob is missing. Run `ollama pull {self.name}` again.")
        return file

    def _choose(self, children: list[dict[str, Any]]) -> dict[str, Any]:
        """A manifest list has one manifest for each runner, and a pull fetches only what its machine runs."""
        for child in (child for runner in _RUNNERS for child in children if _runner(child) == runner):
            if not child.get("layers"):
                if not (file := self._file("manifest", child.get("digest"))).is_file():
                    continue
                child = dict(Settings.from_json(file).values)
            weights = [one for one in self._objects(child, "layers") if one.get("mediaType") == f"{_MEDIA_TYPE}model"]
            if all(self._file("model", layer.get("digest")).is_file() for layer in weights):
                return child
        raise ModelError(
            f"ollama:{self.name}: the tag has builds for {', '.join(map(_runner, children))}, and the store holds "
            "none that is GGUF. Pull a tag with a llamacpp build alone, or use a GGUF pair from the hub, with -hf."
        )

    def _objects(self, manifest: Any, key: str) -> list[dict[str, Any]]:
        found = manifest.get(key)
        if not isinstance(found, list) or not all(isinstance(entry, dict) for entry in found):
            raise ModelError(f"{self.path}: the manifest has no list of {key}. Run `ollama pull {self.name}` again.")
        return found

    def _file(self, kind: str, digest: Any) -> Path:
        if not (match := _DIGEST.fullmatch(str(digest))):
            raise ModelError(
                f"{self.path}: the {kind} layer's digest is not valid. Run `ollama pull {self.name}` again."
            )
        return self.store / "blobs" / f"sha256-{match[1]}"


def _runner(child: dict[str, Any]) -> str:
    return str(child.get("runner")).strip().lower()


def _find_manifest(name: str) -> tuple[Path, Path]:
    match = _NAME.fullmatch(name)
    if not match:
        raise ModelError(f"ollama:{name}: not a model name. Write ollama:NAME[:TAG], as `ollama list` shows it.")
    wanted = _canonical(*(part or default for part, default in zip(match.groups(), _DEFAULT_PARTS, strict=True)))
    stores, tags = _stores(), set()
    for store in stores:
        for path in _manifests(store):
            parts = _canonical(*path.parts[-4:])
            if parts == wanted:
                return store, path
            if parts[:3] == wanted[:3]:
                tags.add(path.name)
    found = f" (it has the tags {', '.join(sorted(tags))})" if tags else ""
    raise ModelError(
        f"ollama:{name}: no such model in {' or '.join(map(str, stores))}{found}. "
        f"Run `ollama pull {name}`, or set OLLAMA_MODELS to a store that you may read."
    )


def _stores() -> list[Path]:
    chosen = os.environ.get("OLLAMA_MODELS")
    return [Path(chosen).expanduser()] if chosen else [Path.home() / ".ollama" / "models", _LINUX_SERVICE_STORE]


def _manifests(store: Path) -> list[Path]:
    return [path for layout in _LAYOUTS for path in sorted(store.glob(f"{layout}/*/*/*/*"))]


def _canonical(host: str, *rest: str) -> tuple[str, ...]:
    """Ollama's names ignore letter case."""
    return _OLDER_HOSTS.get(host.lower(), host.lower()), *(part.lower() for part in rest)
