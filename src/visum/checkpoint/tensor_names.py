"""From a checkpoint's tensor names to GGUF's, which visum uses throughout."""

import re
from collections.abc import Mapping

from visum.ops.tensor import Tensor

# Versions of transformers nest the same modules under different runs of these.
_WRAPPERS = re.compile(r"(?:(?:model|language_model|text_model|vision_tower|vision_model|visual)\.)*")
_NUMBER = re.compile(r"(?:(?<=layers\.)|(?<=blocks\.)|(?<=_list\.))\d+")


def layer_names(checkpoint_prefix: str, gguf_prefix: str, names: Mapping[str, str]) -> dict[str, str]:
    return {f"{checkpoint_prefix}.N.{name}": f"{gguf_prefix}.N.{gguf}" for name, gguf in names.items()}


def rename(tensors: Mapping[str, Tensor], names: Mapping[str, str]) -> dict[str, Tensor]:
    """`names` maps modules, with N for a layer's number. A tensor that it lacks keeps its name, to be reported."""
    renamed = {}
    for name, tensor in tensors.items():
        bare = _WRAPPERS.sub("", name, count=1)
        module, kind = bare.rsplit(".", 1) if bare.endswith((".weight", ".bias")) else (bare, None)
        number = _NUMBER.search(module)
        target = names.get(_NUMBER.sub("N", module))
        if target:
            target = (target.replace("N", number[0]) if number else target) + (f".{kind}" if kind else "")
        renamed[target if target and target not in renamed else name] = tensor
    return renamed
