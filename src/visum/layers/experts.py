"""A mixture of experts: a router chooses a few gated MLPs for each row."""

from functools import partial
from typing import Literal

import numpy as np

from visum.layers.graph import Node
from visum.ops import program as ops
from visum.ops.program import Activation
from visum.ops.tensor import Tensor


def route(
    x: Node,
    experts: int,
    chosen: int,
    scoring: Literal["softmax", "sigmoid"] = "softmax",
    *,
    choice_bias: str | None = None,
    expert_scales: str | None = None,
) -> Node:
    """Each row's experts and their shares, as the op Route defines them. The two options name tensors."""
    if not 0 < chosen <= experts:
        raise x.graph.weights.damaged(f"{chosen} experts cannot be chosen from {experts}")
    weight = x.graph.weight("ffn_gate_inp.weight", experts, x.width)
    bias, scales = (x.graph.weight(name, experts) if name else None for name in (choice_bias, expert_scales))
    return x.graph.add(ops.Route(x.like(2 * chosen), x.value, weight, scoring, bias, scales))


def routed_experts(x: Node, routes: Node, experts: int, activation: Activation) -> Node:
    """Files have the gate and up matrices apart, or each expert's gate above its up."""
    graph = x.graph
    down = graph.weight("ffn_down_exps.weight", experts, x.width, None)
    hidden = down.shape[2]
    if graph.has("ffn_gate_up_exps.weight"):
        gate, up = split_gate_and_up(graph.weight("ffn_gate_up_exps.weight", experts, 2 * hidden, x.width))
    else:
        gate, up = (graph.weight(f"ffn_{part}_exps.weight", experts, hidden, x.width) for part in ("gate", "up"))
    return graph.add(ops.Experts(x.like(), x.value, routes.value, gate, up, down, activation))


def split_gate_and_up(joined: Tensor) -> list[Tensor]:
    """Of [experts, 2 * hidden, inputs]. Nothing is read yet."""
    halves = np.arange(joined.shape[1] // 2 * 2, dtype=np.int32).reshape(2, -1)
    return [joined.map_entries(partial(Tensor.take_rows, rows=rows), (len(rows), joined.shape[2])) for rows in halves]
