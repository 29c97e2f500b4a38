"""The NumPy back end is the measure of all others, so it is itself checked against PyTorch."""

import numpy as np
import pytest
from backends.harness import FLOAT32, normal
from backends.op_cases import CASES, assert_close, case, expected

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
    options = {"mode": op.mode, "antialias": op.antialias, "align_corners": op.align_corners}
    grids = [functional.interpolate(table, step.grid, **options)[0].flatten(1).T for step in case(name).steps]
    assert_agrees(torch.cat(grids), name)


@pytest.mark.parametrize("name", names("norm-"))
def test_norms(name):
    op, x = case(name).program.ops[-1], joined(name, "x")
    norm, runs = op.norm, x[:, : op.out.width].unflatten(1, (-1, op.norm.size))
    function = functional.layer_norm if norm.centred else functional.rms_norm
    result = function(runs, [norm.size], norm.weight and tensor(norm.weight), eps=norm.eps)
    result = (result + tensor(norm.bias) if norm.bias else result).flatten(1)
    assert_agrees(result + x[:, -op.out.width :] if op.residual else result, name)


@pytest.mark.parametrize(
    ("activation", "reference"),
    [
        ("gelu", functional.gelu),
        ("gelu_tanh", lambda x: functional.gelu(x, approximate="tanh")),
        ("quick_gelu", lambda x: x * torch.sigmoid(1.702 * x)),
        ("sigmoid", torch.sigmoid),
        ("silu", functional.silu),
        ("tanh", torch.tanh),
    ],
)
def test_activations(activation, reference):
    x = 5 * normal(np.random.default_rng(0), 1000)
    np.testing.assert_allclose(ACTIVATIONS[activation](x), reference(tensor(x)), rtol=1e-6, atol=1e-6)


def heads(rows, size):
    return rows.unflatten(1, (-1, size)).transpose(0, 1)


def turned(x, rotation, pairing):
    """Rotary positions as a product of complex numbers."""
    turns, width = torch.complex(*rotation.chunk(2, 1)), rotation.shape[1]
    if pairing == "adjacent":
        part = torch.view_as_real(torch.complex(x[..., :width:2], x[..., 1:width:2]) * turns).flatten(2)
    else:
        pairs = torch.complex(*x[..., :width].chunk(2, -1)) * turns
        part = torch.cat([pairs.real, pairs.imag], -1)
    return torch.cat([part, x[..., width:]], -1)


@pytest.mark.parametrize("name", names("attention-halves") + names("attention-adjacent"))
def test_attention_with_rotation(name):
    op, (step,) = case(name).program.ops[-1], case(name).steps
    queries, keys, values = heads(joined(name, "qkv")[:, :-1], op.queries.width // op.heads).chunk(3)
    queries, keys = (turned(x, joined(name, "rotation"), op.pairing) for x in (queries, keys))
    mask = torch.block_diag(*(torch.ones(rows, rows) for rows in step.inputs["segments"][:, 0])).bool()
    result = functional.scaled_dot_product_attention(queries, keys, values, mask, scale=op.scale)
    assert_agrees(result.transpose(0, 1).flatten(1), name)


@pytest.mark.parametrize("name", ["cached-rms-norms", "cached-latent", "cached-halves-partial", "cached-growth"])
def test_cached_attention_in_chunks_is_causal_attention(name):
    op = case(name).program.ops[-1]
    queries, keys, values, _ = joined(name, "qkv0").split([op.queries.width, op.keys.width, op.values.width, 1], 1)

    def prepared(rows, norm):
        x = heads(rows, op.slot.key_size)
        x = functional.rms_norm(x, [norm.size], tensor(norm.weight), norm.eps) if norm else x
        return turned(x, joined(name, "rotation0"), op.pairing)

    operands = prepared(queries, op.query_norm), prepared(keys, op.key_norm), heads(values, op.slot.value_size)
    mask = torch.ones(len(keys), len(keys)).tril().triu(1 - (op.slot.window or len(keys))).bool()
    result = functional.scaled_dot_product_attention(*operands, mask, scale=op.scale, enable_gqa=True)
    assert_agrees(result.transpose(0, 1).flatten(1), name)


def test_a_draft_sees_itself_whole_but_not_the_row_before_it():
    name = "cached-drafts"
    op, inputs = case(name).program.ops[-1], case(name).steps[0].inputs  # 23 rows, and a draft of 6
    queries, keys, values = heads(tensor(inputs["qkv0"][:, :-1]), 16).split([4, 2, 2])
    queries, keys = (turned(x, tensor(inputs["rotation0"]), op.pairing) for x in (queries, keys))
    mask = torch.ones(29, 29).tril().bool()
    mask[23:], mask[23:, 22] = True, False
    result = functional.scaled_dot_product_attention(queries, keys, values, mask, scale=op.scale, enable_gqa=True)
    np.testing.assert_allclose(expected(name)[:29], result.transpose(0, 1).flatten(1), atol=1e-5)


@pytest.mark.parametrize("name", ["conv-1-wide-3-taps", "conv-19-wide-2-taps", "conv-64-wide-5-taps"])
def test_convolution_in_chunks_is_one_convolution(name):
    kernel = tensor(case(name).program.ops[-2].kernel)
    input_gate, output_gate, signal = joined(name, "x0").T.chunk(3)
    padded = functional.pad(input_gate * signal, (kernel.shape[1] - 1, 0))
    assert_agrees((output_gate * functional.conv1d(padded, kernel[:, None], groups=len(kernel))).T, name)
