"""What each op computes."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from visum.ops import program as ops
from visum.ops.backend import Call
from visum.ops.tensor import Floats, Ints

_QUERY_BLOCK = 256  # bounds the scores held at once

_erf = np.vectorize(math.erf, otypes=[np.float32])


def _sigmoid(x: Floats) -> Any:
    return np.exp(-np.logaddexp(0, -x))


ACTIVATIONS: dict[ops.Activation | None, Callable[[Floats], Any]] = {
    None: lambda x: x,
    "gelu": lambda x: 0.5 * x * (1 + _erf(x / math.sqrt(2))),
    "gelu_tanh": lambda x: 0.5 * x * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x))),
    "quick_gelu": lambda x: x * _sigmoid(1.702 * x),
    "sigmoid": _sigmoid,
    "silu": lambda x: x * _sigmoid(x),
    "tanh": np.tanh,
}


def evaluate(op: ops.Op, values: Mapping[ops.Value | None, Any], call: Call, recurrent: list[dict[Any, Floats]]) -> Any:
    """The op's result. `values[None]` is None. `recurrent` receives each span's new arrays, by slot."""
    match op:
        case ops.Constant():
            return op.vector.to_float().reshape(1, -1)
        case ops.Embed():
            ids = values[op.ids][:, 0]
            rows = np.zeros((len(ids), op.out.width), np.float32)
            if op.table:
                rows[ids >= 0] = op.table.to_float(ids[ids >= 0]) * op.scale
            rows[ids < 0] = values[op.given][-1 - ids[ids < 0]] * op.given_scale
            return rows
        case ops.Slice():
            return values[op.x][:, op.start : op.start + op.out.width]
        case ops.Concat():
            return np.hstack([values[part] for part in op.parts])
        case ops.Add():
            return values[op.x] + values[op.y]
        case ops.Multiply():
            return values[op.x] * values[op.y]
        case ops.Scale():
            return values[op.x] * op.factor
        case ops.Clamp():
            return np.clip(values[op.x], op.lowest, op.highest)
        case ops.Activate():
            return ACTIVATIONS[op.activation](values[op.x])
        case ops.Norm() | ops.Linear():
            result = normalise(values[op.x], op.norm) if isinstance(op, ops.Norm) else linear(op, values[op.x])
            return result if op.residual is None else values[op.residual] + result
        case ops.HeadLinear():
            heads = values[op.x].reshape(-1, *op.weight.shape[::2]).swapaxes(0, 1)
            return (heads @ op.weight.to_float().swapaxes(1, 2)).swapaxes(0, 1).reshape(-1, op.out.width)
        case ops.Route():
            return route(op, values[op.x])
        case ops.Experts():
            return experts(op, values[op.x], values[op.routes])
        case ops.Attention():
            return attention(op, values)
        case ops.CachedAttention():
            return cached_attention(op, values, call)
        case ops.CausalConv():
            return causal_conv(op, values, call, recurrent)
        case ops.DeltaNet():
            return delta_net(op, values, call, recurrent)
        case ops.Gather():
            rows = values[op.x][values[op.indexes]]
            return rows.mean(axis=1) if op.mean else rows.reshape(-1, op.out.width)
        case ops.Interpolate():
            down, across = map(interpolation_weights, (op, op), op.table.shape, call.grid)
            table = np.tensordot(down, op.table.to_float(), 1)
            return (across @ table).reshape(-1, op.out.width)
        case ops.Argmax():
            logits = values[op.logits]
            top = logits.max(axis=1)
            totals = top + np.log(np.exp(logits - top[:, None]).sum(axis=1))
            return np.stack([logits.argmax(axis=1), totals], axis=1).astype(np.float32)
    raise TypeError(op)


def normalise(rows: Any, norm: ops.Normalisation | None) -> Any:
    if norm is None:
        return rows
    x = rows.reshape(-1, norm.size)
    if norm.centred:
        x = x - x.mean(axis=1, keepdims=True)
    x = x / np.sqrt((x * x).mean(axis=1, keepdims=True) + norm.eps)
    if norm.weight:
        x = x * norm.weight.to_float()
    return (x + norm.bias.to_float() if norm.bias else x).reshape(rows.shape)


def linear(op: ops.Linear, x: Floats) -> Any:
    x = normalise(x, op.norm)
    products = [x @ weight.to_float().T for weight in op.weights]
    for product, bias in zip(products, op.biases, strict=True):
        if bias:
            product += bias.to_float()
    activate = ACTIVATIONS[op.activation]
    return op.scale * (activate(products[0]) * products[1] if op.gated else activate(np.hstack(products)))


def route(op: ops.Route, x: Floats) -> Any:
    logits = x @ op.weight.to_float().T
    if op.scoring == "sigmoid":
        scores = _sigmoid(logits)
    else:
        scores = np.exp(logits - logits.max(axis=1, keepdims=True))
        scores /= scores.sum(axis=1, keepdims=True)
    merits = scores + op.choice_bias.to_float() if op.choice_bias else scores
    chosen = np.argsort(-merits, axis=1, kind="stable")[:, : op.out.width // 2]
    shares = np.take_along_axis(scores, chosen, axis=1)
    shares /= shares.sum(axis=1, keepdims=True) + np.float32(1e-20)
    if op.expert_scales:
        shares *= op.expert_scales.to_float()[chosen]
    return np.hstack([chosen.astype(np.float32), shares])


def experts(op: ops.Experts, x: Floats, routes: Floats) -> Any:
    chosen, shares = np.hsplit(routes, 2)
    out = np.zeros((len(x), op.out.width), np.float32)
    for expert in np.unique(chosen).astype(int).tolist():
        rows, ranks = np.nonzero(chosen == expert)
        gate, up, down = (weight.entry(expert).to_float().T for weight in (op.gate, op.up, op.down))
        hidden = ACTIVATIONS[op.activation](x[rows] @ gate) * (x[rows] @ up)
        np.add.at(out, rows, shares[rows, ranks, None] * (hidden @ down))
    return out


def _heads(rows: Any, size: int, rotation: Floats | None = None, pairing: ops.Pairing = "halves") -> Any:
    """As [rows, heads, size], with rotary positions."""
    heads = rows.reshape(len(rows), -1, size)
    if rotation is None:
        return heads
    cos, sin = np.split(rotation[:, None, :], 2, axis=2)
    count = cos.shape[2]
    first, second = (
        np.arange(2 * count).reshape(2, -1) if pairing == "halves" else np.arange(2 * count).reshape(-1, 2).T
    )
    rotated = heads.copy()
    rotated[..., first] = heads[..., first] * cos - heads[..., second] * sin
    rotated[..., second] = heads[..., second] * cos + heads[..., first] * sin
    return rotated


def _attend(queries: Any, keys: Any, values: Any, visible: Ints | None = None) -> Any:
    """Softmax attention of [rows, heads, size] operands."""
    group = queries.shape[1] // keys.shape[1]
    keys, values = keys.repeat(group, axis=1).transpose(1, 2, 0), values.repeat(group, axis=1).swapaxes(0, 1)
    positions = np.arange(keys.shape[2])
    out = np.empty((*queries.shape[:2], values.shape[2]), np.float32)
    for start in range(0, len(queries), _QUERY_BLOCK):
        rows = slice(start, start + _QUERY_BLOCK)
        scores = queries[rows].swapaxes(0, 1) @ keys
        if visible is not None:
            first, end, hidden = np.hsplit(visible[rows], 3)
            np.copyto(scores, -np.inf, where=(positions < first) | (positions >= end) | (positions == hidden))
        weights = np.exp(scores - scores.max(axis=2, keepdims=True))
        out[rows] = (weights @ values / weights.sum(axis=2, keepdims=True)).swapaxes(0, 1)
    return out.reshape(len(out), -1)


def row_ranges(counts: Iterable[int]) -> Iterator[slice]:
    start = 0
    for count in counts:
        yield slice(start, start + count)
        start += count


def attention(op: ops.Attention, values: Mapping[ops.Value | None, Any]) -> Any:
    size = op.queries.width // op.heads
    queries, keys = (_heads(values[x], size, values[op.rotation], op.pairing) for x in (op.queries, op.keys))
    mixed = _heads(values[op.values], size)
    segments = row_ranges(values[op.segments][:, 0])
    return np.vstack([_attend(queries[rows] * op.scale, keys[rows], mixed[rows]) for rows in segments])


def cached_attention(op: ops.CachedAttention, values: Mapping[ops.Value | None, Any], call: Call) -> Any:
    slot, rope = op.slot, (values[op.rotation], op.pairing)
    queries = _heads(normalise(values[op.queries], op.query_norm), slot.key_size, *rope) * op.scale
    if op.keys:
        keys = _heads(normalise(values[op.keys], op.key_norm), slot.key_size, *rope)
        entries = np.concatenate([keys, _heads(values[op.values], slot.value_size)], axis=2)
    results = []
    for span, rows in zip(call.spans, row_ranges(span.rows for span in call.spans), strict=True):
        pages: list[Any] = span.state.pages[span.state.layout.group_of(slot)]
        size = len(pages[-1].arrays[slot])
        for position, entry in enumerate(entries[rows] if op.keys else (), span.state.length):
            pages[position // size].arrays[slot][position % size] = entry
        visible = values[op.visible][rows]
        start, end = visible[:, 0].min() // size * size, visible[:, 1].max()  # earlier pages may be gone
        cache = np.concatenate([page.arrays[slot] for page in pages[start // size :]])[: end - start]
        seen_keys, seen_values = np.split(cache, [slot.key_size], axis=2)
        results.append(_attend(queries[rows], seen_keys, seen_values, visible - start))
    return np.vstack(results)


def causal_conv(
    op: ops.CausalConv, values: Mapping[ops.Value | None, Any], call: Call, recurrent: list[dict[Any, Floats]]
) -> Any:
    signal = values[op.x] * values[op.input_gate] if op.input_gate else values[op.x]
    results = []
    for span, rows, after in zip(call.spans, row_ranges(span.rows for span in call.spans), recurrent, strict=True):
        history = np.vstack([span.state.recurrent.arrays[op.slot], signal[rows]])
        after[op.slot] = history[span.rows :].copy()
        taps = enumerate(op.kernel.to_float().T)
        results.append(sum(weights * history[tap : tap + span.rows] for tap, weights in taps))
    result = ACTIVATIONS[op.activation](np.vstack(results))
    return result * values[op.output_gate] if op.output_gate else result


def delta_net(
    op: ops.DeltaNet, values: Mapping[ops.Value | None, Any], call: Call, recurrent: list[dict[Any, Floats]]
) -> Any:
    heads, key_size, value_size = op.slot.shape

    def unit_heads(value: ops.Value) -> Any:
        x = _heads(values[value], key_size)
        return np.tile(x / np.sqrt((x * x).sum(axis=2, keepdims=True) + 1e-6), (1, heads // x.shape[1], 1))

    queries, keys = unit_heads(op.queries) * key_size**-0.5, unit_heads(op.keys)
    targets, betas = _heads(values[op.values], value_size), _sigmoid(values[op.betas])
    decays = np.exp(op.decay_rate.to_float() * np.logaddexp(0, values[op.steps] + op.step_bias.to_float()))
    out = np.empty_like(targets)
    for span, rows, after in zip(call.spans, row_ranges(span.rows for span in call.spans), recurrent, strict=True):
        state = span.state.recurrent.arrays[op.slot]
        for row in range(rows.start, rows.stop):
            state = state * decays[row, :, None, None]
            delta = betas[row, :, None] * (targets[row] - np.einsum("hk,hkv->hv", keys[row], state))
            state = state + keys[row, :, :, None] * delta[:, None]
            out[row] = np.einsum("hk,hkv->hv", queries[row], state)
        after[op.slot] = state
    return out.reshape(len(out), -1)


def interpolation_weights(op: ops.Interpolate, inputs: int, outputs: int) -> Floats:
    """[outputs, inputs]. With antialiasing torch cuts the filter off at the edges; without, it repeats the edge."""
    stretch = max(inputs / outputs, 1) if op.antialias else 1
    sources = np.arange(inputs) if op.antialias else np.arange(-2, inputs + 2)
    centres = (np.arange(outputs) + 0.5) * inputs / outputs - 0.5
    if op.align_corners:
        centres = np.linspace(0, inputs - 1, outputs)
    distance = np.abs(sources - centres[:, None]) / stretch
    if op.mode == "bilinear":
        taps = np.maximum(1 - distance, 0)
    else:
        a = -0.5 if op.antialias else -0.75
        near = ((a + 2) * distance - (a + 3)) * distance**2 + 1
        far = a * (((distance - 5) * distance + 8) * distance - 4)
        taps = np.select([distance < 1, distance < 2], [near, far])
    weights = np.zeros((outputs, inputs))
    np.add.at(weights.T, np.clip(sources, 0, inputs - 1), (taps / taps.sum(axis=1, keepdims=True)).T)
    return weights.astype(np.float32)
