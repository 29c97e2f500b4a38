"""What decides a job's answers. Results files record it, so what it gives for a released job must not change."""

from collections.abc import Mapping
from typing import Any

from visum.adapters.sources import open_adapters
from visum.backends import open_backends
from visum.batch.job import PageJob
from visum.checkpoint.fingerprint import digest_of
from visum.checkpoint.folder import Checkpoint
from visum.checkpoint.ollama import OllamaPair
from visum.checkpoint.ollama_preset import Preset
from visum.checkpoint.sources import GgufPair
from visum.engine.options import SPEED_OPTIONS
from visum.quantising.mixes import mix_name

_CHECKPOINT_FILES = (
    "added_tokens.json",
    "chat_template.jinja",
    "chat_template.json",
    "config.json",
    "generation_config.json",
    "merges.txt",
    "preprocessor_config.json",
    "processor_config.json",
    "special_tokens_map.json",
    "tiktoken.model",
    "tokenizer.json",
    "tokenizer_config.json",
    "vocab.json",
)


def job_settings(job: PageJob, source: Checkpoint | GgufPair, load: Mapping[str, Any]) -> dict[str, Any]:
    """`load` holds the arguments of `visum.load`. What is not set is left out, so that later releases can add to it."""
    settings = {
        "model": fingerprint(source),
        "lora": adapter_digests(load),
        "quantize": load.get("quantize") and mix_name(load["quantize"]),
        "precision": load["precision"],
        "kv_cache": load.get("kv_cache"),
        "context": load.get("context"),
        "chat_template": load.get("chat_template"),
        "backend": _backend(load) if load["precision"] == "fast" else None,
        "modelfile": _modelfile(source.preset) if isinstance(source, OllamaPair) else None,
        **job.settings(),
        **dict.fromkeys(SPEED_OPTIONS),
    }
    return {name: value for name, value in settings.items() if value is not None and value is not False}


def adapter_digests(load: Mapping[str, Any]) -> list[str] | None:
    return [adapter.identity() for adapter in open_adapters(load.get("lora"))] or None


def _modelfile(preset: Preset) -> dict[str, Any]:
    return {"system": preset.system, "context": preset.context, **dict(sorted(preset.generation.items()))}


def _backend(load: Mapping[str, Any]) -> str:
    """Each back end has a fast arithmetic of its own: integer products on the CPU, 16-bit floats on a GPU."""
    backend, device = load.get("backend", "auto"), load.get("device")
    if backend != "auto":
        return str(backend)
    if device is None:
        return open_backends(backend, "fast", 1, None, load.get("kv_cache")).chain[0].name.partition("/")[0]
    return "cpu" if device == "cpu" else "torch"  # unopened, since the device may be a cluster's


def fingerprint(source: Checkpoint | GgufPair) -> str:
    """A digest of the model's content, whatever its files are called. It reads at most 24 MiB of each."""
    settings = [source.folder / name for name in _CHECKPOINT_FILES] if isinstance(source, Checkpoint) else []
    return digest_of([*settings, *source.weight_paths()])
