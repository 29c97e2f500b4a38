"""What a model's files hold and what would run them, found without reading a weight."""

import os
from collections import Counter
from collections.abc import Mapping
from dataclasses import fields
from typing import Any

from visum.api.sources import open_model
from visum.backends import Backends
from visum.checkpoint.folder import Checkpoint
from visum.families.base import Family
from visum.families.registry import open_family
from visum.ops.backend import Precision
from visum.ops.state import StateShape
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
    source = open_model(model, mmproj, progress=progress)
    family = open_family(source)
    programs = family.record()
    _ = family.template  # a missing one is a correction
    stages = {"encode": programs.encoder, "positions": programs.positions, "decode": programs.decoder}
    backend = {stage: backends.choose(program).name for stage, program in stages.items() if program}

    used = programs.weights.used
    vision = {name: tensor for name, tensor in used.items() if name.startswith(("v.", "mm."))}
    text = {name: tensor for name, tensor in used.items() if name not in vision}
    state = StateShape.of(programs.decoder)
    value_bytes = 4 if precision == "exact" or backend["decode"] == "numpy" else 2
    checkpoint = isinstance(source, Checkpoint)
    files = [source.folder] if isinstance(source, Checkpoint) else [source.text.path, source.mmproj.path]
    return {
        "family": family.name,
        "format": "checkpoint" if checkpoint else "gguf",
        "files": list(map(str, files)),
        "licence": family.licence[1] if family.licence else None,
        "tower": _settings(family.tower),
        "projector": _settings(family.projector),
        "decoder": _settings(family.decoder) | {"vocabulary": used["token_embd.weight"].shape[0]},
        "preprocessing": {"method": type(family.preprocessing).__name__} | _settings(family.preprocessing),
        "weight_types": {"vision": _bytes_by_type(vision), "text": _bytes_by_type(text)},
        "memory": {
            "weight_bytes": sum(tensor.nbytes for tensor in used.values()),
            "cache_bytes_per_token": 2 * state.attention_layers * state.kv_heads * state.head_size * value_bytes,
        },
        "backend": backend,
        "assumed": _assumed(family),
        "corrected": family.corrections,
        "unrecorded": [] if checkpoint else list(family.unrecorded),
    }


def _settings(config: Any) -> dict[str, Any]:
    values = {field.name: getattr(config, field.name) for field in fields(config) if field.repr}
    return {name: sorted(value) if isinstance(value, frozenset) else value for name, value in values.items()}


def _bytes_by_type(tensors: Mapping[str, Tensor]) -> dict[str, int]:
    sizes: Counter[str] = Counter()
    for tensor in tensors.values():
        sizes[tensor.type.name] += tensor.nbytes
    return dict(sizes.most_common())


def _assumed(family: Family) -> dict[str, Any]:
    source = family.source
    if isinstance(source, Checkpoint):
        read = [source.settings(name) for name in _CHECKPOINT_SETTINGS]
    else:
        read = [source.text.metadata, source.mmproj.metadata]
    return {key: value for settings in read for key, value in settings.assumed.items()}
