"""The search for quantised blocks."""

import gguf
import numpy as np
import pytest

from visum.backends.cpu import abi
from visum.ops.weight_types import TYPE_NAMED
from visum.quantising.search import Quantiser

_RANDOM = np.random.RandomState(0)
SAMPLES = [
    (0.02 * v).astype(np.float32) for v in (_RANDOM.standard_normal((67, 512)), _RANDOM.standard_t(3, (67, 512)))
]
# The root mean square error, over 0.02, of llama.cpp f5e6915's ggml_quantize_chunk on the two samples.
LLAMA_CPP = {
    "Q4_0": (0.08591, 0.2142),
    "Q4_1": (0.07808, 0.1667),
    "Q5_0": (0.04278, 0.1087),
    "Q5_1": (0.03783, 0.08054),
    "IQ4_NL": (0.07617, 0.168),
    "IQ4_XS": (0.07671, 0.17),
    "Q2_K": (0.2976, 0.5912),
    "Q3_K": (0.1506, 0.3232),
    "Q4_K": (0.07123, 0.1537),
    "Q5_K": (0.0361, 0.07882),
    "Q6_K": (0.01785, 0.04253),
}
every_type = pytest.mark.parametrize("name", LLAMA_CPP)


def round_trip(values, name):
    kind = TYPE_NAMED[name]
    return gguf.dequantize(Quantiser(1)(values, kind), gguf.GGMLQuantizationType(kind.code)).reshape(values.shape)


@every_type
def test_the_error_is_below_llama_cpps(name):
    for values, theirs in zip(SAMPLES, LLAMA_CPP[name], strict=True):
        assert np.sqrt(np.mean((round_trip(values, name) - values) ** 2)) / 0.02 < theirs


@every_type
def test_the_bytes_depend_on_neither_threads_nor_instruction_set_nor_neighbours(name, monkeypatch):
    kind, values = TYPE_NAMED[name], SAMPLES[1]
    expected = Quantiser(2)(values, kind)[kind.size(512) // kind.block_bytes :]
    monkeypatch.setenv("VISUM_ISA", abi.instruction_sets()[0])
    np.testing.assert_array_equal(Quantiser(1)(values[1:], kind), expected)


@every_type
def test_odd_blocks(name):
    ramp, spike = np.linspace(1, 2, 256), np.arange(256) == 70
    rows = np.float32(
        [0 * ramp, ramp**0, -(ramp**0), ramp, -ramp, spike, -3e4 * spike, 3e4 * (ramp - 1.5), 1e-42 * ramp]
    )
    errors = np.abs(round_trip(rows, name) - rows).max(axis=1)
    assert (errors <= np.abs(rows).max(axis=1) * [0, 0.01, 0.01, 0.1, 0.1, 0.01, 0.01, 0.1, 1]).all(), errors
