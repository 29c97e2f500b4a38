"""What decoder architectures share: the keys that all have, and the blocks that most compose."""

import re
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, Self

from visum.architectures.rope_keys import rope_key
from visum.checkpoint.key_table import KeyTable, Reading, key
from visum.checkpoint.model_files import ModelFiles
from visum.checkpoint.settings import REQUIRED
from visum.checkpoint.tensor_names import layer_names
from visum.errors import ModelError
from visum.layers.blocks import linear, rms_norm, stacked_or_apart
from visum.layers.decoder_graph import DecoderGraph
from visum.layers.graph import Node
from visum.layers.rope import Rope
from visum.layers.step import CAUSAL, Mask
from visum.ops.program import KvSlot
from visum.ops.tensor import Tensor

TENSOR_NAMES = {"embed_tokens": "token_embd", "norm": "output_norm", "lm_head": "output"} | layer_names(
    "layers",
    "blk",
    {
        "input_layernorm": "attn_norm",
        "post_attention_layernorm": "ffn_norm",
        "self_attn.o_proj": "attn_output",
        **{f"self_attn.{part}_proj": f"attn_{part}" for part in "qkv"},
        **{f"self_attn.{part}_norm": f"attn_{part}_norm" for part in "qk"},
        **{f"mlp.{part}_proj": f"ffn_{part}" for part in ("gate", "up", "down")},
    },
)


def context_key(default: int) -> Any:
    return key("max_position_embeddings", "context_length", default, gguf_default=REQUIRED)


def kv_heads_key(default: int | None = None) -> Any:
    """None: as many as there are query heads."""
    return key("num_key_value_heads", "attention.head_count_kv", default or _heads, gguf_default=_heads)


def head_size_key(default: int | None = None) -> Any:
    """None: the width, shared out among the heads."""

    def write(decoder: "Decoder") -> dict[str, int]:
        return dict.fromkeys(("attention.key_length", "attention.value_length"), decoder.head_size)

    return key("head_dim", "attention.key_length", default or _share, gguf_default=_share, write=write)


def tied_key(default: bool) -> Any:
    """As in transformers, a stored head is used even if the settings say that it is tied."""

    def in_checkpoint(reading: Reading) -> bool:
        homes, names = (reading.files.section("top"), reading.settings), ("tie_word_embeddings", "tie_embedding")
        ties = [settings.flag(name) for settings in homes for name in names if name in settings]
        return headless(reading) and any(ties or [default])

    def headless(reading: Reading) -> bool:
        return "output.weight" not in reading.files.tensors

    return key(in_checkpoint, headless)


def add_one(tensor: Tensor) -> Tensor:
    """Some checkpoints store a norm's weight less one."""
    return Tensor.from_floats(tensor.to_float() + 1)


def layers_of_type(reading: Reading, kind: str) -> frozenset[int]:
    """From a checkpoint's `layer_types`, in which every other layer must be full attention."""
    kinds, count = reading.settings.raw("layer_types"), reading.so_far.layers
    if not isinstance(kinds, list) or len(kinds) != count or any(k not in (kind, "full_attention") for k in kinds):
        raise ModelError(
            f"{reading.settings.origin}: layer_types must say {kind} or full_attention for each of {count} layers."
        )
    return frozenset(layer for layer, own in enumerate(kinds) if own == kind)


def layers_without_drafts(reading: Reading) -> int:
    """GGUF's count includes the layers for multi-token prediction, which the reference does not run."""
    drafts = reading.settings.integer("nextn_predict_layers", 0, minimum=0)
    return reading.settings.integer("block_count", minimum=drafts + 1) - drafts


def _draft_layers(reading: Reading) -> int:
    name = "nextn_predict_layers" if reading.files.is_gguf else "num_nextn_predict_layers"
    return reading.settings.integer(name, minimum=0) if name in reading.settings else 0


def _heads(read: Any) -> int:
    return int(read.heads)


