"""Every op of the torch back end against the oracle, on a GPU if there is one and on PyTorch's CPU device if not."""

from dataclasses import replace

import numpy as np
import pytest

torch = pytest.importorskip("torch", reason="the torch back end needs the gpu extra")

from backends import op_cases  # noqa: E402

from visum.backends.torch import TorchBackend, attention, batches, find_gpu  # noqa: E402
from visum.ops import program as ops  # noqa: E402
from visum.ops.backend import Call, complete  # noqa: E402

DEVICE = find_gpu() or "cpu"
BFLOAT16 = op_cases.Rounding(floats=2**-8, cache=2**-8, quantised_weights=2**-8)


def backend_for(name, precision, **sizes):
    backend = TorchBackend(precision, 1, DEVICE)
    backend.device.sizes = replace(backend.device.sizes, **{"cache_bytes": 0} | sizes)
    if lack := next(filter(None, map(backend.declines, op_cases.case(name).program.ops)), None):
        assert DEVICE != "cpu"
        pytest.skip(f"{DEVICE} lacks {lack}")
    return backend


@pytest.mark.parametrize("name", op_cases.CASES)
def test_exact_is_float32(name):
    op_cases.assert_close(op_cases.run_case(backend_for(name, "exact"), op_cases.case(name)), name, op_cases.FLOAT32)


@pytest.mark.parametrize("name", op_cases.CASES)
def test_fast_is_within_bfloat16_rounding(name):
    result = op_cases.run_case(backend_for(name, "fast"), op_cases.case(name))
    if name.startswith("embed-"):
        np.testing.assert_allclose(result, op_cases.expected(name), rtol=2**-8)
    else:
        op_cases.assert_close(result, name, BFLOAT16)


def test_fast_logits_are_not_rounded_to_bfloat16():
    program = ops.Program()
    head = op_cases.floats_as("BF16", [[16, 1], [16, 2]])
    program.outputs["out"] = program.add(ops.Linear(ops.Value("rows", 2), program.input("x", "rows", 2), (head,)))
    work = TorchBackend("fast", 1, DEVICE).compile(program).run(Call({"x": np.float32([[1, 2**-10]])}))
    assert complete(work)["out"].tolist() == [[16 + 2**-10, 16 + 2**-9]]


@pytest.mark.parametrize("name", ["attention-views", "cached-long", "cached-windows", "cached-spans"])
def test_scores_are_bounded_without_a_fused_kernel(name, monkeypatch):
    held, real = [], attention.scaled_dot_product_attention

    def counted(queries, keys, *others, **options):
        held.append(queries.shape[:3].numel() * keys.shape[2])
        return real(queries, keys, *others, **options)

    monkeypatch.setattr(attention, "scaled_dot_product_attention", counted)
    monkeypatch.setattr(attention, "can_use_efficient_attention", lambda parameters: False)
    result = op_cases.run_case(backend_for(name, "exact", scores=4096), op_cases.case(name))
    op_cases.assert_close(result, name, op_cases.FLOAT32)
    assert max(held) <= 4096


@pytest.mark.parametrize("precision", ["exact", "fast"])
@pytest.mark.parametrize("name", ["attention-rotation-72", "cached-head-72", "cached-windows", "cached-long"])
def test_a_fused_kernel_takes_every_kind_of_attention(name, precision, monkeypatch):
    if DEVICE == "mps":
        pytest.skip("MPS has no switch for its attention kernels")
    kernels = torch.nn.attention.SDPBackend
    fused = [kernels.FLASH_ATTENTION, kernels.EFFICIENT_ATTENTION]
    monkeypatch.setattr("visum.backends.torch.device._ATTENTION_KERNELS", fused)  # PyTorch raises if neither fits
    op_cases.assert_close(op_cases.run_case(backend_for(name, precision), op_cases.case(name)), name, BFLOAT16)


def test_spans_too_long_to_share_a_batch_run_apart(monkeypatch):
    monkeypatch.setattr(batches, "_GATHERED_BYTES", 0)
    for name in ("cached-spans", "decoder-F16"):
        result = op_cases.run_case(backend_for(name, "exact"), op_cases.case(name))
        op_cases.assert_close(result, name, op_cases.FLOAT32)
