"""The memory that a model takes while it answers, found without reading a weight."""

import math
from dataclasses import dataclass

from visum.api.memory import mapped_bytes
from visum.api.model import Model, runners
from visum.backends import Backends
from visum.backends.cpu import CpuBackend
from visum.backends.footprint import held_bytes
from visum.ops.state import MOST_SNAPSHOTS, StateLayout

_WORKING_BYTES = 192 << 20  # arenas, workspaces, the tokenizer, and the rows of the embedding table that were read


@dataclass(frozen=True)
class Estimate:
    weights: int
    answering: int  # the running answers' states, and the working memory


def estimate_memory(model: Model, backends: Backends, *, answers: int, tokens: int) -> Estimate:
    """On these back ends, which need not be the model's own, with so many answers of so many tokens at once."""
    encoder, decoder = runners(model)
    programs = encoder.graph.program, decoder.graph.program
    weights = sum(held_bytes(backends, program) for program in programs)
    chosen = [backends.choose(program) for program in programs]
    if not all(isinstance(backend, CpuBackend) for backend in chosen):  # they are in the files' pages, or on a GPU
        weights = max(weights, mapped_bytes(model._family.source))
    value_bytes = 4
    if isinstance(backend := chosen[-1], CpuBackend) and not backend.engine.exact:
        value_bytes = 1 if backend.engine.byte_cache else 2
    layout = StateLayout.of(programs[-1])
    slots = [slot for group in layout.groups for slot in group]
    values = sum(slot.heads * (slot.key_size + slot.value_size) * min(tokens, slot.window or tokens) for slot in slots)
    recurrent = (2 + MOST_SNAPSHOTS) * sum(math.prod(slot.shape) for slot in layout.recurrent)
    return Estimate(weights, answers * (value_bytes * values + 4 * recurrent) + _WORKING_BYTES)
