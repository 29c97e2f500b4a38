"""The ops. A model records a forward pass as a flat list of them, and a back end replays the list.

Every value is a matrix. Its width is fixed and its row count is named, so that one program serves every call.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field, fields
from typing import Literal

from visum.ops.tensor import Tensor

Activation = Literal["gelu", "gelu_tanh", "quick_gelu", "silu"]


@dataclass(frozen=True, eq=False)
class Value:
    rows: str  # values with the same name have the same number of rows in a call
    width: int
    integer: bool = False  # int32, not float32


@dataclass(frozen=True)
class Normalisation:
    """LayerNorm, or RMSNorm when there is no bias."""

    weight: Tensor
    bias: Tensor | None
    eps: float


@dataclass(frozen=True, eq=False)
class Op:
    out: Value

    def operands(self) -> Iterator[Value]:
        for entry in fields(self)[1:]:
            content = getattr(self, entry.name)
            yield from (item for item in (content if isinstance(content, tuple) else (content,)) if type(item) is Value)


@dataclass(frozen=True, eq=False)
class Embed(Op):
    """Row i is `scale * table[id]`, or `scale * given[-1 - id]` for a negative id."""

    ids: Value
    table: Tensor
    given: Value
    scale: float = 1.0


@dataclass(frozen=True, eq=False)
class Norm(Op):
    x: Value
    norm: Normalisation


@dataclass(frozen=True, eq=False)
class Linear(Op):
    """`residual + scale * activation(norm(x) @ W.T + bias)`, where W stacks `weights`, whose types may differ.

    When `gated`, there are two weights, and the activation of the first product multiplies the second.
    """

    x: Value
    weights: tuple[Tensor, ...]
    biases: tuple[Tensor, ...] = ()  # one for each weight, or none
    norm: Normalisation | None = None
    activation: Activation | None = None
    gated: bool = False
    scale: float = 1.0
    residual: Value | None = None


@dataclass(frozen=True, eq=False)
class Attention(Op):
    """Unmasked attention within each of `Call.views`. A row of `qkv` is all Q heads, all K heads, all V heads.

    A row of `rotation` is head_size / 2 cosines, then as many sines. Angle i turns dimensions 2i and 2i + 1 of Q and K.
    """

    qkv: Value
    heads: int
    head_size: int
    scale: float
    rotation: Value | None = None


@dataclass(frozen=True, eq=False)
class CachedAttention(Op):
    """Append each of `Call.spans` to its sequence's cache, and attend to what `Span.visibility` allows.

    Q and K are normalised per head, then turned: angle i of `rotation` turns dimensions i and i + head_size / 2.
    Query head h reads KV head `h // (heads // kv_heads)`.
    """

    qkv: Value
    rotation: Value
    layer: int  # among the attention layers
    heads: int
    kv_heads: int
    head_size: int
    scale: float
    query_norm: Normalisation | None = None
    key_norm: Normalisation | None = None


@dataclass(frozen=True, eq=False)
class ShortConv(Op):
    """With `x` split into thirds B, C and z: C times the causal depthwise convolution of B * z along each sequence."""

    x: Value
    kernel: Tensor  # [width, taps]; the last tap weighs the current row
    layer: int  # among the convolution layers


@dataclass(frozen=True, eq=False)
class Gather(Op):
    """Row i joins, for each entry of `indexes[i]` in turn, that row of every source."""

    sources: tuple[Value, ...]
    indexes: Value


@dataclass(frozen=True, eq=False)
class Interpolate(Op):
    """Resize `table` [rows, columns, width] to `Call.grid`, as torch's `interpolate` with `align_corners=False`."""

    table: Tensor
    mode: Literal["bilinear", "bicubic"]
    antialias: bool


@dataclass(frozen=True, eq=False)
class Rank(Op):
    """Per row of logits: the first index of the largest one, and the log of the sum of their exponentials."""

    logits: Value


@dataclass
class Program:
    inputs: dict[str, Value] = field(default_factory=dict)
    ops: list[Op] = field(default_factory=list)
    outputs: dict[str, Value] = field(default_factory=dict)
    landmarks: dict[str, Value] = field(default_factory=dict)  # intermediate values that can be made outputs

    def input(self, name: str, rows: str, width: int, *, integer: bool = False) -> Value:
        self.inputs[name] = Value(rows, width, integer)
        return self.inputs[name]

    def add(self, op: Op) -> Value:
        self.ops.append(op)
        return op.out

    def last_uses(self) -> list[list[Value]]:
        """For each op, the intermediate values that no later op reads."""
        seen = {*self.inputs.values(), *self.outputs.values()}
        dying = []
        for op in reversed(self.ops):
            dying.append([value for value in dict.fromkeys(op.operands()) if value not in seen])
            seen.update(dying[-1])
        return dying[::-1]
