"""Running a program through a script of steps on any back end, and seeded weights to build programs of."""

import functools
import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from visum.ops import program as ops
from visum.ops.backend import Call, complete
from visum.ops.span import Span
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
    narrow_sums: bool = (
        False  # sums of inputs are bounded too: a step can be twice as big, or four times if all are large
    )
    cache: float = 0  # cached keys and values
    quantised_weights: float = 0  # for a back end that expands them to fewer bits than float32


FLOAT32 = Rounding()


class Rows(NamedTuple):
    """A span. A sequence starts empty."""

    sequence: str
    count: int
    run: int = 0  # this many last rows all see each other, as a picture's may
    draft: bool = False  # the run does not see the row before it, and is not kept

    @property
    def kept(self):
        return self.count - self.draft * self.run


@dataclass(frozen=True)
class Step:
    """One call. Each span is a tuple of Rows' fields. The masks follow from them, unless `inputs` has its own."""

    inputs: dict = field(default_factory=dict)
    spans: Sequence[tuple] = ()
    grid: tuple[int, int] = (0, 0)


@dataclass(frozen=True)
class Snapshot:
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
    program: ops.Program
    steps: Sequence[Step | Snapshot | Rewind | Fork]
    tolerance: Callable[[Rounding], float | np.ndarray]  # absolute; it broadcasts against the result


def visible(length, rows, window):
    positions, end = length + np.arange(rows.count), length + rows.count
    in_run = positions >= end - rows.run
    first = np.maximum(positions + 1 - (window or end), 0)
    hidden = np.where(in_run & rows.draft, end - rows.run - 1, -1)
    return np.stack([first, np.where(in_run, end, positions + 1), hidden], axis=1).astype(np.int32)


def run_step(program, executable, states, step, finish=lambda start: complete(start())):
    """The step's outputs. `finish` gets a function that starts its work."""
    described = [Rows(*span) for span in step.spans]
    states |= {rows.sequence: executable.new_state() for rows in described if rows.sequence not in states}
    spans = [Span(states[rows.sequence], range(rows.count)) for rows in described]
    for span in spans:
        span.state.reserve(span.rows)
    windows = {op.visible: op.slot.window for op in program.ops if isinstance(op, ops.CachedAttention)}
    masks = {
        name: np.vstack([visible(states[rows.sequence].length, rows, windows[value]) for rows in described])
        for name, value in program.inputs.items()
        if value in windows
    }
    outputs = finish(functools.partial(executable.run, Call(masks | step.inputs, spans, step.grid)))
    for span, rows in zip(spans, described, strict=True):
        span.state.length += rows.kept
        span.state.trim()
    return outputs


def run_case(backend, case, finish=lambda start: complete(start())):
    """The rows that the case's steps give, one below the other, with the outputs side by side."""
    executable = backend.compile(case.program)
    states, results = {}, []
    for step in case.steps:
        match step:
            case Snapshot():
                states[step.sequence].snapshot()
            case Rewind():
                states[step.sequence].rewind(step.length)
            case Fork():
                states[step.twin] = states[step.sequence].fork(step.length)
            case Step():
                outputs = run_step(case.program, executable, states, step, finish)
                results.append(np.hstack([outputs[name] for name in case.program.outputs]))
    return np.vstack(results)


# For the one row of a span at position 33.
BAD_MASKS = [(0, 35, -1), (0, 2**31 - 1, -1), (-1, 34, -1), (-(2**31), 34, -1), (5, 5, -1), (34, 3, -1), (0, -1, -1)]
BAD_TABLES = {
    "not-reserved": lambda state: state.page_tables[0].pop(),
    "read-page-gone": lambda state: operator.setitem(state.page_tables[0], 1, 0),
    "written-page-gone": lambda state: operator.setitem(state.page_tables[0], -1, 0),
    "too-long": lambda state: setattr(state, "length", 2**40),
    "negative-length": lambda state: setattr(state, "length", -70),
}


def run_with_damaged_state(backend, case, damage):
    """Two steps of sequence "a". Its state is damaged once the second has reserved its rows."""
    executable, states = backend.compile(case.program), {}
    run_step(case.program, executable, states, case.steps[0])
    run_step(case.program, executable, states, case.steps[1], lambda start: (damage(states["a"]), complete(start()))[1])


# Where a block keeps its float16 scale and minimum. Every other byte may have any value.
HALVES_AT = {"Q4_1": (0, 2), "Q5_1": (0, 2), "Q2_K": (80, 82), "Q3_K": (108,), "Q4_K": (0, 2), "Q5_K": (0, 2)}
HALVES_AT |= {"Q6_K": (208,), "Q8_0": (0,), "Q4_0": (0,), "Q5_0": (0,), "IQ4_NL": (0,), "IQ4_XS": (0,), "Q8_WIDE": (0,)}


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


