"""Qwen3-VL's decoder with a mixture of experts in place of every feed-forward network."""

from dataclasses import dataclass

from visum.architectures import expert_tensors
from visum.architectures.decoder import TENSOR_NAMES, head_size_key, kv_heads_key
from visum.architectures.qwen3 import Qwen3VlText
from visum.checkpoint.key_table import AllowedValues, key
from visum.layers.experts import route, routed_experts
from visum.layers.graph import Node
from visum.ops.tensor import Tensor

ALL_LAYERS_SPARSE: AllowedValues = {"hidden_act": ("silu",), "decoder_sparse_step": (1,), "mlp_only_layers": ([],)}
TRAINING_KEYS = "norm_topk_prob|router_aux_loss_coef|output_router_logits"  # the reference always normalises


@dataclass(frozen=True, kw_only=True)
class Qwen3VlMoeText(Qwen3VlText):
    architecture = "qwen3vlmoe"
    model_types = ("qwen3_vl_moe_text", "qwen3_vl_moe")
    tensor_names = TENSOR_NAMES | expert_tensors.TENSOR_NAMES
    only = ALL_LAYERS_SPARSE
    inert_keys = f"{Qwen3VlText.inert_keys}|{TRAINING_KEYS}"
    unquantised = expert_tensors.ROUTERS

    kv_heads: int = kv_heads_key(16)
    head_size: int = head_size_key()
    experts: int = key(
        lambda r: r.settings.integer("num_local_experts" if "num_local_experts" in r.settings else "num_experts", 60),
        "expert_count",
    )
    chosen_experts: int = key("num_experts_per_tok", "expert_used_count")
    expert_width: int = key("moe_intermediate_size", "expert_feed_forward_length")

    def feed_forward(self, x: Node) -> Node:
        return routed_experts(x, route(x, self.experts, self.chosen_experts), self.experts, "silu")

    def to_gguf_layout(self, tensors: dict[str, Tensor]) -> None:
        expert_tensors.stack_experts(tensors, self.width)
