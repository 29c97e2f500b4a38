"""What each op computes.

Nothing here reads a tensor's content on the host or makes a tensor from host data, so a pass can be captured as a
graph. Products and attention take the device's type. Norms, rotations, convolutions and residual sums are float32.
"""

from collections.abc import Callable, Generator, Mapping, Sequence
from functools import partial
from itertools import groupby
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from visum.backends.torch.attention import CacheReader, Pieces, attend, join
from visum.backends.torch.batches import Batch
from visum.backends.torch.pages import PAGE, PagePool
from visum.backends.torch.weights import DeviceWeights
from visum.ops import program as ops
from visum.ops.backend import GRID_ROWS

_ACTIVATIONS: dict[ops.Activation | None, Callable[[Tensor], Tensor]] = {
    None: lambda x: x,
    "gelu": functional.gelu,
    "gelu_tanh": partial(functional.gelu, approximate="tanh"),
    "quick_gelu": lambda x: x * torch.sigmoid(1.702 * x.float()),
    "silu": functional.silu,
}


class Operands(NamedTuple):
    """A `Call` as tensors."""

    inputs: Mapping[str, Tensor]
    batches: Sequence[Batch]
    views: Sequence[int]
    grid: tuple[int, int]

    def tensors(self) -> list[Tensor]:
        return [*self.inputs.values(), *(tensor for batch in self.batches for tensor in batch)]

    def converted(self, convert: Callable[[Tensor], Tensor]) -> "Operands":
        inputs = {name: convert(tensor) for name, tensor in self.inputs.items()}
        return self._replace(inputs=inputs, batches=[Batch._make(map(convert, batch)) for batch in self.batches])


class Results(NamedTuple):
    outputs: dict[str, Tensor]
    convs: list[Tensor]  # each batch's new convolution state


# Yields the share that is done, whenever enough work has been issued to pause for it.
Computation = Generator[float, None, Results]


