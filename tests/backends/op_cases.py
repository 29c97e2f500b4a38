"""Seeded programs of one op, or a few, that any back end can be checked on. They need only NumPy.

    for name in CASES:
        assert_close(run_case(backend, case(name)), name, FLOAT32)

Tests import this as `from backends import op_cases`. A case's name starts with its op: "linear-", "attention-"...
"""

import functools
import itertools
import math
import zlib
from collections.abc import Callable

import numpy as np
from backends.harness import (
    SIX_SIGMA,
    TYPES,
    ULP,
    Case,
    Fork,
    Recorder,
    Rewind,
    Snapshot,
    Step,
    floats_as,
    normal,
    random_matrix,
    random_norm,
    random_rotation,
    run_case,
)

from visum.backends.numpy import NumpyBackend
from visum.backends.numpy.functions import ACTIVATIONS, normalise
from visum.ops import program as ops
from visum.ops.tensor import Tensor

CASES: dict[str, Callable[[np.random.Generator], Case]] = {}


def is_float32(name):
    """Whether the case's ops are the same at both precisions."""
    return name.startswith(("arithmetic", "norm", "conv", "delta", "route", "gather", "interpolate", "argmax"))


@functools.cache
def case(name):
    return CASES[name](np.random.default_rng(zlib.crc32(name.encode())))


@functools.cache
def expected(name):
    return run_case(NumpyBackend(), case(name))


def assert_close(result, name, rounding):
    reference = expected(name)
    assert (result.shape, result.dtype) == (reference.shape, np.float32)
    errors = np.abs(result - reference)
    allowed = np.broadcast_to(case(name).tolerance(rounding), errors.shape)
    if wrong := np.argwhere(~(errors <= allowed)).tolist():
        at = tuple(wrong[0])
        first = f"{result[at]} at {at} for {reference[at]} +- {allowed[at]:.2g}"
        raise AssertionError(f"{name}: {len(wrong)} of {errors.size} values are wrong; the first is {first}")


def _add(name, build, *arguments, **options):
    CASES[name] = lambda rng: build(rng, *arguments, **options)


# Linear and Norm


def product_error(x, weight, rounding, inputs):
    """For each entry of x @ weight.T: float32's error, and six standard deviations of the operands' rounding."""
    w = weight.to_float()
    lossless = inputs in ("signs", "levels")
    additions = w.shape[1] / 2 if inputs == "signs" else math.sqrt(w.shape[1])  # equal terms all round the same way
    x_peak, w_peak = np.abs(x).max(axis=1, keepdims=True), np.abs(w).max(axis=1)
    from_x, from_w = x_peak * np.linalg.norm(w, axis=1), w_peak * np.linalg.norm(x, axis=1, keepdims=True)
    if weight.type.block == 1:
        rounded = rounding.floats * (from_x + from_w)
    else:
        of_inputs = rounding.quantised_inputs * (1 + rounding.narrow_sums)
        rounded = (not lossless) * of_inputs * from_x + rounding.quantised_weights * (from_x + from_w)
        if inputs == "signs" and rounding.narrow_sums:  # every input rounds the same way
            rounded = rounded + 2 * of_inputs * np.abs(w).sum(axis=1) / SIX_SIGMA
    return ULP * (8 + additions) * np.abs(x).sum(axis=1, keepdims=True) * w_peak + SIX_SIGMA * rounded


def linear_error(op, x, rounding, inputs):
    x = normalise(x, op.norm)
    errors = [product_error(x, weight, rounding, inputs) + 16 * ULP for weight in op.weights]
    slope = 1.13 if op.activation else 1  # the steepest of the activations
    if not op.gated:
        return abs(op.scale) * slope * np.hstack(errors)
    gate, up = (x @ weight.to_float().T for weight in op.weights)
    if any(op.biases):
        gate, up = gate + op.biases[0].to_float(), up + op.biases[1].to_float()
    active = np.abs(ACTIVATIONS[op.activation](gate))
    return abs(op.scale) * (slope * errors[0] * (np.abs(up) + errors[1]) + active * errors[1])


