"""The gated delta rule, in float32: row by row for a short span, and in chunks of matrix products for a long one."""

from typing import NamedTuple

import torch
from torch import Tensor

from visum.backends.torch.attention import Pieces, join
from visum.backends.torch.batches import SHORT_SPAN

_CHUNK = 64  # rows


class DeltaRows(NamedTuple):
    """Each is [spans, heads, depth, size]. A row of zeros leaves the state as it is."""

    queries: Tensor
    keys: Tensor
    values: Tensor
    betas: Tensor  # of size 1
    log_decays: Tensor  # of size 1


def delta_rule(rows: DeltaRows, state: Tensor, after: Tensor) -> Pieces:
    """The outputs [spans, heads, depth, value size]. `after` receives what `state` becomes."""
    depth = rows.keys.shape[2]
    size, advance = (1, _one_row) if depth <= SHORT_SPAN else (_CHUNK, _chunk)
    parts = []
    for first in range(0, depth, size):
        out, state = advance(DeltaRows._make(x[:, :, first : first + size] for x in rows), state)
        parts.append(out)
        yield 3 * size * state.numel()
    after.copy_(state)
    return join(parts, 2)


def _one_row(row: DeltaRows, state: Tensor) -> tuple[Tensor, Tensor]:
    state = state * row.log_decays.exp()
    state = torch.addcmul(state, row.keys.mT, row.betas * (row.values - row.keys @ state))
    return row.queries @ state, state


def _chunk(rows: DeltaRows, state: Tensor) -> tuple[Tensor, Tensor]:
    """A row's update depends linearly on the earlier rows' updates, so one triangular system gives them all."""
    queries, keys, values, betas, log_decays = rows
    # The decay from row j to row i has a sum of its own: a difference of two running sums would lose its digits.
    between = log_decays.expand(-1, -1, -1, keys.shape[2]).tril(-1).cumsum(2).exp()
    from_start = log_decays.cumsum(2).exp()
    system = (betas * between * (keys @ keys.mT)).tril(-1)
    errors = betas * (values - from_start * (keys @ state))
    updates = torch.linalg.solve_triangular(system, errors, upper=False, unitriangular=True)
    out = from_start * (queries @ state) + (between * (queries @ keys.mT)).tril() @ updates
    return out, from_start[:, :, -1:] * state + (keys.mT * between[:, :, -1:]) @ updates
