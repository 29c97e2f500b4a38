"""A tower's weights are packed in passing on its first run, and for good on its second."""

import itertools

import numpy as np
import pytest
from backends.harness import normal, random_matrix

from visum.backends.cpu import CpuBackend, packing
from visum.backends.numpy import NumpyBackend
from visum.ops.backend import Call, complete
from visum.ops.program import Linear, Program, Value

TYPES = ["Q8_0", "F16", "Q4_K", "F32", "Q6_K"]


@pytest.fixture
def chain(monkeypatch):
    monkeypatch.setattr(packing, "_RANGE_BYTES", 1)
    monkeypatch.setattr(packing, "_BATCH_BYTES", 50_000)
    rng, program = np.random.default_rng(0), Program()
    x = program.input("x", "rows", 256)
    for name in TYPES:
        x = program.add(Linear(Value("rows", 256), x, (random_matrix(rng, name, 256, 256),), (None,)))
    program.outputs["out"] = x
    return program, Call({"x": normal(rng, 7, 256)})


@pytest.mark.parametrize("abandoned_after", [(), (1,), (2, 1), (4, 2, 1)])
def test_every_run_gives_the_same_whatever_was_abandoned(chain, abandoned_after):
    program, call = chain
    executable = CpuBackend("exact", 2).compile(program)
    for pauses in abandoned_after:
        list(itertools.islice(executable.run(call), pauses))
    first, *later = (complete(executable.run(call))["out"] for _ in range(3))
    np.testing.assert_allclose(first, complete(NumpyBackend().compile(program).run(call))["out"], atol=1e-4)
    assert all(np.array_equal(first, result) for result in later)


def test_the_third_run_no_longer_reads_the_file(chain):
    program, call = chain
    executable = CpuBackend("fast", 2).compile(program)
    first, _ = (complete(executable.run(call))["out"] for _ in range(2))
    for op in program.ops:
        op.weights[0].data[:] = 0
    assert first.any() and np.array_equal(complete(executable.run(call))["out"], first)