def linear_inputs(rng, kind, rows, width):
    if kind == "signs":  # with extreme weights, the first and last rows make every integer sum as large as it can be
        ones = np.outer([1, -1], np.ones(width))
        return np.vstack([ones, rng.choice([-1, 1], (rows - 4, width)), ones])
    if kind == "levels":  # every 32 inputs fit 8 bits without loss, and so do the sums that ByteGroup bounds
        levels = rng.integers(0, 18, (rows, width // 32, 32))
        np.put_along_axis(levels, rng.integers(0, 32, (rows, width // 32, 1)), 127, axis=2)
        levels *= np.resize([1, -1], 32) * rng.choice([-1, 1], (rows, width // 32, 16)).repeat(2, axis=2)
        return (levels * 2.0 ** rng.integers(-8, -5, (rows, width // 32, 1))).reshape(rows, width)
    if kind == "uneven":  # rows of very different sizes, down to zero
        return normal(rng, rows, width) * np.resize([1e-6, 0, 1, 3e3], (rows, 1))
    return normal(rng, rows, width) * {"normal": 1, "large": 40}[kind] + 0.25


def linear_case(
    rng,
    types,
    outputs,
    width,
    rows,
    *,
    inputs="normal",
    bias=False,
    norm=None,
    residual=False,
    picked=False,
    sliced=False,
    **epilogue,
):
    """`rows` has the row count of each call. `bias` may have an entry for each weight."""
    weights = [random_matrix(rng, *pair, width, inputs == "signs") for pair in zip(types, outputs, strict=True)]
    wanted = np.broadcast_to(bias, len(outputs))
    biases = [Tensor.from_floats(normal(rng, n)) if has else None for n, has in zip(outputs, wanted, strict=True)]
    if picked:
        order = rng.permutation(outputs[0]).astype(np.int32)
        weights, biases = ([tensors[0].take_rows(order).take_rows(order[3:])] for tensors in (weights, biases))
    record, arrays = Recorder(rng), {}
    out_width = weights[0].shape[0] if epilogue.get("gated") else sum(w.shape[0] for w in weights)

    def operand(name, array):
        arrays[name] = np.pad(array, ((0, 0), (3, 2)), constant_values=1e6) if sliced else array
        whole = record.input(name, "rows", arrays[name].shape[1])
        return record.Slice(whole, 3, width=array.shape[1]) if sliced else whole

    x = linear_inputs(rng, inputs, sum(rows), width).astype(np.float32)
    epilogue["residual"] = operand("residual", normal(rng, sum(rows), out_width)) if residual else None
    norm = random_norm(rng, norm, width)
    program = record.output(
        record.Linear(operand("x", x), tuple(weights), tuple(biases), norm, width=out_width, **epilogue)
    )
    bounds = itertools.pairwise(itertools.accumulate(rows, initial=0))
    steps = [Step({name: array[start:end] for name, array in arrays.items()}) for start, end in bounds]
    return Case(program, steps, lambda rounding: linear_error(program.ops[-1], x, rounding, inputs))


_NORMS = "layer", "rms", "layer-bare", "rms-bare", "rms-biased"

for _name, _type in TYPES.items():
    _width = {1: 301, 32: 288, 256: 512}[_type.block]
    _add(f"linear-{_name}-heights", linear_case, [_name], [37], _width, range(1, 14))
    _add(f"linear-{_name}-one-block", linear_case, [_name], [1], _type.block, [1, 3])
    _add(f"linear-{_name}-extreme", linear_case, [_name], [35], 512, [1, 1, 2, 6, 11], inputs="signs")
    if _type.block > 1:
        _add(f"linear-{_name}-lossless", linear_case, [_name], [67], 768, [1, 2, 7, 10], inputs="levels")
for _name in ("F16", "Q8_0", "Q4_K"):
    _add(f"linear-{_name}-uneven", linear_case, [_name], [33], 256, [8], inputs="uneven")
    _add(f"linear-{_name}-wide", linear_case, [_name], [1003], 256, [1, 3], bias=True)
    _add(f"linear-{_name}-picked", linear_case, [_name], [70], 256, [5], picked=True, bias=True)
    _add(f"linear-{_name}-sliced", linear_case, [_name], [33], 256, [1, 7], sliced=True, residual=True)
for _name, _activation in zip(itertools.cycle(("F32", "Q5_1")), filter(None, ACTIVATIONS)):
    _layer = {"activation": _activation, "bias": True}
    _add(f"linear-{_name}-{_activation}", linear_case, [_name], [45], 64, [1, 9], **_layer)
    _add(f"linear-{_name}-{_activation}-large", linear_case, [_name], [45], 64, [9], inputs="large", **_layer)
    _add(f"linear-{_name}-{_activation}-gated", linear_case, [_name] * 2, [45] * 2, 64, [1, 9], gated=True, **_layer)
for _name, _norm in zip(itertools.cycle(("BF16", "Q4_0")), _NORMS):
    _add(
        f"linear-{_name}-{_norm}-norm",
        linear_case,
        [_name],
        [40],
        75 if _name == "BF16" else 96,
        [1, 7],
        norm=_norm,
        sliced=True,
    )
_ALL = {"bias": True, "norm": "rms", "residual": True, "scale": -0.22, "activation": "silu"}
_add("linear-scale", linear_case, ["F16"], [31], 33, [5], scale=0.22)
_add("linear-residual", linear_case, ["F16"], [31], 33, [5], residual=True)
_add("linear-many-rows", linear_case, ["F16"], [33], 40, [1237, 49, 0, 97], **_ALL)
_add("linear-many-rows-quantised", linear_case, ["Q8_0"], [33], 32, [1237, 49, 0, 97], **_ALL)
_add("linear-long-rows", linear_case, ["BF16", "Q6_K"], [9, 7], 4352, [1, 5])
_add("linear-mixed", linear_case, ["Q3_K", "F16", "Q5_0"], [70, 5, 33], 256, [1, 13], **_ALL)
_add("linear-mixed-floats", linear_case, ["F32", "BF16", "F16"], [33, 64, 7], 45, [2, 13], bias=True)
_add("linear-four-some-biased", linear_case, ["F16", "Q8_0"] * 2, [3, 33, 40, 1], 64, [1, 5], bias=[0, 1, 1, 0])
_add("linear-mixed-wide", linear_case, ["Q4_K", "Q6_K", "Q2_K"], [500, 170, 170], 256, [2], norm="rms")
_add("linear-mixed-gated", linear_case, ["Q4_K", "F16"], [77, 77], 256, [1, 13], gated=True, **_ALL)
_add("linear-mixed-gated-wide", linear_case, ["Q8_0", "IQ4_NL"], [801, 801], 64, [5], gated=True, activation="silu")


def norm_case(rng, kind, size, runs=1, spread=1.0, mean=0.5, residual=False):
    record, width = Recorder(rng), size * runs
    whole = record.input("x", "rows", 2 * width + 1 if residual else width)
    x, _, added = record.split(whole, width, 1, width) if residual else (whole, None, None)
    program = record.output(record.Norm(x, random_norm(rng, kind, size), added))
    steps = [Step({"x": spread * (normal(rng, rows, whole.width) + mean)}) for rows in (1, 0, 37)]
    return Case(program, steps, lambda _: 64 * ULP * (1 + mean))


for _norm in _NORMS[:2]:
    for _width in (1, 33, 1153):
        _add(f"norm-{_norm}-{_width}", norm_case, _norm, _width)
    _add(f"norm-{_norm}-near-epsilon", norm_case, _norm, 50, spread=2e-3)
    _add(f"norm-{_norm}-large-mean", norm_case, _norm, 50, mean=300)
for _norm in _NORMS:
    _add(f"norm-{_norm}-heads-residual", norm_case, _norm, 19, runs=3, residual=True)


# Arithmetic


def arithmetic_case(rng, width, build, rows=(1, 0, 9), spread=1.0):
    """`build` makes the outputs of x, y and one column, which are slices of one input."""
    record = Recorder(rng)
    column, x, y = record.split(record.input("x", "rows", 2 * width + 1), 1, width, width)
    program = record.output(*build(record, x, y, column))
    steps = [Step({"x": spread * normal(rng, count, 2 * width + 1)}) for count in rows]
    return Case(program, steps, lambda _: 64 * ULP * spread)


def _sums_and_products(record, x, y, column):
    operands = x, y, column, record.constant(x.width, "BF16"), record.constant(1)
    return [op(x, operand) for op in (record.Add, record.Multiply) for operand in operands]


def _shuffled(record, x, y, column):
    joined = record.concat(y, column, record.Scale(x, -0.3), y, column)
    return joined, record.Slice(record.Slice(joined, 1, width=x.width + 1), 1, width=x.width), x


def _reread(record, x, y, column):
    """A slice keeps its source alive, and nothing is updated in place that a later op reads."""
    source = record.Scale(record.concat(x, y), 0.5)
    left, right = record.split(source, x.width, x.width)
    total = record.Add(record.Multiply(left, right), left)
    return record.Multiply(record.Add(record.Scale(total, 0.25), record.Scale(y, 0.5)), right), left


for _width in (1, 37):
    _add(f"arithmetic-sums-and-products-{_width}", arithmetic_case, _width, _sums_and_products)
    _add(f"arithmetic-slices-{_width}", arithmetic_case, _width, _shuffled)
_add("arithmetic-many-rows", arithmetic_case, 131, _reread, rows=(301, 2))
_add("arithmetic-clamp", arithmetic_case, 37, lambda r, x, y, _: (r.Clamp(x, -0.5, 0.25), r.Clamp(y, -math.inf, 0)))
for _spread in (3, 60):
    _add(
        f"arithmetic-activations-{_spread}",
        arithmetic_case,
        37,
        lambda r, x, *_: [r.Activate(x, name) for name in ACTIVATIONS if name],
        spread=_spread,
    )


# Attention


def attention_error(operand_error, sharpness):
    """Rounding moves the values and weights by one error each, and a score by a few times the scores' spread.

    That would excuse any result of sharp attention, so its queries and keys are signs, which no format rounds.
    """
    return 4 * (3 * operand_error + 8 * ULP * (2 + 4 * sharpness))  # 4 is the largest value


def attention_case(rng, heads, size, *calls, rotary=0, pairing="halves", sharpness=1.0, flat=False):
    """Each call is a list of segments. The scores have a standard deviation of `sharpness`."""
    record, width = Recorder(rng), heads * size
    operands = record.split(record.input("qkv", "rows", 3 * width + 1), width, width, width)
    segments = record.input("segments", "segments", 1, integer=True)
    rotation = record.input("rotation", "rows", rotary) if rotary else None
    program = record.output(record.Attention(*operands, segments, heads, sharpness / size**0.5, rotation, pairing))
    steps = []
    for lengths in calls:
        inputs = {"qkv": normal(rng, sum(lengths), 3 * width + 1), "segments": np.int32(lengths).reshape(-1, 1)}
        if flat:  # every operand and weight at its largest level
            inputs["qkv"][:, :-1] = np.repeat(np.resize([1, -1, 1, 1, -1, 1], 3 * heads), size)
        if sharpness > 1:
            inputs["qkv"][:, : 2 * width] = np.sign(inputs["qkv"][:, : 2 * width])
        if rotary:
            inputs["rotation"] = random_rotation(rng, sum(lengths), rotary)
        steps.append(Step(inputs))
    return Case(program, steps, lambda rounding: attention_error(rounding.floats, sharpness))


for _size in (1, 7, 24, 33, 64, 72, 257):
    _add(f"attention-head-{_size}", attention_case, 2, _size, [35])
_add("attention-lengths", attention_case, 1, 24, [1], [2], [5], [127], [128], [129], [257])
for _pairing in ("halves", "adjacent"):
    _add(f"attention-{_pairing}-6", attention_case, 3, 6, [33, 4], rotary=6, pairing=_pairing)
    _add(f"attention-{_pairing}-72", attention_case, 3, 72, [33, 4], rotary=72, pairing=_pairing)
    _add(f"attention-{_pairing}-partial", attention_case, 3, 41, [33, 4], rotary=22, pairing=_pairing)
_add("attention-segments", attention_case, 3, 8, [3, 130, 1, 64], [31], [127, 127], rotary=8)
_add("attention-many-segments", attention_case, 2, 8, [16, 16, 16, 8, 1, 1, 4, 33, 2] * 5)
_add("attention-many-heads", attention_case, 16, 4, [140])
_add("attention-large-scores", attention_case, 2, 24, [140], sharpness=40)
_add("attention-extreme", attention_case, 2, 256, [128], flat=True)


def cached_case(rng, layers, script, *, rotary=None, pairing="halves", norm=None, sharpness=1.0):
    """A layer is (query heads, *KvSlot's fields), or (query heads, earlier layer) to read that one's slot."""
    record, slots, outputs = Recorder(rng), [], []
    for layer, (heads, *sizes) in enumerate(layers):
        slots.append(slot := slots[sizes[0]] if len(sizes) == 1 else ops.KvSlot(*sizes))
        widths = heads * slot.key_size, slot.heads * slot.key_size, slot.heads * slot.value_size
        queries, keys, values = record.split(record.input(f"qkv{layer}", "rows", sum(widths) + 1), *widths)
        turned = slot.key_size if rotary is None else rotary
        options = {"rotation": record.input(f"rotation{layer}", "rows", turned) if turned else None, "pairing": pairing}
        options["query_norm"] = random_norm(rng, norm, slot.key_size)
        if len(sizes) == 1:
            keys = values = None
        else:
            options["key_norm"] = random_norm(rng, norm, slot.key_size)
        outputs.append(record.cached_attention(queries, keys, values, slot, sharpness, **options))
    steps = record.steps(script)
    for step in steps if sharpness > 1 else ():
        step.inputs["qkv0"][:, : sum(widths[:2])] = np.sign(step.inputs["qkv0"][:, : sum(widths[:2])])
    return Case(record.output(*outputs), steps, lambda rounding: attention_error(rounding.cache, sharpness))


_CHUNKS = [[("a", rows)] for rows in (30, 1, 1, 1, 2, 3, 5, 22)]  # they end on both sides of positions 32 and 64
_SPANS = [[("a", 33), ("b", 1), ("c", 7)], [("c", 1), ("a", 1), ("b", 1)], [("b", 40), ("a", 2)]]
_FORKS = [  # a source and its forks go on in turns from the middle of a page that they share
    *([("a", 20)], Snapshot("a"), [("a", 45)], Snapshot("a"), [("a", 9)]),
    *(Fork("a", 65, "b"), Fork("a", 20, "c"), Fork("a", 0, "d"), Fork("a", 74, "e"), Fork("a", 74, "f")),
    *([("a", 2), ("b", 5), ("c", 50), ("d", 1), ("e", 3)], [("a", 1), ("e", 1)], Rewind("a", 20), [("a", 1), ("b", 1)]),
    *(Rewind("b", 65), [("b", 3)], Rewind("c", 0), [("c", 2), ("a", 60)], [("f", 1), ("e", 1), ("b", 1)]),
]
_SLIDES = [
    *([("a", 100)], Snapshot("a"), [("a", 91), ("b", 3)], [("a", 1), ("b", 1)], [("a", 1)], [("a", 70)]),
    *(Fork("a", 100, "c"), Fork("a", 263, "d"), [("b", 1), ("a", 2), ("c", 1), ("d", 1)], [("d", 60), ("c", 30)]),
    *(Rewind("a", 100), [("a", 1), ("d", 1)], [("a", 95)], [("a", 1), ("c", 1)]),
]
_DRAFTS = [
    *([("a", 29, 6, True)], [("a", 7, 6, True), ("b", 2, 1, True)], [("b", 3), ("a", 44, 6, True)]),
    *([("a", 6, 6, True)], [("a", 1), ("b", 1)]),
]
_PICTURES = [[("a", 70, 66), ("b", 5, 5)], [("a", 40, 37)], [("a", 1), ("b", 9, 3)]]
_TWICE = [[("a", 33)], [("a", 1)]]
_MIXED = [(2, 1, 8, 8), (4, 2, 40, 24, 20), (3, 3, 6, 34), (2, 0), (6, 1), (1, 1, 72, 72, 20), (2, 2, 8, 8, 70)]

for _size in (2, 8, 34, 64, 72, 128, 256, 512):
    _add(f"cached-head-{_size}", cached_case, [(2, 1, _size, _size)], _TWICE)
_add("cached-latent", cached_case, [(7, 1, 576, 512)], _TWICE, rotary=64, pairing="adjacent")
for _heads, _kv_heads in ((1, 1), (9, 3), (7, 1), (8, 2)):
    _add(f"cached-groups-{_heads}-{_kv_heads}", cached_case, [(_heads, _kv_heads, 8, 8)], _CHUNKS)
for _pairing in ("halves", "adjacent"):
    _add(f"cached-{_pairing}-partial", cached_case, [(4, 2, 41, 19)], _TWICE, rotary=22, pairing=_pairing)
_add("cached-no-rotation", cached_case, [(4, 2, 7, 7)], _TWICE, rotary=0)
_add("cached-rms-norms", cached_case, [(4, 2, 24, 24)], _CHUNKS, norm="rms")
_add("cached-layer-norms", cached_case, [(4, 2, 24, 24), (2, 0)], _TWICE, norm="layer")
_add("cached-bare-norms", cached_case, [(4, 2, 24, 24)], _TWICE, norm="rms-bare")
_add("cached-spans", cached_case, [(4, 2, 16, 16)] * 2, _SPANS)
_add("cached-drafts", cached_case, [(4, 2, 16, 16)], _DRAFTS)
_add("cached-pictures", cached_case, [(2, 1, 8, 8), (2, 1, 8, 8, 20)], _PICTURES)
_add("cached-forks", cached_case, [(4, 2, 16, 16)] * 2, _FORKS)
_add("cached-sliding", cached_case, [(2, 1, 8, 8, window) for window in (1, 33, 70, None)], _SLIDES)
_add("cached-mixed-slots", cached_case, _MIXED, _FORKS)
_add("cached-growth", cached_case, [(2, 1, 8, 8, 5)], [[("a", 28)], *[[("a", 1)]] * 42])
_add("cached-long", cached_case, [(6, 2, 8, 8)], [[("a", 603)], [("a", 1)]])
_add("cached-long-drafts", cached_case, [(2, 1, 8, 8, 130)], [[("a", 255)], [("a", 8, 6, True)], [("a", 2)]])
_add("cached-large-scores", cached_case, [(2, 1, 24, 24)], _CHUNKS, rotary=0, sharpness=40)


# The other ops


def conv_case(rng, shapes, script, gated=True, activation=None):
    """A layer's shape is (width, taps). Fusion makes one op of each layer."""
    record, outputs = Recorder(rng), []
    for layer, (width, taps) in enumerate(shapes):
        input_gate, output_gate, x = record.split(record.input(f"x{layer}", "rows", 3 * width), width, width, width)
        y = record.conv(record.Multiply(x, input_gate) if gated else x, taps)
        y = record.Activate(y, activation) if activation else y
        outputs.append(record.Multiply(y, output_gate) if gated else y)
    # 64 bounds a product of four normal numbers.
    return Case(record.output(*outputs), record.steps(script), lambda _: ULP * (taps + 2) * 64)


for _width, _taps in ((1, 3), (19, 2), (64, 5), (601, 3)):
    _add(
        f"conv-{_width}-wide-{_taps}-taps",
        conv_case,
        [(_width, _taps)],
        [[("a", 1)], [("a", 1)], *_CHUNKS[:2], _CHUNKS[5]],
    )
_add("conv-several-pieces", conv_case, [(2051, 3)], _CHUNKS[3:6])
_add("conv-plain", conv_case, [(37, 4)], _SPANS, gated=False)
_add("conv-spans", conv_case, [(21, 3), (5, 2), (40, 4)], _SPANS, activation="silu")
_add("conv-forks", conv_case, [(21, 2), (7, 4)], _FORKS)


def delta_case(rng, shapes, script, rate=1.0):
    """A layer's shape is (key heads, value heads, key size, value size). A convolution's state lies between theirs."""
    record, outputs = Recorder(rng), []
    for layer, (key_heads, heads, key_size, value_size) in enumerate(shapes):
        x = record.input(f"x{layer}", "rows", 2 * key_heads * key_size + heads * (value_size + 2) + 1)
        if layer:
            outputs.append(record.conv(record.Slice(x, 0, width=3), 2))
        outputs.append(record.delta_net(x, key_heads, heads, key_size, value_size, rate))
    return Case(record.output(*outputs), record.steps(script), lambda _: 128 * ULP)


_add("delta-chunks", delta_case, [(2, 4, 8, 8)], _CHUNKS)
_add("delta-long", delta_case, [(1, 3, 19, 37)], [[("a", 150)], [("a", 1)]])
_add("delta-head-128", delta_case, [(2, 2, 128, 128)], _TWICE)
_add("delta-fast-decay", delta_case, [(1, 3, 8, 8)], [[("a", 70)], [("a", 1)]], rate=300)
_add("delta-spans", delta_case, [(2, 6, 7, 5), (1, 1, 1, 1)], _SPANS)
_add("delta-forks", delta_case, [(1, 2, 4, 33), (2, 2, 5, 3)], _FORKS)


def _sliced_input(record, width):
    return record.Slice(record.input("x", "rows", width + 3), 1, width=width)


def head_linear_case(rng, type_name, heads, outputs, inputs):
    record = Recorder(rng)
    weight = record.stack(type_name, heads, outputs, inputs)
    program = record.output(record.HeadLinear(_sliced_input(record, heads * inputs), weight, width=heads * outputs))
    steps = [Step({"x": normal(rng, rows, heads * inputs + 3)}) for rows in (1, 0, 15)]
    x = np.hsplit(np.vstack([step.inputs["x"][:, 1:-2] for step in steps]), heads)

    def tolerance(rounding):
        return np.hstack([product_error(x[head], weight.entry(head), rounding, "normal") for head in range(heads)])

    return Case(program, steps, tolerance)


_add("heads-F16", head_linear_case, "F16", 3, 37, 19)
_add("heads-Q8_0", head_linear_case, "Q8_0", 5, 70, 64)
_add("heads-Q4_K", head_linear_case, "Q4_K", 2, 33, 256)


def route_case(rng, type_name, experts, chosen, **options):
    record, width = Recorder(rng), {1: 37, 32: 64}[TYPES[type_name].block]
    program = record.output(record.route(_sliced_input(record, width), experts, chosen, type_name=type_name, **options))
    steps = [Step({"x": normal(rng, rows, width + 3)}) for rows in (1, 0, 21)]
    steps[-1].inputs["x"][5] = 0  # every expert ties
    return Case(program, steps, lambda _: 16 * ULP)  # at every precision


_add("route-softmax", route_case, "F32", 7, 2)
_add("route-softmax-adjusted", route_case, "Q8_0", 130, 8, adjusted=True)
_add("route-sigmoid", route_case, "BF16", 3, 3, scoring="sigmoid")
_add("route-sigmoid-adjusted", route_case, "F16", 64, 6, scoring="sigmoid", adjusted=True)
_add("route-one", route_case, "F32", 33, 1)


def experts_case(rng, types, count, chosen, width, hidden, rows=(1, 3, 40), **options):
    """The convolution makes the calls steps of a decoder, which a back end may treat in another way."""
    record = Recorder(rng)
    x = _sliced_input(record, width)
    out = record.experts(x, record.route(x, count, chosen), count, hidden, types, **options)
    program = record.output(out, record.conv(record.Slice(x, 0, width=1), 2))

    def tolerance(rounding):  # two products in a row; a row's peak is about three times its typical value
        quantised = any(TYPES[name].block > 1 for name in types)
        operand = max(rounding.floats, quantised * rounding.quantised_inputs * (1 + rounding.narrow_sums))
        return math.sqrt(2) * 3 * SIX_SIGMA * (operand + 8 * ULP)

    return Case(program, record.steps([[("a", each)] for each in rows]), tolerance)


_add("experts-floats", experts_case, ("F16", "F16", "F32"), 7, 2, 37, 45, outputs=19)
_add("experts-all-chosen", experts_case, ("BF16",) * 3, 2, 2, 8, 5, activation="gelu_tanh")
_add("experts-many", experts_case, ("Q8_0",) * 3, 40, 3, 32, 64, rows=(1, 2, 9, 130))
_add("experts-mixed", experts_case, ("Q4_K", "Q6_K", "Q5_0"), 3, 2, 256, 96)
for _types in (("Q4_0", "Q4_1", "Q5_1"), ("Q2_K", "Q3_K", "IQ4_NL"), ("Q5_K", "Q8_0", "BF16"), ("F32", "BF16", "Q8_0")):
    _add(f"experts-{'-'.join(_types)}", experts_case, _types, 3, 1, 256, 32, rows=(1, 7), outputs=35)


def embed_case(rng, type_name, scales=(1.0, 1.0), picked=False):
    width = {1: 37, 32: 96, 256: 512}[TYPES[type_name or "F32"].block]
    table = type_name and random_matrix(rng, type_name, 41, width)
    if picked:
        table = table.take_rows(rng.permutation(41).astype(np.int32))
    record = Recorder(rng)
    ids, given = record.input("ids", "rows", 1, integer=True), record.input("given", "given", width + 3)
    steps = [
        Step({"ids": np.int32(numbers).reshape(-1, 1), "given": normal(rng, rows, width + 3)})
        for numbers, rows in (([40], 0), ([0, -1, -3, 40, -1, *rng.integers(-3, 41, 40)], 3), ([-2, -1], 2))
    ]
    out = record.Embed(ids, table, record.Slice(given, 2, width=width), *scales, width=width)
    return Case(record.output(out), steps, lambda _: 2 * ULP * max(scales))


for _name in TYPES:
    _add(f"embed-{_name}", embed_case, _name)
_add("embed-scaled-picked", embed_case, "Q8_0", scales=(12.0, 0.5), picked=True)
_add("embed-no-table", embed_case, None, scales=(3.0, 2.0))


def gather_case(rng, width, entries, wanted, mean=False):
    record = Recorder(rng)
    x = record.Slice(record.input("x", "rows", width + 3), 1, width=width)
    indexes = record.input("indexes", "wanted", entries, integer=True)
    steps = [
        Step({"x": normal(rng, 23, width + 3), "indexes": rng.integers(0, 23, (rows, entries), np.int32)})
        for rows in wanted
    ]
    out = record.Gather(x, indexes, mean, rows="wanted", width=width if mean else width * entries)
    return Case(record.output(out), steps, lambda _: 8 * ULP * mean)


_add("gather-rows", gather_case, 37, 1, [1, 0, 50])
_add("gather-unshuffle", gather_case, 301, 4, [31])
_add("gather-mean", gather_case, 37, 9, [7, 0], mean=True)


def interpolate_case(rng, mode, **options):
    record = Recorder(rng)
    out = record.Interpolate(floats_as("F16", normal(rng, 7, 10, 19)), mode, rows=ops.GRID_ROWS, width=19, **options)
    steps = [Step(grid=grid) for grid in ((7, 10), (1, 1), (3, 4), (2, 23), (15, 3), (6, 9), (33, 31))]
    return Case(record.output(out), steps, lambda _: 96 * ULP)


for _mode in ("bilinear", "bicubic"):
    _add(f"interpolate-{_mode}", interpolate_case, _mode)
    _add(f"interpolate-{_mode}-antialias", interpolate_case, _mode, antialias=True)
    _add(f"interpolate-{_mode}-corners", interpolate_case, _mode, align_corners=True)


def argmax_case(rng, width):
    logits = 5 * normal(rng, 8, width)
    logits[1] = -7.5  # all tie
    logits[2, rng.integers(0, width, 3)] = 30  # some tie
    logits[3, -1] = 31
    logits[4] -= 90
    logits[5] += 90  # exp() of these overflows float32
    logits[6, : width // 2] = -np.inf
    logits = np.pad(logits, ((0, 0), (1, 2)), constant_values=200)
    record = Recorder(rng)
    out = record.Argmax(record.Slice(record.input("logits", "rows", width + 3), 1, width=width), width=2)
    steps = [Step({"logits": logits[rows]}) for rows in (slice(1), slice(0), slice(1, None))]
    return Case(record.output(out), steps, lambda _: np.array([0, 256 * ULP]))  # two units of a total near 100


for _width in (1, 3, 17, 64, 20011):
    _add(f"argmax-{_width}", argmax_case, _width)


def llama_layer(record, x, rotation, type_name="F32", window=None):
    """With four query heads and two KV heads of 16."""
    normed = record.norm(x)
    operands = [record.linear(normed, count, type_name) for count in (64, 32, 32)]
    mixed = record.cached_attention(*operands, ops.KvSlot(2, 16, 16, window), rotation=rotation)
    x = record.Add(x, record.linear(mixed, x.width, type_name))
    normed = record.norm(x)
    gate, up = (record.linear(normed, 96, type_name) for _ in range(2))
    return record.Add(x, record.linear(record.Multiply(record.Activate(gate, "silu"), up), x.width, type_name))


def decoder_case(rng, type_name):
    """Three layers and a head. Values share memory, residuals are added in place, and some steps want no rows."""
    record = Recorder(rng)
    x, rotation = record.input("x", "rows", 64), record.input("rotation", "rows", 16)
    x = llama_layer(record, x, rotation, type_name)
    input_gate, output_gate, signal = record.split(record.linear(record.norm(x), 3 * 64, type_name), 64, 64, 64)
    mixed = record.Multiply(record.conv(record.Multiply(signal, input_gate), 3), output_gate)
    x = record.Add(x, record.Scale(record.linear(mixed, 64, type_name), 0.25))
    x = llama_layer(record, x, rotation, type_name, window=24)
    steps = record.steps([[("a", 40)], *_SPANS])
    for step, wanted in zip(steps, ([], [32, 33, 40], [0, 1, 2], [41]), strict=True):
        step.inputs["wanted"] = np.int32(wanted).reshape(-1, 1)
    x = record.Gather(x, record.input("wanted", "wanted", 1, integer=True), rows="wanted")

    def tolerance(rounding):  # nine errors add in squares; a row's peak is about three times its typical value
        operand = rounding.floats if TYPES[type_name].block == 1 else rounding.quantised_inputs
        return math.sqrt(9) * 3 * SIX_SIGMA * (max(operand, rounding.quantised_weights, rounding.cache) + 8 * ULP)

    return Case(record.output(record.linear(record.norm(x), 101, type_name)), steps, tolerance)


_add("decoder-F16", decoder_case, "F16")
_add("decoder-Q8_0", decoder_case, "Q8_0")
