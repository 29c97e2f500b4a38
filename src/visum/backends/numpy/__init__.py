"""The oracle: every op in plain float32 NumPy, whatever the precision. Every kernel is tested against it."""

from typing import Any, Self

import numpy as np

from visum.backends.numpy.functions import evaluate
from visum.ops.backend import Call, Executable, HostBackend, Taps, Work
from visum.ops.program import Op, Program, Value
from visum.ops.state import SequenceState, StateShape
from visum.ops.tensor import Bytes, Floats


class NumpyState(SequenceState):
    def __init__(self, shape: StateShape) -> None:
        super().__init__(shape, np.zeros(shape.conv, np.float32))
        # [slots, layers, keys or values, heads, head size]
        self.cache = np.zeros((0, shape.attention_layers, 2, shape.kv_heads, shape.head_size), np.float32)

    def reserve(self, slots: int) -> None:
        if slots > len(self.cache):
            grown = np.zeros((max(slots, 2 * len(self.cache)), *self.cache.shape[1:]), np.float32)
            grown[: self.length] = self.cache[: self.length]
            self.cache = grown

    def _copy_keys(self, length: int) -> Self:
        twin = type(self)(self.shape)
        twin.cache = self.cache[:length].copy()
        return twin

    @property
    def key_bytes(self) -> int:
        return self.cache.nbytes


class NumpyExecutable(Executable):
    def __init__(self, program: Program) -> None:
        self._program = program
        self._last_uses = program.last_uses()

    def new_state(self) -> NumpyState:
        return NumpyState(StateShape.of(self._program))

    def run(self, call: Call) -> Work[dict[str, Floats]]:
        program = self._program
        values: dict[Value, Any] = {value: call.inputs[name] for name, value in program.inputs.items()}
        convs = [span.state.conv.copy() for span in call.spans]
        for done, (op, dying) in enumerate(zip(program.ops, self._last_uses, strict=True)):
            yield done / len(program.ops)
            values[op.out] = evaluate(op, values, call, convs)
            for value in dying:
                del values[value]
        for span, conv in zip(call.spans, convs, strict=True):
            span.state.conv = conv
        return {name: values[value] for name, value in program.outputs.items()}


class NumpyBackend(HostBackend):
    name = "numpy"

    def declines(self, op: Op) -> str | None:
        return None

    def compile(self, program: Program) -> NumpyExecutable:
        return NumpyExecutable(program)

    def resample(self, pixels: Bytes, taps: Taps, axis: int) -> Bytes:
        lines = pixels.swapaxes(0, axis)
        sums = np.full((len(taps.starts), *lines.shape[1:]), 1 << taps.shift - 1, np.int32)
        for tap, weights in enumerate(taps.weights.T.astype(np.int32)):
            sums += lines[taps.starts + tap] * weights[:, None, None]
        return np.ascontiguousarray(np.clip(sums >> taps.shift, 0, 255).astype(np.uint8).swapaxes(0, axis))
