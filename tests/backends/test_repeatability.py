"""A result's bits depend neither on the threads, nor on the rows beside it, nor on where the run was paused."""

import itertools
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest
from backends.harness import Step, run_case
from backends.native import backend, every_build, every_instruction_set, outer_builds
from backends.op_cases import CASES, case

from visum.backends.cpu import executable
from visum.ops.backend import complete

# Those that split into several tasks, or split in another way for more threads.
SHARED_OUT = [
    *("linear-many-rows", "linear-many-rows-quantised", "linear-mixed-wide", "linear-mixed-gated-wide"),
    *("linear-F16-wide", "norm-layer-1153", "attention-segments", "attention-many-heads", "attention-many-segments"),
    *(
        "cached-long",
        "cached-long-drafts",
        "cached-sliding",
        "cached-mixed-slots",
        "cached-drafts",
        "conv-601-wide-3-taps",
        "embed-Q6_K",
    ),
    *("experts-many", "heads-Q8_0", "route-softmax-adjusted", "delta-long"),
    *("gather-unshuffle", "interpolate-bicubic", "argmax-20011", "arithmetic-many-rows", "decoder-F16", "decoder-Q8_0"),
]


def assert_same_bits(result, expected):
    np.testing.assert_array_equal(result.view(np.uint32), expected.view(np.uint32), strict=True)


@outer_builds
@pytest.mark.parametrize("name", SHARED_OUT)
def test_thread_counts(name, isa, precision):
    alone = run_case(backend(isa, precision, 1), case(name))
    for threads in (3, 32):
        assert_same_bits(run_case(backend(isa, precision, threads), case(name)), alone)


@outer_builds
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
                run_case(backend(isa, precision, 1), case("attention-head-7"))

    assert_same_bits(run_case(backend(isa, precision, 1), case(name), with_other_work_between), expected)
    assert pauses
    assert_same_bits(run_case(backend(isa, precision, 2), case(name)), expected)


@outer_builds
@pytest.mark.parametrize(
    "name",
    ["decoder-F16", "decoder-Q8_0", "conv-forks", "delta-spans", "experts-many", "cached-drafts", "attention-segments"],
)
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


def regrouped(step, sizes, sequences=None):
    """The step's rows as several calls, each of which is one segment, or a span of the next of `sequences`."""
    bounds = itertools.pairwise(itertools.accumulate(sizes, initial=0))
    for index, (start, end) in enumerate(bounds):
        inputs = {name: rows[start:end] for name, rows in step.inputs.items()}
        if "segments" in inputs:
            inputs["segments"] = np.int32([[end - start]])
        yield Step(inputs, [(sequences[index], end - start)] if sequences else ())


@every_build
@pytest.mark.parametrize("name", [name for name in CASES if name.endswith("-heights")] + ["linear-mixed-gated"])
def test_a_row_alone_or_in_company(name, isa, precision):
    step = case(name).steps[-1]
    steps = [step, *regrouped(step, [1] * 13), *regrouped(step, [2, 3, 8])]
    together, alone, grouped = np.split(run_case(backend(isa, precision), replace(case(name), steps=steps)), 3)
    assert_same_bits(alone, together)
    assert_same_bits(grouped, together)


@every_build
@pytest.mark.parametrize("name", ["experts-floats", "experts-mixed"])
def test_a_rows_experts_alone_or_in_company(name, isa, precision):
    step = case(name).steps[-1]
    chunks = list(regrouped(step, [1, 2, 30, 7], "aaaa"))
    assert_same_bits(*(run_case(backend(isa, precision), replace(case(name), steps=s)) for s in (chunks, [step])))


@every_build
def test_a_segment_alone_or_in_company(isa, precision):
    original = case("attention-segments")
    step = original.steps[0]
    apart = list(regrouped(step, step.inputs["segments"][:, 0]))
    assert_same_bits(*(run_case(backend(isa, precision), replace(original, steps=steps)) for steps in (apart, [step])))


@every_build
@pytest.mark.parametrize(
    ("name", "sizes", "sequences"),
    [
        ("cached-spans", [1, 29, 1, 2, 1, 3, 4], "aaaabcc"),  # of 33, 1 and 7 rows
        ("conv-spans", [1, 29, 1, 2, 1, 3, 4], "aaaabcc"),
        ("delta-spans", [1, 29, 1, 2, 1, 3, 4], "aaaabcc"),
        ("cached-sliding", [31, 1, 1, 36, 1, 28, 1, 1], "a" * 8),
        ("cached-long", [255, 1, 1, 250, 7, 1, 87, 1], "a" * 8),
    ],
    ids=["cached-spans", "conv-spans", "delta-spans", "cached-sliding", "cached-long"],
)
def test_a_sequence_alone_or_in_company_and_in_any_chunks(name, sizes, sequences, isa, precision):
    step = case(name).steps[0]
    chunks = list(regrouped(step, sizes, sequences))
    results = (run_case(backend(isa, precision), replace(case(name), steps=steps)) for steps in (chunks, [step]))
    assert_same_bits(*results)


@every_instruction_set
def test_an_8_bit_cache_in_any_chunks_and_on_any_threads(isa):
    step = case("cached-long").steps[0]
    whole = run_case(backend(isa, "fast", 1, True), replace(case("cached-long"), steps=[step]))
    chunks = list(regrouped(step, [255, 1, 1, 250, 7, 1, 87, 1], "a" * 8))
    assert_same_bits(run_case(backend(isa, "fast", 2, True), replace(case("cached-long"), steps=chunks)), whole)


@outer_builds
def test_python_threads_can_share_a_back_end(isa, precision):
    names = ["decoder-F16", "linear-mixed", "attention-head-72", "cached-spans"]
    cases = list(map(case, names))
    expected = [run_case(backend(isa, precision), each) for each in cases]
    with ThreadPoolExecutor(4) as threads:
        for index, result in enumerate(threads.map(lambda each: run_case(backend(isa, precision), each), cases * 2)):
            assert_same_bits(result, expected[index % 4])
