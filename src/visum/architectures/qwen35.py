"""Qwen3.5: three gated delta nets to each layer of gated attention, with dense or expert feed-forward networks."""

import re
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from visum.architectures import expert_tensors
from visum.architectures.decoder import (
    TENSOR_NAMES,
    Decoder,
    add_one,
    context_key,
    head_size_key,
    kv_heads_key,
    layers_of_type,
    layers_without_drafts,
)
from visum.architectures.qwen3_moe import TRAINING_KEYS
from visum.architectures.rope_keys import rope_key
from visum.checkpoint.key_table import Reading, key
from visum.checkpoint.settings import REQUIRED
from visum.checkpoint.tensor_names import layer_names
from visum.layers.blocks import activate, gated_mlp, linear, matmul, stacked_or_apart
from visum.layers.decoder_graph import DecoderGraph
from visum.layers.experts import route, routed_experts
from visum.layers.graph import Node
from visum.layers.recurrent import causal_conv, delta_rule
from visum.layers.rope import Rope
from visum.layers.step import CAUSAL
from visum.ops.program import KvSlot
from visum.ops.tensor import Tensor

_DELTA_NAMES = {"in_proj_qkv": "attn_qkv", "in_proj_z": "attn_gate", "in_proj_b": "ssm_beta", "in_proj_a": "ssm_alpha"}
_DELTA_NAMES |= {
    "conv1d": "ssm_conv1d",
    "A_log": "ssm_a",
    "dt_bias": "ssm_dt.bias",
    "norm": "ssm_norm",
    "out_proj": "ssm_out",
}
_LAYER_NAMES = {f"linear_attn.{name}": gguf for name, gguf in _DELTA_NAMES.items()}
_LAYER_NAMES |= {"post_attention_layernorm": "post_attention_norm", "mlp.shared_expert_gate": "ffn_gate_inp_shexp"}
_OFFSET_NORMS = re.compile(r"(blk\.\d+\.(attn|attn_[qk]|post_attention)|output)_norm\.weight")


def _delta_layers(reading: Reading) -> frozenset[int]:
    layers, listed = (
        range(min(reading.so_far.layers, len(reading.files.tensors))),
        reading.settings.raw("attention.recurrent_layers"),
    )
    if isinstance(listed, list):
        return frozenset(layer for layer, recurrent in zip(layers, listed, strict=False) if recurrent)
    if "layer_types" in reading.settings:
        return layers_of_type(reading, "linear_attention")
    interval = reading.settings.integer("full_attention_interval", 4)
    return frozenset(layer for layer in layers if (layer + 1) % interval)


def _layer_keys(text: "Qwen35Text") -> dict[str, Any]:
    recurrent = [layer in text.delta_layers for layer in range(text.layers)]
    return {"attention.recurrent_layers": recurrent, "full_attention_interval": [*recurrent, False].index(False) + 1}


