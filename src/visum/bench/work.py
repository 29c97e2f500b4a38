"""How much arithmetic and how many bytes each op needs, and a profile of where the time went."""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from visum.backends.cpu.executable import CpuExecutable
from visum.ops.backend import Call
from visum.ops.program import (
    Attention,
    CachedAttention,
    DeltaNet,
    Experts,
    HeadLinear,
    Linear,
    Op,
    Program,
    Route,
    Value,
)
from visum.ops.state import StateLayout
from visum.ops.tensor import Tensor


@dataclass
class Cost:
    seconds: float = 0.0
    operations: Counter[str] = field(default_factory=Counter)  # by number format
    bytes: float = 0.0  # of weights, KV cache and recurrent state

    def add(self, other: "Cost") -> None:
        self.seconds += other.seconds
        self.bytes += other.bytes
        self.operations += other.operations

    def rates(self, ceilings: Mapping[str, float]) -> dict[str, float | str]:
        """Whichever of arithmetic and memory would take longer at the ceilings bounds the work."""
        arithmetic = sum(count / ceilings[number_format] for number_format, count in self.operations.items())
        memory = self.bytes / ceilings["memory"]
        rates: dict[str, float | str] = {"ms": 1000 * self.seconds}
        if arithmetic or memory:
            amount, unit = (self.bytes, "GB/s") if memory > arithmetic else (sum(self.operations.values()), "Gop/s")
            share = max(arithmetic, memory) / self.seconds
            rates |= {"rate": amount / self.seconds / 1e9, "unit": unit, "share_of_ceiling": share}
        return rates


def describe(op: Op) -> str:
    if not isinstance(op, Linear):
        return type(op).__name__
    types = "+".join(dict.fromkeys(weight.type.name for weight in op.weights))
    return f"Linear {types} {op.x.width} to {sum(weight.shape[0] for weight in op.weights)}"


@dataclass(frozen=True)
class Run:
    """What an op's work depends on, besides the op."""

    program: Program
    call: Call
    exact: bool
    byte_cache: bool

    def rows(self, value: Value) -> int:
        return self.call.row_counts(self.program)[value.rows]

    def given(self, value: Value) -> NDArray[np.int64]:
        """An integer input of the program."""
        (name,) = (name for name, own in self.program.inputs.items() if own is value)
        return self.call.inputs[name].astype(np.int64)

    def products(self, weights: Iterable[Tensor], rows: int, share: float = 1) -> Cost:
        """Of each row with some matrices, or with a share of their experts, which are taken to be equally likely."""
        cost = Cost()
        for weight in weights if rows else ():
            number_format = "float32" if self.exact else "int16" if weight.type.block == 1 else "int8"
            cost.operations[number_format] += round(2 * rows * share * math.prod(weight.shape))
            cost.bytes += weight.nbytes * (1 - (1 - share) ** rows)
        return cost


def _route(op: Route, run: Run) -> Cost:
    rows, size = run.rows(op.out), math.prod(op.weight.shape)
    return Cost(operations=Counter(float32=2 * rows * size), bytes=4 * size if rows else 0)


def _delta_net(op: DeltaNet, run: Run) -> Cost:
    """Each row decays the state, reads it twice and adds to it."""
    size = math.prod(op.slot.shape)
    return Cost(operations=Counter(float32=7 * run.rows(op.out) * size), bytes=4 * size * len(run.call.spans))


def _attention(op: Attention, run: Run) -> Cost:
    cost = Cost()
    cost.operations["float32" if run.exact else "int16"] = 4 * op.out.width * int((run.given(op.segments) ** 2).sum())
    return cost


def _cached_attention(op: CachedAttention, run: Run) -> Cost:
    """A sequence's keys and values are read once, as far back as any of its rows looks."""
    cost, (first, end, hidden) = Cost(), run.given(op.visible).T
    pairs = int((end - first - (hidden >= 0)).sum())
    cost.operations["float32" if run.exact else "int16"] = 2 * (op.queries.width + op.out.width) * pairs
    starts = np.cumsum([0, *(span.rows for span in run.call.spans)])[:-1]
    positions = int((np.maximum.reduceat(end, starts) - np.minimum.reduceat(first, starts)).sum())
    cost.bytes = (
        positions * StateLayout(((op.slot,),), ()).values_per_token() * (4 if run.exact else 1 if run.byte_cache else 2)
    )
    return cost


# A multiplication and an addition count as two operations. The other ops' work is slight, and only their time shows.
_COSTS: dict[type[Op], Callable[[Any, Run], Cost]] = {
    Linear: lambda op, run: run.products(op.weights, run.rows(op.out)),
    HeadLinear: lambda op, run: run.products([op.weight], run.rows(op.out)),
    Experts: lambda op, run: run.products(
        [op.gate, op.up, op.down], run.rows(op.out), op.routes.width // 2 / op.gate.shape[0]
    ),
    Route: _route,
    DeltaNet: _delta_net,
    Attention: _attention,
    CachedAttention: _cached_attention,
}


class Profile:
    """Adds up the runs of an executable while it is its profiler."""

    def __init__(self, executable: CpuExecutable, planned_threads: int = 0) -> None:
        self._executable, self.planned_threads = executable, planned_threads
        self.phases: list[tuple[float, int]] = []
        self.costs: defaultdict[str, Cost] = defaultdict(Cost)

    def add(self, call: Call, seconds: Sequence[float], phases: Sequence[tuple[float, int]]) -> None:
        self.phases += phases
        executable = self._executable
        run = Run(executable.program, call, executable.engine.exact, executable.engine.byte_cache)
        for op, spent in zip(executable.lowered.sources, seconds, strict=True):
            cost = _COSTS[type(op)](op, run) if type(op) in _COSTS else Cost()
            cost.seconds = spent
            self.costs[describe(op)].add(cost)

    def total(self, seconds: float) -> Cost:
        """All the ops' work, done in a stage that took this long."""
        total = Cost()
        for cost in self.costs.values():
            total.add(cost)
        total.seconds = seconds
        return total
