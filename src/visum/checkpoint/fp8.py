"""FP8 checkpoints. As in transformers on a CPU, weights are multiplied by their scales and inputs are not rounded."""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from visum.checkpoint.settings import Settings
from visum.checkpoint.widening import F8_E4M3
from visum.errors import ModelError
from visum.ops.tensor import Bytes, Ints, Tensor
from visum.ops.weight_types import F32, WeightType

E8M0 = WeightType("F8_E8M0", -1, 1, 1, lambda b: np.exp2(b - np.float32(127)))  # scales that are powers of two
USE_ANOTHER = (
    "Use a GGUF file of the model (-hf USER/REPO-GGUF:Q4_K_M), or its original checkpoint, which --quantize q4_k_m "
    "or `visum convert --outtype q4_k_m` makes as small."
)
_METHODS = {"awq": "AWQ", "gptq": "GPTQ"}
_SCALE_SUFFIXES = ("_scale_inv", "_scale")
_INPUT_SCALES = ("activation_scale", "input_scale")


def quantisation_of(config: Settings) -> Mapping[str, Any] | None:
    """The FP8 settings, if there are any. Every other method is refused."""
    homes = [config, *([config.section("text_config")] if isinstance(config.values.get("text_config"), dict) else [])]
    found = [value for home in homes if (value := home.raw("quantization_config")) is not None]
    if not found:
        return None
    settings = found[0] if isinstance(found[0], dict) else {}
    old_style = "bitsandbytes" if settings.get("load_in_4bit") or settings.get("load_in_8bit") else "an unnamed method"
    method = str(settings.get("quant_method", old_style))[:80]
    if method.lower() != "fp8":
        raise ModelError(
            f"{config.origin}: quantization_config ({method}) is unsupported: visum does not read weights that were "
            f"quantised with {_METHODS.get(method.lower(), method)}. {USE_ANOTHER}"
        )
    return settings


def apply_scales(tensors: Mapping[str, Tensor], settings: Mapping[str, Any] | None, origin: str) -> dict[str, Tensor]:
    """Each FP8 weight and its scales become one float32 tensor, computed when it is read."""
    result = {name: t for name, t in tensors.items() if settings is None or not name.endswith(_INPUT_SCALES)}
    for name, weight in tensors.items():
        if weight.type != F8_E4M3:
            continue
        scales = next((result.pop(name + suffix) for suffix in _SCALE_SUFFIXES if name + suffix in result), None)
        if scales is None or len(weight.shape) not in (2, 3):
            raise ModelError(f"{origin}: {name} is FP8, and is not a matrix with {name}_scale_inv. {USE_ANOTHER}")
        result[name] = _scaled(weight, scales, (settings or {}).get("weight_block_size"), f"{origin}: {name}")
    if stray := [name for name, tensor in result.items() if tensor.type == E8M0]:
        raise ModelError(f"{origin}: {stray[0]} scales no FP8 weight. {USE_ANOTHER}")
    return result


def _scaled(weight: Tensor, scales: Tensor, stated_block: Any, origin: str) -> Tensor:
    """There is one scale for a matrix, or one for each block of it. The last blocks may be cut short."""
    *stack, height, width = weight.shape
    whole = math.prod(scales.shape) == math.prod(stack)
    grid = (1, 1) if whole else scales.shape[len(stack) :]
    if not whole and (len(grid) != 2 or 0 in grid or list(scales.shape[: len(stack)]) != stack):
        raise _misfit(origin, weight, scales)
    stated = isinstance(stated_block, list) and all(isinstance(size, int) and size > 0 for size in stated_block)
    if stated and tuple(-(-size // step) for size, step in zip((height, width), stated_block, strict=False)) == grid:
        block = stated_block
    elif height % grid[0] or width % grid[1]:
        raise _misfit(origin, weight, scales)
    else:
        block = height // grid[0], width // grid[1]

    def read(rows: Ints) -> Bytes:
        factors = scales.type.dequantise(scales.data).reshape(*stack, *grid)
        by_row = factors[rows][:, np.arange(height) // block[0]] if stack else factors[rows // block[0]]
        values = weight.to_float(rows) * by_row[..., np.arange(width) // block[1]]
        return np.ascontiguousarray(values).reshape(len(rows), -1).view(np.uint8)

    return Tensor.derived(replace(F32, widened_from=F8_E4M3), weight.shape, read, [weight, scales])


def _misfit(origin: str, weight: Tensor, scales: Tensor) -> ModelError:
    return ModelError(
        f"{origin} has the shape {weight.shape}, which scales of {scales.shape} do not fit. {USE_ANOTHER}"
    )
