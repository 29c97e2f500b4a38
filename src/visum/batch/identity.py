"""What decides a job's answers. Results files record it, so what it gives for a released job must not change."""

import hashlib
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from visum.backends import open_backends
from visum.backends.gpu_probe import gpu_likely
from visum.batch.job import PageJob
from visum.checkpoint.folder import Checkpoint
from visum.checkpoint.gguf_file import part_names
from visum.checkpoint.ollama import OllamaPair
from visum.checkpoint.ollama_preset import Preset
from visum.checkpoint.sources import GgufPair
from visum.errors import ModelError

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
    "tokenizer.json",
    "tokenizer_config.json",
    "vocab.json",
)
_HEAD_BYTES = 16 << 20  # covers a GGUF file's settings and vocabulary
_SAMPLES, _SAMPLE_BYTES = 2048, 4096


def job_settings(job: PageJob, source: Checkpoint | GgufPair, load: Mapping[str, Any]) -> dict[str, Any]:
    """`load` holds the arguments of `visum.load`. What is not set is left out, so that later releases can add to it."""
    settings = {
        "model": fingerprint(source),
        "precision": load["precision"],
        "context": load.get("context"),
        "chat_template": load.get("chat_template"),
        "backend": _backend(load) if load["precision"] == "fast" else None,
        "modelfile": _modelfile(source.preset) if isinstance(source, OllamaPair) else None,
        **job.settings(),
        "cache_prompt": None,  # it never changes an answer
    }
    return {name: value for name, value in settings.items() if value is not None and value is not False}


def _modelfile(preset: Preset) -> dict[str, Any]:
    return {"system": preset.system, "context": preset.context, **dict(sorted(preset.generation.items()))}


def _backend(load: Mapping[str, Any]) -> str:
    """Each back end has a fast arithmetic of its own: integer products on the CPU, 16-bit floats on a GPU."""
    backend, device = load.get("backend", "auto"), load.get("device")
    if backend != "auto":
        return str(backend)
    if device is None and gpu_likely():
        return open_backends(backend, "fast", 1, None).chain[0].name.partition("/")[0]
    return "cpu" if device in (None, "cpu") else "torch"


def fingerprint(source: Checkpoint | GgufPair) -> str:
    """A digest of the model's content, whatever its files are called. It reads at most 24 MiB of each."""
    if isinstance(source, Checkpoint):
        paths = [source.folder / name for name in (*_CHECKPOINT_FILES, *source.weight_files())]
    else:
        paths = [path for file in (source.text, source.mmproj) for path in _parts(file.path)]
    try:
        return hashlib.sha256(b"".join(_sample(path) for path in paths if path.is_file())).hexdigest()
    except OSError as error:
        raise ModelError(f"{error.filename}: cannot be read ({error.strerror}). Check its permissions.") from error


def _parts(path: Path) -> list[Path]:
    return [path.with_name(name) for name in part_names(path.name)]


def _sample(path: Path) -> bytes:
    """The digest of a file's size, its head, and evenly spread samples of the rest, the last of which ends the file."""
    with path.open("rb") as file:
        size = os.fstat(file.fileno()).st_size
        digest = hashlib.sha256(size.to_bytes(8, "little"))
        while file.tell() < _HEAD_BYTES and (chunk := file.read(1 << 20)):
            digest.update(chunk)
        if size > _HEAD_BYTES:
            for sample in range(1, _SAMPLES + 1):
                file.seek(_HEAD_BYTES + (size - _HEAD_BYTES) * sample // _SAMPLES - _SAMPLE_BYTES)
                digest.update(file.read(_SAMPLE_BYTES))
    return digest.digest()
