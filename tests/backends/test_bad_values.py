"""Damaged weights and inputs show in the result or raise an error. They never pass for a plausible number."""

import itertools
from dataclasses import replace

import numpy as np
import pytest
from backends.harness import BAD_MASKS, BAD_TABLES, HALVES_AT, TYPES, floats_as, run_case, run_with_damaged_state
from backends.native import backend, every_build, outer_builds, rounding_of
from backends.op_cases import assert_close, case

from visum.backends.cpu import CpuBackend
from visum.backends.numpy import NumpyBackend
from visum.errors import BackendError
from visum.ops.backend import Call, complete

POISONS = (np.nan, np.inf, -np.inf, np.uint32(0xFFFFFFFF).view(np.float32))  # the last is NaN, and carries if rounded


def with_entry(original, step, name, place, value):
    """One step of a case, with one input entry changed."""
    inputs = original.steps[step].inputs
    changed = inputs[name].copy()
    changed[place] = value
    return replace(original, steps=[replace(original.steps[step], inputs=inputs | {name: changed})])


def assert_shows(native, damaged, clean):
    """Wherever NumPy's result is not finite, nor is this one. What is finite is as without the damage, or NumPy's."""
    with np.errstate(all="ignore"):
        reference = run_case(NumpyBackend(), damaged)
    result = run_case(native, damaged)
    finite = np.isfinite(result)
    assert np.count_nonzero(finite & ~np.isfinite(reference)) == 0
    changed = finite & (result != clean)
    np.testing.assert_allclose(result[changed], reference[changed], atol=0.02)
    return finite


@every_build
@pytest.mark.parametrize(
    "name",
    [
        *("linear-F16-heights", "linear-Q8_0-heights", "linear-Q2_K-heights", "linear-mixed-gated", "norm-layer-33"),
        *("linear-F32-gelu", "linear-Q5_1-gelu_tanh", "linear-F32-quick_gelu", "linear-F32-silu", "norm-rms-33"),
    ],
)
def test_a_bad_input_spoils_its_row_alone(name, isa, precision):
    native = backend(isa, precision)
    clean = run_case(native, replace(case(name), steps=case(name).steps[-1:]))
    for poison, column in zip(POISONS, (0, 17, -1, -1), strict=True):
        finite = assert_shows(native, with_entry(case(name), -1, "x", (2, column), poison), clean)
        assert not finite[2].all()
        assert np.delete(finite, 2, axis=0).all()


@every_build
@pytest.mark.parametrize("type_name", TYPES)
def test_a_bad_weight_spoils_its_output_alone(type_name, isa, precision):
    original = case(f"linear-{type_name}-heights")
    original = replace(original, steps=original.steps[2:3])
    (op,), native = original.program.ops, backend(isa, precision)
    clean = run_case(native, original)
    for poison in POISONS[1::2]:
        for offset in HALVES_AT.get(type_name, [0]):
            data = op.weights[0].stored().copy()
            entry = floats_as("F16" if type_name in HALVES_AT else type_name, [poison]).data
            data[33, offset : offset + len(entry)] = entry
            damaged = replace(op, weights=(replace(op.weights[0], data=data.reshape(-1)),))
            finite = assert_shows(native, replace(original, program=replace(original.program, ops=[damaged])), clean)
            assert (finite == (np.arange(37) != 33)).all()


@every_build
@pytest.mark.parametrize("part", range(3), ids=["query", "key", "value"])
@pytest.mark.parametrize("row", [0, 32])
def test_a_bad_head_spoils_its_segment_alone(row, part, isa, precision):
    original, native = case("attention-adjacent-6"), backend(isa, precision)  # segments of 33 and 4 rows
    clean = run_case(native, original)
    for poison in POISONS:
        finite = assert_shows(native, with_entry(original, 0, "qkv", (row, 18 * part + 7), poison), clean)
        assert not finite[:33].all()
        assert finite[33:].all()


@every_build
@pytest.mark.parametrize("column", [3, 64 + 3, 96 + 3], ids=["query", "key", "value"])
def test_a_bad_head_spoils_its_sequence_alone(column, isa, precision):
    original, native = case("cached-spans"), backend(isa, precision)  # the first sequence has 33 rows
    clean = run_case(native, replace(original, steps=original.steps[:1]))
    for poison in POISONS:
        finite = assert_shows(native, with_entry(original, 0, "qkv1", (0, column), poison), clean)
        assert not finite[:33].all()
        assert finite[33:].all()


@every_build
@pytest.mark.parametrize("column", [48 + 3, 64 + 3], ids=["key", "value"])
def test_a_bad_head_shows_when_the_keys_are_split(column, isa, precision):
    original = case("cached-long")
    for poison, row in zip(POISONS, (0, 127, 300, 602), strict=True):
        prompt = with_entry(original, 0, "qkv0", (row, column), poison).steps[0]
        result = run_case(backend(isa, precision), replace(original, steps=[prompt, original.steps[1]]))
        assert not np.isfinite(result[-1, :24]).all()
        assert np.isfinite(result[-1, 24:]).all()


