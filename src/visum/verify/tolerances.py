"""How far each stage may be from the reference, from the rounding that leads up to it.

A product's relative error is that of its weights and its activations, in quadrature. Layers round independently, so
their errors add in quadrature too. A stage may be off by a fixed multiple of that sum.
"""

import math
import re
from collections import defaultdict
from collections.abc import Mapping
from itertools import accumulate

from visum.ops.backend import Precision
from visum.ops.tensor import Tensor
from visum.ops.weight_types import WeightType

IDS, PIXELS, POSITIONS, PATCHES = "prompt ids", "pixels", "position embeddings", "patch embeddings"
ROWS, DEEPSTACK, LOGITS, ANSWER = "projected rows", "DeepStack rows", "first logits", "answer"

GREY_LEVELS = 0.01  # resizing is exact, so this is room for float32 normalisation alone
_GAIN = 4.0  # attention and norms amplify an error, and the estimate is a mean
_MOST = 0.8  # unrelated rows are 1.4 apart, and a row of zeros is 1 away
_FLOAT32 = 2.0**-24 * math.sqrt(4096)  # a sum of some thousand products
_BLOCK = re.compile(r"v\.blk\.(\d+)\.")
_FLOAT_TYPES = {"F32": 0.0, "F16": 2.0**-11, "BF16": 2.0**-8}


def state_name(state: int) -> str:
    return f"tower block {state}" if state else PATCHES


def stage_of(tensor: str) -> str:
    """The first stage that a tensor, under its GGUF name, takes part in."""
    if block := _BLOCK.match(tensor):
        return state_name(int(block[1]) + 1)
    if tensor.startswith(("v.position_embd", "v.class_embd")):
        return POSITIONS
    if tensor.startswith(("v.patch_embd", "v.pre_ln")):
        return PATCHES
    if tensor.startswith("v.deepstack."):
        return DEEPSTACK
    return ROWS if tensor.startswith(("v.", "mm.")) else LOGITS


def storage_error(kind: WeightType) -> float:
    """Of bell-shaped values. A block's levels span about 5 deviations, and an error is spread evenly over one step."""
    if kind.name in _FLOAT_TYPES:
        return _FLOAT_TYPES[kind.name]
    bits = 8 * kind.block_bytes // kind.block - kind.name.endswith("_1")  # Q4_1 and Q5_1 spend a whole bit on scales
    return float(5 / 2**bits / math.sqrt(12))


def _product_error(tensor: Tensor, precision: Precision, converted: bool) -> float:
    weights = storage_error(tensor.type) if converted else 0
    # `fast` has 8-bit activations for quantised weights, and products no worse than bfloat16's for the others.
    activations = 0 if precision == "exact" else 2.0**-7 if tensor.type.block > 1 else 2.0**-8
    return math.hypot(_FLOAT32, weights, activations)


def tolerances(tensors: Mapping[str, Tensor], states: int, precision: Precision, converted: bool) -> dict[str, float]:
    """Each stage's largest relative error. Weights that were not `converted` are the reference's own."""
    layers: dict[tuple[str, str], list[float]] = defaultdict(list)
    for name, tensor in tensors.items():
        if len(tensor.shape) > 1:
            stage = stage_of(name)
            layer = re.sub(r"(blk\.\d+)\..*", r"\1", name)  # a block counts once: its residual path is not rounded
            layers[stage, layer].append(_product_error(tensor, "exact" if stage == POSITIONS else precision, converted))
    blocks = [int(found[1]) for name in tensors if (found := _BLOCK.match(name))]
    states = max([states, 1, *(block + 2 for block in blocks)])
    variances = dict.fromkeys([POSITIONS, *map(state_name, range(states)), ROWS, DEEPSTACK, LOGITS, ANSWER], 0.0)
    for (stage, _), errors in layers.items():
        variances[stage] += sum(error**2 for error in errors) / len(errors)
    limits = {IDS: 0, PIXELS: GREY_LEVELS}
    for stage, total in zip(variances, accumulate(variances.values()), strict=True):
        gain = 2 * _GAIN if stage in (LOGITS, ANSWER) else _GAIN  # single rows, which scatter more than a mean
        limits[stage] = min(gain * math.sqrt(total), _MOST)
    return limits
