"""What a model's files hold and what would run them, found without reading or downloading a weight."""

import math
import os
from collections import Counter
from collections.abc import Mapping
from dataclasses import fields, is_dataclass
from typing import Any

from visum.backends import Backends
from visum.checkpoint.folder import Checkpoint
from visum.checkpoint.gguf_file import part_names
from visum.checkpoint.preview import CheckpointPreview, GgufPreview
from visum.checkpoint.sources import GgufPair, open_model
from visum.families.base import Family
from visum.families.registry import open_family
from visum.ops.backend import Precision
from visum.ops.state import StateLayout
from visum.ops.tensor import Tensor

_CHECKPOINT_SETTINGS = ("config.json", "processor_config.json", "preprocessor_config.json")


def gather_facts(
    model: str | os.PathLike[str],
    mmproj: str | os.PathLike[str] | None,
    backends: Backends,
    precision: Precision,
    *,
    progress: bool = False,
) -> dict[str, Any]:
    """Plain data, ready for JSON. docs/models.md describes the keys."""
    source = open_model(model, mmproj, progress=progress, weights=False)
    family = open_family(source)
    recording = family.record()
    _ = family.template  # a missing one is a correction
    backend = {stage: backends.choose(program).name for stage, program in recording.stages.items()}

    used = recording.weights.used
    vision = {name: tensor for name, tensor in used.items() if name.startswith(("v.", "mm."))}
    text = {name: tensor for name, tensor in used.items() if name not in vision}
    state = StateLayout.of(recording.decoder.program)
    value_bytes = 4 if precision == "exact" or backend["decode"] == "numpy" else 2
    checkpoint = isinstance(source, Checkpoint)
    files = [source.folder] if isinstance(source, Checkpoint) else [source.text.path, source.mmproj.path]
    return {
        "family": family.name,
        "format": "checkpoint" if checkpoint else "gguf",
        "files": list(map(str, files)),
        "download_bytes": _download_bytes(source),
        "takes_video": family.takes_video,
        "licence": family.licence[1] if family.licence else None,
        "tower": _settings(family.tower),
        "projector": _settings(family.projector),
        "decoder": {"architecture": family.decoder.architecture}
        | _settings(family.decoder)
        | {"vocabulary": used["token_embd.weight"].shape[0]},
        "preprocessing": {"method": type(family.preprocessing).__name__} | _settings(family.preprocessing),
        "weight_types": {"vision": _bytes_by_type(vision), "text": _bytes_by_type(text)},
        "widened": _widened(used),
        "memory": {
            "weight_bytes": sum(tensor.nbytes for tensor in used.values()),
            "cache_bytes_per_token": state.values_per_token() * value_bytes,
        },
        "backend": backend,
        "assumed": _assumed(family),
        "corrected": family.files.corrections,
        "unknown": family.unknown_keys,
        "unrecorded": [] if checkpoint else list(family.unrecorded),
    }


def _download_bytes(source: Checkpoint | GgufPair) -> int:
    """Of the weights that were read from their headers on the hub."""
    if isinstance(source, CheckpointPreview):
        return sum(source.store.files[name] for name in source.weight_files())
    files = [] if isinstance(source, Checkpoint) else [source.text, source.mmproj]
    remote = [(f.store, f.path.relative_to(f.store.repo).as_posix()) for f in files if isinstance(f, GgufPreview)]
    return sum(store.files[part] for store, name in remote for part in part_names(name))


def _settings(config: Any, prefix: str = "") -> dict[str, Any]:
    """Settings within settings, such as the rope's, are named after both."""
    settings: dict[str, Any] = {}
    for name, value in ((field.name, getattr(config, field.name)) for field in fields(config) if field.repr):
        if is_dataclass(value):
            settings |= _settings(value, f"{prefix}{name}_")
        else:
            settings[prefix + name] = sorted(value) if isinstance(value, frozenset) else value
    return settings


def _bytes_by_type(tensors: Mapping[str, Tensor]) -> dict[str, int]:
    sizes: Counter[str] = Counter()
    for tensor in tensors.values():
        sizes[tensor.type.name] += tensor.nbytes
    return dict(sizes.most_common())


def _widened(tensors: Mapping[str, Tensor]) -> dict[str, dict[str, Any]]:
    """For each type that is run as another: that type, and the bytes before and after."""
    widened: dict[str, dict[str, Any]] = {}
    for tensor in tensors.values():
        if stored := tensor.type.widened_from:
            entry = widened.setdefault(stored.name, {"to": tensor.type.name, "file_bytes": 0, "bytes": 0})
            entry["file_bytes"] += stored.size(math.prod(tensor.shape))
            entry["bytes"] += tensor.nbytes
    return widened


def _assumed(family: Family) -> dict[str, Any]:
    source = family.source
    if isinstance(source, Checkpoint):
        read = [source.settings(name) for name in _CHECKPOINT_SETTINGS]
    else:
        read = [source.text.metadata, source.mmproj.metadata]
    return {key: value for settings in read for key, value in settings.assumed.items()}
