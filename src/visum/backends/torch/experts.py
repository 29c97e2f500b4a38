"""A mixture of experts: choosing each row's, and running them."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from visum.backends.torch.attention import Pieces
from visum.ops import tensor
from visum.ops.program import Route


def route(op: Route, x: Tensor, tables: Mapping[tensor.Tensor, Tensor]) -> Tensor:
    logits = x.float() @ tables[op.weight].T
    scores = logits.sigmoid() if op.scoring == "sigmoid" else logits.softmax(1)
    merits = scores + tables[op.choice_bias] if op.choice_bias else scores
    chosen = merits.argsort(dim=1, descending=True, stable=True)[:, : op.out.width // 2]  # topk breaks ties at will
    shares = scores.gather(1, chosen)
    shares = shares / (shares.sum(1, keepdim=True) + 1e-20)
    return torch.cat([chosen.float(), shares * tables[op.expert_scales][chosen] if op.expert_scales else shares], 1)


class ExpertWeights(NamedTuple):
    gate_up: Tensor  # [experts, 2 * hidden, inputs]
    down: Tensor  # [experts, outputs, hidden]


def mix_experts(
    x: Tensor, routes: Tensor, weights: ExpertWeights, activate: Callable[[Tensor], Tensor], *, static: bool
) -> Pieces:
    """A static step may not read the choices on the host, so its shapes cannot depend on them."""

    def mlp(rows: Tensor, which: Tensor | slice | int) -> Tensor:
        gate, up = (rows @ weights.gate_up[which].mT).chunk(2, dim=-1)
        return (activate(gate) * up) @ weights.down[which].mT

    x, (numbers, shares) = x.to(weights.down.dtype), routes.chunk(2, dim=1)
    chosen, experts, width = numbers.long(), len(weights.down), weights.down.shape[1]
    per_row = weights.gate_up[0].numel() + weights.down[0].numel()
    if not static:  # each expert takes its own rows
        results = x.new_empty((chosen.numel(), width))
        counts = torch.bincount(chosen.flatten().cpu(), minlength=experts).tolist()
        for expert, places in enumerate(torch.split(chosen.flatten().argsort(stable=True), counts)):
            if len(places):
                results[places] = mlp(x[places // chosen.shape[1]], expert)
                yield len(places) * per_row
    elif 3 * chosen.numel() <= experts:  # copying the chosen ones out passes over their weights three times
        results = mlp(x[:, None, None], chosen)
        yield chosen.numel() * per_row
    else:
        results = mlp(x.expand(experts, -1, -1), slice(None))[chosen, torch.arange(len(x), device=x.device)[:, None]]
        yield len(x) * experts * per_row
    return (results.view(*chosen.shape, width) * shares[..., None]).sum(1)
