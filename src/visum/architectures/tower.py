"""What vision towers share: the keys that all have, and the blocks that most compose."""

import math
import re
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self, get_args

from visum.checkpoint.key_table import KeyTable, Reading, choice, key
from visum.checkpoint.model_files import ModelFiles
from visum.checkpoint.settings import REQUIRED
from visum.errors import ModelError
from visum.layers.blocks import layer_norm, linear, matmul, mlp
from visum.layers.encoder_graph import EncoderGraph
from visum.layers.graph import Node
from visum.layers.rope import GridRope
from visum.ops.program import Activation
from visum.ops.tensor import Tensor

CLIP_MEAN, CLIP_STD = (0.48145466, 0.4578275, 0.40821073), (0.26862954, 0.26130258, 0.27577711)
POSITION_TABLE = "v.position_embd.weight"
_ACTIVATIONS = {"gelu_pytorch_tanh": "gelu_tanh", "gelu_new": "gelu_tanh"}
_ACTIVATIONS |= {name: name for name in ("gelu", "quick_gelu", "silu")}


def activation_key(name: str, part: str, default: Activation, **options: Any) -> Any:
    """`part` is "vision" or "projector". Only visum's own GGUF files say which GELU they mean."""
    own = f"visum.{part}.activation"

    def write(table: Any) -> dict[str, Any]:
        return {own: table.activation} | (
            {"clip.use_gelu": table.activation.startswith("gelu")} if part == "vision" else {}
        )

    in_gguf = choice(own, {name: name for name in get_args(Activation)})
    return key(choice(name, _ACTIVATIONS), in_gguf, default, write=write, **options)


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


@dataclass(frozen=True, kw_only=True)
class Tower(KeyTable, ABC):
    """The defaults are SigLIP's. An architecture declares a field again to give it another."""

    section = "vision"
    inert_keys = "image_size"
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

    def embed_patches(self, graph: EncoderGraph, name: str = "v.patch_embd.weight", *, bias: bool = True) -> Node:
        kernel = graph.weight(name, self.width, 3, self.patch, self.patch).reshape(self.width, 3 * self.patch**2)
        return matmul(graph.patches(), kernel, graph.weight("v.patch_embd.bias", self.width) if bias else None)

    def grid_table(self, graph: EncoderGraph, rows: int, columns: int) -> Tensor:
        """The position table as [rows, columns, width]. Files have it so, or flat."""
        flat = POSITION_TABLE not in graph.weights or len(graph.weights.tensors[POSITION_TABLE].shape) != 3
        shape = (rows * columns,) if flat else (rows, columns)
        return graph.weight(POSITION_TABLE, *shape, self.width).reshape(rows, columns, self.width)

    def qkv(self, x: Node, *, bias: bool = True) -> list[Node]:
        """From one stacked matrix, or three."""
        if x.graph.has("attn_qkv.weight"):
            return linear(x, "attn_qkv", 3 * self.width, bias=bias).chunk(3)
        return [linear(x, f"attn_{part}", self.width, bias=bias) for part in "qkv"]

    def block(self, graph: EncoderGraph, x: Node, rope: GridRope | None = None) -> Node:
        """The vision transformer's usual layer: norms first, and a bias on everything."""
        q, k, v = self.qkv(self.norm(x, "ln1"))
        x = x + linear(graph.attend(q, k, v, self.heads, rope), "attn_out", self.width, bias=True)
        return graph.tap(x + mlp(self.norm(x, "ln2"), self.activation, bias=True))
