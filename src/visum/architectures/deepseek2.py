"""DeepSeek-V3's design, as in Moonlight: latent attention, and routed experts beside shared ones."""

from dataclasses import dataclass
from itertools import chain
from typing import Any, ClassVar

import numpy as np

from visum.architectures import expert_tensors
from visum.architectures.decoder import TENSOR_NAMES, Decoder, context_key
from visum.architectures.rope_keys import rope_key
from visum.checkpoint.key_table import AllowedValues, Reading, key
from visum.checkpoint.settings import REQUIRED
from visum.checkpoint.tensor_names import layer_names
from visum.errors import ModelError
from visum.layers.blocks import gated_mlp, head_linear, linear, matmul, rms_norm
from visum.layers.decoder_graph import DecoderGraph
from visum.layers.experts import route, routed_experts
from visum.layers.graph import Node, concat
from visum.layers.rope import Rope
from visum.layers.step import CAUSAL
from visum.ops.program import KvSlot
from visum.ops.tensor import Tensor

_LAYER_NAMES = {"self_attn.kv_a_proj_with_mqa": "attn_kv_a_mqa", "self_attn.kv_a_layernorm": "attn_kv_a_norm"}
_LAYER_NAMES |= {"self_attn.kv_b_proj": "attn_kv_b", "mlp.gate.e_score_correction_bias": "exp_probs_b.bias"}
_LATENT_EPS = 1e-6  # fixed in the reference's code
_ROUTING = {"expert_gating_func": 2, "expert_weights_norm": True, "expert_group_count": 1, "expert_group_used_count": 1}


def _gguf_plain_size(reading: Reading) -> int:
    for name, value in (_ROUTING | {"attention.q_lora_rank": 0}).items():
        reading.settings.require(name, value)
    reading.settings.integer("expert_gating_func")  # without it, the scores would be a softmax
    return reading.settings.integer("attention.key_length_mla", minimum=reading.so_far.head_size + 1) - int(
        reading.so_far.head_size
    )


def _cache_keys(text: "Deepseek2") -> dict[str, Any]:
    """The usual keys describe the cache, not a head."""
    cache = {"head_count_kv": 1, "key_length": text.latent_size + text.head_size, "value_length": text.latent_size}
    cache |= {"key_length_mla": text.plain_size + text.head_size, "q_lora_rank": 0}
    return {f"attention.{name}": value for name, value in cache.items()} | _ROUTING


@dataclass(frozen=True, kw_only=True)
class Deepseek2(Decoder):
    architecture = "deepseek2"
    model_types = ("deepseek_v3",)
    tensor_names = TENSOR_NAMES | expert_tensors.TENSOR_NAMES | layer_names("layers", "blk", _LAYER_NAMES)
    only: ClassVar[AllowedValues] = {
        "hidden_act": ("silu",),
        "q_lora_rank": (),
        "scoring_func": ("sigmoid",),
        "topk_method": ("noaux_tc",),
    }
    only |= {"norm_topk_prob": (True,), "rope_interleave": (True,)} | dict.fromkeys(
        ("n_group", "topk_group", "moe_layer_freq"), (1,)
    )
    inert_keys = r"attention\.(value_length|key_length|head_count_kv)|num_key_value_heads|(qk_)?head_dim|ep_size"
    inert_keys += "|aux_loss_alpha|seq_aux|num_shared_experts"
    unquantised = expert_tensors.ROUTERS

    kv_heads: int = 1
    head_size: int = key("qk_rope_head_dim", "rope.dimension_count", 64)  # the part of a head that RoPE turns
    context: int = context_key(4096)
    rope: Rope = rope_key(1e4, "adjacent")
    plain_size: int = key("qk_nope_head_dim", _gguf_plain_size, 128, write=_cache_keys)  # the other part
    value_size: int = key("v_head_dim", "attention.value_length_mla", 128, gguf_default=REQUIRED)
    latent_size: int = key("kv_lora_rank", "attention.kv_lora_rank", 512, gguf_default=REQUIRED)
    dense_layers: int = key("first_k_dense_replace", "leading_dense_block_count", 0)
    experts: int = key("n_routed_experts", "expert_count")
    chosen_experts: int = key("num_experts_per_tok", "expert_used_count")
    expert_width: int = key("moe_intermediate_size", "expert_feed_forward_length")
    shared_experts: int = key("n_shared_experts", "expert_shared_count")  # stored as one wider network
    routed_scale: float = key("routed_scaling_factor", "expert_weights_scale", 1.0)

    def __post_init__(self) -> None:
        if self.rope.yarn:
            raise ModelError("YaRN changes the scale of latent attention, which visum lacks. Use a model without it.")

    def forward(self, graph: DecoderGraph) -> Node:
        x = graph.embed()
        for layer in graph.layers(self.layers):
            x = x + self.latent_attention(graph, self.norm(x, "attn_norm"))
            y = self.norm(x, "ffn_norm")
            x = x + (gated_mlp(y, "silu") if layer < self.dense_layers else self.mixture(y))
        return self.logits(graph, self.norm(x, "output_norm"))

    def latent_attention(self, graph: DecoderGraph, x: Node) -> Node:
        """Multi-query attention over the latent: the key and value projections move to the queries and the result."""
        heads, plain, rotary, latent = self.heads, self.plain_size, self.head_size, self.latent_size
        weight = graph.weight("attn_q.weight", heads * (plain + rotary), x.width)
        rows = np.arange(weight.shape[0], dtype=np.int32).reshape(heads, -1)
        by_part = np.concatenate([rows[:, :plain].ravel(), rows[:, plain:].ravel()])
        q_plain, q_rotary = matmul(x, weight.take_rows(by_part)).split(heads * plain, heads * rotary)
        absorbed = head_linear(q_plain, "attn_k_b", heads, latent)
        queries = concat(*chain(*zip(q_rotary.chunk(heads), absorbed.chunk(heads), strict=True)))
        values, k_rotary = linear(x, "attn_kv_a_mqa", latent + rotary).split(latent, rotary)
        values = rms_norm(values, "attn_kv_a_norm", _LATENT_EPS)
        slot, scale = KvSlot(1, rotary + latent, latent), (plain + rotary) ** -0.5
        mixed = graph.attend(queries, concat(k_rotary, values), values, slot, self.rope, CAUSAL, scale)
        return linear(head_linear(mixed, "attn_v_b", heads, self.value_size), "attn_output", x.width)

    def mixture(self, x: Node) -> Node:
        routes = route(x, self.experts, self.chosen_experts, "sigmoid", choice_bias="exp_probs_b.bias")
        return routed_experts(x, routes, self.experts, "silu") * self.routed_scale + gated_mlp(
            x, "silu", suffix="_shexp"
        )

    def to_gguf_layout(self, tensors: dict[str, Tensor]) -> None:
        """Each head's key rows, transposed, and its value rows become two stacks."""
        expert_tensors.stack_experts(tensors, self.width)
        size = self.plain_size + self.value_size
        for name in [
            n for n, t in tensors.items() if "attn_kv_b" in n and t.shape == (self.heads * size, self.latent_size)
        ]:
            joined = tensors.pop(name)
            rows = np.arange(joined.shape[0], dtype=np.int32).reshape(self.heads, size)
            keys, values = (Tensor.stack([*map(joined.take_rows, part)]) for part in np.hsplit(rows, [self.plain_size]))
            tensors[name.replace("kv_b", "k_b")] = keys.map_entries(Tensor.transposed, keys.shape[:0:-1])
            tensors[name.replace("kv_b", "v_b")] = values
