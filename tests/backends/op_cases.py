"""Seeded programs of one op, or a few, that any back end can be checked on. They need only NumPy.

    for name in CASES:
        assert_close(run_case(backend, case(name)), name, FLOAT32)

Tests import this as `from backends import op_cases`. A case's name starts with its op: "linear-", "attention-"...
"""

import functools
import itertools
import math
import zlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from visum.backends.numpy import NumpyBackend
from visum.backends.numpy.functions import ACTIVATIONS, normalise
from visum.ops import program as ops
from visum.ops.backend import GRID_ROWS, Call, complete
from visum.ops.state import Span
from visum.ops.tensor import Tensor
from visum.ops.weight_types import WEIGHT_TYPES

TYPES = {weight_type.name: weight_type for weight_type in WEIGHT_TYPES.values()}
ULP = 2.0**-24  # the relative error of one float32 operation
SIX_SIGMA = 6 / math.sqrt(3)  # of a rounding error that is uniform within +-1


@dataclass(frozen=True)
class Rounding:
    """The largest error that a back end gives an operand, relative to the largest magnitude in the operand's row."""

    floats: float = 0  # float weights, their inputs, and the operands of Attention
    quantised_inputs: float = 0  # inputs of quantised weights
    paired_inputs: bool = False  # the sum of two neighbouring inputs must fit 8 bits too, so a step can be twice as big
    cache: float = 0  # cached keys and values
    quantised_weights: float = 0  # for a back end that expands them to fewer bits than float32


FLOAT32 = Rounding()


@dataclass(frozen=True)
class Step:
    """One call. Each span is (sequence, rows) or (sequence, rows, window); a sequence starts empty."""

    inputs: dict = field(default_factory=dict)
    views: Sequence[int] = ()
    spans: Sequence[tuple] = ()
    grid: tuple[int, int] = (0, 0)


@dataclass(frozen=True)
class Mark:
    sequence: str


@dataclass(frozen=True)
class Rewind:
    sequence: str
    length: int


@dataclass(frozen=True)
class Fork:
    sequence: str
    length: int
    twin: str


@dataclass(frozen=True)
class Case:
    program: ops.Program  # its one output is "out"
    steps: Sequence[Step | Mark | Rewind | Fork]
    tolerance: Callable[[Rounding], float | np.ndarray]  # absolute; it broadcasts against the result


def run_case(backend, case, finish=lambda start: complete(start())):
    """The rows that the case's steps give, one below the other. `finish` gets a function that starts a step's work."""
    executable = backend.compile(case.program)
    states, results = {}, []
    for step in case.steps:
        match step:
            case Mark():
                states[step.sequence].mark()
            case Rewind():
                states[step.sequence].rewind(step.length)
            case Fork():
                states[step.twin] = states[step.sequence].fork(step.length)
            case Step():
                states |= {name: executable.new_state() for name, *_ in step.spans if name not in states}
                spans = [Span(states[name], *sizes) for name, *sizes in step.spans]
                for span in spans:
                    span.state.reserve(span.state.length + span.rows)
                call = Call(step.inputs, step.views, spans, step.grid)
                results.append(finish(functools.partial(executable.run, call))["out"])
                for span in spans:
                    span.state.length += span.rows - span.window
    return np.vstack(results)


CASES: dict[str, Callable[[np.random.Generator], Case]] = {}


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


# Weights and inputs

# Where a block keeps its float16 scale and minimum. Every other byte may have any value.
HALVES_AT = {"Q4_1": (0, 2), "Q5_1": (0, 2), "Q2_K": (80, 82), "Q3_K": (108,), "Q4_K": (0, 2), "Q5_K": (0, 2)}
HALVES_AT |= {"Q6_K": (208,), "Q8_0": (0,), "Q4_0": (0,), "Q5_0": (0,), "IQ4_NL": (0,)}


def normal(rng, *shape):
    return rng.standard_normal(shape, np.float32)


def floats_as(type_name, values):
    values = np.ascontiguousarray(values, np.float32)
    if type_name == "BF16":
        stored = (values.view(np.uint32) >> 16).astype(np.uint16)
    else:
        stored = values.astype({"F32": np.float32, "F16": np.float16}[type_name])
    return Tensor(TYPES[type_name], values.shape, stored.reshape(-1).view(np.uint8))


