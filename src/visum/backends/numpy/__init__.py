"""The oracle: every op in plain float32 NumPy, whatever the precision. Every kernel is tested against it."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from visum.backends.numpy.functions import ACTIVATIONS, evaluate
from visum.ops.backend import Call, Executable, HostBackend, Taps, Work
from visum.ops.capabilities import Capabilities
from visum.ops.program import Program, Value
from visum.ops.state import SequenceState, StateLayout
from visum.ops.tensor import Bytes, Floats
from visum.ops.weight_types import WEIGHT_TYPES

_ATTRIBUTES = {
    "Constant": "vector",
    "Embed": "ids table given scale given_scale",
    "Slice": "x start",
    "Concat": "parts",
    "Add": "x y",
    "Multiply": "x y",
    "Scale": "x factor",
    "Clamp": "x lowest highest",
    "Activate": "x activation",
    "Norm": "x norm residual",
    "Linear": "x weights biases norm activation gated scale residual",
    "HeadLinear": "x weight",
    "Route": "x weight scoring choice_bias expert_scales",
    "Experts": "x routes gate up down activation",
    "Attention": "queries keys values segments heads scale rotation pairing",
    "CachedAttention": "queries keys values visible slot scale rotation pairing query_norm key_norm",
    "CausalConv": "x kernel slot input_gate activation output_gate",
    "DeltaNet": "queries keys values betas steps decay_rate step_bias slot",
    "Gather": "x indexes mean",
    "Interpolate": "table mode antialias align_corners",
    "Argmax": "logits",
    "Normalisation": "size eps weight bias centred",
    "KvSlot": "heads key_size value_size window",
    "RecurrentSlot": "shape",
}
_CHOICES = " ".join(filter(None, ACTIVATIONS)) + " halves adjacent bilinear bicubic softmax"


@dataclass(eq=False)
class SlotArrays:
    """A page, with an array [positions, heads, key and then value] for each KV slot; or the recurrent state."""

    arrays: dict[Any, Floats]
    address = 1

    @property
    def nbytes(self) -> int:
        return sum(array.nbytes for array in self.arrays.values())


class NumpyExecutable(Executable):
    page_size = 32

    def __init__(self, program: Program) -> None:
        self._program = program
        self._last_uses = program.last_uses()
        self.layout = StateLayout.of(program)

    def new_state(self) -> SequenceState:
        return SequenceState(self)

    def new_pages(self, group: int, count: int) -> list[SlotArrays]:
        shapes = {s: (self.page_size, s.heads, s.key_size + s.value_size) for s in self.layout.groups[group]}
        return [SlotArrays({s: np.zeros(shape, np.float32) for s, shape in shapes.items()}) for _ in range(count)]

    def copy_page(self, group: int, page: SlotArrays) -> SlotArrays:
        return SlotArrays({slot: array.copy() for slot, array in page.arrays.items()})

    def blank_recurrent(self) -> SlotArrays:
        return SlotArrays({slot: np.zeros(slot.shape, np.float32) for slot in self.layout.recurrent})

    def run(self, call: Call) -> Work[dict[str, Floats]]:
        program = self._program
        values: dict[Value | None, Any] = {value: call.inputs[name] for name, value in program.inputs.items()}
        values[None] = None
        recurrent: list[dict[Any, Floats]] = [{} for _ in call.spans]
        for done, (op, dying) in enumerate(zip(program.ops, self._last_uses, strict=True)):
            yield done / len(program.ops)
            with np.errstate(all="ignore"):  # a NaN is for the caller to find, in the one sequence that has it
                values[op.out] = evaluate(op, values, call, recurrent)
            for value in dying:
                del values[value]
        for span, arrays in zip(call.spans, recurrent, strict=True):
            if arrays:
                span.state.recurrent = SlotArrays(arrays)
        return {name: np.array(values[value], order="C") for name, value in program.outputs.items()}


class NumpyBackend(HostBackend):
    name = "numpy"
    capabilities = Capabilities(_ATTRIBUTES, _CHOICES, [weight_type.name for weight_type in WEIGHT_TYPES.values()])

    def operations_per_second(self) -> float:
        return 3e10

    def compile(self, program: Program) -> NumpyExecutable:
        return NumpyExecutable(program)

    def resample(self, pixels: Bytes, taps: Taps, axis: int) -> Bytes:
        lines = pixels.swapaxes(0, axis)
        sums = np.full((len(taps.starts), *lines.shape[1:]), 1 << taps.shift - 1, np.int32)
        for tap, weights in enumerate(taps.weights.T.astype(np.int32)):
            sums += lines[taps.starts + tap] * weights[:, None, None]
        return np.ascontiguousarray(np.clip(sums >> taps.shift, 0, 255).astype(np.uint8).swapaxes(0, axis))
