"""Replaying a lowered program."""

import ctypes
import weakref
from collections.abc import Callable, Sequence
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from visum.backends.cpu import abi
from visum.backends.cpu.engine import Engine, aligned
from visum.backends.cpu.lowering import Lowered
from visum.ops.backend import Call, Executable, Work
from visum.ops.program import Attention, CachedAttention, Program, ShortConv
from visum.ops.state import SequenceState, StateShape
from visum.ops.tensor import Floats

SLICE_SECONDS = 0.05  # native code returns this often, for Ctrl-C, progress and other requests
_ROW_MIXERS = (Attention, CachedAttention, ShortConv)
_KEPT_ARENA_BYTES = 96 << 20  # a larger arena, as a huge picture needs, goes back after the run
_FORK_SPARE_SLOTS = 512  # the prefix cache counts capacity, which a short fork must not inherit from a long state


class CpuState(SequenceState):
    def __init__(self, shape: StateShape, block_bytes: int) -> None:
        super().__init__(shape, np.zeros(shape.conv, np.float32))
        self._block_bytes = block_bytes
        self._capacity = 0
        self.cache = aligned(0)
        self.address = 0

    def _bytes_for(self, slots: int) -> int:
        return -(-slots // abi.STRIP) * self._block_bytes

    def reserve(self, slots: int) -> None:
        if slots > self._capacity:
            self._take(self.cache, self.length, max(slots, 2 * self._capacity))

    def _take(self, cache: NDArray[np.uint8], length: int, capacity: int) -> None:
        grown = aligned(self._bytes_for(capacity), np.zeros)  # pages that no slot has reached cost nothing
        grown[: self._bytes_for(length)] = cache[: self._bytes_for(length)]
        self.cache, self.address, self._capacity = grown, grown.ctypes.data, capacity

    def _copy_keys(self, length: int) -> Self:
        twin = type(self)(self.shape, self._block_bytes)
        twin._take(self.cache, length, min(self._capacity, length + _FORK_SPARE_SLOTS))
        return twin

    @property
    def key_bytes(self) -> int:
        return self.cache.nbytes


class CpuExecutable(Executable):
    def __init__(self, engine: Engine, program: Program) -> None:
        self.engine = engine
        self.program = program
        self.lowered = Lowered(engine, program)
        self.profiler: Callable[[Call, Sequence[float]], None] | None = None  # gets each lowered op's seconds
        values = [abi.Value(width=slot.width) for slot in self.lowered.slots]
        self._values = (abi.Value * len(values))(*values)
        self._mixers = {type(op): op for op in program.ops if isinstance(op, _ROW_MIXERS)}.values()
        self._arena = aligned(0)
        self._row_counts: dict[str, int] = {}
        self._workspace = engine.library.visum_workspace_open()
        if not self._workspace:
            raise MemoryError
        weakref.finalize(self, engine.library.visum_workspace_close, self._workspace).atexit = False

    def new_state(self) -> CpuState:
        shape, engine = self.lowered.state_shape, self.engine
        sizes = shape.attention_layers, shape.kv_heads, shape.head_size
        return CpuState(shape, engine.library.visum_cache_block_bytes(engine.handle, *sizes))

    def run(self, call: Call) -> Work[dict[str, Floats]]:
        outputs = self._bind(call)
        states: list[Any] = [span.state for span in call.spans]
        convs = [np.empty_like(state.conv) for state in states] if self.lowered.state_shape.conv[0] else None
        spans = (abi.Span * len(states))()
        for index, (span, state) in enumerate(zip(call.spans, states, strict=True)):
            conv = (state.conv.ctypes.data, convs[index].ctypes.data) if convs else (None, None)
            spans[index] = abi.Span(state.address, *conv, state.length, span.rows, span.window)
        views = (ctypes.c_int32 * len(call.views))(*call.views)
        arrays: list[Any] = [self.lowered.ops, self._values, views, spans]
        lists = map(ctypes.addressof, arrays)
        seconds = (ctypes.c_double * len(self.lowered.ops))() if self.profiler else None
        native = abi.Call(*lists, seconds and ctypes.addressof(seconds), 0, len(views), len(spans), *call.grid)
        cursor = abi.Cursor()
        arguments = self.engine.handle, self._workspace, ctypes.byref(native), ctypes.byref(cursor)
        for ready in self.lowered.packer.ready_ops():
            native.op_count = ready
            while cursor.op < ready:
                abi.check(self.engine.library.visum_run(*arguments, SLICE_SECONDS))
                if cursor.op < len(self.lowered.ops):
                    yield (cursor.op + cursor.task / max(cursor.tasks, 1)) / len(self.lowered.ops)

        if self.profiler and seconds:
            self.profiler(call, list(seconds))
        for state, conv in zip(states, convs or (), strict=False):
            state.conv = conv
        if self._arena.nbytes > _KEPT_ARENA_BYTES:
            self._arena, self._row_counts = aligned(0), {}
        return outputs

    def _bind(self, call: Call) -> dict[str, Floats]:
        """Point every slot at its memory. The kernels trust these sizes, so they are checked here."""
        program, slot_of = self.program, self.lowered.slot_of
        counts = call.row_counts(program)
        if counts != self._row_counts:
            self._lay_out(counts)
        for name, value in program.inputs.items():
            array = call.inputs[name]
            fits = array.shape == (counts[value.rows], value.width) and array.flags.c_contiguous
            if not fits or array.dtype != (np.int32 if value.integer else np.float32):
                raise ValueError(f"input {name} is {array.dtype} {array.shape}")
            self._values[slot_of[value]].data = array.ctypes.data
        for op in self._mixers:
            shares = call.views if isinstance(op, Attention) else [span.rows for span in call.spans]
            if sum(shares) != counts[op.out.rows] or min(shares, default=1) < 1:
                raise ValueError(f"{shares} do not make up {counts[op.out.rows]} rows")
        outputs = {}
        for name, value in program.outputs.items():
            outputs[name] = np.empty((counts[value.rows], value.width), np.float32)
            self._values[slot_of[value]].data = outputs[name].ctypes.data
        return outputs

    def _lay_out(self, counts: dict[str, int]) -> None:
        self._row_counts = {}
        external = {*self.program.inputs.values(), *self.program.outputs.values()}
        slots = self.lowered.slots
        sizes = [0 if slot in external else -(-counts[slot.rows] * slot.width // 16) * 64 for slot in slots]
        if sum(sizes) > self._arena.nbytes:
            self._arena = aligned(sum(sizes))
        address = self._arena.ctypes.data
        for entry, slot, size in zip(self._values, slots, sizes, strict=True):
            entry.data, entry.rows = address, counts[slot.rows]
            address += size
        self._row_counts = counts
