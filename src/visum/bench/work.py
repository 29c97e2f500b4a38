"""How much arithmetic and how many bytes each op needs, and a profile of where the time went."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from visum.backends.cpu.executable import CpuExecutable
from visum.ops.backend import Call
from visum.ops.program import Attention, CachedAttention, Linear, Op


@dataclass
class Cost:
    seconds: float = 0.0
    operations: defaultdict[str, float] = field(default_factory=lambda: defaultdict(float))  # by number format
    bytes: float = 0.0  # of weights and cache

    def add(self, other: "Cost") -> None:
        self.seconds += other.seconds
        self.bytes += other.bytes
        for number_format, count in other.operations.items():
            self.operations[number_format] += count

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


def cost_of(op: Op, call: Call, rows: int, exact: bool) -> Cost:
    """A multiplication and an addition count as two operations."""
    cost = Cost()
    if isinstance(op, Linear) and rows:
        for weight in op.weights:
            number_format = "float32" if exact else "int16" if weight.type.block == 1 else "int8"
            cost.operations[number_format] += 2 * rows * weight.shape[0] * weight.shape[1]
            cost.bytes += weight.nbytes
    elif isinstance(op, Attention):
        cost.operations["float32" if exact else "int16"] = 4 * op.out.width * sum(count**2 for count in call.views)
    elif isinstance(op, CachedAttention):
        for span in call.spans:
            cost.operations["float32"] += 4 * op.out.width * int(span.visibility()[0].sum())
            cost.bytes += 2 * op.kv_heads * op.head_size * (span.state.length + span.rows) * (4 if exact else 2)
    return cost


class Profile:
    """Adds up the runs of an executable while it is its profiler."""

    def __init__(self, executable: CpuExecutable) -> None:
        self._executable = executable
        self.costs: defaultdict[str, Cost] = defaultdict(Cost)

    def __call__(self, call: Call, seconds: Sequence[float]) -> None:
        executable = self._executable
        counts = call.row_counts(executable.program)
        for op, spent in zip(executable.lowered.sources, seconds, strict=True):
            cost = cost_of(op, call, counts[op.out.rows], executable.engine.exact)
            cost.seconds = spent
            self.costs[describe(op)].add(cost)

    def total(self, seconds: float) -> Cost:
        """All the ops' work, done in a stage that took this long."""
        total = Cost()
        for cost in self.costs.values():
            total.add(cost)
        total.seconds = seconds
        return total
