"""Every op of the torch back end against the oracle, on a GPU if there is one and on PyTorch's CPU device if not."""

from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest

torch = pytest.importorskip("torch", reason="the torch back end needs the gpu extra")

from backends import harness, op_cases  # noqa: E402
from backends.gpu import DEVICE  # noqa: E402

from visum.backends.torch import TorchBackend, attention, batches  # noqa: E402
from visum.errors import BackendError  # noqa: E402
from visum.ops import program as ops  # noqa: E402
from visum.ops.backend import Call, complete  # noqa: E402

BFLOAT16 = harness.Rounding(floats=2**-8, cache=2**-8, quantised_weights=2**-8)
# NumPy expands every quantised type, so two of them stand for all.
_OTHER_TYPES = harness.TYPES.keys() - {"F32", "F16", "BF16", "Q8_0", "Q5_1"}
CASES = [name for name in op_cases.CASES if name.split("-")[1] not in _OTHER_TYPES]


def backend_for(name, precision, **sizes):
    backend = TorchBackend(precision, 1, DEVICE)
    backend.device.sizes = replace(backend.device.sizes, **{"cache_bytes": 0} | sizes)
    if lack := next(filter(None, map(backend.declines, op_cases.case(name).program.ops)), None):
        assert DEVICE != "cpu"
        pytest.skip(f"{DEVICE} lacks {lack}")
    return backend


@pytest.mark.parametrize("name", [name for name in CASES if not op_cases.is_float32(name)])
def test_exact_is_float32(name):
    op_cases.assert_close(harness.run_case(backend_for(name, "exact"), op_cases.case(name)), name, harness.FLOAT32)


@pytest.mark.parametrize("name", CASES)
def test_fast_is_within_bfloat16_rounding(name):
    result = harness.run_case(backend_for(name, "fast"), op_cases.case(name))
    if name.startswith("embed-"):
        np.testing.assert_allclose(result, op_cases.expected(name), rtol=2**-8)
    else:
        op_cases.assert_close(result, name, BFLOAT16)


def test_fast_logits_are_not_rounded_to_bfloat16():
    program = ops.Program()
    head = harness.floats_as("BF16", [[16, 1], [16, 2]])
    program.outputs["out"] = program.add(
        ops.Linear(ops.Value("rows", 2), program.input("x", "rows", 2), (head,), (None,))
    )
    work = TorchBackend("fast", 1, DEVICE).compile(program).run(Call({"x": np.float32([[1, 2**-10]])}))
    assert complete(work)["out"].tolist() == [[16 + 2**-10, 16 + 2**-9]]


@pytest.mark.parametrize("name", ["attention-segments", "cached-long", "cached-drafts", "cached-spans"])
def test_scores_are_bounded_without_a_fused_kernel(name, monkeypatch):
    held, real = [], attention.scaled_dot_product_attention

    def counted(queries, keys, *others, **options):
        held.append(queries.shape[:3].numel() * keys.shape[2])
        return real(queries, keys, *others, **options)

    monkeypatch.setattr(attention, "scaled_dot_product_attention", counted)
    monkeypatch.setattr(attention, "can_use_efficient_attention", lambda parameters: False)
    result = harness.run_case(backend_for(name, "exact", scores=8192), op_cases.case(name))
    op_cases.assert_close(result, name, harness.FLOAT32)
    assert max(held) <= 8192


@pytest.mark.parametrize("precision", ["exact", "fast"])
@pytest.mark.parametrize("name", ["attention-adjacent-72", "cached-head-72", "cached-drafts", "cached-long"])
def test_a_fused_kernel_takes_every_kind_of_attention(name, precision, monkeypatch):
    if DEVICE == "mps":
        pytest.skip("MPS has no switch for its attention kernels")
    kernels = torch.nn.attention.SDPBackend
    fused = [kernels.FLASH_ATTENTION, kernels.EFFICIENT_ATTENTION]
    monkeypatch.setattr("visum.backends.torch.device._ATTENTION_KERNELS", fused)  # PyTorch raises if neither fits
    op_cases.assert_close(harness.run_case(backend_for(name, precision), op_cases.case(name)), name, BFLOAT16)


def test_spans_too_long_to_share_a_batch_run_apart(monkeypatch):
    monkeypatch.setattr(batches, "_GATHERED_BYTES", 0)
    for name in ("cached-spans", "cached-sliding", "decoder-F16"):
        result = harness.run_case(backend_for(name, "exact"), op_cases.case(name))
        op_cases.assert_close(result, name, harness.FLOAT32)


def test_soft_capped_logits_are_not_rounded_to_bfloat16():
    record, head = harness.Recorder(None), harness.floats_as("BF16", [[16, 1], [16, 2]])
    logits = record.Linear(record.input("x", "rows", 2), (head,), (None,))
    program = record.output(record.Scale(record.Activate(record.Scale(logits, 1 / 32), "tanh"), 32))
    work = TorchBackend("fast", 1, DEVICE).compile(program).run(Call({"x": np.float32([[1, 2**-6]])}))
    np.testing.assert_allclose(
        complete(work)["out"], 32 * np.tanh(np.array([[16 + 2**-6, 16 + 2**-5]]) / 32), rtol=1e-6
    )


def test_the_speed_estimate_counts_two_operations_for_a_product(monkeypatch):
    ticks = iter(range(100))
    monkeypatch.setattr("visum.backends.torch.time", SimpleNamespace(perf_counter=lambda: next(ticks) / 1000))
    assert TorchBackend("exact", 1, "cpu").operations_per_second() == pytest.approx(2 * 256**3 * 1000)


def test_masks_and_page_tables_out_of_range_are_errors():
    backend, case = backend_for("cached-head-8", "exact"), op_cases.case("cached-head-8")
    for row in harness.BAD_MASKS:
        step = replace(case.steps[1], inputs=case.steps[1].inputs | {"visible": np.int32([row])})
        with pytest.raises(BackendError, match="out of range"):
            harness.run_case(backend, replace(case, steps=[case.steps[0], step]))
    for damage in harness.BAD_TABLES.values():
        with pytest.raises(BackendError, match="out of range"):
            harness.run_with_damaged_state(backend, op_cases.case("cached-long"), damage)
