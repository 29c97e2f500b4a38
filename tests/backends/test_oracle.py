"""The NumPy back end is the measure of all others, so it is itself checked against PyTorch."""

import numpy as np
import pytest
from backends.op_cases import CASES, FLOAT32, assert_close, case, normal

from visum.backends.numpy.functions import ACTIVATIONS

torch = pytest.importorskip("torch")
functional = torch.nn.functional


def names(prefix):
    return [name for name in CASES if name.startswith(prefix)]


def tensor(values):
    return torch.tensor(values if isinstance(values, np.ndarray) else values.to_float(), dtype=torch.float64)


def joined(name, key):
    return tensor(np.vstack([step.inputs[key] for step in case(name).steps]))


def assert_agrees(result, name):
    assert_close(result.float().numpy(), name, FLOAT32)


@pytest.mark.parametrize("name", names("interpolate-"))
def test_interpolation(name):
    (op,) = case(name).program.ops
    table = tensor(op.table).permute(2, 0, 1)[None]
    options = {"mode": op.mode, "antialias": op.antialias, "align_corners": False}
    grids = [functional.interpolate(table, step.grid, **options)[0].flatten(1).T for step in case(name).steps]
    assert_agrees(torch.cat(grids), name)


@pytest.mark.parametrize("name", names("norm-"))
def test_norms(name):
    (op,), x = case(name).program.ops, joined(name, "x")
    arguments = x, x.shape[1:], tensor(op.norm.weight)
    if op.norm.bias is None:
        assert_agrees(functional.rms_norm(*arguments, op.norm.eps), name)
    else:
        assert_agrees(functional.layer_norm(*arguments, tensor(op.norm.bias), op.norm.eps), name)


@pytest.mark.parametrize(
    ("activation", "reference"),
    [
        ("gelu", functional.gelu),
        ("gelu_tanh", lambda x: functional.gelu(x, approximate="tanh")),
        ("quick_gelu", lambda x: x * torch.sigmoid(1.702 * x)),
        ("silu", functional.silu),
    ],
)
def test_activations(activation, reference):
    x = 5 * normal(np.random.default_rng(0), 1000)
    np.testing.assert_allclose(ACTIVATIONS[activation](x), reference(tensor(x)), rtol=1e-6, atol=1e-6)


def heads(rows, size):
    return rows.unflatten(1, (-1, size)).transpose(0, 1)


def test_attention_with_rotation():
    name = "attention-rotation-72"
    (op,), (step,) = case(name).program.ops, case(name).steps
    turns = torch.complex(*joined(name, "rotation").chunk(2, 1))
    queries, keys, values = heads(joined(name, "qkv"), 72).chunk(3)
    queries, keys = (
        torch.view_as_real(torch.complex(x[..., ::2], x[..., 1::2]) * turns).flatten(2) for x in (queries, keys)
    )
    mask = torch.block_diag(*(torch.ones(rows, rows) for rows in step.views)).bool()
    result = functional.scaled_dot_product_attention(queries, keys, values, mask, scale=op.scale)
    assert_agrees(result.transpose(0, 1).flatten(1), name)


def test_cached_attention_in_chunks_is_causal_attention():
    name = "cached-rms-norms"
    op = case(name).program.ops[0]
    cos, sin = (half.repeat(1, 2) for half in joined(name, "rotation").chunk(2, 1))
    queries, keys, values = heads(joined(name, "qkv0"), 24).split([4, 2, 2])

    def turned(x, norm):
        x = functional.rms_norm(x, [24], tensor(norm.weight), norm.eps)
        return x * cos + torch.cat([-x[..., 12:], x[..., :12]], -1) * sin

    operands = turned(queries, op.query_norm), turned(keys, op.key_norm), values
    result = functional.scaled_dot_product_attention(*operands, is_causal=True, scale=op.scale, enable_gqa=True)
    assert_agrees(result.transpose(0, 1).flatten(1), name)


@pytest.mark.parametrize("name", [name for name in names("conv-") if name.endswith("-taps")])
def test_convolution_in_chunks_is_one_convolution(name):
    kernel = tensor(case(name).program.ops[0].kernel)
    input_gate, output_gate, signal = joined(name, "x0").T.chunk(3)
    padded = functional.pad(input_gate * signal, (kernel.shape[1] - 1, 0))
    assert_agrees((output_gate * functional.conv1d(padded, kernel[:, None], groups=len(kernel))).T, name)
