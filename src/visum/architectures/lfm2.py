"""LFM2: most layers mix with a gated short convolution, and the rest with attention."""

from dataclasses import dataclass
from typing import Any

from visum.architectures.decoder import TENSOR_NAMES, Decoder, context_key, layers_of_type, tied_key
from visum.architectures.rope_keys import rope_key
from visum.checkpoint.key_table import Reading, key
from visum.checkpoint.settings import REQUIRED
from visum.checkpoint.tensor_names import layer_names
from visum.layers.blocks import gated_mlp, linear
from visum.layers.decoder_graph import DecoderGraph
from visum.layers.graph import Node
from visum.layers.recurrent import causal_conv
from visum.layers.rope import Rope
from visum.ops.tensor import Tensor

_LAYER_NAMES = {
    "operator_norm": "attn_norm",
    "ffn_norm": "ffn_norm",
    "self_attn.out_proj": "attn_output",
    **{f"self_attn.{part}_layernorm": f"attn_{part}_norm" for part in "qk"},
    **{f"conv.{part}": f"shortconv.{part}" for part in ("in_proj", "conv", "out_proj")},
    **{f"feed_forward.w{number}": f"ffn_{part}" for number, part in enumerate(("gate", "down", "up"), 1)},
}
_KV_HEADS = "attention.head_count_kv"  # for each layer, and 0 for a convolution


def _checkpoint_conv_layers(reading: Reading) -> frozenset[int]:
    text, layers = reading.settings, range(min(reading.so_far.layers, len(reading.files.tensors)))
    if "layer_types" not in text:
        return frozenset(layers) - set(text.integers("full_attn_idxs", tuple(layers)))
    return layers_of_type(reading, "conv")


def _gguf_conv_layers(reading: Reading) -> frozenset[int]:
    return frozenset(layer for layer, count in enumerate(reading.settings.integers(_KV_HEADS)) if not count)


def _per_layer_heads(lfm2: "Lfm2") -> dict[str, Any]:
    return {_KV_HEADS: [0 if layer in lfm2.conv_layers else lfm2.kv_heads for layer in range(lfm2.layers)]}


@dataclass(frozen=True, kw_only=True)
class Lfm2(Decoder):
    architecture = "lfm2"
    model_types = ("lfm2",)
    # "embedding_norm" is the final norm, despite its name.
    tensor_names = TENSOR_NAMES | layer_names("layers", "blk", _LAYER_NAMES) | {"embedding_norm": "token_embd_norm"}
    unquantised = r".*shortconv\.conv\.weight"
    only = {"hidden_act": ("silu",)}
    inert_keys = rf"{Decoder.inert_keys}|block_.*|conv_dim.*|num_heads|use_pos_enc|full_attn_idxs|theta"

    kv_heads: int = key("num_key_value_heads", lambda r: max((1, *r.settings.integers(_KV_HEADS))), 8)
    eps: float = key("norm_eps", "attention.layer_norm_rms_epsilon", 1e-5, gguf_default=REQUIRED)
    context: int = context_key(128000)
    rope: Rope = rope_key(1e6)
    tied: bool = tied_key(True)
    conv_layers: frozenset[int] = key(_checkpoint_conv_layers, _gguf_conv_layers, write=_per_layer_heads)
    conv_taps: int = key("conv_L_cache", "shortconv.l_cache", 3)

    def forward(self, graph: DecoderGraph) -> Node:
        x = graph.embed()
        for layer in graph.layers(self.layers):
            y = self.norm(x, "attn_norm")
            x = x + (
                self.short_conv(y)
                if layer in self.conv_layers
                else self.attention(graph, y, self.rope, head_norms=True)
            )
            x = x + gated_mlp(self.norm(x, "ffn_norm"), "silu")
        # Early files have the usual name for the final norm.
        return self.logits(graph, self.norm(x, "output_norm" if graph.has("output_norm.weight") else "token_embd_norm"))

    def short_conv(self, x: Node) -> Node:
        input_gate, output_gate, signal = linear(x, "shortconv.in_proj", 3 * x.width).chunk(3)
        mixed = output_gate * causal_conv(input_gate * signal, "shortconv.conv", self.conv_taps)
        return linear(mixed, "shortconv.out_proj", x.width)

    def to_gguf_layout(self, tensors: dict[str, Tensor]) -> None:
        for name, tensor in tensors.items():
            if name.endswith("shortconv.conv.weight") and tensor.shape[1:-1] == (1,):
                tensors[name] = tensor.reshape(tensor.shape[0], tensor.shape[-1])
