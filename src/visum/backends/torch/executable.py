"""Replaying a program on the device."""

from collections.abc import Iterator, Sequence

import numpy as np
import torch

from visum.backends.torch.batches import Batch, are_short, group_spans, make_batch, power_of_two
from visum.backends.torch.device import Device
from visum.backends.torch.graphs import StaticSteps
from visum.backends.torch.interpreter import Computation, Interpreter, Operands
from visum.backends.torch.pages import DeviceAllocator
from visum.backends.torch.weights import DeviceWeights
from visum.ops.backend import Call, Executable, Work
from visum.ops.program import Attention, CachedAttention, CausalConv, DeltaNet, Program
from visum.ops.span import Span
from visum.ops.state import SequenceState, StateLayout
from visum.ops.tensor import Floats


class TorchExecutable(Executable):
    def __init__(self, device: Device, program: Program) -> None:
        self._device, self._program = device, program
        weights, last_uses = DeviceWeights(device, program), program.last_uses()
        self.allocator = allocator = DeviceAllocator(device, StateLayout.of(program))

        def compute(operands: Operands) -> Computation:  # not a method: a cycle would hold a dropped model's memory
            return Interpreter(program, weights, allocator, operands).run(last_uses)

        self._compute, self._static_steps = compute, StaticSteps(allocator, compute)
        self._span_rows = {op.out.rows for op in program.ops if isinstance(op, CachedAttention | CausalConv | DeltaNet)}
        names = {value: name for name, value in program.inputs.items()}
        cached = [op for op in program.ops if isinstance(op, CachedAttention)]
        self._masks = {(allocator.layout.group_of(op.slot), op.visible): names[op.visible] for op in cached}
        self._segments = {op.segments: names[op.segments] for op in program.ops if isinstance(op, Attention)}

    def new_state(self) -> SequenceState:
        return SequenceState(self.allocator)

    def run(self, call: Call) -> Work[dict[str, Floats]]:
        work = self._run(call)
        while True:
            with self._device.in_use():
                try:
                    share = next(work)
                except StopIteration as finished:
                    outputs: dict[str, Floats] = finished.value
                    return outputs
                self._device.wait()  # or the host would run ahead, and then wait for all of it at once
            yield share

    def _run(self, call: Call) -> Work[dict[str, Floats]]:
        counts = call.row_counts(self._program)
        groups = group_spans(call.spans, self.allocator.widest_entry_bytes)
        static = len(groups) == 1 and are_short(call.spans) and not self._segments and not any(call.grid)
        batches = list(self._batches(call, groups, padded=static))
        if static:
            padded = {rows: power_of_two(count) for rows, count in counts.items()}
            padded |= dict.fromkeys(self._span_rows, len(batches[0].cells))
            results = yield from self._static_steps.run(self._operands(call, batches, padded)._replace(static=True))
        else:
            results = yield from self._compute(self._uploaded(self._operands(call, batches, counts)))

        recurrent = [
            (span.state, states[index].clone())
            for group, states in zip(groups, results.recurrent, strict=True)
            for index, span in enumerate(group)
            if self.allocator.layout.recurrent
        ]
        wanted = {name: results.outputs[name][: counts[value.rows]] for name, value in self._program.outputs.items()}
        outputs = self._device.download(wanted)
        for state, vector in recurrent:
            state.recurrent = vector
        return outputs

    def _uploaded(self, operands: Operands) -> Operands:
        """Inputs that are one array, as a still picture's two frames are, go to the device once."""
        uploaded: dict[object, torch.Tensor] = {}

        def upload(tensor: torch.Tensor) -> torch.Tensor:
            if (place := (tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype)) not in uploaded:
                uploaded[place] = self._device.upload(tensor)
            return uploaded[place]

        return operands.converted(upload)

    def _batches(self, call: Call, groups: Sequence[Sequence[Span]], *, padded: bool) -> Iterator[Batch]:
        first = 0
        for spans in groups:
            end = first + sum(span.rows for span in spans)
            masks = {key: np.asarray(call.inputs[name][first:end], np.int32) for key, name in self._masks.items()}
            yield make_batch(spans, masks, self.allocator, padded=padded)
            first = end

    def _operands(self, call: Call, batches: Sequence[Batch], counts: dict[str, int]) -> Operands:
        """The inputs, filled up to `counts` with rows of zeros, which are also valid ids and indexes."""
        inputs = {}
        for name, value in self._program.inputs.items():
            given = call.inputs[name]
            array = np.require(given, np.int64 if value.integer else np.float32, "W")
            if missing := counts[value.rows] - len(given):
                array = np.concatenate([array, np.zeros((missing, value.width), array.dtype)])
            inputs[name] = torch.from_numpy(array)
        segments = {value: call.inputs[name][:, 0].tolist() for value, name in self._segments.items()}
        return Operands(inputs, batches, segments, call.grid)
