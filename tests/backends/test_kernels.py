"""Every kernel gives NumPy's values, in every build that this CPU runs."""

import numpy as np
import pytest
from backends.harness import Recorder, Rounding, normal, run_case
from backends.native import backend, every_instruction_set, rounding_of
from backends.op_cases import CASES, assert_close, case, expected, is_float32

from visum.backends.numpy import NumpyBackend
from visum.ops.backend import Call, Taps, complete


def needs_exact(name):
    """The limits of integer arithmetic are met only in `fast`, and other ops do not differ in `exact`."""
    return not (is_float32(name) or name.startswith("embed") or name.endswith(("-extreme", "-lossless")))


@every_instruction_set
@pytest.mark.parametrize(
    ("name", "precision"),
    [*((name, "fast") for name in CASES), *((name, "exact") for name in filter(needs_exact, CASES))],
)
def test_op(name, isa, precision):
    native = backend(isa, precision)
    assert not any(map(native.declines, case(name).program.ops))
    assert_close(run_case(native, case(name)), name, rounding_of(isa, precision))


@every_instruction_set
@pytest.mark.parametrize("name", ["head-2", "head-72", "latent", "groups-9-3", "drafts", "mixed-slots"])
def test_an_8_bit_cache(name, isa):
    result = run_case(backend(isa, "fast", byte_cache=True), case(name := f"cached-{name}"))
    assert_close(result, name, Rounding(cache=0.5 / 127))
    assert np.sqrt(np.mean((result - expected(name)) ** 2)) < 0.01


@every_instruction_set
@pytest.mark.parametrize("axis", [0, 1])
@pytest.mark.parametrize("size", [(1, 1), (5, 21), (21, 22), (43, 64), (22, 7)], ids=str)
def test_resampling_is_bit_exact(size, axis, isa):
    rng = np.random.default_rng(0)
    pixels = rng.integers(0, 256, (*size, 3), np.uint8)
    count = min(5, size[axis])
    starts = np.linspace(0, size[axis] - count, 29).astype(np.int32)
    weights = rng.integers(-20000, 32768, (29, count), np.int16)  # sums pass both 0 and 255
    taps = Taps(starts, weights, 14)
    reference = NumpyBackend().resample(pixels, taps, axis)
    np.testing.assert_array_equal(backend(isa, "fast").resample(pixels, taps, axis), reference, strict=True)


def test_an_input_or_a_constant_can_be_an_output():
    record = Recorder(np.random.default_rng(0))
    x, constant = record.input("x", "rows", 5), record.constant(5)
    program, call = record.output(x, constant, record.Add(x, constant)), Call({"x": normal(record.rng, 3, 5)})
    reference, result = (
        complete(one.compile(program).run(call)) for one in (NumpyBackend(), backend("portable", "fast"))
    )
    np.testing.assert_equal(result, reference)
