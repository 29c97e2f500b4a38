"""What each op computes."""

import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from visum.ops import program as ops
from visum.ops.backend import Call
from visum.ops.tensor import Floats

_QUERY_BLOCK = 256  # bounds the scores held at once

_erf = np.vectorize(math.erf, otypes=[np.float32])


def _sigmoid(x: Floats) -> Any:
    return np.exp(-np.logaddexp(0, -x))


ACTIVATIONS: dict[ops.Activation | None, Callable[[Floats], Any]] = {
    None: lambda x: x,
    "gelu": lambda x: 0.5 * x * (1 + _erf(x / math.sqrt(2))),
    "gelu_tanh": lambda x: 0.5 * x * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x))),
    "quick_gelu": lambda x: x * _sigmoid(1.702 * x),
    "silu": lambda x: x * _sigmoid(x),
}


def evaluate(op: ops.Op, values: Mapping[ops.Value, Any], call: Call, convs: list[Floats]) -> Any:
    """The op's result. `convs` receives each span's new convolution state."""
    match op:
        case ops.Embed():
            ids = values[op.ids][:, 0]
            rows = op.table.to_float(np.maximum(ids, 0)).copy()
            rows[ids < 0] = values[op.given][-1 - ids[ids < 0]]
            return rows * op.scale
        case ops.Norm():
            return normalise(values[op.x], op.norm)
        case ops.Linear():
            result = linear(op, values[op.x])
            return result if op.residual is None else values[op.residual] + result
        case ops.Attention():
            return attention(op, values[op.qkv], values[op.rotation] if op.rotation else None, call)
        case ops.CachedAttention():
            return cached_attention(op, values[op.qkv], values[op.rotation], call)
        case ops.ShortConv():
            return short_conv(op, values[op.x], call, convs)
        case ops.Gather():
            joined = np.hstack([values[source] for source in op.sources])
            return joined[values[op.indexes]].reshape(-1, op.out.width)
        case ops.Interpolate():
            down, across = map(interpolation_weights, (op, op), op.table.shape, call.grid)
            table = np.tensordot(down, op.table.to_float(), 1)
            return (across @ table).reshape(-1, op.out.width)
        case ops.Rank():
            logits = values[op.logits]
            top = logits.max(axis=1)
            totals = top + np.log(np.exp(logits - top[:, None]).sum(axis=1))
            return np.stack([logits.argmax(axis=1), totals], axis=1).astype(np.float32)
    raise TypeError(op)


def normalise(x: Any, norm: ops.Normalisation | None) -> Any:
    if norm is None:
        return x
    if norm.bias is not None:
        x = x - x.mean(axis=-1, keepdims=True)
    x = x / np.sqrt((x * x).mean(axis=-1, keepdims=True) + norm.eps) * norm.weight.to_float()
    return x if norm.bias is None else x + norm.bias.to_float()


def linear(op: ops.Linear, x: Floats) -> Any:
    x = normalise(x, op.norm)
    products = [x @ weight.to_float().T for weight in op.weights]
    for product, bias in zip(products, op.biases, strict=False):
        product += bias.to_float()
    activate = ACTIVATIONS[op.activation]
    return op.scale * (activate(products[0]) * products[1] if op.gated else activate(np.hstack(products)))


def _rotate(heads: Any, rotation: Floats, first: slice, second: slice) -> Any:
    """Turn each pair of dimensions (first, second) of [rows, heads, size]."""
    cos, sin = np.split(rotation[:, None, :], 2, axis=2)
    turned = np.empty_like(heads)
    turned[..., first] = heads[..., first] * cos - heads[..., second] * sin
    turned[..., second] = heads[..., second] * cos + heads[..., first] * sin
    return turned


def _attend(queries: Any, keys: Any, values: Any, limits: Any, hidden: Any) -> Any:
    """Softmax attention of [rows, heads, size] operands, with the mask of `Span.visibility`."""
    group = queries.shape[1] // keys.shape[1]
    keys, values = keys.repeat(group, axis=1).transpose(1, 2, 0), values.repeat(group, axis=1).swapaxes(0, 1)
    slots = np.arange(keys.shape[2])
    out = np.empty_like(queries)
    for start in range(0, len(queries), _QUERY_BLOCK):
        rows = slice(start, start + _QUERY_BLOCK)
        scores = queries[rows].swapaxes(0, 1) @ keys
        np.copyto(scores, -np.inf, where=(slots >= limits[rows, None]) | (slots == hidden[rows, None]))
        weights = np.exp(scores - scores.max(axis=2, keepdims=True))
        out[rows] = (weights @ values / weights.sum(axis=2, keepdims=True)).swapaxes(0, 1)
    return out.reshape(len(out), -1)


def _slices(counts: Iterator[int]) -> Iterator[slice]:
    start = 0
    for count in counts:
        yield slice(start, start + count)
        start += count


def attention(op: ops.Attention, qkv: Floats, rotation: Floats | None, call: Call) -> Any:
    queries, keys, values = np.split(qkv.reshape(len(qkv), -1, op.head_size), 3, axis=1)
    if rotation is not None:
        queries, keys = (_rotate(x, rotation, slice(0, None, 2), slice(1, None, 2)) for x in (queries, keys))
    return np.vstack(
        [
            _attend(queries[rows] * op.scale, keys[rows], values[rows], np.full(count, count), np.full(count, -1))
            for count, rows in zip(call.views, _slices(iter(call.views)), strict=True)
        ]
    )


def cached_attention(op: ops.CachedAttention, qkv: Floats, rotation: Floats, call: Call) -> Any:
    heads = qkv.reshape(len(qkv), -1, op.head_size)
    queries, keys, values = np.split(heads, [op.heads, op.heads + op.kv_heads], axis=1)
    halves = slice(op.head_size // 2), slice(op.head_size // 2, None)
    queries = _rotate(normalise(queries, op.query_norm), rotation, *halves) * op.scale
    keys = _rotate(normalise(keys, op.key_norm), rotation, *halves)
    results = []
    for span, rows in zip(call.spans, _slices(span.rows for span in call.spans), strict=True):
        state: Any = span.state
        cache = state.cache[: state.length + span.rows, op.layer]
        cache[state.length :, 0], cache[state.length :, 1] = keys[rows], values[rows]
        results.append(_attend(queries[rows], cache[:, 0], cache[:, 1], *span.visibility()))
    return np.vstack(results)


def short_conv(op: ops.ShortConv, x: Floats, call: Call, convs: list[Floats]) -> Any:
    input_gate, output_gate, signal = np.split(x, 3, axis=1)
    results = []
    for span, rows, conv in zip(call.spans, _slices(span.rows for span in call.spans), convs, strict=True):
        history = np.vstack([span.state.conv[op.layer], input_gate[rows] * signal[rows]])
        conv[op.layer] = history[span.rows :]
        taps = enumerate(op.kernel.to_float().T)
        results.append(output_gate[rows] * sum(weights * history[tap : tap + span.rows] for tap, weights in taps))
    return np.vstack(results)


def interpolation_weights(op: ops.Interpolate, inputs: int, outputs: int) -> Floats:
    """[outputs, inputs]. With antialiasing torch cuts the filter off at the edges; without, it repeats the edge."""
    stretch = max(inputs / outputs, 1) if op.antialias else 1
    sources = np.arange(inputs) if op.antialias else np.arange(-2, inputs + 2)
    distance = np.abs(sources + 0.5 - (np.arange(outputs)[:, None] + 0.5) * inputs / outputs) / stretch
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
