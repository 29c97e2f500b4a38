"""The ops. A model records a forward pass as a flat list of them, and a back end replays the list.

Every value is a matrix. Its width is fixed and its row count is named, so that one program serves every call.
Attributes marked "fused" are set by `fusion.py`, never by a model.
"""

from dataclasses import dataclass, field
from typing import ClassVar, Literal

from visum.ops.tensor import Tensor

Activation = Literal["gelu", "gelu_tanh", "quick_gelu", "sigmoid", "silu", "tanh"]
# Rotary angle i of n turns dimensions i and i + n of a head ("halves"), or 2i and 2i + 1 ("adjacent").
Pairing = Literal["halves", "adjacent"]

ONE_ROW = "one"  # the row count of a Constant
GRID_ROWS = "grid"  # the row count of values that have one row per cell of `Call.grid`


@dataclass(frozen=True, eq=False, slots=True)
class Value:
    rows: str  # values with the same name have the same number of rows in a call
    width: int
    integer: bool = False  # int32, not float32


@dataclass(frozen=True)
class Normalisation:
    """RMSNorm, or LayerNorm if `centred`, over each run of `size` values of a row: the whole row, or one head."""

    size: int
    eps: float
    weight: Tensor | None = None
    bias: Tensor | None = None
    centred: bool = False


@dataclass(frozen=True, eq=False)
class KvSlot:
    """One layer's KV cache. With a `window`, no row looks further back than that many positions, its own included."""

    heads: int
    key_size: int
    value_size: int
    window: int | None = None


@dataclass(frozen=True, eq=False)
class RecurrentSlot:
    """A float32 array that each step replaces. It starts as zeros."""

    shape: tuple[int, ...]


@dataclass(eq=False)
class Op:
    out: Value

    rowwise: ClassVar[bool] = False  # row i of the result needs only row i of each operand

    def operands(self) -> list[Value]:
        return [entry for entry in vars(self).values() if type(entry) is Value][1:]


@dataclass(eq=False)
class Constant(Op):
    """A vector of weights, as one row. Add and Multiply repeat it for every row."""

    vector: Tensor


@dataclass(eq=False)
class Embed(Op):
    """Row i is `scale * table[id]`, or `given_scale * given[-1 - id]` for a negative id. No table means zeros."""

    ids: Value
    table: Tensor | None
    given: Value
    scale: float = 1.0
    given_scale: float = 1.0


@dataclass(eq=False)
class Slice(Op):
    """The columns from `start` on, as many as `out` has."""

    x: Value
    start: int

    rowwise = True


@dataclass(eq=False)
class Concat(Op):
    """The parts side by side."""

    parts: tuple[Value, ...]

    rowwise = True

    def operands(self) -> list[Value]:
        return list(self.parts)


@dataclass(eq=False)
class Add(Op):
    """`y` may be a Constant, or one column that serves every column."""

    x: Value
    y: Value

    rowwise = True


@dataclass(eq=False)
class Multiply(Op):
    """Entry by entry. `y` may be a Constant, or one column that serves every column."""

    x: Value
    y: Value

    rowwise = True


@dataclass(eq=False)
class Scale(Op):
    x: Value
    factor: float

    rowwise = True


@dataclass(eq=False)
class Clamp(Op):
    """A NaN stays one."""

    x: Value
    lowest: float
    highest: float

    rowwise = True


@dataclass(eq=False)
class Activate(Op):
    x: Value
    activation: Activation

    rowwise = True


@dataclass(eq=False)
class Norm(Op):
    x: Value
    norm: Normalisation
    residual: Value | None = None  # fused: added to the result

    rowwise = True


@dataclass(eq=False)
class Linear(Op):
    """A GEMM with its prologue and epilogue: `residual + scale * activation(norm(x) @ W.T + bias)`.

    W stacks `weights`, whose types may differ. When `gated`, there are two weights, and the activation of the first
    product multiplies the second. A model gives one weight and its bias; the rest is fused.
    """

    x: Value
    weights: tuple[Tensor, ...]
    biases: tuple[Tensor | None, ...]  # one for each weight
    norm: Normalisation | None = None  # over the whole row
    activation: Activation | None = None
    gated: bool = False
    scale: float = 1.0
    residual: Value | None = None

    rowwise = True


@dataclass(eq=False)
class HeadLinear(Op):
    """Each head of a row has a matrix of its own."""

    x: Value
    weight: Tensor  # [heads, outputs, inputs]

    rowwise = True