class Pass:
    """One run of a program. It writes nothing but the spans' new slots, so it can be dropped or run again."""

    def __init__(self, program: ops.Program, weights: DeviceWeights, pool: PagePool, operands: Operands) -> None:
        self._program, self._weights, self._pool, self._operands = program, weights, pool, operands
        self._device = pool.device
        self._values = {value: operands.inputs[name] for name, value in program.inputs.items()}
        self._rows = {value.rows: len(tensor) for value, tensor in self._values.items()}
        self._rows[GRID_ROWS] = operands.grid[0] * operands.grid[1]
        self._batch_rows = [len(batch.slots) for batch in operands.batches]
        self._convs = [torch.empty_like(batch.conv) for batch in operands.batches]
        self._readers: dict[int, list[CacheReader]] = {}
        self._turns: dict[tuple[ops.Value, int], tuple[Tensor, Tensor]] = {}

    def run(self, last_uses: Sequence[Sequence[ops.Value]]) -> Computation:
        issued = 0.0
        for done, (op, dying) in enumerate(zip(self._program.ops, last_uses, strict=True)):
            for work in self._evaluate(op):
                issued += work
                if issued >= self._device.sizes.slice_work:
                    issued = 0
                    yield done / len(last_uses)
            for value in dying:
                del self._values[value]
        return Results({name: self._values[value] for name, value in self._program.outputs.items()}, self._convs)

    def _evaluate(self, op: ops.Op) -> Generator[float, None, None]:
        values = self._values
        match op:
            case _ if not self._rows[op.out.rows]:
                out = torch.empty((0, op.out.width), dtype=torch.float32, device=self._device.place)
            case ops.Embed():
                out = self._embed(op)
            case ops.Norm():
                out = self._normalise(values[op.x], op.norm)
            case ops.Linear():
                out = self._linear(op)
                yield len(out) * self._weights.products[op].matrix.numel()
            case ops.Attention():
                out = yield from self._attention(op)
            case ops.CachedAttention():
                out = yield from self._cached_attention(op)
            case ops.ShortConv():
                out = self._short_conv(op)
            case ops.Gather():
                out = join([values[source][values[op.indexes]] for source in op.sources], 2).flatten(1)
            case ops.Interpolate():
                out = resize(op, self._weights.tables[op.table], self._operands.grid)
            case ops.Rank():
                logits = values[op.logits].float()
                out = torch.stack([logits.argmax(1).float(), logits.logsumexp(1)], 1)
            case _:
                raise TypeError(op)
        values[op.out] = out

    def _embed(self, op: ops.Embed) -> Tensor:
        ids, given = self._values[op.ids], self._values[op.given]
        rows = self._weights.tables[op.table][ids[:, 0].clamp(min=0)].float()
        if len(given):
            rows = torch.where(ids < 0, given[(-1 - ids[:, 0]).clamp(min=0)], rows)
        return rows if op.scale == 1 else rows * op.scale

    def _normalise(self, x: Tensor, norm: ops.Normalisation | None) -> Tensor:
        if norm is None:
            return x
        weight = self._weights.tables[norm.weight]
        if norm.bias is None:
            return functional.rms_norm(x.float(), [len(weight)], weight, norm.eps)
        return functional.layer_norm(x.float(), [len(weight)], weight, self._weights.tables[norm.bias], norm.eps)

    def _linear(self, op: ops.Linear) -> Tensor:
        matrix, bias, wide = self._weights.products[op]
        x = self._normalise(self._values[op.x], op.norm).to(matrix.dtype)
        if wide and matrix.dtype != torch.float32:
            y = torch.mm(x, matrix.T, out_dtype=torch.float32)  # addmm mishandles a bias here in PyTorch 2.9
            y = y if bias is None else y + bias
        else:
            y = functional.linear(x, matrix, bias)
        activate = _ACTIVATIONS[op.activation]
        y = activate(y[:, : op.out.width]) * y[:, op.out.width :] if op.gated else activate(y)
        if op.residual is not None:
            return torch.add(self._values[op.residual].float(), y, alpha=op.scale)
        return y if op.scale == 1 else y * op.scale

    def _rotate(self, heads: Tensor, rotation: ops.Value, pair_axis: int) -> Tensor:
        """Turn [rows, heads, size]. Pairs lie along axis 2 of [rows, heads, 2, -1] or 3 of [rows, heads, -1, 2]."""
        if (rotation, pair_axis) not in self._turns:
            cos, sin = self._values[rotation][:, None].chunk(2, dim=2)
            self._turns[rotation, pair_axis] = cos.unsqueeze(pair_axis), torch.stack([-sin, sin], pair_axis)
        cos, signed_sin = self._turns[rotation, pair_axis]
        pairs = heads.float().reshape(*heads.shape[:2], *signed_sin.shape[2:])
        return torch.addcmul(pairs * cos, pairs.flip(pair_axis), signed_sin).flatten(2)

    def _attention(self, op: ops.Attention) -> Pieces:
        dtype = self._device.dtype
        heads = self._values[op.qkv].reshape(-1, 3 * op.heads, op.head_size)
        turned, values = heads[:, : 2 * op.heads], heads[:, 2 * op.heads :].to(dtype)
        if op.rotation is not None:
            turned = self._rotate(turned, op.rotation, 3)
        operands = *turned.to(dtype).chunk(2, dim=1), values
        parts, first = [], 0
        for rows, equal_views in groupby(self._operands.views):
            end = first + sum(equal_views)
            queries, keys, values = (x[first:end].reshape(-1, rows, *x.shape[1:]).transpose(1, 2) for x in operands)
            mixed = yield from attend(self._device, queries, keys, values, None, op.scale)
            parts.append(mixed.transpose(1, 2).reshape(-1, op.out.width))
            first = end
        return join(parts)

    def _cached_attention(self, op: ops.CachedAttention) -> Pieces:
        dtype, batches, group = self._device.dtype, self._operands.batches, op.heads // op.kv_heads
        heads = self._values[op.qkv].reshape(-1, op.heads + 2 * op.kv_heads, op.head_size)
        turned, values = heads[:, : -op.kv_heads], heads[:, -op.kv_heads :]
        if op.query_norm or op.key_norm:
            queries, keys = turned[:, : op.heads].float(), turned[:, op.heads :].float()
            turned = torch.cat([self._normalise(queries, op.query_norm), self._normalise(keys, op.key_norm)], 1)
        turned = self._rotate(turned, op.rotation, 2).to(dtype)
        batch_queries = torch.split(turned[:, : op.heads], self._batch_rows)
        entries = torch.split(torch.cat([turned[:, op.heads :], values.to(dtype)], 1), self._batch_rows)
        if group not in self._readers:
            self._readers[group] = [CacheReader(self._device, b, b.pages.shape[1] * PAGE, group) for b in batches]
        parts = []
        for index, reader in enumerate(self._readers[group]):
            layer = self._pool.data[op.layer]  # looked up afresh, since the pool may move during a pause
            layer.flatten(0, 1)[batches[index].slots] = entries[index]
            parts.append((yield from reader.read(batch_queries[index], layer, op.scale)))
        return join(parts)

    def _short_conv(self, op: ops.ShortConv) -> Tensor:
        input_gate, output_gate, signal = self._values[op.x].float().chunk(3, dim=1)
        taps = self._weights.tables[op.kernel].T
        gated = torch.split(input_gate * signal, self._batch_rows)
        parts = []
        for batch, rows, conv in zip(self._operands.batches, gated, self._convs, strict=True):
            history = torch.cat([batch.conv[:, op.layer], batch.spread(rows)], 1)
            conv[:, op.layer] = history.flatten(0, 1)[batch.tails]
            depth = batch.sources.shape[1]
            total = history[:, :depth] * taps[0]
            for tap in range(1, len(taps)):
                total = torch.addcmul(total, history[:, tap : tap + depth], taps[tap])
            parts.append(batch.collect(total))
        return output_gate * join(parts)


def resize(op: ops.Interpolate, table: Tensor, grid: tuple[int, int]) -> Tensor:
    """From [rows, columns, width] to [cells of the grid, width]."""
    planes = table.permute(2, 0, 1)[None].contiguous()
    resized: Tensor = functional.interpolate(planes, grid, mode=op.mode, align_corners=False, antialias=op.antialias)
    return resized[0].flatten(1).T
