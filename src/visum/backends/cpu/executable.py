"""Replaying a lowered program."""

import ctypes
import weakref
from array import array
from collections.abc import Sequence
from typing import Any, Protocol

import numpy as np

from visum.backends.cpu import abi
from visum.backends.cpu.engine import Engine, aligned
from visum.backends.cpu.lowering import Lowered
from visum.ops.backend import Call, Executable, Work
from visum.ops.program import ONE_ROW, Constant, Program, Value
from visum.ops.span import Span
from visum.ops.state import SequenceState
from visum.ops.tensor import Floats, Tensor

SLICE_SECONDS = 0.05  # native code returns this often, for progress, cancelling and other requests
_KEPT_ARENA_BYTES = 96 << 20  # a larger arena, as a huge picture needs, goes back after the run


class Profiler(Protocol):
    planned_threads: int  # if not 0, the work is cut into the tasks that so many threads would get

    def add(self, call: Call, seconds: Sequence[float], phases: Sequence[tuple[float, int]]) -> None:
        """Gets each lowered op's seconds, and the seconds and tasks of each phase."""


class CpuExecutable(Executable):
    def __init__(self, engine: Engine, program: Program) -> None:
        self.engine = engine
        self.program = program
        self.lowered = Lowered(engine, program)
        self.profiler: Profiler | None = None
        buffers = self.lowered.buffers
        values = [abi.Value(width=s.width, stride=0 if s.rows == ONE_ROW else s.width) for s in buffers.shapes]
        self._values = (abi.Value * len(values))(*values)
        self._external = {value: self._values[buffers.operand(value).value] for value in buffers.external}
        self._span_rows = {op.out.rows for op in program.ops if hasattr(op, "slot")}
        # An output that no kernel writes is an input, known by its name, or a constant.
        self._unwritten: dict[Value, str | Tensor] = {value: name for name, value in program.inputs.items()}
        self._unwritten |= {op.out: op.vector for op in program.ops if isinstance(op, Constant)}
        self._arena = aligned(0)
        self._row_counts: dict[str, int] = {}
        self._runs = 0
        self._workspace = engine.library.visum_workspace_open()
        if not self._workspace:
            raise MemoryError
        weakref.finalize(self, engine.library.visum_workspace_close, self._workspace).atexit = False

    def new_state(self) -> SequenceState:
        return SequenceState(self.lowered.allocator)

    def run(self, call: Call) -> Work[dict[str, Floats]]:
        lowered, count = self.lowered, len(self.lowered.ops)
        run_number = self._runs = self._runs + 1

        def check_turn() -> None:
            if run_number != self._runs:
                raise RuntimeError("a later run has taken this one's buffers")

        for share in lowered.weights.provide():
            yield share
            check_turn()
        outputs = self._bind(call)
        bound = [self._bind_span(span) for span in call.spans]
        spans = (abi.Span * len(bound))(*(native for native, _, _ in bound))
        lists = ctypes.addressof(lowered.addresses), ctypes.addressof(self._values), ctypes.addressof(spans)
        native, cursor = abi.Call(*lists, None, None, count, len(spans), *call.grid), abi.Cursor()
        if profiler := self.profiler:
            seconds, phases = (ctypes.c_double * count)(), (abi.Phase * (count * abi.MOST_PHASES))()
            native.seconds, native.phases = ctypes.addressof(seconds), ctypes.addressof(phases)
            native.planned_threads = profiler.planned_threads
        arguments = self._workspace, ctypes.byref(native), ctypes.byref(cursor)
        while cursor.op < count:
            longest = min(SLICE_SECONDS, self.pause_seconds)
            abi.check(self.engine.library.visum_run(self.engine.handle, *arguments, longest))
            if cursor.op < count:
                yield (cursor.op + cursor.task / max(cursor.tasks, 1)) / count
                check_turn()
        if profiler:
            profiler.add(call, list(seconds), [(phase.seconds, phase.tasks) for phase in phases if phase.tasks])
        for span, (_, recurrent, _) in zip(call.spans, bound, strict=True):
            span.state.recurrent = recurrent
        if self._arena.nbytes > _KEPT_ARENA_BYTES:
            self._arena, self._row_counts = aligned(0), {}
        return outputs

    def _bind_span(self, span: Span) -> tuple[abi.Span, Any, Any]:
        """The native span, its new recurrent state, and the page tables that it points to."""
        state, allocator = span.state, self.lowered.allocator
        if state.layout is not allocator.layout:
            raise ValueError("the state is another program's")
        page_count, tables = min(map(len, state.page_tables), default=0), array("q")
        for table in state.page_tables:
            tables += table[:page_count]
        after = state.recurrent and allocator.new_recurrent()
        recurrent = (state.recurrent.address, after.address) if after else (None, None)
        return abi.Span(tables.buffer_info()[0], *recurrent, page_count, state.length, span.rows), after, tables

    def _bind(self, call: Call) -> dict[str, Floats]:
        """Point every buffer at its memory. The kernels trust these sizes, so they are checked here."""
        program = self.program
        counts = call.row_counts(program)
        if counts != self._row_counts:
            self._lay_out(counts)
        for name, value in program.inputs.items():
            given = call.inputs[name]
            fits = given.shape == (counts[value.rows], value.width) and given.flags.c_contiguous
            if not fits or given.dtype != (np.int32 if value.integer else np.float32):
                raise ValueError(f"input {name} is {given.dtype} {given.shape}")
            self._external[value].data = given.ctypes.data
        shares = [span.rows for span in call.spans]
        for rows in self._span_rows:
            if sum(shares) != counts[rows] or min(shares, default=1) < 1:
                raise ValueError(f"{shares} do not make up {counts[rows]} rows")
        arrays = {v: np.empty((counts[v.rows], v.width), np.float32) for v in program.outputs.values()}
        for value, result in arrays.items():
            if value in self._unwritten:
                source = self._unwritten[value]
                result[:] = call.inputs[source] if isinstance(source, str) else source.to_float()
            self._external[value].data = result.ctypes.data
        return {name: arrays[value] for name, value in program.outputs.items()}

    def _lay_out(self, counts: dict[str, int]) -> None:
        self._row_counts = {}
        buffers = self.lowered.buffers
        sizes = [0 if s in buffers.external else -(-counts[s.rows] * s.width // 16) * 64 for s in buffers.shapes]
        if sum(sizes) > self._arena.nbytes:
            self._arena = aligned(sum(sizes))
        address = self._arena.ctypes.data
        for index, (entry, shape, size) in enumerate(zip(self._values, buffers.shapes, sizes, strict=True)):
            entry.data, entry.rows = self.lowered.constants.get(index, address), counts[shape.rows]
            address += size
        self._row_counts = counts
