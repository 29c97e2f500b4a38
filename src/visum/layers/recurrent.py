"""Blocks that carry a recurrent state along each sequence."""

from visum.layers.graph import Node
from visum.ops import program as ops
from visum.ops.program import RecurrentSlot
from visum.ops.tensor import Tensor


def causal_conv(x: Node, name: str, taps: int) -> Node:
    """Depthwise, along each sequence."""
    kernel = x.graph.weight(f"{name}.weight", x.width, taps)
    return x.graph.add(ops.CausalConv(x.like(), x.value, kernel, RecurrentSlot((taps - 1, x.width))))


def delta_rule(
    queries: Node,
    keys: Node,
    values: Node,
    betas: Node,
    steps: Node,
    decay_rate: Tensor,
    step_bias: Tensor,
    key_size: int,
) -> Node:
    """The gated delta rule, as the op DeltaNet defines it. `betas` has a column for each value head."""
    heads, key_heads = betas.width, keys.width // key_size
    fits = queries.width == keys.width == key_heads * key_size and not (heads % key_heads or values.width % heads)
    if not (fits and (steps.width,) == decay_rate.shape == step_bias.shape == (heads,)):
        raise keys.graph.weights.damaged(f"a delta net cannot have {heads} value heads over keys {keys.width} wide")
    operands = queries.value, keys.value, values.value, betas.value, steps.value
    slot = RecurrentSlot((heads, key_size, values.width // heads))
    return keys.graph.add(ops.DeltaNet(values.like(), *operands, decay_rate, step_bias, slot))
