"""Replaying a program on the device."""

from collections.abc import Sequence

import numpy as np
import torch

from visum.backends.torch.batches import Batch, are_short, group_spans, make_batch, power_of_two
from visum.backends.torch.device import Device
from visum.backends.torch.functions import Computation, Operands, Pass
from visum.backends.torch.graphs import StaticSteps
from visum.backends.torch.pages import PagedState, PagePool
from visum.backends.torch.weights import DeviceWeights
from visum.ops.backend import Call, Executable, Work
from visum.ops.program import CachedAttention, Program, ShortConv
from visum.ops.state import StateShape
from visum.ops.tensor import Floats


class TorchExecutable(Executable):
    def __init__(self, device: Device, program: Program) -> None:
        self._device, self._program = device, program
        weights, last_uses = DeviceWeights(device, program), program.last_uses()
        self.pool = pool = PagePool(device, StateShape.of(program))

        def compute(operands: Operands) -> Computation:  # not a method: a cycle would hold a dropped model's memory
            return Pass(program, weights, pool, operands).run(last_uses)

        self._compute, self._static_steps = compute, StaticSteps(pool, compute)
        self._span_rows = {op.out.rows for op in program.ops if isinstance(op, CachedAttention | ShortConv)}

    def new_state(self) -> PagedState:
        return PagedState(self.pool)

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
        groups = group_spans(call.spans, self.pool)
        static = len(groups) == 1 and are_short(call.spans)
        batches = [make_batch(group, self.pool, padded=static) for group in groups]
        if static:
            padded = {rows: power_of_two(count) for rows, count in counts.items()}
            padded |= dict.fromkeys(self._span_rows, len(batches[0].slots))
            results = yield from self._static_steps.run(self._operands(call, batches, padded))
        else:
            results = yield from self._compute(self._operands(call, batches, counts).converted(self._device.upload))

        convs = [
            (span.state, conv[index].clone())
            for group, conv in zip(groups, results.convs, strict=True)
            for index, span in enumerate(group)
            if conv.numel()
        ]
        wanted = {name: results.outputs[name][: counts[value.rows]] for name, value in self._program.outputs.items()}
        outputs = self._device.download(wanted)
        for state, conv in convs:
            state.conv = conv
        return outputs

    def _operands(self, call: Call, batches: Sequence[Batch], counts: dict[str, int]) -> Operands:
        """The inputs, filled up to `counts` with rows of zeros."""
        inputs = {}
        for name, value in self._program.inputs.items():
            given = call.inputs[name]
            array = np.require(given, np.int64 if value.integer else np.float32, "W")
            if missing := counts[value.rows] - len(given):
                array = np.concatenate([array, np.zeros((missing, value.width), array.dtype)])
            inputs[name] = torch.from_numpy(array)
        return Operands(inputs, batches, call.views, call.grid)
