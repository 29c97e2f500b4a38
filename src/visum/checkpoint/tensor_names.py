"""From a checkpoint's tensor names to GGUF's, which visum uses throughout."""

import re
from collections.abc import Mapping

from visum.ops.tensor import Tensor

# Versions of transformers nest the same modules under different runs of these.
_WRAPPERS = re.compile(r"(?:(?:model|language_model|text_model|vision_tower|vision_model|vision_encoder|visual)\.)*")
_NUMBER = re.compile(r"(?:(?<=layers\.)|(?<=blocks\.)|(?<=_list\.))\d+")
_EXPERT = re.compile(r"(?<=experts\.)\d+")


def layer_names(checkpoint_prefix: str, gguf_prefix: str, names: Mapping[str, str]) -> dict[str, str]:
    return {f"{checkpoint_prefix}.N.{name}": f"{gguf_prefix}.N.{gguf}" for name, gguf in names.items()}


def without_wrappers(name: str) -> str:
    return _WRAPPERS.sub("", name, count=1)


def rename(tensors: Mapping[str, Tensor], names: Mapping[str, str]) -> dict[str, Tensor]:
    """`names` maps modules, with N for a layer's number and E for an expert's. Any other tensor keeps its name."""
    renamed = {}
    for name, tensor in tensors.items():
        bare = without_wrappers(name)
        module, kind = bare.rsplit(".", 1) if bare.endswith((".weight", ".bias")) else (bare, None)
        number = _NUMBER.search(module)
        expert = _EXPERT.search(module)
        target = names.get(_EXPERT.sub("E", _NUMBER.sub("N", module)))
        if target and expert:
            target = target.replace("E", expert[0])
        if target:
            target = (target.replace("N", number[0]) if number else target) + (f".{kind}" if kind else "")
        renamed[target if target and target not in renamed else name] = tensor
    return renamed