def _share(read: Any) -> int:
    return int(read.width // read.heads) or 1


@dataclass(frozen=True, kw_only=True)
class Decoder(KeyTable, ABC):
    """The defaults are Llama's. An architecture declares a field again to give it another."""

    section = "text"
    tensor_names = TENSOR_NAMES
    inert_keys = r"attention\.value_length"
    architecture: ClassVar[str]  # in GGUF
    model_types: ClassVar[tuple[str, ...]]  # in a checkpoint

    width: int = key("hidden_size", "embedding_length", 4096, gguf_default=REQUIRED)
    layers: int = key("num_hidden_layers", "block_count", 32, gguf_default=REQUIRED)
    heads: int = key("num_attention_heads", "attention.head_count", 32, gguf_default=REQUIRED)
    kv_heads: int = kv_heads_key()
    head_size: int = head_size_key()
    eps: float = key("rms_norm_eps", "attention.layer_norm_rms_epsilon", 1e-6, gguf_default=REQUIRED)
    context: int = context_key(2048)
    rope: Rope = rope_key(1e4)
    tied: bool = tied_key(False)  # the embedding table is the output head too
    draft_layers: int = key(_draft_layers, _draft_layers, repr=False, compare=False)  # stored after the others

    def __post_init__(self) -> None:
        if self.heads % self.kv_heads:
            heads = f"{self.heads} heads of size {self.head_size} over {self.kv_heads} key heads"
            raise ModelError(f"a decoder cannot have {heads}. Download or convert the model again.")

    @classmethod
    def read(cls, files: ModelFiles, defaults: Mapping[str, Any] = {}, **fixed: Any) -> Self:
        decoder = super().read(files, defaults, **fixed)
        held = len({name.split(".")[1] for name in files.tensors if name.startswith("blk.")})
        if held < decoder.layers:
            raise ModelError(
                f"{files.origin}: {'block_count' if files.is_gguf else 'num_hidden_layers'} is {decoder.layers}, and "
                f"the weights have {held} layers. Check that the settings belong to them, or download them again."
            )
        return decoder

    @property
    def image_width(self) -> int:
        return self.width

    @abstractmethod
    def forward(self, graph: DecoderGraph) -> Node:
        """Record a step, and return its logits."""

    def norm(self, x: Node, name: str | None, size: int | None = None) -> Node:
        return rms_norm(x, name, self.eps, size)

    def attention(
        self,
        graph: DecoderGraph,
        x: Node,
        rope: Rope,
        mask: Mask = CAUSAL,
        *,
        scale: float | None = None,
        head_norms: bool = False,
        query_factors: Node | None = None,
        qkv_bias: bool = False,
        output_bias: bool = False,
    ) -> Node:
        """Grouped-query attention, with a KV slot of its own."""
        size = self.head_size
        widths = {"attn_q": self.heads * size} | dict.fromkeys(("attn_k", "attn_v"), self.kv_heads * size)
        q, k, v = stacked_or_apart(x, "attn_qkv", widths, bias=qkv_bias)
        if head_norms:
            q, k = self.norm(q, "attn_q_norm", size), self.norm(k, "attn_k_norm", size)
        q = q * query_factors if query_factors else q
        slot = KvSlot(self.kv_heads, size, size, mask.window)
        mixed = graph.attend(q, k, v, slot, rope, mask, size**-0.5 if scale is None else scale)
        return linear(mixed, "attn_output", x.width, bias=output_bias)

    def logits(self, graph: DecoderGraph, x: Node) -> Node:
        return graph.output_head(x, graph.table if self.tied else graph.weight("output.weight", *graph.table.shape))

    def is_inert(self, tensor_name: str) -> bool:
        layer = re.match(r"(?:blk|(?:model\.|language_model\.)*layers)\.(\d+)\.", tensor_name)
        is_draft = layer is not None and 0 <= int(layer[1]) - self.layers < self.draft_layers
        return is_draft or tensor_name.endswith("rotary_emb.inv_freq")