def random_norm(rng, kind, size):
    """The kinds are "rms" and "layer", each of which may be "bare", and "rms-biased"."""
    if kind is None:
        return None
    weight = None if "bare" in kind else floats_as("BF16", 1 + 0.2 * normal(rng, size))
    bias = floats_as("F16", 0.3 * normal(rng, size)) if kind in ("layer", "rms-biased") else None
    return ops.Normalisation(size, 1e-5, weight, bias, centred="layer" in kind)


def random_rotation(rng, rows, width):
    angles = rng.uniform(-np.pi, np.pi, (rows, width // 2))
    return np.hstack([np.cos(angles), np.sin(angles)]).astype(np.float32)


class Recorder:
    """Adds ops to a program. `record.Scale(x, 2.0)` has the rows and width of x, unless they are given."""

    def __init__(self, rng):
        self.rng, self.program = rng, ops.Program()
        self.input = self.program.input

    def __getattr__(self, kind):
        def add(first, *others, rows=None, width=None, **attributes):
            out = ops.Value(rows or first.rows, width or first.width)
            return self.program.add(getattr(ops, kind)(out, first, *others, **attributes))

        return add

    def split(self, x, *widths):
        return [self.Slice(x, sum(widths[:index]), width=width) for index, width in enumerate(widths)]

    def concat(self, *parts):
        return self.Concat(parts, rows=parts[0].rows, width=sum(part.width for part in parts))

    def constant(self, width, type_name="F32"):
        return self.Constant(floats_as(type_name, normal(self.rng, width)), rows=ops.ONE_ROW, width=width)

    def linear(self, x, outputs, type_name="F32", bias=False):
        vector = Tensor.from_floats(normal(self.rng, outputs)) if bias else None
        return self.Linear(x, (random_matrix(self.rng, type_name, outputs, x.width),), (vector,), width=outputs)

    def norm(self, x, kind="rms", size=None):
        return self.Norm(x, random_norm(self.rng, kind, size or x.width))

    def conv(self, x, taps):
        kernel = floats_as("BF16", normal(self.rng, x.width, taps))
        return self.CausalConv(x, kernel, ops.RecurrentSlot((taps - 1, x.width)))

    def stack(self, type_name, count, outputs, inputs):
        """Float matrices are stacked only when they are read, as a checkpoint's separate experts are."""
        if TYPES[type_name].block == 1:
            return Tensor.stack([random_matrix(self.rng, type_name, outputs, inputs) for _ in range(count)])
        return random_matrix(self.rng, type_name, count * outputs, inputs).reshape(count, outputs, inputs)

    def route(self, x, experts, chosen, scoring="softmax", adjusted=False, type_name="F32"):
        bias, scales = (floats_as("F32", centre + 0.1 * normal(self.rng, experts)) for centre in (0, 1))
        weight = random_matrix(self.rng, type_name, experts, x.width)
        return self.Route(x, weight, scoring, *((bias, scales) if adjusted else ()), width=2 * chosen)

    def experts(self, x, routes, count, hidden, types=("F32",) * 3, activation="silu", outputs=None):
        gate, up = (self.stack(name, count, hidden, x.width) for name in types[:2])
        down = self.stack(types[2], count, outputs or x.width, hidden)
        return self.Experts(x, routes, gate, up, down, activation, width=down.shape[1])

    def delta_net(self, x, key_heads, heads, key_size, value_size, rate=1.0):
        """Its operands are the first columns of x."""
        operands = self.split(x, *[key_heads * key_size] * 2, heads * value_size, heads, heads)
        rates = floats_as("F32", -rate * np.geomspace(0.01, 1, heads))
        slot = ops.RecurrentSlot((heads, key_size, value_size))
        return self.DeltaNet(
            *operands, rates, floats_as("BF16", normal(self.rng, heads)), slot, width=heads * value_size
        )

    def cached_attention(self, queries, keys, values, slot, sharpness=1.0, **attributes):
        name = f"visible{slot.window or ''}"
        mask = self.program.inputs.get(name) or self.input(name, queries.rows, 3, integer=True)
        width, scale = queries.width // slot.key_size * slot.value_size, sharpness / slot.key_size**0.5
        return self.CachedAttention(queries, keys, values, mask, slot, scale, width=width, **attributes)

    def output(self, *values):
        self.program.outputs = {f"out{index or ''}": value for index, value in enumerate(values)}
        return self.program

    def steps(self, script):
        """In a script, a list of spans stands for a step with random inputs."""

        def step(spans):
            rows = sum(span[1] for span in spans)
            inputs = {
                name: (random_rotation if name.startswith("rotation") else normal)(self.rng, rows, value.width)
                for name, value in self.program.inputs.items()
                if not value.integer
            }
            return Step(inputs, spans)

        return [step(entry) if isinstance(entry, list) else entry for entry in script]