def random_matrix(rng, type_name, outputs, inputs, extreme=False):
    """Weights of about 1 / sqrt(inputs). If `extreme`, each row holds one of the format's outermost levels."""
    kind = TYPES[type_name]
    if kind.block == 1:
        values = np.resize([1.0, -1.0], (inputs, outputs + outputs % 2)).T[:outputs]
        return floats_as(type_name, (values if extreme else normal(rng, outputs, inputs)) / math.sqrt(inputs))
    blocks = rng.integers(0, 256, (outputs, inputs // kind.block, kind.block_bytes), np.uint8)
    if extreme:
        blocks[:] = np.resize(np.uint8([0x00, 0xFF, 0x7F, 0x80, 0x81]), outputs)[:, None, None]
    tensor = Tensor(kind, (outputs, inputs), blocks.reshape(-1))
    places = [blocks[..., at : at + 2].view(np.float16) for at in HALVES_AT[type_name]]
    for halves in places:
        halves[:] = rng.uniform(0.5, 1.5, halves.shape) * rng.choice([-1, 1], halves.shape)
    size = float(tensor.to_float().std()) * math.sqrt(inputs)
    for halves in places:
        halves[:] = halves.astype(np.float32) / size
    return tensor


def random_norm(rng, kind, width):
    if kind is None:
        return None
    bias = floats_as("F16", 0.3 * normal(rng, width)) if kind == "layer" else None
    return ops.Normalisation(floats_as("BF16", 1 + 0.2 * normal(rng, width)), bias, 1e-5)


def random_rotation(rng, rows, head_size):
    angles = rng.uniform(-np.pi, np.pi, (rows, head_size // 2))
    return np.hstack([np.cos(angles), np.sin(angles)]).astype(np.float32)


def _with_output(program, op):
    program.outputs["out"] = program.add(op)
    return program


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
        of_inputs = rounding.quantised_inputs * (2 if rounding.paired_inputs else 1)
        rounded = (not lossless) * of_inputs * from_x + rounding.quantised_weights * (from_x + from_w)
        if inputs == "signs" and rounding.paired_inputs:  # every 63.5 rounds the same way
            rounded = rounded + of_inputs * np.abs(w).sum(axis=1) / SIX_SIGMA
    return ULP * (8 + additions) * np.abs(x).sum(axis=1, keepdims=True) * w_peak + SIX_SIGMA * rounded


def linear_error(op, x, rounding, inputs):
    x = normalise(x, op.norm)
    errors = [product_error(x, weight, rounding, inputs) + 16 * ULP for weight in op.weights]
    slope = 1.13 if op.activation else 1  # the steepest of the activations
    if not op.gated:
        return abs(op.scale) * slope * np.hstack(errors)
    gate, up = (x @ weight.to_float().T for weight in op.weights)
    if op.biases:
        gate, up = gate + op.biases[0].to_float(), up + op.biases[1].to_float()
    active = np.abs(ACTIVATIONS[op.activation](gate))
    return abs(op.scale) * (slope * errors[0] * (np.abs(up) + errors[1]) + active * errors[1])


def linear_inputs(rng, kind, rows, width):
    if kind == "signs":  # with extreme weights, the first two rows make every integer sum as large as it can be
        return np.vstack([np.ones((1, width)), -np.ones((1, width)), rng.choice([-1, 1], (rows - 2, width))])
    if kind == "levels":  # every 32 inputs fit 8 bits without loss, and so does each sum of two neighbours
        levels = rng.integers(0, 128, (rows, width // 32, 32))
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
    **epilogue,
):
    """`rows` has the row count of each call."""
    weights = [random_matrix(rng, *pair, width, inputs == "signs") for pair in zip(types, outputs, strict=True)]
    biases = [Tensor.from_floats(normal(rng, count)) for count in outputs if bias]
    if picked:
        orders = [rng.permutation(count).astype(np.int32) for count in outputs]
        weights, biases = (
            [tensor.take_rows(order).take_rows(order[3:]) for tensor, order in zip(tensors, orders, strict=False)]
            for tensors in (weights, biases)
        )
    program = ops.Program()
    out = ops.Value("rows", weights[0].shape[0] if epilogue.get("gated") else sum(w.shape[0] for w in weights))
    op = ops.Linear(out, program.input("x", "rows", width), tuple(weights), tuple(biases), **epilogue)
    op = replace(op, norm=random_norm(rng, norm, width))
    arrays = {"x": linear_inputs(rng, inputs, sum(rows), width).astype(np.float32)}
    if residual:
        op = replace(op, residual=program.input("residual", "rows", out.width))
        arrays["residual"] = normal(rng, sum(rows), out.width)
    bounds = itertools.pairwise(itertools.accumulate(rows, initial=0))
    steps = [Step({name: array[start:end] for name, array in arrays.items()}) for start, end in bounds]
    return Case(_with_output(program, op), steps, lambda rounding: linear_error(op, arrays["x"], rounding, inputs))


for _name, _type in TYPES.items():
    _width = {1: 301, 32: 288, 256: 512}[_type.block]
    _add(f"linear-{_name}-heights", linear_case, [_name], [37], _width, range(1, 14))
    _add(f"linear-{_name}-one-block", linear_case, [_name], [1], _type.block, [1, 3])
    _add(f"linear-{_name}-extreme", linear_case, [_name], [35], 512, [1, 1, 2, 6], inputs="signs")
    _add(f"linear-{_name}-picked", linear_case, [_name], [70], _width, [5], picked=True, bias=True)
    if _type.block > 1:
        _add(f"linear-{_name}-lossless", linear_case, [_name], [67], 768, [1, 2, 7], inputs="levels")
for _name in ("F16", "Q8_0", "Q4_K"):
    _add(f"linear-{_name}-uneven", linear_case, [_name], [33], 256, [8], inputs="uneven")
    _add(f"linear-{_name}-wide", linear_case, [_name], [1003], 256, [1, 3], bias=True)
for _name, _activation in itertools.product(("F32", "Q5_1"), filter(None, ACTIVATIONS)):
    _layer = {"activation": _activation, "bias": True}
    _add(f"linear-{_name}-{_activation}", linear_case, [_name], [45], 64, [1, 9], **_layer)
    _add(f"linear-{_name}-{_activation}-large", linear_case, [_name], [45], 64, [9], inputs="large", **_layer)
    _add(f"linear-{_name}-{_activation}-gated", linear_case, [_name] * 2, [45] * 2, 64, [1, 9], gated=True, **_layer)
for _name, _norm in itertools.product(("BF16", "Q4_0"), ("layer", "rms")):
    _add(f"linear-{_name}-{_norm}-norm", linear_case, [_name], [40], 75 if _name == "BF16" else 96, [1, 7], norm=_norm)
_ALL = {"bias": True, "norm": "rms", "residual": True, "scale": -0.22, "activation": "silu"}
_add("linear-scale", linear_case, ["F16"], [31], 33, [5], scale=0.22)
_add("linear-residual", linear_case, ["F16"], [31], 33, [5], residual=True)
_add("linear-many-rows", linear_case, ["F16"], [33], 40, [1237, 49, 0, 97], **_ALL)
_add("linear-many-rows-quantised", linear_case, ["Q8_0"], [33], 32, [1237, 49, 0, 97], **_ALL)
_add("linear-long-rows", linear_case, ["BF16", "Q6_K"], [9, 7], 4352, [1, 5])
_add("linear-mixed", linear_case, ["Q3_K", "F16", "Q5_0"], [70, 5, 33], 256, [1, 13], **_ALL)
_add("linear-mixed-floats", linear_case, ["F32", "BF16", "F16"], [33, 64, 7], 45, [2, 13], bias=True)
_add("linear-mixed-wide", linear_case, ["Q4_K", "Q6_K", "Q2_K"], [500, 170, 170], 256, [2], norm="rms")
_add("linear-mixed-gated", linear_case, ["Q4_K", "F16"], [77, 77], 256, [1, 13], gated=True, **_ALL)
_add("linear-mixed-gated-wide", linear_case, ["Q8_0", "IQ4_NL"], [801, 801], 64, [5], gated=True, activation="silu")


def norm_case(rng, kind, width, size=1.0, mean=0.5):
    program = ops.Program()
    op = ops.Norm(ops.Value("rows", width), program.input("x", "rows", width), random_norm(rng, kind, width))
    steps = [Step({"x": size * (normal(rng, rows, width) + mean)}) for rows in (1, 0, 37)]
    return Case(_with_output(program, op), steps, lambda _: 64 * ULP * (1 + mean))


for _norm in ("layer", "rms"):
    for _width in (1, 7, 33, 1153):
        _add(f"norm-{_norm}-{_width}", norm_case, _norm, _width)
    _add(f"norm-{_norm}-near-epsilon", norm_case, _norm, 50, size=2e-3)
    _add(f"norm-{_norm}-large-mean", norm_case, _norm, 50, mean=300)


# Attention


def attention_error(operand_error, sharpness, largest_value):
    """Rounding moves the values and weights by one error each, and a score by a few times the scores' spread."""
    return (operand_error + 8 * ULP) * (2 + 4 * sharpness) * largest_value


def attention_case(rng, heads, head_size, *calls, rotation=False, sharpness=1.0, flat=False):
    """Each call is a list of views. The scores have a standard deviation of `sharpness`."""
    program = ops.Program()
    qkv = program.input("qkv", "rows", 3 * heads * head_size)
    angles = program.input("rotation", "rows", head_size) if rotation else None
    op = ops.Attention(ops.Value("rows", heads * head_size), qkv, heads, head_size, sharpness / head_size**0.5, angles)
    steps = [Step({"qkv": normal(rng, sum(views), qkv.width)}, views) for views in calls]
    for step in steps:
        if flat:  # every operand and weight at its largest level
            step.inputs["qkv"][:] = np.repeat(np.resize([1, -1, 1, 1, -1, 1], 3 * heads), head_size)
        if rotation:
            step.inputs["rotation"] = random_rotation(rng, sum(step.views), head_size)
    return Case(_with_output(program, op), steps, lambda rounding: attention_error(rounding.floats, sharpness, 4))


for _size in (1, 7, 8, 24, 33, 64, 72, 128, 256):
    _add(f"attention-head-{_size}", attention_case, 2, _size, [35])
for _rows in (1, 2, 5, 125, 126, 127, 253):
    _add(f"attention-view-{_rows}", attention_case, 1, 24, [_rows])
for _size in (6, 72):
    _add(f"attention-rotation-{_size}", attention_case, 3, _size, [33, 4], rotation=True)
_add("attention-views", attention_case, 3, 8, [3, 130, 1, 64], [31], [127, 127], rotation=True)
_add("attention-many-heads", attention_case, 16, 4, [140])
_add("attention-large-scores", attention_case, 2, 24, [140], sharpness=40)
_add("attention-extreme", attention_case, 2, 256, [127], flat=True)


def _sequence_steps(rng, program, script):
    """In a script, a list of spans stands for a step with random inputs."""

    def step(spans):
        rows = sum(span[1] for span in spans)
        inputs = {
            name: random_rotation(rng, rows, value.width) if name == "rotation" else normal(rng, rows, value.width)
            for name, value in program.inputs.items()
        }
        return Step(inputs, spans=spans)

    return [step(entry) if isinstance(entry, list) else entry for entry in script]


def _side_by_side(program, values, steps):
    """Make the output all the values, joined."""
    indexes = program.input("indexes", "rows", 1, integer=True)
    for step in steps:
        if isinstance(step, Step):
            step.inputs["indexes"] = np.arange(sum(span[1] for span in step.spans), dtype=np.int32)[:, None]
    return _with_output(program, ops.Gather(ops.Value("rows", sum(v.width for v in values)), tuple(values), indexes))


def cached_case(rng, heads, kv_heads, head_size, script, *, norm=None, sharpness=1.0, layers=1):
    program = ops.Program()
    rotation = program.input("rotation", "rows", head_size)
    for layer in range(layers):
        qkv = program.input(f"qkv{layer}", "rows", (heads + 2 * kv_heads) * head_size)
        sizes = layer, heads, kv_heads, head_size, sharpness / head_size**0.5
        norms = random_norm(rng, norm, head_size), random_norm(rng, norm, head_size)
        program.add(ops.CachedAttention(ops.Value("rows", heads * head_size), qkv, rotation, *sizes, *norms))
    steps = _sequence_steps(rng, program, script)
    program = _side_by_side(program, [op.out for op in program.ops], steps)
    return Case(program, steps, lambda rounding: attention_error(rounding.cache, sharpness, 4))


_CHUNKS = [[("a", rows)] for rows in (30, 1, 1, 1, 2, 3, 5, 22)]  # they end on both sides of slots 32 and 64
_SPANS = [[("a", 33), ("b", 1), ("c", 7)], [("c", 1), ("a", 1), ("b", 1)], [("b", 40), ("a", 2)]]
_FORKS = [
    *([("a", 20)], Mark("a"), [("a", 13)], Mark("a"), [("a", 9)]),
    *(Fork("a", 33, "b"), Fork("a", 20, "c"), Fork("a", 0, "d"), [("a", 2), ("b", 5), ("c", 50), ("d", 1)]),
    *(Rewind("a", 20), [("a", 1), ("b", 1)], Rewind("b", 33), [("b", 3)], Rewind("c", 0), [("c", 2), ("a", 14)]),
]
# A window's rows are not kept: the next step writes over them.
_WINDOWS = [[("a", 29, 6)], [("a", 7, 6), ("b", 2, 1)], [("b", 3), ("a", 14, 6)], [("a", 6, 6)], [("a", 1), ("b", 1)]]

for _size in (2, 8, 24, 34, 64, 72, 128, 256):
    _add(f"cached-head-{_size}", cached_case, 2, 1, _size, [[("a", 33)], [("a", 1)]])
for _heads, _kv_heads in ((1, 1), (3, 3), (9, 3), (7, 1), (8, 2)):
    _add(f"cached-groups-{_heads}-{_kv_heads}", cached_case, _heads, _kv_heads, 8, _CHUNKS)
_add("cached-rms-norms", cached_case, 4, 2, 24, _CHUNKS, norm="rms")
_add("cached-layer-norms", cached_case, 4, 2, 24, _CHUNKS[:2], norm="layer")
_add("cached-spans", cached_case, 4, 2, 16, _SPANS, layers=3)
_add("cached-windows", cached_case, 4, 2, 16, _WINDOWS)
_add("cached-forks", cached_case, 4, 2, 16, _FORKS, layers=2)
_add("cached-growth", cached_case, 2, 1, 8, [[("a", 1)]] * 70)
_add("cached-long", cached_case, 6, 2, 8, [[("a", 203)], [("a", 1)]])
_add("cached-large-scores", cached_case, 2, 1, 24, _CHUNKS, sharpness=40)


# The other ops


def conv_case(rng, width, taps, script, layers=1):
    program = ops.Program()
    for layer in range(layers):
        kernel = floats_as("BF16", normal(rng, width, taps))
        x = program.input(f"x{layer}", "rows", 3 * width)
        program.add(ops.ShortConv(ops.Value("rows", width), x, kernel, layer))
    steps = _sequence_steps(rng, program, script)
    program = _side_by_side(program, [op.out for op in program.ops], steps)
    return Case(program, steps, lambda _: ULP * (taps + 2) * 64)  # 64 bounds a product of four normal numbers


for _width, _taps in ((1, 3), (19, 2), (37, 3), (64, 5), (601, 3)):
    _add(f"conv-{_width}-wide-{_taps}-taps", conv_case, _width, _taps, [[("a", 1)], [("a", 1)], *_CHUNKS])
_add("conv-spans", conv_case, 21, 3, _SPANS, layers=3)
_add("conv-marks", conv_case, 21, 4, _FORKS, layers=2)


def embed_case(rng, type_name, scale=1.0, picked=False):
    width = {1: 37, 32: 96, 256: 512}[TYPES[type_name].block]
    table = random_matrix(rng, type_name, 41, width)
    if picked:
        table = table.take_rows(rng.permutation(41).astype(np.int32))
    program = ops.Program()
    ids, given = program.input("ids", "rows", 1, integer=True), program.input("given", "given", width)
    steps = [
        Step({"ids": np.int32(numbers).reshape(-1, 1), "given": normal(rng, rows, width)})
        for numbers, rows in (([40], 0), ([0, -1, -3, 40, -1, *rng.integers(-3, 41, 40)], 3), ([-2, -1], 2))
    ]
    op = ops.Embed(ops.Value("rows", width), ids, table, given, scale)
    return Case(_with_output(program, op), steps, lambda _: 2 * ULP * scale)


for _name in TYPES:
    _add(f"embed-{_name}", embed_case, _name)
_add("embed-scaled-picked", embed_case, "Q8_0", scale=12.0, picked=True)


def gather_case(rng, sources, width, entries, wanted):
    program = ops.Program()
    values = tuple(program.input(f"x{index}", "rows", width) for index in range(sources))
    indexes = program.input("indexes", "wanted", entries, integer=True)
    steps = [
        Step(
            {f"x{index}": normal(rng, 23, width) for index in range(sources)}
            | {"indexes": rng.integers(0, 23, (rows, entries), np.int32)}
        )
        for rows in wanted
    ]
    op = ops.Gather(ops.Value("wanted", sources * width * entries), values, indexes)
    return Case(_with_output(program, op), steps, lambda _: 0)


_add("gather-rows", gather_case, 1, 37, 1, [1, 0, 50])
_add("gather-unshuffle", gather_case, 1, 301, 4, [31])
_add("gather-sources", gather_case, 3, 5, 2, [9, 0])


def interpolate_case(rng, mode, antialias):
    table = floats_as("F16", normal(rng, 7, 10, 19))
    op = ops.Interpolate(ops.Value(GRID_ROWS, 19), table, mode, antialias)
    steps = [Step(grid=grid) for grid in ((7, 10), (1, 1), (3, 4), (2, 23), (15, 3), (6, 9), (33, 31))]
    return Case(_with_output(ops.Program(), op), steps, lambda _: 64 * ULP)


for _mode in ("bilinear", "bicubic"):
    _add(f"interpolate-{_mode}", interpolate_case, _mode, False)
    _add(f"interpolate-{_mode}-antialias", interpolate_case, _mode, True)


def rank_case(rng, width):
    logits = 5 * normal(rng, 8, width)
    logits[1] = -7.5  # all tie
    logits[2, rng.integers(0, width, 3)] = 30  # some tie
    logits[3, -1] = 31
    logits[4] -= 90
    logits[5] += 90  # exp() of these overflows float32
    logits[6, : width // 2] = -np.inf
    program = ops.Program()
    op = ops.Rank(ops.Value("rows", 2), program.input("logits", "rows", width))
    steps = [Step({"logits": logits[rows]}) for rows in (slice(1), slice(0), slice(1, None))]
    return Case(_with_output(program, op), steps, lambda _: np.array([0, 256 * ULP]))  # two units of a total near 100


for _width in (1, 3, 17, 64, 20011):
    _add(f"rank-{_width}", rank_case, _width)


def decoder_case(rng, type_name):
    """Two blocks and a head. Values share memory, residuals are added in place, and some steps want no rows."""
    width, program = 64, ops.Program()

    def linear(x, *outputs, **options):
        weights = tuple(random_matrix(rng, type_name, count, x.width) for count in outputs)
        out = ops.Value(x.rows, outputs[0] if options.get("gated") else sum(outputs))
        return program.add(ops.Linear(out, x, weights, norm=random_norm(rng, "rms", x.width), **options))

    x, rotation = program.input("x", "rows", width), program.input("rotation", "rows", 16)
    qkv = linear(x, 64, 32, 32)
    x = linear(
        program.add(ops.CachedAttention(ops.Value("rows", 64), qkv, rotation, 0, 4, 2, 16, 0.25)), 64, residual=x
    )
    x = linear(linear(x, 96, 96, gated=True, activation="silu"), width, residual=x, scale=0.5)
    conv = ops.ShortConv(ops.Value("rows", width), linear(x, 3 * width), floats_as("F32", normal(rng, width, 3)), 0)
    x = linear(program.add(conv), width, residual=x, scale=0.25)
    x = linear(x, width, residual=x, scale=0.25)
    steps = _sequence_steps(rng, program, [[("a", 40)], *_SPANS])
    indexes = program.input("wanted", "wanted", 1, integer=True)
    for step, wanted in zip(steps, ([], [32, 33, 40], [0, 1, 2], [41]), strict=True):
        step.inputs["wanted"] = np.int32(wanted).reshape(-1, 1)
    program.outputs["out"] = linear(program.add(ops.Gather(ops.Value("wanted", width), (x,), indexes)), 101)

    def tolerance(rounding):  # nine ops' errors add in squares; a row's peak is about three times its typical value
        operand = rounding.floats if TYPES[type_name].block == 1 else rounding.quantised_inputs
        return math.sqrt(9) * 3 * SIX_SIGMA * (operand + rounding.quantised_weights + rounding.cache + 8 * ULP)

    return Case(program, steps, tolerance)


_add("decoder-F16", decoder_case, "F16")
_add("decoder-Q8_0", decoder_case, "Q8_0")
