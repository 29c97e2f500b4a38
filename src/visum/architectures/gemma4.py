"""Gemma 4: Gemma 3's layers with two head sizes, and by size shared KV slots, per-layer inputs or experts."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

from visum.architectures import expert_tensors
from visum.architectures.decoder import TENSOR_NAMES, Decoder, context_key, layers_of_type, tied_key
from visum.architectures.gemma3 import NORM_NAMES, local_rope_base
from visum.architectures.rope_keys import rope_key
from visum.checkpoint.key_table import Reading, key
from visum.checkpoint.model_files import ModelFiles
from visum.checkpoint.settings import REQUIRED
from visum.checkpoint.tensor_names import layer_names
from visum.errors import ModelError
from visum.layers.blocks import activate, gated_mlp, linear
from visum.layers.decoder_graph import DecoderGraph
from visum.layers.experts import route, routed_experts
from visum.layers.graph import Node
from visum.layers.rope import Rope
from visum.layers.step import CAUSAL, Mask
from visum.ops.program import KvSlot

_LAYER_NAMES = NORM_NAMES | {
    "per_layer_input_gate": "inp_gate",
    "per_layer_projection": "proj",
    "post_per_layer_input_norm": "post_norm",
    "layer_scalar": "layer_output_scale.weight",
    "router.proj": "ffn_gate_inp",
    "router.scale": "ffn_gate_inp.scale",
    "router.per_expert_scale": "ffn_down_exps.scale",
    "experts.gate_up_proj": "ffn_gate_up_exps.weight",
    "experts.down_proj": "ffn_down_exps.weight",
    "pre_feedforward_layernorm_2": "pre_ffw_norm_2",
    **{f"post_feedforward_layernorm_{number}": f"post_ffw_norm_{number}" for number in (1, 2)},
}
_PER_LAYER_NAMES = {
    "embed_tokens_per_layer": "per_layer_token_embd",
    "per_layer_model_projection": "per_layer_model_proj",
}
_PER_LAYER_NAMES |= {"per_layer_projection_norm": "per_layer_proj_norm"}
_UNIFIED_DEFAULTS = {"whole_pictures": True, "window": 1024, "context": 262144, "per_layer_size": 0}
_PATTERN, _KV_HEADS = "attention.sliding_window_pattern", "attention.head_count_kv"


def _local_layers(reading: Reading) -> frozenset[int]:
    layers = range(min(reading.so_far.layers, len(reading.files.tensors)))
    if not reading.files.is_gguf:  # the reference makes the last layer global
        listed = layers_of_type(reading, "sliding_attention") if "layer_types" in reading.settings else None
        return frozenset(n for n in layers[:-1] if ((n + 1) % 6 if listed is None else n in listed))
    if not isinstance(flags := reading.settings.raw(_PATTERN), list):
        raise ModelError(f"{reading.settings.origin}: {_PATTERN} must list each layer. Convert the model again.")
    return frozenset(layer for layer, local in zip(layers, flags, strict=False) if local)


def _global_value(reading: Reading, name: str, older_name: str, default: int) -> int:
    """Late exports list what global layers override, layer by layer."""
    overrides = reading.settings.section("per_layer_config")
    if not overrides.values:
        return reading.settings.integer(older_name, default)
    values = {overrides.section(layer).integer(name, reading.settings.integer(name)) for layer in overrides.values}
    if len(values) > 1:
        raise ModelError(
            f"{overrides.origin}: per_layer_config gives global layers different {name}. Use another model."
        )
    return values.pop()


def _checkpoint_global_kv_heads(reading: Reading) -> int:
    heads = _global_value(reading, "num_key_value_heads", "num_global_key_value_heads", reading.so_far.kv_heads)
    return (
        heads
        if reading.so_far.keys_are_values or "per_layer_config" in reading.settings
        else int(reading.so_far.kv_heads)
    )


def _gguf_kv_heads(reading: Reading, layer: int) -> int:
    return max((1, *reading.settings.integers(_KV_HEADS)[layer:][:1]))


def _lacks_values(reading: Reading) -> bool:
    first_global = min(set(range(len(reading.so_far.local_layers) + 1)) - reading.so_far.local_layers)
    return f"blk.{first_global}.attn_v.weight" not in reading.files.tensors


def _whole_pictures(reading: Reading) -> bool:
    """Here a null is not the default: it means none."""
    return bool(reading.settings.values.get("use_bidirectional_attention", reading.default))


def _per_layer_size(reading: Reading) -> int:
    size = reading.settings.integer("hidden_size_per_layer_input", reading.default, minimum=0)
    if size:  # a picture's rows look up the pad token
        reading.settings.require("pad_token_id", 0)
    return size


def _expert_count(reading: Reading) -> int:
    count = reading.settings.integer("num_experts", 0, minimum=0)
    return count if reading.settings.flag("enable_moe_block", False) else 0


def _per_layer_keys(text: "Gemma4Text") -> dict[str, Any]:
    local = [layer in text.local_layers for layer in range(text.layers)]
    sizes = dict.fromkeys(("attention.value_length_swa", "rope.dimension_count_swa"), text.local_head_size)
    heads = [text.kv_heads if own else text.global_kv_heads for own in local]
    return sizes | {"attention.value_length": text.head_size, _PATTERN: local, _KV_HEADS: heads}


def _ffn_widths(reading: Reading) -> tuple[int, ...]:
    matrices = (reading.files.tensors.get(f"blk.{n}.ffn_up.weight") for n in range(min(reading.so_far.layers, 1024)))
    return tuple(matrix.shape[0] for matrix in matrices if matrix and matrix.shape)


@dataclass(frozen=True, kw_only=True)
class Gemma4Text(Decoder):
    architecture = "gemma4"
    model_types = ("gemma4_text", "gemma4_unified_text")
    tensor_names = TENSOR_NAMES | _PER_LAYER_NAMES | layer_names("layers", "blk", _LAYER_NAMES)
    only = {"hidden_activation": ("gelu_pytorch_tanh",), "use_bidirectional_attention": ("vision",)}
    inert_keys = (
        r"attention\.value_length(_swa)?|rope\.dimension_count_swa|use_double_wide_mlp|expert_intermediate_size"
    )
    inert_keys += "|vocab_size_per_layer_input|global_head_dim|num_global_key_value_heads"
    unquantised = expert_tensors.ROUTERS

    kv_heads: int = key("num_key_value_heads", lambda reading: _gguf_kv_heads(reading, 0), 4)  # of local layers
    head_size: int = key(
        lambda r: _global_value(r, "head_dim", "global_head_dim", 512), "attention.key_length"
    )  # global
    context: int = context_key(131072)
    rope: Rope = rope_key(1e6, layer_type="full_attention", proportional=0.25)
    tied: bool = tied_key(True)
    local_layers: frozenset[int] = key(_local_layers, _local_layers, write=_per_layer_keys)
    local_head_size: int = key("head_dim", "attention.key_length_swa", 256, gguf_default=REQUIRED)
    local_base: float = key(local_rope_base, "rope.freq_base_swa", 1e4)
    window: int = key("sliding_window", "attention.sliding_window", 512, gguf_default=REQUIRED)
    keys_are_values: bool = key("attention_k_eq_v", _lacks_values, False)  # in global layers
    global_kv_heads: int = key(_checkpoint_global_kv_heads, lambda reading: _gguf_kv_heads(reading, -1))
    shared_layers: int = key("num_kv_shared_layers", "attention.shared_kv_layers", 0)  # the last; they write no keys
    per_layer_size: int = key(_per_layer_size, "embedding_length_per_layer_input", 256, gguf_default=0)
    whole_pictures: bool = key(  # in local layers. Released GGUF files have them if they have no per-layer inputs
        _whole_pictures,
        "visum.bidirectional_pictures",
        False,
        gguf_default=lambda read: not read.per_layer_size,
    )
    logit_cap: float | None = key("final_logit_softcapping", "final_logit_softcapping", None)
    experts: int = key(_expert_count, "expert_count", 0)
    chosen_experts: int = key("top_k_experts", "expert_used_count", 0)
    expert_width: int = key("moe_intermediate_size", "expert_feed_forward_length", 0)
    ffn_widths: tuple[int, ...] = key(
        _ffn_widths, _ffn_widths, write=lambda text: {"feed_forward_length": text.ffn_widths}, repr=False
    )

    @classmethod
    def read(cls, files: ModelFiles, defaults: Mapping[str, Any] = {}, **fixed: Any) -> Self:
        unified = files.section("text").raw("model_type") == "gemma4_unified_text"
        return super().read(files, {**_UNIFIED_DEFAULTS, **defaults} if unified else defaults, **fixed)

    def forward(self, graph: DecoderGraph) -> Node:
        x, norm, slots = graph.embed(token_scale=self.width**0.5), self.norm, dict[bool, KvSlot]()
        extras = self.per_layer_inputs(graph, x) if self.per_layer_size else []
        for layer in graph.layers(self.layers):
            x = x + norm(self.self_attention(graph, norm(x, "attn_norm"), layer, slots), "post_attention_norm")
            x = x + norm(self.feed_forward(graph, x), "post_ffw_norm")
            if extras:
                gate = activate(linear(x, "inp_gate", self.per_layer_size), "gelu_tanh")
                x = x + norm(linear(gate * extras[layer], "proj", x.width), "post_norm")
            x = x * graph.constant(graph.weight("layer_output_scale.weight", 1))
        logits = self.logits(graph, norm(x, "output_norm"))
        return activate(logits / self.logit_cap, "tanh") * self.logit_cap if self.logit_cap else logits

    def per_layer_inputs(self, graph: DecoderGraph, x: Node) -> list[Node]:
        size = self.per_layer_size
        table = graph.weight("per_layer_token_embd.weight", graph.table.shape[0], self.layers * size)
        projected = linear(x, "per_layer_model_proj", table.shape[1]) * self.width**-0.5
        both = graph.look_up(table) * size**0.5 + self.norm(projected, "per_layer_proj_norm", size)
        scaled: Node = both * 0.5**0.5
        return scaled.chunk(self.layers)

    def self_attention(self, graph: DecoderGraph, x: Node, layer: int, slots: dict[bool, KvSlot]) -> Node:
        """`slots` holds the latest slot of a local layer, and of a global one."""
        local = layer in self.local_layers
        heads, size = (self.kv_heads, self.local_head_size) if local else (self.global_kv_heads, self.head_size)
        rope, mask = (
            (Rope(size, self.local_base), Mask(self.window, self.whole_pictures)) if local else (self.rope, CAUSAL)
        )
        q, k, v = linear(x, "attn_q", self.heads * size), None, None
        if layer < self.layers - self.shared_layers or local not in slots:
            slots[local], k = KvSlot(heads, size, size, mask.window), linear(x, "attn_k", heads * size)
            v = self.norm(k if self.keys_are_values and not local else linear(x, "attn_v", heads * size), None, size)
            k = self.norm(k, "attn_k_norm", size)
        mixed = graph.attend(self.norm(q, "attn_q_norm", size), k, v, slots[local], rope, mask, 1.0)
        return linear(mixed, "attn_output", x.width)

    def feed_forward(self, graph: DecoderGraph, x: Node) -> Node:
        dense = gated_mlp(self.norm(x, "ffn_norm"), "gelu_tanh")
        if not self.experts:
            return dense
        scaled = self.norm(x, None) * graph.constant(graph.weight("ffn_gate_inp.scale", x.width)) * x.width**-0.5
        routes = route(scaled, self.experts, self.chosen_experts, expert_scales="ffn_down_exps.scale")
        routed = routed_experts(self.norm(x, "pre_ffw_norm_2"), routes, self.experts, "gelu_tanh")
        return self.norm(dense, "post_ffw_norm_1") + self.norm(routed, "post_ffw_norm_2")

    def is_inert(self, tensor_name: str) -> bool:
        """The published files keep the key and value projections of the layers that share another's."""
        unread = re.match(r"blk\.(\d+)\.attn_(k|v|k_norm)\.", tensor_name)
        return bool(unread and 0 < self.layers - int(unread[1]) <= self.shared_layers) or super().is_inert(tensor_name)
