"""The decoder step: fixed buffers, captured graphs, the page pool, pauses and the host program's settings."""

import threading
import weakref
from dataclasses import replace
from typing import ClassVar

import numpy as np
import pytest

torch = pytest.importorskip("torch", reason="the torch back end needs the gpu extra")

from backends import harness, op_cases  # noqa: E402
from backends.gpu import DEVICE  # noqa: E402
from torch.utils._python_dispatch import TorchDispatchMode  # noqa: E402
from torch.utils._pytree import tree_leaves  # noqa: E402

from visum.backends.numpy import NumpyBackend  # noqa: E402
from visum.backends.torch import TorchBackend, attention, graphs, interpreter  # noqa: E402
from visum.backends.torch.pages import PAGE, PagePool  # noqa: E402
from visum.errors import BackendError  # noqa: E402
from visum.ops.backend import complete  # noqa: E402

PROGRAM = op_cases.case("decoder-F16").program  # full and sliding attention, a convolution and a head


class RecordedGraph(TorchDispatchMode):
    """Stands in for a CUDA graph: a replay repeats the kernels on the same memory, with no Python in between."""

    made: ClassVar[list] = []

    def __init__(self):
        super().__init__()
        self.kernels, self.replays = [], 0
        self.made.append(self)

    def __torch_dispatch__(self, kernel, types, args=(), kwargs=None):
        if kernel.overloadpacket.__name__ in ("item", "_local_scalar_dense", "is_nonzero", "nonzero", "lift_fresh"):
            pytest.fail(f"{kernel} needs the host, so it cannot be captured")
        self.kernels.append((kernel, args, kwargs or {}, kernel(*args, **kwargs or {})))
        return self.kernels[-1][-1]

    def capture_begin(self, pool, capture_error_mode):
        self.__enter__()

    def capture_end(self):
        self.__exit__(None, None, None)

    def pool(self):
        return 0, 1

    def replay(self):
        self.replays += 1
        for kernel, args, kwargs, recorded in self.kernels:
            for old, new in zip(tree_leaves(recorded), tree_leaves(kernel(*args, **kwargs)), strict=True):
                if old.data_ptr() != new.data_ptr():
                    old.copy_(new)


class Twins:
    """The same sequences on the torch back end and on the oracle."""

    def __init__(self, device=DEVICE, *, captures=None, **sizes):
        self.backend = TorchBackend("exact", 1, device)
        self.device = self.backend.device
        self.device.sizes = replace(self.device.sizes, **{"cache_bytes": 1 << 20} | sizes)
        if captures is not None:
            self.device.captures = captures
        self.executable, self._oracle = self.backend.compile(PROGRAM), NumpyBackend().compile(PROGRAM)
        self.states, self.oracle_states = {}, {}
        self._rng = np.random.default_rng(0)

    def step(self, *spans, finish=lambda start: complete(start()), scale=1):
        """Each span is a tuple of Rows' fields. Every row's result is compared."""
        rows = sum(span[1] for span in spans)
        inputs = {
            "x": np.float32(scale) * harness.normal(self._rng, rows, 64),
            "rotation": harness.random_rotation(self._rng, rows, 16),
            "wanted": np.arange(rows, dtype=np.int32)[:, None],
        }
        step = harness.Step(inputs, spans)
        result = harness.run_step(PROGRAM, self.executable, self.states, step, finish)["out"]
        expected = harness.run_step(PROGRAM, self._oracle, self.oracle_states, step)["out"]
        np.testing.assert_allclose(result, expected, atol=2e-5)
        return result

    def serve(self):
        """Sequences of many lengths join and leave, and cross page and bucket boundaries."""
        for name, length in zip("abcde", (250, 60, 1, 63, 125), strict=True):
            self.step((name, length))
        for _ in range(2):
            for names in ("a", "cb", "eda", "abcde", "d"):
                self.step(*((name, 1) for name in names))
            self.step(("a", 7, 6, True))
            self.step(("b", 12, 6, True), ("c", 1), ("e", 16, 6, True))
            self.step(("e", 2), ("d", 9, 6, True), ("a", 3))


@pytest.fixture
def recorded(monkeypatch):
    monkeypatch.setattr(RecordedGraph, "made", [])
    monkeypatch.setattr(torch.cuda, "CUDAGraph", RecordedGraph)
    return RecordedGraph.made


@pytest.mark.skipif(DEVICE == "cpu", reason="the next test does this and more")
def test_fixed_buffers_serve_any_positions_and_batch_sizes():
    Twins(captures=False).serve()


def test_a_replay_depends_on_nothing_but_its_buffers(recorded):
    Twins("cpu", captures=True).serve()
    assert sum(graph.replays for graph in recorded) == 1 + 2 * 8
    assert len(recorded) < 12


