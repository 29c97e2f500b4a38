"""Whole models on the torch back end, on a GPU if there is one and on PyTorch's CPU device if not."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

torch = pytest.importorskip("torch", reason="the torch back end needs the gpu extra")

import tiny  # noqa: E402
from backends.gpu import DEVICE  # noqa: E402

import visum  # noqa: E402
from visum.backends.torch import interpreter  # noqa: E402
from visum.errors import BackendError  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "error:capturing a CUDA graph failed")


def load(*files, precision="exact", **settings):
    return visum.load(*files, backend="torch", device=DEVICE, precision=precision, threads=1, **settings)


def ask(model, case, **options):
    return model.ask(case.prompt, max_tokens=len(case.output_ids), **options)


def assert_same(answer, reference):
    assert answer.output_ids == reference.output_ids
    np.testing.assert_allclose(answer.logprobs, reference.logprobs, atol=2e-4)


@pytest.mark.parametrize("name", tiny.NAMES)
def test_exact_gives_the_references_answers(name):
    model = load(tiny.checkpoint(name))
    assert (model.backend["encode"], model.backend["decode"]) == (f"torch/{DEVICE}",) * 2
    for case in tiny.cases(name)[:3]:
        assert_same(ask(model, case, decode="slow"), case)


@pytest.mark.parametrize("name", tiny.NAMES)
def test_fast_stays_near_the_reference(name):
    model, shifts = load(tiny.checkpoint(name), precision="fast"), []
    for case in tiny.cases(name)[:2]:
        answer = ask(model, case, decode="slow")
        for step, (token, expected) in enumerate(zip(answer.output_ids, case.output_ids, strict=False)):
            shifts.append(abs(answer.logprobs[step] - case.logprobs[step]))
            if token != expected:
                break
    assert 1e-5 < np.mean(shifts) < 0.05


@pytest.mark.parametrize("mode", ["fast", "hybrid", "verified"])
def test_window_modes_match_the_oracle_side_by_side(mode):
    folder, cases = tiny.checkpoint("locate-anything"), tiny.cases("locate-anything")[:2]
    model, oracle = load(folder), visum.load(folder, backend="numpy")
    streams = [model.stream(case.prompt, max_tokens=14, decode=mode) for case in cases]
    for stream, case in zip(streams, cases, strict=True):
        answer, expected = stream.result(), oracle.ask(case.prompt, max_tokens=14, decode=mode)
        assert_same(answer, expected)
        assert mode == "verified" or answer.forward_passes == expected.forward_passes  # drafts shrink in company


def test_a_quantised_gguf_pair_matches_the_oracle():
    files, case = tiny.gguf_pair("llava-1.5", "q8_0"), tiny.cases("llava-1.5")[0]
    assert_same(ask(load(*files), case), ask(visum.load(*files, backend="numpy"), case))


@pytest.mark.parametrize("name", ["smolvlm", "lfm2-vl"])
def test_a_chat_matches_the_oracle(name):
    chats = load(tiny.checkpoint(name)).chat(), visum.load(tiny.checkpoint(name), backend="numpy").chat()
    for turn in (["Look.", tiny.picture(60, 40)], "And then?", [tiny.picture(30, 50, 1), "This one?"]):
        answer, expected = (chat.ask(turn, max_tokens=6) for chat in chats)
        assert_same(answer, expected)
        assert answer.cached_tokens == expected.cached_tokens
    assert answer.cached_tokens > 0


@pytest.mark.parametrize("name", ["smolvlm", "lfm2-vl"])
def test_threads_share_steps_and_caches(name):
    model, cases = load(tiny.checkpoint(name), parallel=3), tiny.cases(name)[:5]
    with ThreadPoolExecutor(5) as threads:
        for _ in range(2):
            answers = list(threads.map(lambda case: ask(model, case), cases))
            for answer, case in zip(answers, cases, strict=True):
                assert_same(answer, case)
    assert sum(answer.cached_tokens for answer in answers) > 0


@pytest.mark.parametrize("wrong", [False, True])
def test_a_stage_that_the_device_lacks_runs_on_the_cpu_and_says_so(monkeypatch, wrong):
    def lacking(op, table, grid):
        calls.append(grid)
        if not wrong:
            raise NotImplementedError("not currently implemented for the MPS device")
        return interpreter.resize(op, table, grid) + 0.01 * (len(calls) == 1)

    calls = []
    monkeypatch.setattr("visum.backends.torch.resize", lacking)
    case = tiny.cases("lfm2-vl")[0]
    answer = ask(load(tiny.checkpoint("lfm2-vl")), case)
    assert_same(answer, case)
    stages = {stage: name.partition("/")[0] for stage, name in answer.backend.items()}
    assert stages == {"positions": "cpu", "encode": "torch", "decode": "torch"}


SHORTAGES = [
    torch.OutOfMemoryError("Tried to allocate 2.00 GiB."),
    RuntimeError("MPS backend out of memory (MPS allocated: 8.00 GB)."),
    RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`"),
]


def raising(fault):
    def fail(*arguments, **options):
        raise fault

    return fail


@pytest.mark.parametrize("fault", SHORTAGES, ids=["allocator", "mps", "cublas"])
def test_running_out_of_memory_at_load_names_the_remedy(monkeypatch, fault):
    folder = tiny.checkpoint("smolvlm")
    monkeypatch.setattr(torch, "empty", raising(fault))
    with pytest.raises(BackendError, match=r"out of memory while loading the model\. Use a smaller model.* cpu\."):
        load(folder)


@pytest.mark.parametrize(
    "place", ["interpreter.Interpreter._attention", "pages.PagePool.take", "graphs.StaticSteps.run"]
)
def test_the_model_serves_on_after_running_out_of_memory(monkeypatch, place):
    model, case = load(tiny.checkpoint("lfm2-vl")), tiny.cases("lfm2-vl")[0]
    with monkeypatch.context() as patch:
        patch.setattr(f"visum.backends.torch.{place}", raising(SHORTAGES[0]))
        with pytest.raises(BackendError, match=r"out of memory while answering\. .*--image-max-tokens"):
            ask(model, case)
    assert_same(ask(model, case), case)


def test_a_driver_fault_is_explained_and_other_faults_are_not_hidden(monkeypatch):
    model = load(tiny.checkpoint("smolvlm"))
    monkeypatch.setattr(interpreter.Interpreter, "_linear", raising(torch.AcceleratorError("no kernel image\nadvice")))
    with pytest.raises(BackendError, match=r"failed: no kernel image\. Check that this PyTorch build"):
        model.ask("Hello")
    monkeypatch.setattr(interpreter.Interpreter, "_linear", raising(RuntimeError("shapes differ")))
    with pytest.raises(RuntimeError, match="shapes differ"):
        model.ask("Hello")
