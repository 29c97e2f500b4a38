"""Linear layers, norms and feed-forward networks. A `name` is a tensor's GGUF name in the present scope."""

from visum.layers.graph import Node
from visum.ops import program as ops
from visum.ops.program import Activation, Normalisation
from visum.ops.tensor import Tensor


def matmul(x: Node, weight: Tensor, bias: Tensor | None = None) -> Node:
    """With a [outputs, inputs] weight that the caller has found, and perhaps reshaped."""
    return x.graph.add(ops.Linear(x.like(weight.shape[0]), x.value, (weight,), (bias,)))


def linear(x: Node, name: str, width: int | None = None, *, bias: bool = False) -> Node:
    """Without a `width`, the tensor's is taken."""
    weight = x.graph.weight(f"{name}.weight", width, x.width)
    return matmul(x, weight, x.graph.weight(f"{name}.bias", weight.shape[0]) if bias else None)


def stacked_or_apart(x: Node, stacked: str, widths: dict[str, int], *, bias: bool = False) -> list[Node]:
    """Several linear layers of one input. Files have a matrix for each, or one with all their rows in this order."""
    if x.graph.has(f"{stacked}.weight"):
        return linear(x, stacked, sum(widths.values()), bias=bias).split(*widths.values())
    return [linear(x, name, width, bias=bias) for name, width in widths.items()]


def head_linear(x: Node, name: str, heads: int, outputs: int | None = None) -> Node:
    """Each head of the row has a matrix of its own."""
    weight = x.graph.weight(f"{name}.weight", heads, outputs, x.width // heads if x.width % heads == 0 else 0)
    return x.graph.add(ops.HeadLinear(x.like(heads * weight.shape[1]), x.value, weight))


def rms_norm(x: Node, name: str | None, eps: float, size: int | None = None, *, weight: Tensor | None = None) -> Node:
    """Over the row, or over each head of `size`. Without a name the weight is the given one, or none."""
    size = size or x.width
    weight = x.graph.weight(f"{name}.weight", size) if name else weight
    return x.graph.add(ops.Norm(x.like(), x.value, Normalisation(size, eps, weight)))


def layer_norm(x: Node, name: str, eps: float) -> Node:
    weight, bias = (x.graph.weight(f"{name}.{part}", x.width) for part in ("weight", "bias"))
    return x.graph.add(ops.Norm(x.like(), x.value, Normalisation(x.width, eps, weight, bias, centred=True)))


def activate(x: Node, activation: Activation) -> Node:
    return x.graph.add(ops.Activate(x.like(), x.value, activation))


def clamp(x: Node, lowest: float, highest: float) -> Node:
    return x.graph.add(ops.Clamp(x.like(), x.value, lowest, highest))


def mlp(x: Node, activation: Activation, *, bias: bool = False) -> Node:
    return linear(activate(linear(x, "ffn_up", bias=bias), activation), "ffn_down", x.width, bias=bias)


def gated_mlp(x: Node, activation: Activation, *, bias: bool = False, suffix: str = "") -> Node:
    """SwiGLU with "silu", GeGLU with a GELU. A shared expert's tensors have the suffix "_shexp"."""
    gate = activate(linear(x, f"ffn_gate{suffix}", bias=bias), activation)
    return linear(gate * linear(x, f"ffn_up{suffix}", gate.width, bias=bias), f"ffn_down{suffix}", x.width, bias=bias)
