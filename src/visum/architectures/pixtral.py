"""Pixtral's tower and Mistral 3's projector, which LightOnOCR has too."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from visum.architectures.llama import interleave_halves
from visum.architectures.projector import MergerProjector
from visum.architectures.tower import CLIP_MEAN, CLIP_STD, GatedTower, activation_key, pixel_key
from visum.checkpoint.key_table import Reading, has_tensor, key
from visum.checkpoint.settings import REQUIRED
from visum.checkpoint.tensor_names import layer_names
from visum.layers.blocks import activate, linear, rms_norm
from visum.layers.encoder_graph import EncoderGraph
from visum.layers.graph import Node
from visum.layers.rope import GridRope
from visum.ops.program import Activation
from visum.ops.tensor import Tensor

_LAYER_NAMES = {"attention_norm": "ln1", "ffn_norm": "ln2", "attention.o_proj": "attn_out"}
_LAYER_NAMES |= {f"attention.{part}_proj": f"attn_{part}" for part in "qkv"}
_LAYER_NAMES |= {f"feed_forward.{part}_proj": f"ffn_{part}" for part in ("gate", "up", "down")}
_PROJECTOR_NAMES = {
    "norm": "input_norm",
    "patch_merger.merging_layer": "patch_merger",
    "linear_1": "1",
    "linear_2": "2",
}


def _rope_base(reading: Reading) -> float:
    vision, rope = reading.settings, reading.settings.section("rope_parameters")
    rope.require("rope_type", "default", "axial")
    vision.require("head_dim", reading.so_far.width // reading.so_far.heads)
    vision.raw("rope_theta")
    return rope.number("rope_theta") if "rope_theta" in rope else vision.number("rope_theta", 1e4)


@dataclass(frozen=True, kw_only=True)
class Pixtral(GatedTower):
    tensor_names = layer_names("transformer.layers", "v.blk", _LAYER_NAMES) | {
        "patch_conv": "v.patch_embd",
        "ln_pre": "v.pre_ln",
    }
    biased = False

    width: int = key("hidden_size", "embedding_length", 1024, gguf_default=REQUIRED)
    layers: int = key("num_hidden_layers", "block_count", 24, gguf_default=REQUIRED)
    heads: int = key("num_attention_heads", "attention.head_count", 16, gguf_default=REQUIRED)
    eps: float = key(None, "attention.layer_norm_epsilon", 1e-5)
    activation: Activation = activation_key("hidden_act", "vision", "gelu", silu_flag=True)
    mean: tuple[float, ...] = pixel_key("image_mean", CLIP_MEAN)
    std: tuple[float, ...] = pixel_key("image_std", CLIP_STD)
    rope_base: float = key(_rope_base, "visum.vision.rope_base", 1e4)

    def forward(self, graph: EncoderGraph) -> list[Node]:
        x = graph.tap(self.norm(self.embed_patches(graph, bias=False), "v.pre_ln"))
        rope = GridRope(self.head_size, self.rope_base, "adjacent", "row", staggered=True)
        for _ in graph.layers(self.layers, "v.blk"):
            x = self.block(graph, x, rope)
        return [x]

    def to_gguf_layout(self, tensors: dict[str, Tensor]) -> None:
        for name in filter(re.compile(r"v\.blk\.\d+\.attn_[qk]\.weight").fullmatch, tensors):
            tensors[name] = interleave_halves(tensors[name], self.head_size)

    def is_inert(self, tensor_name: str) -> bool:
        return tensor_name == "v.token_embd.img_break"  # llama.cpp's copy of a row of the decoder's table


def _decoder_eps(reading: Reading) -> float:
    name = "attention.layer_norm_rms_epsilon" if reading.files.is_gguf else "rms_norm_eps"
    return reading.files.section("text").number(name, 1e-6)


@dataclass(frozen=True, kw_only=True)
class PixtralProjector(MergerProjector):
    section = "top"
    tensor_names = {
        f"{home}.{name}": f"mm.{gguf}"
        for home in ("multi_modal_projector", "vision_projection")
        for name, gguf in _PROJECTOR_NAMES.items()
    }
    only = {"vision_feature_layer": (-1,)}

    eps: float = key(_decoder_eps, _decoder_eps)
    activation: Activation = activation_key("projector_hidden_act", "projector", "gelu")
    biased: bool = key("multimodal_projector_bias", has_tensor("mm.1.bias"), False)

    def forward(self, graph: EncoderGraph, states: Sequence[Node], width: int) -> Node:
        x = rms_norm(states[0], "mm.input_norm", self.eps)
        x = self.convolve(graph, x, graph.weight("mm.patch_merger.weight", x.width, x.width * self.merge**2))
        return linear(activate(linear(x, "mm.1", bias=self.biased), self.activation), "mm.2", width, bias=self.biased)
