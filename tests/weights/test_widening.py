"""The rarer GGUF types, against the gguf package."""

import gguf
import numpy as np
import pytest

from visum.checkpoint.gguf_file import GgufFile
from visum.checkpoint.widening import FILE_TYPES, widen
from visum.errors import ModelError
from visum.ops.tensor import Tensor
from visum.ops.weight_types import WEIGHT_TYPES

RARE = {kind.name: kind for code, kind in FILE_TYPES.items() if code not in WEIGHT_TYPES}
NOT_IN_THE_PACKAGE = {  # a block and its values, from ggml's definitions
    "Q1_0": ([0x00, 0x38, 0b101, *[0] * 14, 0x80], [0.5, -0.5, 0.5, *[-0.5] * 124, 0.5]),
    "Q2_0": ([0x00, 0x38, 0b11_10_01_00, *[0b01010101] * 15], [-0.5, 0, 0.5, 1, *[0] * 60]),
    "F8_E4M3": ([0x00, 0x01, 0x08, 0x38, 0xBC, 0x7E, 0x7F], [0, 2**-9, 2**-6, 1, -1.5, 448, np.nan]),
}


def random_blocks(kind, count):
    """With finite scales, from subnormal ones up."""
    rng = np.random.default_rng(kind.code)
    blocks = rng.integers(0, 256, (count, kind.block_bytes), np.uint8)
    if kind.name == "MXFP4":
        blocks[:, 0] = rng.integers(128 - 24, 128 + 16, count)
    elif kind.name != "NVFP4":
        blocks[:, -1 if kind.name in ("IQ1_M", "TQ1_0", "TQ2_0") else 1] &= 0b1011_1111
    return blocks


def test_every_type_that_the_package_dequantises_is_read():
    assert {kind.value for kind in gguf.quants._type_traits} <= FILE_TYPES.keys()


@pytest.mark.parametrize("name", sorted(RARE.keys() - NOT_IN_THE_PACKAGE.keys()))
@pytest.mark.parametrize("shape", [(512,), (1100, 256), (3, 5, 512)])
def test_a_file_gives_the_values_that_the_package_does(name, shape, tmp_path):
    kind, code = RARE[name], gguf.GGMLQuantizationType(RARE[name].code)
    data = random_blocks(kind, int(np.prod(shape)) // kind.block).reshape(*shape[:-1], -1)
    writer = gguf.GGUFWriter(tmp_path / "m.gguf", "llama")
    for tensor_name in ("first", "second"):
        writer.add_tensor(tensor_name, data, raw_dtype=code)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()

    tensor, expected = GgufFile(tmp_path / "m.gguf").tensors["second"], gguf.dequantize(data, code)
    assert tensor.type in WEIGHT_TYPES.values()
    assert tensor.type.widened_from == kind
    np.testing.assert_array_equal(tensor.to_float(), expected)
    if len(shape) > 1:
        np.testing.assert_array_equal(tensor.take_rows(np.int32([2, 0])).to_float(), expected[[2, 0]])


@pytest.mark.parametrize("name", NOT_IN_THE_PACKAGE)
def test_the_newest_types(name):
    data, expected = NOT_IN_THE_PACKAGE[name]
    np.testing.assert_array_equal(widen(Tensor(RARE[name], (1, len(expected)), np.uint8(data))).to_float(), [expected])


def test_mxfp4_scales_beyond_a_half():
    blocks = random_blocks(RARE["MXFP4"], 104)
    blocks[:, 0] = np.arange(104)
    tensor = Tensor(RARE["MXFP4"], (104, 32), blocks.ravel())
    assert np.abs(widen(tensor).to_float() - tensor.to_float()).max() == 2**-25
    blocks[0, 0] = 128 + 16
    with pytest.raises(ModelError, match="MXFP4"):
        widen(tensor).to_float()