@pytest.mark.parametrize("name", ["experts-many", "delta-forks", "cached-sliding"])
def test_every_kind_of_layer_can_be_captured(recorded, name):
    backend = TorchBackend("exact", 1, "cpu")
    backend.device.captures = True
    op_cases.assert_close(harness.run_case(backend, op_cases.case(name)), name, harness.FLOAT32)
    assert sum(graph.replays for graph in recorded) > 2


def test_padding_carries_no_nan_into_another_delta_state():
    case = op_cases.case("delta-spans")
    spans = [("a", 3), ("b", 1)]  # b's padding repeats a's first row
    first, second = (harness.Step({n: x[:4].copy() for n, x in case.steps[0].inputs.items()}, spans) for _ in range(2))
    first.inputs["x0"][0] = np.nan
    result = harness.run_case(TorchBackend("exact", 1, DEVICE), replace(case, steps=[first, second]))
    assert np.isfinite(result).all(axis=1).tolist() == [False, False, False, True] * 2


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
@pytest.mark.filterwarnings("error:capturing a CUDA graph failed")
def test_cuda_graphs_replay_with_no_hidden_synchronisation():
    twins = Twins()
    twins.serve()
    assert twins.device.captures

    def strictly(start):
        wait = twins.device.wait
        twins.device.wait = lambda: (torch.cuda.set_sync_debug_mode("default"), wait())
        torch.cuda.set_sync_debug_mode("error")
        try:
            return complete(start())
        finally:
            torch.cuda.set_sync_debug_mode("default")

    twins.step(("d", 1), finish=strictly)


def test_graphs_end_when_the_pool_moves(recorded):
    twins = Twins("cpu", captures=True, cache_bytes=0)
    twins.step(("a", 1))
    twins.step(("a", 1))
    twins.step(("b", 5 * PAGE))
    twins.step(("a", 1))
    twins.step(("a", 20))
    assert [graph.replays for graph in recorded] == [2, 1]


def test_the_least_recently_used_shape_goes(recorded, monkeypatch):
    monkeypatch.setattr(graphs, "_MOST_SHAPES", 2)
    twins = Twins("cpu", captures=True)
    for rows in (1, 2, 1, 4, 1, 2):
        twins.step(("a", rows))
    assert [graph.replays for graph in recorded] == [3, 1, 1, 1]


@pytest.mark.parametrize("method", ["capture_begin", "capture_end"])
def test_a_failed_capture_warns_once_and_decoding_goes_on(recorded, monkeypatch, method):
    def fail(graph, **options):
        if method == "capture_end":
            graph.__exit__(None, None, None)
        raise RuntimeError("operation not permitted when stream is capturing\nmore advice")

    monkeypatch.setattr(RecordedGraph, method, fail)
    with pytest.warns(RuntimeWarning, match=r"graph failed \(operation not permitted .* capturing\)") as warned:
        twins = Twins("cpu", captures=True)
        for rows in (1, 2, 1):
            twins.step(("a", rows))
    assert (len(warned), len(recorded), recorded[0].replays) == (1, 1, 0)


def test_a_decode_step_waits_for_the_device_once():
    twins, waits = Twins(), []
    twins.step(("a", 7, 6, True), ("b", 1))
    wait = twins.device.wait
    twins.device.wait = lambda: (waits.append(1), wait())
    twins.step(("a", 7, 6, True), ("b", 1))
    assert len(waits) == 1


def test_results_outlive_the_next_step(recorded):
    twins = Twins("cpu", captures=True)
    first = twins.step(("a", 1))
    kept = first.copy()
    twins.step(("a", 1))
    np.testing.assert_array_equal(first, kept)


@pytest.mark.parametrize(("rows", "batches"), [(3, 1), (40, 2)])
def test_a_step_dropped_at_any_pause_changes_nothing(rows, batches):
    def after_dropping_it_everywhere(start):
        for pauses in range(1, 12 + 2 * batches):  # one after each of 11 products and each batch's two attentions
            work = start()
            shares = [next(work) for _ in range(pauses)]
        assert shares == sorted(shares)
        assert shares[-1] > 0.9
        return complete(start())

    twins = Twins(captures=False, slice_work=1)
    for _ in range(2):
        twins.step(("a", rows), ("b", 1), finish=after_dropping_it_everywhere)


