"""A result's bits depend neither on the threads, nor on the rows beside it, nor on where the run was paused."""

import itertools
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest
from backends.native import backend, every_build
from backends.op_cases import CASES, Step, case, run_case

from visum.backends.cpu import executable
from visum.ops.backend import complete

# Those that split into several tasks, or split in another way for more threads.
SHARED_OUT = [
    *("linear-many-rows", "linear-many-rows-quantised", "linear-mixed-wide", "linear-mixed-gated-wide"),
    *("linear-F16-wide", "norm-layer-1153", "attention-views", "attention-many-heads", "cached-long", "cached-forks"),
    *("cached-windows", "conv-601-wide-3-taps", "embed-Q6_K", "gather-unshuffle", "interpolate-bicubic", "rank-20011"),
    *("decoder-F16", "decoder-Q8_0"),
]


def assert_same_bits(result, expected):
    np.testing.assert_array_equal(result.view(np.uint32), expected.view(np.uint32), strict=True)


@every_build
@pytest.mark.parametrize("name", SHARED_OUT)
def test_thread_counts(name, isa, precision):
    alone = run_case(backend(isa, precision, 1), case(name))
    for threads in (2, 5):
        assert_same_bits(run_case(backend(isa, precision, threads), case(name)), alone)


@every_build
@pytest.mark.parametrize("name", SHARED_OUT)
def test_pausing_after_every_task(name, isa, precision, monkeypatch):
    expected = run_case(backend(isa, precision, 1), case(name))
    monkeypatch.setattr(executable, "SLICE_SECONDS", 0)
    pauses = []

    def with_other_work_between(start):
        work, shares = start(), []
        while True:
            try:
                shares.append(next(work))
            except StopIteration as finished:
                assert all(0 <= share < 1 for share in shares)
                pauses.extend(shares)
                return finished.value
            if len(shares) % 4 == 1:  # it overwrites the threads' scratch memory
                run_case(backend(isa, precision, 1), case("attention-view-5"))

    assert_same_bits(run_case(backend(isa, precision, 1), case(name), with_other_work_between), expected)
    assert pauses
    assert_same_bits(run_case(backend(isa, precision, 3), case(name)), expected)


@every_build
@pytest.mark.parametrize("name", ["decoder-F16", "decoder-Q8_0", "conv-marks", "cached-windows", "attention-views"])
def test_abandoned_runs_leave_no_trace(name, isa, precision, monkeypatch):
    monkeypatch.setattr(executable, "SLICE_SECONDS", 0)
    pauses = []  # of each step; with one thread they are the same in every run

    def count_pauses(start):
        work = start()
        pauses.append(0)
        while True:
            try:
                next(work)
            except StopIteration as finished:
                return finished.value
            pauses[-1] += 1

    def after_false_starts(start):
        count = pauses.pop(0)
        for stop in (count, count // 2, 1):
            assert len(list(itertools.islice(start(), stop))) == stop
        return complete(start())

    expected = run_case(backend(isa, precision, 1), case(name), count_pauses)
    assert_same_bits(run_case(backend(isa, precision, 1), case(name), after_false_starts), expected)


def regrouped(step, sizes, describe):
    """The step's rows as several calls. `describe` gives the views or spans of a call with that many rows."""
    bounds = itertools.pairwise(itertools.accumulate(sizes, initial=0))
    for index, (start, end) in enumerate(bounds):
        inputs = {name: rows[start:end] for name, rows in step.inputs.items()}
        if "indexes" in inputs:
            inputs["indexes"] = inputs["indexes"] - np.int32(start)
        yield Step(inputs, **describe(index, end - start))


@every_build
@pytest.mark.parametrize("name", [name for name in CASES if name.endswith("-heights")] + ["linear-mixed-gated"])
def test_a_row_alone_or_in_company(name, isa, precision):
    step = case(name).steps[-1]
    steps = [step, *regrouped(step, [1] * 13, lambda *_: {}), *regrouped(step, [2, 3, 8], lambda *_: {})]
    together, alone, grouped = np.split(run_case(backend(isa, precision), replace(case(name), steps=steps)), 3)
    assert_same_bits(alone, together)
    assert_same_bits(grouped, together)


@every_build
def test_a_view_alone_or_in_company(isa, precision):
    views = case("attention-views")
    step = views.steps[0]
    apart = list(regrouped(step, step.views, lambda _, rows: {"views": [rows]}))
    assert_same_bits(*(run_case(backend(isa, precision), replace(views, steps=steps)) for steps in (apart, [step])))


@every_build
@pytest.mark.parametrize("name", ["cached-spans", "conv-spans"])
def test_a_sequence_alone_or_in_company_and_in_any_chunks(name, isa, precision):
    step = case(name).steps[0]  # 33 rows of a, 1 of b, 7 of c
    chunks = regrouped(step, [1, 29, 1, 2, 1, 3, 4], lambda index, rows: {"spans": [("aaaabcc"[index], rows)]})
    results = (run_case(backend(isa, precision), replace(case(name), steps=steps)) for steps in (list(chunks), [step]))
    assert_same_bits(*results)


@every_build
def test_python_threads_can_share_a_back_end(isa, precision):
    names = ["decoder-F16", "linear-mixed", "attention-head-72", "cached-spans"]
    cases = list(map(case, names))
    expected = [run_case(backend(isa, precision), each) for each in cases]
    with ThreadPoolExecutor(4) as threads:
        for index, result in enumerate(threads.map(lambda each: run_case(backend(isa, precision), each), cases * 2)):
            assert_same_bits(result, expected[index % 4])