@dataclass(frozen=True, kw_only=True)
class Qwen35Text(Decoder):
    architecture = "qwen35"
    model_types: ClassVar[tuple[str, ...]] = ("qwen3_5_text",)
    tensor_names = TENSOR_NAMES | layer_names("layers", "blk", _LAYER_NAMES)
    only = {
        "hidden_act": ("silu",),
        "attn_output_gate": (True,),
        "mlp_only_layers": ([],),
        "output_gate_type": ("silu", "swish"),
    }
    inert_keys = f"{Decoder.inert_keys}|full_attention_interval|mtp_.*"
    unquantised = r".*ssm_conv1d\.weight"

    layers: int = key("num_hidden_layers", layers_without_drafts, 32, write=lambda text: {"block_count": text.layers})
    kv_heads: int = kv_heads_key(4)
    head_size: int = head_size_key(256)
    context: int = context_key(32768)
    rope: Rope = rope_key(1e4, sections=(11, 11, 10), interleaved=True, partial=0.25)
    delta_layers: frozenset[int] = key(_delta_layers, _delta_layers, write=_layer_keys)
    conv_taps: int = key("linear_conv_kernel_dim", "ssm.conv_kernel", 4)
    key_heads: int = key("linear_num_key_heads", "ssm.group_count", 16, gguf_default=REQUIRED)
    key_size: int = key("linear_key_head_dim", "ssm.state_size", 128, gguf_default=REQUIRED)
    value_heads: int = key("linear_num_value_heads", "ssm.time_step_rank", 32, gguf_default=REQUIRED)
    value_width: int = key(
        lambda r: r.so_far.value_heads * r.settings.integer("linear_value_head_dim", 128), "ssm.inner_size"
    )

    def forward(self, graph: DecoderGraph) -> Node:
        x = graph.embed()
        for layer in graph.layers(self.layers):
            mix = self.delta_net if layer in self.delta_layers else self.gated_attention
            x = x + mix(graph, self.norm(x, "attn_norm"))
            x = x + self.feed_forward(self.norm(x, "post_attention_norm"))
        return self.logits(graph, self.norm(x, "output_norm"))

    def feed_forward(self, x: Node) -> Node:
        return gated_mlp(x, "silu")

    def gated_attention(self, graph: DecoderGraph, x: Node) -> Node:
        size, stacked = self.head_size, graph.has("attn_qkv.weight")
        queries, keys = self.heads * size, self.kv_heads * size
        weight = graph.weight(f"attn_{'qkv' if stacked else 'q'}.weight", 2 * (queries + keys * stacked), x.width)
        rows = np.arange(weight.shape[0], dtype=np.int32)
        rows[: 2 * queries] = rows[: 2 * queries].reshape(-1, 2, size).swapaxes(0, 1).flatten()
        projected = matmul(x, weight.take_rows(rows))  # the file has each head's gate after its query
        if stacked:
            q, gate, k, v = projected.split(queries, queries, keys, keys)
        else:
            q, gate, k, v = *projected.chunk(2), *(linear(x, f"attn_{part}", keys) for part in "kv")
        q, k = self.norm(q, "attn_q_norm", size), self.norm(k, "attn_k_norm", size)
        mixed = graph.attend(q, k, v, KvSlot(self.kv_heads, size, size), self.rope, CAUSAL, size**-0.5)
        return linear(mixed * activate(gate, "sigmoid"), "attn_output", x.width)

    def delta_net(self, graph: DecoderGraph, x: Node) -> Node:
        heads, keys, values = self.value_heads, self.key_heads * self.key_size, self.value_width
        qkv, gate = stacked_or_apart(x, "attn_qkv_gate", {"attn_qkv": 2 * keys + values, "attn_gate": values})
        betas, steps = stacked_or_apart(x, "ssm_beta_alpha", {"ssm_beta": heads, "ssm_alpha": heads})
        q, k, v = activate(causal_conv(qkv, "ssm_conv1d", self.conv_taps), "silu").split(keys, keys, values)
        rates = graph.weight("ssm_a", heads), graph.weight("ssm_dt.bias", heads)
        mixed = self.norm(delta_rule(q, k, v, betas, steps, *rates, self.key_size), "ssm_norm", values // heads)
        return linear(mixed * activate(gate, "silu"), "ssm_out", x.width)

    def to_gguf_layout(self, tensors: dict[str, Tensor]) -> None:
        """In a checkpoint, value head i uses key head `i // (V / K)`. In GGUF it uses `i % K`."""
        if self.value_heads % self.key_heads or self.value_width > 1 << 24:
            return  # the forward pass refuses it
        heads = np.arange(self.value_heads, dtype=np.int32).reshape(self.key_heads, -1).T.ravel()
        values = np.arange(self.value_width, dtype=np.int32).reshape(self.value_heads, -1)[heads].ravel()
        orders = dict.fromkeys(("ssm_beta", "ssm_alpha", "ssm_a", "ssm_dt"), heads)
        orders |= dict.fromkeys(("attn_qkv", "ssm_conv1d", "attn_gate"), values)
        for name, tensor in tensors.items():
            part = name.split(".")[2] if name.startswith("blk.") else name
            if part == "ssm_conv1d" and tensor.shape[1:-1] == (1,):
                tensor = tensor.reshape(tensor.shape[0], tensor.shape[-1])
            if part in orders and tensor.shape and (kept := tensor.shape[0] - len(orders[part])) >= 0:
                tensor = tensor.take_rows(np.concatenate([np.arange(kept, dtype=np.int32), orders[part] + kept]))
            if part == "ssm_out" and tensor.shape[1:] == values.shape:
                tensor = tensor.take_columns(values)
            if part == "ssm_a":
                tensor = Tensor.from_floats(-np.exp(tensor.to_float()))
            tensors[name] = add_one(tensor) if _OFFSET_NORMS.fullmatch(name) else tensor

    def is_inert(self, tensor_name: str) -> bool:
        return tensor_name.startswith("mtp.") or super().is_inert(tensor_name)


@dataclass(frozen=True, kw_only=True)
class Qwen35MoeText(Qwen35Text):
    architecture = "qwen35moe"
    model_types = ("qwen3_5_moe_text",)
    tensor_names = Qwen35Text.tensor_names | expert_tensors.TENSOR_NAMES
    inert_keys = f"{Qwen35Text.inert_keys}|{TRAINING_KEYS}"
    unquantised = f"{Qwen35Text.unquantised}|{expert_tensors.ROUTERS}"

    width: int = key("hidden_size", "embedding_length", 2048, gguf_default=REQUIRED)
    layers: int = key("num_hidden_layers", layers_without_drafts, 40, write=lambda text: {"block_count": text.layers})
    heads: int = key("num_attention_heads", "attention.head_count", 16, gguf_default=REQUIRED)
    kv_heads: int = kv_heads_key(2)
    experts: int = key("num_experts", "expert_count", 256, gguf_default=REQUIRED)
    chosen_experts: int = key("num_experts_per_tok", "expert_used_count", 8, gguf_default=REQUIRED)
    expert_width: int = key("moe_intermediate_size", "expert_feed_forward_length", 512)
    shared_expert_width: int = key("shared_expert_intermediate_size", "expert_shared_feed_forward_length", 512)

    def feed_forward(self, x: Node) -> Node:
        name = "ffn_gate_inp_shexp.weight"
        gate = x.graph.weight(name, 1, x.width) if len(x.graph.shape(name)) == 2 else x.graph.weight(name, x.width)
        share = activate(matmul(x, gate.reshape(1, x.width)), "sigmoid")  # GGUF may drop the matrix's first axis
        routed = routed_experts(x, route(x, self.experts, self.chosen_experts), self.experts, "silu")
        return routed + gated_mlp(x, "silu", suffix="_shexp") * share

    def to_gguf_layout(self, tensors: dict[str, Tensor]) -> None:
        super().to_gguf_layout(tensors)
        expert_tensors.stack_experts(tensors, self.width)
