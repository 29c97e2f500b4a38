import gguf
import numpy as np
import pytest

from visum.ops.weight_types import Q8_WIDE, WEIGHT_TYPES

IN_FILES = [weight_type for weight_type in WEIGHT_TYPES.values() if weight_type != Q8_WIDE]
every_type = pytest.mark.parametrize("weight_type", IN_FILES, ids=lambda weight_type: weight_type.name)


@every_type
def test_name_and_block_size_match_the_gguf_package(weight_type):
    kind = gguf.GGMLQuantizationType(weight_type.code)
    assert (weight_type.name, weight_type.block, weight_type.block_bytes) == (kind.name, *gguf.GGML_QUANT_SIZES[kind])


@every_type
@pytest.mark.parametrize("blocks", [1, 301])
def test_random_blocks_dequantise_as_in_the_gguf_package(weight_type, blocks):
    data = np.random.default_rng(weight_type.code).integers(0, 256, blocks * weight_type.block_bytes, np.uint8)
    with np.errstate(all="ignore"):  # random scales include infinities and NaNs
        expected = gguf.dequantize(data, gguf.GGMLQuantizationType(weight_type.code))
        actual = weight_type.dequantise(data)
    assert np.isfinite(expected).mean() > 0.8
    np.testing.assert_array_equal(actual, expected, strict=True)
