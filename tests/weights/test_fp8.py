"""Quantised checkpoints: FP8 loads, and the others are refused by name."""

import json

import numpy as np
import pytest
from weights import fp8_checkpoints
from weights.stored import assert_answers_as

import visum
from visum.checkpoint.folder import Checkpoint
from visum.checkpoint.fp8 import apply_scales
from visum.checkpoint.widening import F8_E4M3
from visum.ops.tensor import Tensor


@pytest.mark.parametrize("backend", ["cpu", "numpy"])
@pytest.mark.parametrize("variant", fp8_checkpoints.VARIANTS)
@pytest.mark.filterwarnings("error")
def test_the_answer_is_transformers(variant, backend, tmp_path):
    folder = fp8_checkpoints.write(variant, tmp_path / "model")
    assert_answers_as(visum.load(folder, precision="exact", backend=backend, threads=1), variant)


@pytest.mark.parametrize("stack", [(), (2,)], ids=["matrix", "experts"])
def test_the_last_blocks_may_be_cut_short(stack):
    scales = np.arange(1, 13, dtype=np.float32).reshape(2, 2, 3)[slice(None) if stack else 0]
    ones = Tensor(F8_E4M3, (*stack, 6, 9), np.full(len(scales) ** len(stack) * 54, 0x38, np.uint8))
    tensors = apply_scales({"w": ones, "w_scale_inv": Tensor.from_floats(scales)}, {"weight_block_size": [4, 4]}, "")
    assert tensors.keys() == {"w"}
    np.testing.assert_array_equal(tensors["w"].to_float(), np.kron(scales, np.ones((4, 4)))[..., :6, :9])


@pytest.mark.parametrize(("scales", "message"), [(None, "is FP8, and is not a matrix with"), ((5, 7), "do not fit")])
def test_a_weight_needs_scales_that_fit(scales, message, tmp_path):
    def change(tensors):
        name = next(name for name in tensors if name.endswith("_scale_inv"))
        del tensors[name]
        if scales:
            tensors[name] = np.ones(scales, np.float32)

    with pytest.raises(visum.ModelError, match=message):
        visum.load(fp8_checkpoints.write("fp8-blocks", tmp_path / "model", change))


@pytest.mark.parametrize(
    ("config", "name"),
    [
        ({"quantization_config": {"quant_method": "awq"}}, "AWQ"),
        ({"text_config": {"quantization_config": {"quant_method": "gptq"}}}, "GPTQ"),
        ({"quantization_config": {"load_in_4bit": True}}, "bitsandbytes"),
        ({"quantization_config": {"quant_method": "compressed-tensors"}}, "compressed-tensors"),
    ],
)
def test_other_methods_are_refused_from_the_settings_alone(config, name, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(visum.ModelError, match=f"quantised with {name}. Use a GGUF file"):
        Checkpoint(tmp_path, "model").weight_files()
