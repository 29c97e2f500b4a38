"""What vision towers share: the keys that all have, and the blocks that most compose."""

import math
import re
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, Self, get_args

import numpy as np

from visum.checkpoint.key_table import KeyTable, Reading, choice, key
from visum.checkpoint.model_files import ModelFiles
from visum.checkpoint.settings import REQUIRED
from visum.errors import ModelError
from visum.layers.blocks import gated_mlp, layer_norm, linear, matmul, mlp, rms_norm
from visum.layers.encoder_graph import EncoderGraph
from visum.layers.graph import Node
from visum.layers.rope import GridRope
from visum.ops.program import Activation
from visum.ops.tensor import Ints, Tensor

CLIP_MEAN, CLIP_STD = (0.48145466, 0.4578275, 0.40821073), (0.26862954, 0.26130258, 0.27577711)
POSITION_TABLE = "v.position_embd.weight"
_ACTIVATIONS = {"gelu_pytorch_tanh": "gelu_tanh", "gelu_new": "gelu_tanh"}
_ACTIVATIONS |= {name: name for name in ("gelu", "quick_gelu", "silu")}


def activation_key(name: str, part: str, default: Activation, *, silu_flag: bool = False) -> Any:
    """`part` is "vision" or "projector". Only visum's own GGUF files say which GELU they mean.

    With `silu_flag`, the tower comes with either, and any file's `clip.use_silu` tells which.
    """
    own = f"visum.{part}.activation"

    def in_gguf(reading: Reading) -> Any:
        if silu_flag and reading.files.root("vision").flag("clip.use_silu", False):
            return "silu"
        return choice(own, {name: name for name in get_args(Activation)})(reading)

    def write(table: Any) -> dict[str, Any]:
        flags = {
            "clip.use_gelu": table.activation.startswith("gelu"),
            "clip.use_silu": table.activation == "silu" or None,
        }
        return {own: table.activation} | (flags if part == "vision" else {})

    return key(choice(name, _ACTIVATIONS), in_gguf, default, write=write)


def pixel_key(name: str, default: tuple[float, ...]) -> Any:
    """The mean or the deviation of pixels from 0 to 1, with the processor's rescaling folded in."""

    def in_checkpoint(reading: Reading) -> tuple[float, ...]:
        processor = reading.files.section("processor")
        factor, values = processor.number("rescale_factor", 1 / 255), processor.numbers(name, reading.default)
        rescale = 255 * factor if processor.flag("do_rescale", True) else 255
        if rescale <= 0:
            processor.require("rescale_factor", 1 / 255)
        if not processor.flag("do_normalize", True):
            values = (float(name == "image_std"),)
        return tuple(value / rescale for value in values) * (3 if len(values) == 1 else 1)

    return key(in_checkpoint, name, default, gguf_default=REQUIRED)


def stored_table(reading: Reading) -> tuple[int, int]:
    """The rows and columns of the position table, from its tensor."""
    tensors = reading.files.tensors
    if POSITION_TABLE not in tensors or len(shape := tensors[POSITION_TABLE].shape) < 2:
        raise ModelError(f"{reading.files.origin}: there is no position table (v.position_embd). Download it again.")
    side = math.isqrt(max(shape[0] - ("v.class_embd" in tensors), 1))
    return (shape[0], shape[1]) if len(shape) == 3 else (side, side)


def channels_first(patch: int) -> Ints:
    """The order that takes a patch's values from (y, x, channel) to (channel, y, x)."""
    return np.arange(3 * patch**2, dtype=np.int32).reshape(-1, 3).T.ravel()


def split_qkv(tensors: dict[str, Tensor]) -> None:
    for name in [
        name for name, tensor in tensors.items() if re.match(r"v\.blk\.\d+\.attn_qkv\.", name) and tensor.shape
    ]:
        joined = tensors.pop(name)
        thirds = np.array_split(np.arange(joined.shape[0], dtype=np.int32), 3)
        tensors |= {name.replace("qkv", part): joined.take_rows(rows) for part, rows in zip("qkv", thirds, strict=True)}