def test_work_resumes_on_other_threads_while_the_pool_moves():
    twins = Twins(captures=False, slice_work=1, cache_bytes=0)
    others = []

    def across_threads(start):
        work, results = start(), []

        def advance():
            try:
                next(work)
            except StopIteration as finished:
                results.append(finished.value)

        for _ in range(30):
            thread = threading.Thread(target=advance)
            thread.start()
            thread.join()
            if results:
                break
            others.append(twins.executable.new_state())
            others[-1].reserve(PAGE * twins.executable.allocator.pools[0].capacity // 3)
        return results[0]

    twins.step(("a", 20), ("b", 1), ("c", 30), finish=across_threads)
    assert twins.executable.allocator.moves > 3
    twins.step(("a", 1), ("b", 1), ("c", 1))


def test_the_hosts_settings_neither_apply_nor_change(monkeypatch):
    products = torch.backends.cuda.matmul if DEVICE.startswith("cuda") else torch.backends.mkldnn.matmul
    kind, seen, linear = torch.device(DEVICE).type, set(), interpreter.functional.linear

    def settings():
        modes = torch.is_grad_enabled(), torch.is_inference_mode_enabled(), torch.is_autocast_enabled(kind)
        return *modes, products.fp32_precision, torch.get_num_threads(), torch.backends.cuda.cudnn_sdp_enabled()

    def checking_each_pause(start):
        work = start()
        try:
            while True:
                next(work)
                assert settings() == before
        except StopIteration as finished:
            return finished.value

    def watched(*operands):
        seen.add(products.fp32_precision)
        return linear(*operands)

    monkeypatch.setattr(interpreter.functional, "linear", watched)
    threads = torch.get_num_threads()
    torch.set_num_threads(2)
    torch.set_default_dtype(torch.float64)
    try:
        with torch.backends.flags(fp32_precision="tf32"), torch.autocast(kind, torch.bfloat16):
            before = settings()
            Twins(slice_work=1).step(("a", 20), finish=checking_each_pause)
            assert settings() == before
    finally:
        torch.set_default_dtype(torch.float32)
        torch.set_num_threads(threads)
    assert seen == {"ieee"}
    assert products.fp32_precision == "none"  # it still follows the wider setting


def test_pages_return_and_the_pool_shrinks():
    twins = Twins(cache_bytes=0)
    pool = twins.executable.allocator.pools[0]
    twins.step(("a", 70))
    page, recurrent = PAGE * 2 * 2 * 16 * 4, 2 * 64 * 4
    assert twins.states["a"].nbytes == 2 * 2 * page + 2 * recurrent  # the blank state and the present one
    for _ in range(50):
        twins.states["a"].fork(70).reserve(1)
    assert pool.capacity < 10
    twins.executable.new_state().reserve(100 * PAGE)
    assert pool.capacity > 100
    twins.step(("a", 70))
    assert pool.capacity < 10


@pytest.mark.filterwarnings("ignore:invalid value")
def test_one_sequences_nans_reach_no_other():
    twins = Twins()
    twins.step(("broken", PAGE), scale=np.nan)
    twins.step(("a", 1), ("b", 2), ("c", 1))
    del twins.states["broken"]
    twins.step(("heir", 1))
    for states in (twins.states, twins.oracle_states):
        states["fork"] = states["a"].fork(1)
    twins.step(("a", 5), scale=np.nan)  # into the page that the fork is yet to copy
    assert np.isfinite(twins.step(("fork", 1), ("b", 1))).all()


def test_a_sliding_layer_gathers_only_the_pages_that_it_sees(monkeypatch):
    twins, keys, real = Twins(captures=False), [], attention.attend
    twins.step(("a", 12 * PAGE + 5))
    monkeypatch.setattr(attention, "attend", lambda *operands: keys.append(operands[2].shape[2]) or real(*operands))
    twins.step(("a", 20))
    twins.step(("a", 1))
    assert keys == [13 * PAGE, 2 * PAGE, 16 * PAGE, 4 * PAGE]  # a short step is padded


def test_the_pool_takes_only_what_it_needs_when_memory_is_short(monkeypatch):
    allocate = PagePool._allocate

    def limited(pool, pages):
        if pages > 10:
            raise torch.OutOfMemoryError("CUDA out of memory.")
        return allocate(pool, pages)

    monkeypatch.setattr(PagePool, "_allocate", limited)
    twins = Twins(cache_bytes=0)
    twins.step(("a", 8 * PAGE))
    with pytest.raises(BackendError, match="ran out of memory while answering"):
        twins.executable.new_state().reserve(2 * PAGE)
    twins.step(("a", 1))


def test_a_failed_step_frees_its_tensors_and_can_run_again(monkeypatch):
    twins, tensors = Twins(), []

    def exhaust(self, op):
        tensors.extend(map(weakref.ref, self._values.values()))
        raise torch.OutOfMemoryError("CUDA out of memory.")

    def after_failing(start):
        with monkeypatch.context() as patch:
            patch.setattr(interpreter.Interpreter, "_causal_conv", exhaust)
            with pytest.raises(BackendError) as held:
                complete(start())
        assert held.value.__traceback__
        assert tensors
        assert [tensor() for tensor in tensors] == [None] * len(tensors)
        return complete(start())

    twins.step(("a", 20), finish=after_failing)


def test_a_dropped_executable_frees_the_device_at_once():
    twins = Twins()
    twins.step(("a", 1))
    cache = weakref.ref(next(iter(twins.executable.allocator.pools[0].data.values())))
    del twins
    assert cache() is None