@dataclass(eq=False)
class Route(Op):
    """Choose each row's experts. A row of `out` is their numbers, best first, and then as many shares.

    The scores are the softmax or the sigmoid of `x @ weight.T`, in float32 at every precision, because another choice
    is a jump and not a rounding error. The chosen scores are scaled to sum to 1, and then by their `expert_scales`.
    """

    x: Value
    weight: Tensor  # [experts, inputs]
    scoring: Literal["softmax", "sigmoid"] = "softmax"
    choice_bias: Tensor | None = None  # added to the scores to choose, but not to weigh. The lower number wins a tie
    expert_scales: Tensor | None = None

    rowwise = True


@dataclass(eq=False)
class Experts(Op):
    """The sum, over the experts that a Route chose, of `share * down(activation(gate x) * up x)`."""

    x: Value
    routes: Value
    gate: Tensor  # [experts, hidden, inputs]
    up: Tensor  # likewise
    down: Tensor  # [experts, outputs, hidden]
    activation: Activation

    rowwise = True


@dataclass(eq=False)
class Attention(Op):
    """Unmasked attention within each segment. `segments` is one column: how many consecutive rows each has.

    A row of `rotation` is n cosines, then n sines. They turn the first 2n dimensions of each query and key head.
    """

    queries: Value
    keys: Value
    values: Value
    segments: Value
    heads: int
    scale: float
    rotation: Value | None = None
    pairing: Pairing = "halves"


@dataclass(eq=False)
class CachedAttention(Op):
    """Append each span's keys and values to its sequence's slot, then attend to what `visible` allows.

    Without `keys` and `values` nothing is appended, and the op reads what an earlier one wrote to the slot.
    A row of `visible` is (first, end, hidden): the query sees the cached positions first <= p < end but for `hidden`,
    which may be -1. `rotation` is as in Attention, and comes after the norms. Query head h of H reads KV head
    `h // (H // slot.heads)`.
    """

    queries: Value
    keys: Value | None
    values: Value | None
    visible: Value
    slot: KvSlot
    scale: float
    rotation: Value | None = None
    pairing: Pairing = "halves"
    query_norm: Normalisation | None = None  # fused: over each head
    key_norm: Normalisation | None = None  # fused


@dataclass(eq=False)
class CausalConv(Op):
    """`output_gate * activation(conv(input_gate * x))`, depthwise along each sequence. The last three are fused."""

    x: Value
    kernel: Tensor  # [width, taps]; the last tap weighs the current row
    slot: RecurrentSlot  # [taps - 1, width]: the latest inputs, oldest first
    input_gate: Value | None = None
    activation: Activation | None = None
    output_gate: Value | None = None


@dataclass(eq=False)
class DeltaNet(Op):
    """The gated delta rule along each sequence. For each value head i, with key head `i % key heads`:

    q and k are scaled to length 1 (with 1e-6 under the root), and q then by `size ** -0.5`;
    S *= exp(decay_rate * softplus(step + step_bias));  S += outer(k, sigmoid(beta) * (v - k @ S));  out = q @ S
    """

    queries: Value
    keys: Value
    values: Value
    betas: Value  # one for each value head
    steps: Value  # likewise
    decay_rate: Tensor  # likewise, and negative
    step_bias: Tensor  # likewise
    slot: RecurrentSlot  # [value heads, key size, value size]: S


@dataclass(eq=False)
class Gather(Op):
    """Row i joins the rows of `x` that `indexes[i]` lists, or is their mean."""

    x: Value
    indexes: Value
    mean: bool = False


@dataclass(eq=False)
class Interpolate(Op):
    """Resize `table` [rows, columns, width] to `Call.grid`, as torch's `interpolate` does."""

    table: Tensor
    mode: Literal["bilinear", "bicubic"]
    antialias: bool = False
    align_corners: bool = False  # never with `antialias`


@dataclass(eq=False)
class Argmax(Op):
    """Per row of logits: the first index of the largest one, and their log-sum-exp."""

    logits: Value


@dataclass
class Program:
    inputs: dict[str, Value] = field(default_factory=dict)
    ops: list[Op] = field(default_factory=list)
    outputs: dict[str, Value] = field(default_factory=dict)
    taps: dict[str, Value] = field(default_factory=dict)  # intermediate values that can be made outputs
    weights_stamp: str = ""  # changes whenever any weight may have; with one, a back end may keep their packed form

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
