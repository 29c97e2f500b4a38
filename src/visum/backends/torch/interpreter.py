"""What each op computes.

A static step reads no tensor's content on the host and makes no tensor from host data, so it can be captured as a
graph. Products and attention take the device's type. Norms, rotations, routing, recurrences and sums are float32.
"""

from collections.abc import Callable, Generator, Mapping, Sequence
from functools import partial
from itertools import groupby
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from visum.backends.torch.attention import PagedAttention, Pieces, attend, join, repeat_heads
from visum.backends.torch.batches import Batch, TableKey
from visum.backends.torch.delta_net import DeltaRows, delta_rule
from visum.backends.torch.experts import mix_experts, route
from visum.backends.torch.pages import DeviceAllocator
from visum.backends.torch.weights import DeviceWeights
from visum.ops import program as ops

ACTIVATIONS: dict[ops.Activation | None, Callable[[Tensor], Tensor]] = {
    None: lambda x: x,
    "gelu": functional.gelu,
    "gelu_tanh": partial(functional.gelu, approximate="tanh"),
    "quick_gelu": lambda x: x * torch.sigmoid(1.702 * x.float()),
    "sigmoid": torch.sigmoid,
    "silu": functional.silu,
    "tanh": torch.tanh,
}


class Operands(NamedTuple):
    """A `Call` as tensors."""

    inputs: Mapping[str, Tensor]
    batches: Sequence[Batch]
    segments: Mapping[ops.Value, Sequence[int]]  # on the host, since they decide shapes
    grid: tuple[int, int]
    static: bool = False

    def tensors(self) -> list[Tensor]:
        return [*self.inputs.values(), *(tensor for batch in self.batches for tensor in batch.tensors())]

    def converted(self, convert: Callable[[Tensor], Tensor]) -> "Operands":
        inputs = {name: convert(tensor) for name, tensor in self.inputs.items()}
        return self._replace(inputs=inputs, batches=[batch.converted(convert) for batch in self.batches])


class Results(NamedTuple):
    outputs: dict[str, Tensor]
    recurrent: list[Tensor]  # each batch's new states


# Yields the share that is done, whenever enough work has been issued to pause for it.
Computation = Generator[float, None, Results]