@dataclass(frozen=True, kw_only=True)
class Tower(KeyTable, ABC):
    """The defaults are SigLIP's. An architecture declares a field again to give it another."""

    section = "vision"
    inert_keys = "image_size"
    biased: ClassVar[bool] = True  # every linear layer of a block
    unquantised = r"v\.position_embd\.weight"

    width: int = key("hidden_size", "embedding_length", 768, gguf_default=REQUIRED)
    layers: int = key("num_hidden_layers", "block_count", 12, gguf_default=REQUIRED)
    heads: int = key("num_attention_heads", "attention.head_count", 12, gguf_default=REQUIRED)
    patch: int = key("patch_size", "patch_size", 16, gguf_default=REQUIRED)
    eps: float = key("layer_norm_eps", "attention.layer_norm_epsilon", 1e-6, gguf_default=REQUIRED)
    activation: Activation = activation_key("hidden_act", "vision", "gelu_tanh")
    mean: tuple[float, ...] = pixel_key("image_mean", (0.5,) * 3)
    std: tuple[float, ...] = pixel_key("image_std", (0.5,) * 3)

    def __post_init__(self) -> None:
        if self.width % self.heads:
            raise ModelError(f"a vision width of {self.width} cannot be split into {self.heads} heads.")
        huge = any(abs(value) > 1e30 for value in self.mean + self.std)  # pixels are normalised in float32
        if len(self.mean) != 3 or len(self.std) != 3 or 0 in self.std or huge:
            raise ModelError(f"the pixel mean {self.mean} and deviation {self.std} must be three usable numbers each.")

    @classmethod
    def read(cls, files: ModelFiles, defaults: Mapping[str, Any] = {}, **fixed: Any) -> Self:
        tower = super().read(files, defaults, **fixed)
        if files.is_gguf and (up := files.tensors.get("v.blk.0.ffn_up.weight")) and up.shape[-1:] != (tower.width,):
            files.corrections.append(
                "the tower's ffn_up and ffn_down are swapped in the file; they are told apart by shape"
            )
            swap = {"up": "down", "down": "up"}
            files.tensors = {
                re.sub(r"^(v\.blk\.\d+\.ffn_)(up|down)\b", lambda match: match[1] + swap[match[2]], name): tensor
                for name, tensor in files.tensors.items()
            }
        return tower

    @property
    def head_size(self) -> int:
        return self.width // self.heads

    @abstractmethod
    def forward(self, graph: EncoderGraph) -> list[Node]:
        """Record the tower, and return the hidden states that the projector reads."""

    def norm(self, x: Node, name: str) -> Node:
        return layer_norm(x, name, self.eps)

    def embed_patches(self, graph: EncoderGraph, *, bias: bool = True, frame: int = 0) -> Node:
        """Where a patch spans two frames, each has a kernel."""
        name = f"v.patch_embd.weight.{frame}" if frame else "v.patch_embd.weight"
        kernel = graph.weight(name, self.width, 3, self.patch, self.patch).reshape(self.width, 3 * self.patch**2)
        return matmul(graph.patches(frame), kernel, graph.weight("v.patch_embd.bias", self.width) if bias else None)

    def grid_table(self, graph: EncoderGraph, rows: int, columns: int) -> Tensor:
        """The position table as [rows, columns, width]. Files have it so, or flat."""
        flat = POSITION_TABLE not in graph.weights or len(graph.weights.tensors[POSITION_TABLE].shape) != 3
        shape = (rows * columns,) if flat else (rows, columns)
        return graph.weight(POSITION_TABLE, *shape, self.width).reshape(rows, columns, self.width)

    def qkv(self, x: Node) -> list[Node]:
        """From one stacked matrix, or three."""
        if x.graph.has("attn_qkv.weight"):
            return linear(x, "attn_qkv", 3 * self.width, bias=self.biased).chunk(3)
        return [linear(x, f"attn_{part}", self.width, bias=self.biased) for part in "qkv"]

    def feed_forward(self, x: Node) -> Node:
        return mlp(x, self.activation, bias=self.biased)

    def block(self, graph: EncoderGraph, x: Node, rope: GridRope | None = None, **attention: Any) -> Node:
        """The vision transformer's usual layer. `attention` holds further options of `EncoderGraph.attend`."""
        q, k, v = self.qkv(self.norm(x, "ln1"))
        x = x + linear(graph.attend(q, k, v, self.heads, rope, **attention), "attn_out", self.width, bias=self.biased)
        return graph.tap(x + self.feed_forward(self.norm(x, "ln2")))


class GatedTower(Tower):
    """With a decoder's blocks: RMSNorm, and a gated feed-forward network."""

    def norm(self, x: Node, name: str) -> Node:
        return rms_norm(x, name, self.eps)

    def feed_forward(self, x: Node) -> Node:
        return gated_mlp(x, self.activation, bias=self.biased)