@every_build
def test_a_bad_row_spoils_only_itself_among_experts(isa, precision):
    for poison in POISONS:
        result = run_case(backend(isa, precision), with_entry(case("experts-floats"), -1, "x", (2, 9), poison))
        assert np.isfinite(result).all(axis=1).tolist() == [row != 2 for row in range(40)]


@every_build
def test_positions_that_were_not_kept_are_never_read(isa, precision):
    original, native = case("cached-drafts"), backend(isa, precision)
    first, last = original.steps[0], original.steps[-1]  # the first step's last six rows are a draft
    damaged = with_entry(original, 0, "qkv0", slice(-6, None), np.nan).steps[0]
    clean, result = (run_case(native, replace(original, steps=[step, last]))[-2:] for step in (first, damaged))
    np.testing.assert_array_equal(result, clean)


@every_build
def test_values_past_float16_are_kept_in_the_cache(isa, precision):
    result = run_case(backend(isa, precision), with_entry(case("cached-head-8"), 0, "qkv0", (0, -2), -1e6))
    assert result[0, 7] == pytest.approx(-1e6, rel=1e-3)


@every_build
def test_a_nan_stays_one_through_clamps_and_activations(isa, precision):
    for name in ("arithmetic-clamp", "arithmetic-activations-3"):
        result = run_case(backend(isa, precision), with_entry(case(name), 0, "x", slice(None), np.nan))
        assert np.isnan(result).all()


@every_build
def test_a_bad_logit_spoils_the_total(isa, precision):
    for poison, column in itertools.product((np.nan, np.inf), (0, 5, 16)):
        result = run_case(backend(isa, precision), with_entry(case("argmax-17"), 0, "logits", (0, 1 + column), poison))
        assert not np.isfinite(result[0, 1])


@outer_builds
@pytest.mark.parametrize(
    ("name", "step", "indexes", "outside"),
    [
        ("embed-Q4_0", 1, "ids", (41, -4)),
        ("embed-F16", 0, "ids", (41, -1)),
        ("gather-unshuffle", 0, "indexes", (23, -1)),
    ],
)
def test_an_index_out_of_range_is_an_error(name, step, indexes, outside, isa, precision):
    native = backend(isa, precision)
    for index in (*outside, 2**31 - 1, -(2**31)):
        with pytest.raises(BackendError, match="index out of range"):
            run_case(native, with_entry(case(name), step, indexes, (-1, -1), index))
    assert_close(run_case(native, case(name)), name, rounding_of(isa, precision))


def with_mask(step, row):
    return replace(step, inputs=step.inputs | {"visible": np.int32([row])})


@outer_builds
def test_a_mask_out_of_range_is_an_error(isa, precision):
    original, native = case("cached-head-8"), backend(isa, precision)
    prompt, step = original.steps  # the step's one row is at position 33
    for row in BAD_MASKS:
        with pytest.raises(BackendError, match="index out of range"):
            run_case(native, replace(original, steps=[prompt, with_mask(step, row)]))
    for hidden in (34, 2**31 - 1, -(2**31)):  # it hides nothing, as -1 does
        result = run_case(native, replace(original, steps=[prompt, with_mask(step, (0, 34, hidden))]))
        assert_close(result, "cached-head-8", rounding_of(isa, precision))


@outer_builds
@pytest.mark.parametrize("damage", BAD_TABLES)
def test_a_page_table_out_of_range_is_an_error(damage, isa, precision):
    with pytest.raises(BackendError, match="index out of range"):
        run_with_damaged_state(backend(isa, precision), case("cached-long"), BAD_TABLES[damage])


@outer_builds
def test_segments_that_are_not_the_rows_are_an_error(isa, precision):
    original = case("attention-adjacent-6")  # 37 rows
    for lengths in ([33, 5], [33, 3], [38, -1], [-1, 38], [2**31 - 1, 2**31 - 1, 39], []):
        step = replace(original.steps[0], inputs=original.steps[0].inputs | {"segments": np.int32(lengths)[:, None]})
        with pytest.raises(BackendError, match="index out of range"):
            run_case(backend(isa, precision), replace(original, steps=[step]))


@pytest.mark.parametrize(
    "rows", [np.ones((2, 34), np.float32), np.ones((2, 33)), np.ones((33, 2), np.float32).T], ids=["wide", "f64", "F"]
)
def test_an_input_of_the_wrong_layout_is_refused(rows):
    executable = CpuBackend("fast", 1).compile(case("norm-rms-33").program)
    with pytest.raises(ValueError, match="input x"):
        complete(executable.run(Call({"x": rows})))