class Interpreter:
    """One run of a program. It writes only past the ends of its sequences, so it can be dropped or run again."""

    def __init__(
        self, program: ops.Program, weights: DeviceWeights, allocator: DeviceAllocator, operands: Operands
    ) -> None:
        self._program, self._weights, self._allocator, self._operands = program, weights, allocator, operands
        self._device = allocator.device
        self._values = {value: operands.inputs[name] for name, value in program.inputs.items()}
        self._rows = {value.rows: len(tensor) for value, tensor in self._values.items()}
        self._rows |= {ops.GRID_ROWS: operands.grid[0] * operands.grid[1], ops.ONE_ROW: 1}
        self._batch_rows = [len(batch.cells) for batch in operands.batches]
        self._recurrent = [torch.empty_like(batch.recurrent) for batch in operands.batches]
        self._attentions: dict[tuple[TableKey, int], list[PagedAttention]] = {}
        self._turns: dict[tuple[ops.Value, ops.Pairing], tuple[Tensor, Tensor]] = {}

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
        return Results({name: self._values[value] for name, value in self._program.outputs.items()}, self._recurrent)

    def _evaluate(self, op: ops.Op) -> Generator[float, None, None]:
        match op:
            case _ if not self._rows[op.out.rows]:
                out = torch.empty((0, op.out.width), dtype=torch.float32, device=self._device.place)
            case ops.Linear():
                out = self._linear(op)
                yield len(out) * self._weights.products[op].matrix.numel()
            case ops.HeadLinear():
                stack = self._weights.tables[op.weight]
                heads = torch.unflatten(self._values[op.x].to(stack.dtype), 1, (len(stack), -1)).transpose(0, 1)
                out = (heads @ stack.mT).transpose(0, 1).flatten(1)
                yield len(out) * stack.numel()
            case ops.Experts():
                operands = self._values[op.x], self._values[op.routes], self._weights.experts[op]
                out = yield from mix_experts(*operands, ACTIVATIONS[op.activation], static=self._operands.static)
            case ops.DeltaNet():
                out = yield from self._delta_net(op)
            case ops.Attention():
                out = yield from self._attention(op)
            case ops.CachedAttention():
                out = yield from self._cached_attention(op)
            case _:
                out = self._small_op(op)
        self._values[op.out] = out

    def _small_op(self, op: ops.Op) -> Tensor:
        values = self._values
        match op:
            case ops.Constant():
                return self._weights.tables[op.vector].view(1, -1)
            case ops.Embed():
                return self._embed(op)
            case ops.Slice():
                return values[op.x][:, op.start : op.start + op.out.width]
            case ops.Concat():
                return join([values[part] for part in op.parts], 1)
            case ops.Add():
                return values[op.x].float() + values[op.y]
            case ops.Multiply():
                return values[op.x].float() * values[op.y]
            case ops.Scale():
                return values[op.x].float() * op.factor
            case ops.Clamp():
                return values[op.x].float().clamp(op.lowest, op.highest)
            case ops.Activate():
                return ACTIVATIONS[op.activation](values[op.x].float())
            case ops.Norm():
                normal = self._normalise(values[op.x], op.norm)
                return normal + values[op.residual] if op.residual else normal
            case ops.Route():
                return route(op, values[op.x], self._weights.tables)
            case ops.CausalConv():
                return self._causal_conv(op)
            case ops.Gather():
                rows = values[op.x][values[op.indexes]]
                return rows.float().mean(1) if op.mean else rows.flatten(1)
            case ops.Interpolate():
                return resize(op, self._weights.tables[op.table], self._operands.grid)
            case ops.Argmax():
                logits = values[op.logits].float()
                return torch.stack([logits.argmax(1).float(), logits.logsumexp(1)], 1)
        raise TypeError(op)

    def _embed(self, op: ops.Embed) -> Tensor:
        ids, given = self._values[op.ids], self._values[op.given].float()
        if op.table:
            rows = _scaled(self._weights.tables[op.table][ids[:, 0].clamp(min=0)].float(), op.scale)
        else:
            rows = given.new_zeros((len(ids), op.out.width))
        if not len(given):
            return rows
        return torch.where(ids < 0, _scaled(given[(-1 - ids[:, 0]).clamp(min=0)], op.given_scale), rows)

    def _normalise(self, x: Tensor, norm: ops.Normalisation | None) -> Tensor:
        if norm is None:
            return x
        weight, bias = (self._weights.tables[tensor] if tensor else None for tensor in (norm.weight, norm.bias))
        runs = x.float().reshape(len(x), -1, norm.size)
        if norm.centred:
            return functional.layer_norm(runs, [norm.size], weight, bias, norm.eps).flatten(1)
        runs = functional.rms_norm(runs, [norm.size], weight, norm.eps)
        return (runs if bias is None else runs + bias).flatten(1)

    def _linear(self, op: ops.Linear) -> Tensor:
        matrix, bias, wide = self._weights.products[op]
        x = self._normalise(self._values[op.x], op.norm).to(matrix.dtype)
        if wide and matrix.dtype != torch.float32:
            y = torch.mm(x, matrix.T, out_dtype=torch.float32)  # addmm mishandles a bias here in PyTorch 2.9
            y = y if bias is None else y + bias
        else:
            y = functional.linear(x, matrix, bias)
        activate = ACTIVATIONS[op.activation]
        y = activate(y[:, : op.out.width]) * y[:, op.out.width :] if op.gated else activate(y)
        if op.residual is not None:
            return torch.add(self._values[op.residual].float(), y, alpha=op.scale)
        return _scaled(y, op.scale)

    def _rotated(self, rows: Tensor, size: int, op: ops.Attention | ops.CachedAttention) -> Tensor:
        """As [rows, heads, size] of the device's type, with rotary positions."""
        heads = torch.unflatten(rows, 1, (-1, size))
        if op.rotation is None:
            return heads.to(self._device.dtype)
        axis = 2 if op.pairing == "halves" else 3  # of the pairs, in [rows, heads, 2, n] or [rows, heads, n, 2]
        if (op.rotation, op.pairing) not in self._turns:
            cos, sin = self._values[op.rotation][:, None].chunk(2, dim=2)
            self._turns[op.rotation, op.pairing] = cos.unsqueeze(axis), torch.stack([-sin, sin], axis)
        (cos, signed_sin), width = self._turns[op.rotation, op.pairing], op.rotation.width
        pairs = torch.unflatten(heads[..., :width].float(), 2, signed_sin.shape[2:])
        turned = torch.addcmul(pairs * cos, pairs.flip(axis), signed_sin).flatten(2)
        return (turned if width == size else torch.cat([turned, heads[..., width:]], 2)).to(self._device.dtype)

    def _attention(self, op: ops.Attention) -> Pieces:
        size = op.queries.width // op.heads
        operands = [self._rotated(self._values[value], size, op) for value in (op.queries, op.keys)]
        operands.append(torch.unflatten(self._values[op.values], 1, (-1, size)).to(self._device.dtype))
        parts, first = [], 0
        for rows, equal_segments in groupby(filter(None, self._operands.segments[op.segments])):
            end = first + sum(equal_segments)
            heads = [torch.unflatten(x[first:end], 0, (-1, rows)).transpose(1, 2) for x in operands]
            queries, keys, values = (repeat_heads(x, op.heads // x.shape[1]) for x in heads)
            mixed = yield from attend(self._device, queries, keys, values, None, op.scale)
            parts.append(mixed.transpose(1, 2).reshape(-1, op.out.width))
            first = end
        return join(parts)

    def _cached_attention(self, op: ops.CachedAttention) -> Pieces:
        slot, device, entries = op.slot, self._device, None
        queries = self._rotated(self._normalise(self._values[op.queries], op.query_norm), slot.key_size, op)
        if op.keys and op.values:
            keys = self._rotated(self._normalise(self._values[op.keys], op.key_norm), slot.key_size, op)
            values = torch.unflatten(self._values[op.values], 1, (slot.heads, -1)).to(device.dtype)
            entries = torch.split(torch.cat([keys, values], 2), self._batch_rows)
        key, group = (self._allocator.layout.group_of(slot), op.visible), queries.shape[1] // slot.heads
        if (key, group) not in self._attentions:
            batches = self._operands.batches
            self._attentions[key, group] = [PagedAttention(device, each, each.tables[key], group) for each in batches]
        parts, batch_queries = [], torch.split(queries, self._batch_rows)
        for index, attention in enumerate(self._attentions[key, group]):
            layer = self._allocator.pools[key[0]].data[slot]  # looked up afresh, since a pool may move during a pause
            if entries:
                attention.append(entries[index], layer)
            parts.append((yield from attention.read(batch_queries[index], layer, op.scale)))
        return join(parts)

    def _causal_conv(self, op: ops.CausalConv) -> Tensor:
        signal, taps = self._values[op.x].float(), self._weights.tables[op.kernel].T
        inputs = torch.split(signal * self._values[op.input_gate] if op.input_gate else signal, self._batch_rows)
        remembered = torch.arange(len(taps) - 1, device=self._device.place)
        parts = []
        for batch, rows, after in zip(self._operands.batches, inputs, self._recurrent, strict=True):
            history = torch.cat([self._allocator.part_of(batch.recurrent, op.slot), batch.spread(rows)], 1)
            latest = (batch.lengths[:, None] + remembered)[..., None].expand(-1, -1, op.out.width)
            self._allocator.part_of(after, op.slot).copy_(history.gather(1, latest))
            depth = batch.sources.shape[1]
            total = history[:, :depth] * taps[0]
            for tap in range(1, len(taps)):
                total = torch.addcmul(total, history[:, tap : tap + depth], taps[tap])
            parts.append(batch.collect(total))
        result = ACTIVATIONS[op.activation](join(parts))
        return result * self._values[op.output_gate] if op.output_gate else result

    def _delta_net(self, op: ops.DeltaNet) -> Pieces:
        (heads, key_size, value_size), tables = op.slot.shape, self._weights.tables

        def unit_heads(value: ops.Value) -> Tensor:
            x = torch.unflatten(self._values[value].float(), 1, (-1, key_size))
            return (x * (x.square().sum(2, keepdim=True) + 1e-6).rsqrt()).repeat(1, heads // x.shape[1], 1)

        log_decays = tables[op.decay_rate] * functional.softplus(self._values[op.steps].float() + tables[op.step_bias])
        values, betas = torch.unflatten(self._values[op.values].float(), 1, (heads, -1)), self._values[op.betas].float()
        operands = [unit_heads(op.queries) * key_size**-0.5, unit_heads(op.keys), values]
        joined = torch.cat([*operands, betas.sigmoid()[..., None], log_decays[..., None]], 2)
        parts, batch_rows = [], torch.split(joined, self._batch_rows)
        for batch, rows, after in zip(self._operands.batches, batch_rows, self._recurrent, strict=True):
            padding = torch.arange(batch.sources.shape[1], device=self._device.place) >= batch.lengths[:, None]
            cells = batch.spread(rows).masked_fill(padding[..., None, None], 0).transpose(1, 2)
            states = (self._allocator.part_of(vectors, op.slot) for vectors in (batch.recurrent, after))
            out = yield from delta_rule(
                DeltaRows(*torch.split(cells, [key_size, key_size, value_size, 1, 1], 3)), *states
            )
            parts.append(batch.collect(out.transpose(1, 2).flatten(2)))
        return join(parts)


def _scaled(x: Tensor, factor: float) -> Tensor:
    return x if factor == 1 else x * factor


def resize(op: ops.Interpolate, table: Tensor, grid: tuple[int, int]) -> Tensor:
    """From [rows, columns, width] to [cells of the grid, width]."""
    planes = table.permute(2, 0, 1)[None].contiguous()
    resized: Tensor = functional.interpolate(
        planes, grid, mode=op.mode, align_corners=op.align_corners, antialias=op.antialias
    )
    return resized[0].flatten(1).T
