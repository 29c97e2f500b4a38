"""GLM-OCR: GLM-4's decoder, with four norms a layer, and a tower and projector of its own."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from visum.architectures.decoder import TENSOR_NAMES, Decoder, context_key, kv_heads_key, layers_without_drafts
from visum.architectures.projector import MergerProjector
from visum.architectures.qwen2_vit import Qwen2Vit
from visum.architectures.qwen3_vit import split_frames
from visum.architectures.rope_keys import rope_key
from visum.architectures.tower import GatedTower, activation_key
from visum.checkpoint.key_table import key
from visum.checkpoint.settings import REQUIRED
from visum.checkpoint.tensor_names import layer_names
from visum.layers.blocks import activate, layer_norm, linear, matmul, rms_norm
from visum.layers.decoder_graph import DecoderGraph
from visum.layers.encoder_graph import EncoderGraph
from visum.layers.graph import Node
from visum.layers.rope import Rope
from visum.ops.program import Activation
from visum.ops.tensor import Tensor

_LAYER_NAMES = {"post_self_attn_layernorm": "post_attention_norm", "post_mlp_layernorm": "post_ffw_norm"}
_LAYER_NAMES |= {"mlp.gate_up_proj": "ffn_up"}
_MERGER_NAMES = {"proj": "model.fc", "post_projection_norm": "post_norm"}
_MERGER_NAMES |= {f"{part}_proj": part for part in ("gate", "up", "down")}


@dataclass(frozen=True, kw_only=True)
class Glm4Text(Decoder):
    architecture = "glm4"
    model_types = ("glm_ocr_text",)
    tensor_names = TENSOR_NAMES | layer_names("layers", "blk", _LAYER_NAMES)
    only = {"hidden_act": ("silu",)}

    layers: int = key("num_hidden_layers", layers_without_drafts, 16, write=lambda text: {"block_count": text.layers})
    kv_heads: int = kv_heads_key(8)
    eps: float = key("rms_norm_eps", "attention.layer_norm_rms_epsilon", 1e-5, gguf_default=REQUIRED)
    context: int = context_key(131072)
    rope: Rope = rope_key(1e4, sections=(8, 12, 12))

    def forward(self, graph: DecoderGraph) -> Node:
        x, norm = graph.embed(), self.norm
        for _ in graph.layers(self.layers):
            x = x + norm(self.attention(graph, norm(x, "attn_norm"), self.rope), "post_attention_norm")
            x = x + norm(self.feed_forward(norm(x, "ffn_norm")), "post_ffw_norm")
        return self.logits(graph, norm(x, "output_norm"))

    def feed_forward(self, x: Node) -> Node:
        """One matrix holds the gate, and then up."""
        hidden = x.graph.weight("ffn_down.weight", x.width, None).shape[1]
        both = x.graph.weight("ffn_up.weight", 2 * hidden, x.width)
        gate, up = (matmul(x, both.take_rows(rows)) for rows in np.arange(2 * hidden, dtype=np.int32).reshape(2, -1))
        return linear(activate(gate, "silu") * up, "ffn_down", x.width)

    def to_gguf_layout(self, tensors: dict[str, Tensor]) -> None:
        """A checkpoint's RoPE turns neighbours. In GGUF each head's even rows come first."""
        for name in filter(re.compile(r"blk\.\d+\.attn_[qk]\.weight").fullmatch, tensors):
            if (shape := tensors[name].shape) and not shape[0] % self.head_size:
                rows = np.arange(shape[0], dtype=np.int32).reshape(-1, self.head_size // 2, 2)
                tensors[name] = tensors[name].take_rows(rows.swapaxes(1, 2).ravel())


@dataclass(frozen=True, kw_only=True)
class GlmVit(Qwen2Vit, GatedTower):
    tensor_names = Qwen2Vit.tensor_names | {"post_layernorm": "v.post_ln"}
    tensor_names |= layer_names("blocks", "v.blk", {f"attn.{part}_norm": f"attn_{part}_norm" for part in "qk"})
    only = {"temporal_patch_size": (2,), "attention_bias": (True,)}

    width: int = key("hidden_size", "embedding_length", 1024, gguf_default=REQUIRED)
    layers: int = key("depth", "block_count", 24, gguf_default=REQUIRED)
    eps: float = key("rms_norm_eps", "attention.layer_norm_epsilon", 1e-5, gguf_default=REQUIRED)
    activation: Activation = activation_key("hidden_act", "vision", "silu")

    def forward(self, graph: EncoderGraph) -> list[Node]:
        return [self.norm(state, "v.post_ln") for state in super().forward(graph)]

    def embed(self, graph: EncoderGraph, *, bias: bool = True) -> Node:
        return super().embed(graph, bias=bias)

    def qkv(self, x: Node) -> list[Node]:
        q, k, v = super().qkv(x)
        return [
            rms_norm(q, "attn_q_norm", self.eps, self.head_size),
            rms_norm(k, "attn_k_norm", self.eps, self.head_size),
            v,
        ]

    def to_gguf_layout(self, tensors: dict[str, Tensor]) -> None:
        split_frames(tensors)


@dataclass(frozen=True, kw_only=True)
class GlmProjector(MergerProjector):
    tensor_names = {f"merger.{name}": f"mm.{gguf}" for name, gguf in _MERGER_NAMES.items()} | {
        "downsample": "mm.patch_merger"
    }

    def forward(self, graph: EncoderGraph, states: Sequence[Node], width: int) -> Node:
        kernel = graph.weight("mm.patch_merger.weight", width, states[0].width, self.merge, self.merge)
        x = self.convolve(graph, states[0], kernel, graph.weight("mm.patch_merger.bias", width))
        x = activate(layer_norm(linear(x, "mm.model.fc", width), "mm.post_norm", 1e-5), "gelu")
        gate = activate(linear(x, "mm.gate"), "silu")
        return linear(gate * linear(x, "mm.up", gate.width), "mm.down", width)
