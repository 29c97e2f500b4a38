"""A decoder's rotary positions in both formats."""

import math
from dataclasses import replace
from typing import Any

import numpy as np

from visum.checkpoint.key_table import Reading, key
from visum.checkpoint.settings import Settings
from visum.errors import ModelError
from visum.layers.rope import Rope, Yarn, llama3_divisors
from visum.ops.program import Pairing
from visum.ops.tensor import Tensor

_DIVISORS = "rope_freqs.weight"
_LARGEST_HEAD = 1 << 14
_STILL = float(np.float32(1e30))  # the divisor of a pair that does not turn


def rope_key(
    base: float,
    pairing: Pairing = "halves",
    *,
    sections: tuple[int, ...] = (),
    interleaved: bool = False,
    partial: float | None = None,
    proportional: float | None = None,
    layer_type: str | None = None,
) -> Any:
    """The arguments are the architecture's defaults. It takes M-RoPE only if it has `sections`, and turns only a part
    of each head only if it has a `partial` share. With `proportional`, only that share of the pairs turns.
    `layer_type` chooses among a checkpoint's `rope_parameters`.
    """

    def in_checkpoint(reading: Reading) -> Rope:
        text = reading.settings
        own = text.section("rope_parameters" if "rope_parameters" in text else "rope_scaling")
        own = own.section(layer_type) if layer_type and layer_type in own else own

        def number(name: str, default: float) -> float:
            text.raw(name)  # a stale copy, if the section has one too
            return own.number(name) if name in own else text.number(name, default)

        size = reading.so_far.head_size
        if size > _LARGEST_HEAD:  # before any table of its pairs is made
            raise ModelError(f"{text.origin}: the settings ask for heads of {size} values. Correct them.")
        rope = Rope(
            _share_of(size, number("partial_rotary_factor", partial), own) if partial else size,
            number("rope_theta", base),
            pairing,
        )
        if sections:
            own.raw("mrope_interleaved")  # the reference never reads it
            rope = replace(rope, sections=own.integers("mrope_section", sections), interleaved=interleaved)
        if proportional and own.raw("rope_type", "proportional") == "proportional":
            turning = (
                _share_of(size, own.number("partial_rotary_factor", 1.0 if own.values else proportional), own) // 2
            )
            divisors = tuple(1.0 if pair < turning else _STILL for pair in range(size // 2))
            return replace(rope, divisors=divisors, linear_factor=own.number("factor", 1.0))
        return _scaled(rope, own, reading.so_far.context)

    def in_gguf(reading: Reading) -> Rope:
        metadata, size = reading.settings, reading.so_far.head_size
        if partial:
            size = metadata.integer("rope.dimension_count", int(size * partial))
        metadata.require("rope.dimension_count", size)
        rope = Rope(size, metadata.number("rope.freq_base", base), pairing)
        if sections:
            rope = replace(rope, sections=metadata.integers("rope.dimension_sections")[:3], interleaved=interleaved)
        if divisors := reading.files.tensors.pop(_DIVISORS, None):
            rope = replace(rope, divisors=tuple(value or 1.0 for value in divisors.to_float().ravel().tolist()))
        return _gguf_scaled(rope, metadata, reading.so_far.context)

    return key(in_checkpoint, in_gguf, write=lambda decoder: _entries(decoder.rope))


def _share_of(size: int, share: float, settings: Settings) -> int:
    if not 0 <= share <= 1:
        raise ModelError(f"{settings.origin}: partial_rotary_factor must lie between 0 and 1. Correct it.")
    return int(size * share)


def _scaled(rope: Rope, own: Settings, context: int) -> Rope:
    kinds = ("default", "linear", "llama3", "yarn", *(("mrope",) if rope.sections else ()))
    for name in ("type", "rope_type"):
        own.require(name, *kinds)
    kind = own.raw("rope_type") or own.raw("type")
    if kind == "linear":
        return replace(rope, linear_factor=own.number("factor"))
    if kind not in ("llama3", "yarn"):
        return rope
    factor, original = own.number("factor"), own.integer("original_max_position_embeddings", context)
    if factor <= 0:
        raise ModelError(f"{own.origin}: {own.full_name('factor')} must be positive. Correct it.")
    if kind == "llama3":
        low, high = own.number("low_freq_factor"), own.number("high_freq_factor")
        return replace(rope, divisors=llama3_divisors(rope, factor, low, high, original))
    own.require("truncate", True)
    weights = own.number("mscale", 0), own.number("mscale_all_dim", 0)
    usual = _magnitude(factor, weights[0]) / _magnitude(factor, weights[1]) if all(weights) else _magnitude(factor)
    betas = own.number("beta_fast", 32.0), own.number("beta_slow", 1.0)
    return replace(rope, yarn=Yarn(factor, original, *betas, own.number("attention_factor", usual)))


def _gguf_scaled(rope: Rope, metadata: Settings, context: int) -> Rope:
    scaling = metadata.under("rope.scaling.")
    scaling.require("type", "none", "linear", "yarn")
    factor = metadata.number("rope.scale_linear") if "rope.scale_linear" in metadata else 0  # the older key
    factor = scaling.number("factor") if "factor" in scaling else factor
    original = scaling.integer("original_context_length") if "original_context_length" in scaling else context
    kind = scaling.raw("type", "linear")  # llama.cpp's default
    if kind == "none" or not factor:
        return rope
    if kind == "linear":
        return replace(rope, linear_factor=factor)
    usual = _magnitude(factor) / _magnitude(factor, scaling.number("yarn_log_multiplier", 0))
    betas = scaling.number("yarn_beta_fast", 32.0), scaling.number("yarn_beta_slow", 1.0)
    return replace(rope, yarn=Yarn(factor, original, *betas, scaling.number("yarn_attn_factor", usual)))


def _magnitude(factor: float, weight: float = 1) -> float:
    return 1 + 0.1 * weight * math.log(factor) if factor > 1 else 1.0


def _entries(rope: Rope) -> dict[str, Any]:
    entries: dict[str, Any] = {"rope.dimension_count": rope.size, "rope.freq_base": rope.base}
    scaling: dict[str, Any] = {"type": "linear", "factor": rope.linear_factor} if rope.linear_factor != 1 else {}
    if yarn := rope.yarn:
        scaling = {"type": "yarn", "factor": yarn.factor, "original_context_length": yarn.original_context}
        scaling |= {"yarn_beta_fast": yarn.beta_fast, "yarn_beta_slow": yarn.beta_slow}
        if yarn.amplitude == 1:
            scaling["yarn_log_multiplier"] = 1.0
        elif yarn.amplitude != _magnitude(yarn.factor):
            scaling["yarn_attn_factor"] = yarn.amplitude
    if rope.sections:
        entries["rope.dimension_sections"] = [*rope.sections, 0]
    if rope.divisors:
        entries[_DIVISORS] = Tensor.from_floats(np.array(rope.divisors))
    return entries | {f"rope.scaling.{name}": value for name, value in scaling.items()}
