"""Which type each tensor gets in a file called Q4_K_M and so on. The choices are llama-quantize's, given no imatrix."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from visum.errors import RequestError

_FLOATS = ("F32", "F16", "BF16")


class _Place(NamedTuple):
    """A tensor's place among those of its role, and how many query heads share a key head."""

    number: int
    total: int
    sharing: int

    @property
    def early(self) -> bool:
        return self.number < self.total // 8

    @property
    def favoured(self) -> bool:
        """The first and last eighths, and every third between."""
        return self.early or self.number >= 7 * self.total // 8 or (self.number - self.total // 8) % 3 == 2


_Rule = Callable[[_Place], str | None]  # None leaves the mix's base type


def _unchanged(place: _Place) -> None:
    return None


def _six_if_favoured(place: _Place) -> str | None:
    return "Q6_K" if place.favoured else None


def _five_if_early(place: _Place) -> str | None:
    return "Q5_K" if place.early else None


def _five_if_shared(place: _Place) -> str | None:
    return "Q5_K" if place.sharing >= 4 else None


@dataclass(frozen=True)
class Mix:
    file_type: int  # general.file_type
    base: str
    values: _Rule = _unchanged  # for attn_v, and the matrices that hold it
    down: _Rule = _unchanged
    attention_output: str | None = None

    @property
    def searched(self) -> bool:
        """Whether it has fewer than eight bits."""
        return self.base not in (*_FLOATS, "Q8_0")


MIXES = {
    "f32": Mix(0, "F32"),
    "f16": Mix(1, "F16"),
    "bf16": Mix(32, "BF16"),
    "q8_0": Mix(7, "Q8_0"),
    "q6_k": Mix(18, "Q6_K"),
    "q5_k_m": Mix(17, "Q5_K", _six_if_favoured, _six_if_favoured),
    "q5_k_s": Mix(16, "Q5_K"),
    "q5_1": Mix(9, "Q5_1"),
    "q5_0": Mix(8, "Q5_0"),
    "q4_k_m": Mix(15, "Q4_K", _six_if_favoured, _six_if_favoured),
    "q4_k_s": Mix(14, "Q4_K", lambda p: "Q5_K" if p.number < 4 else None, _five_if_early),
    "q4_1": Mix(3, "Q4_1"),
    "q4_0": Mix(2, "Q4_0"),
    "iq4_nl": Mix(25, "IQ4_NL", _five_if_shared, _five_if_early),
    "iq4_xs": Mix(30, "IQ4_XS", _five_if_shared, _five_if_early),
    "q3_k_l": Mix(13, "Q3_K", lambda p: "Q5_K", lambda p: "Q5_K", "Q5_K"),
    "q3_k_m": Mix(
        12,
        "Q3_K",
        lambda p: "Q5_K" if p.number < 2 else "Q4_K",
        lambda p: "Q5_K" if p.number < p.total // 16 else "Q4_K",
        "Q4_K",
    ),
    "q3_k_s": Mix(11, "Q3_K"),
    "q2_k": Mix(10, "Q2_K", lambda p: "Q4_K" if p.sharing >= 4 else "Q3_K", lambda p: "Q3_K", "Q3_K"),
}
ALIASES = {"q3_k": "q3_k_m", "q4_k": "q4_k_m", "q5_k": "q5_k_m"}  # as in llama-quantize
# For rows that are no multiple of 256.
_FALLBACKS = {"Q2_K": "Q4_0", "Q3_K": "Q4_0", "Q4_K": "Q5_0", "Q5_K": "Q5_1", "Q6_K": "Q8_0", "IQ4_XS": "IQ4_NL"}
_VALUES = re.compile(r"blk\.\d+\.attn_(v|qkv|kv_b)\.weight")
_LAYER = re.compile(r"blk\.(\d+)\.")
_ALWAYS_F32 = re.compile(r".*(ffn_gate_inp|ssm_conv1d|_norm)\.weight|.*\.bias")
_AT_LEAST_F16 = re.compile(r".*(per_layer_model_proj|altup|laurel).*")


def mix_name(name: object) -> str:
    """As MIXES spells it."""
    spelled = name.lower() if isinstance(name, str) else ""
    if spelled not in MIXES and spelled not in ALIASES:
        raise RequestError(f"cannot write the type {name}. Choose from {', '.join(MIXES)}.")
    return ALIASES.get(spelled, spelled)


def choose_types(mix: Mix, shapes: Mapping[str, tuple[int, ...]], unquantised: str, sharing: int = 1) -> dict[str, str]:
    """`unquantised` matches names that must stay F32. `sharing` query heads use each key head."""
    layer_of = {name: int(found[1]) for name in shapes if (found := _LAYER.match(name))}
    layers = max(layer_of.values(), default=0) + 1
    values = sorted(filter(_VALUES.fullmatch, shapes), key=layer_of.__getitem__)
    head = "output.weight" if "output.weight" in shapes else "token_embd.weight"
    eight_experts = any(name.endswith("_exps.weight") and shape[0] == 8 for name, shape in shapes.items())

    def wanted(name: str) -> str | None:
        if not mix.searched:
            return None
        if name == head or (name == "per_layer_token_embd.weight" and head != "output.weight"):
            return "Q6_K"
        if _AT_LEAST_F16.fullmatch(name):
            return "F16"
        if eight_experts and (name in values or name.endswith("attn_k.weight")):
            return "Q8_0"
        if name in values:
            return mix.values(_Place(values.index(name), len(values), sharing))
        if "ffn_down" in name and name in layer_of:
            return mix.down(_Place(layer_of[name], layers, sharing))
        if name.endswith("attn_output.weight"):
            low = mix.base in ("Q2_K", "Q3_K", "Q4_K", "IQ4_NL", "IQ4_XS")
            return "Q5_K" if eight_experts and low else mix.attention_output
        return None

    def stored(name: str, shape: tuple[int, ...]) -> str:
        """llama.cpp reads only what it multiplies by in other types than F32."""
        stack = len(shape) == 3 and re.search(r"(_exps|attn_[kv]_b)\.weight$", name)
        if not (len(shape) == 2 or stack) or re.fullmatch(unquantised, name) or _ALWAYS_F32.fullmatch(name):
            return "F32"
        chosen = wanted(name) or mix.base
        if shape[-1] % 32 and chosen not in _FLOATS:
            return "F16"
        return _FALLBACKS.get(chosen, chosen) if shape[-1] % 256 else chosen

    return {name: stored(name, shape) for name, shape in shapes.items()}
