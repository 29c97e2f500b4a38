import json
import re
import struct
from pathlib import Path

import numpy as np
import pytest
from checkpoint.model_files import save_checkpoint
from safetensors.numpy import save_file

from visum.checkpoint.folder import Checkpoint
from visum.errors import ModelError


def save_raw(path, name, dtype, shape, data):
    header = json.dumps({name: {"dtype": dtype, "shape": shape, "data_offsets": [0, len(data)]}}).encode()
    path.write_bytes(struct.pack("<Q", len(header)) + header + data)


def read(folder):
    return {name: tensor.to_float().tolist() for name, tensor in Checkpoint(folder, "tiny").tensors.items()}


@pytest.mark.parametrize("sharded", [False, True])
def test_tensors_have_their_values(tmp_path, sharded):
    assert read(save_checkpoint(tmp_path, sharded)) == {"a.weight": [[1] * 3] * 2, "b.weight": [2] * 4}


@pytest.mark.parametrize("name", ["w", "ww"])  # one of the two leaves the data at an odd offset
def test_bf16(tmp_path, name):
    save_raw(save_checkpoint(tmp_path) / "model.safetensors", name, "BF16", [2], struct.pack("<2H", 0x3FC0, 0xC000))
    assert read(tmp_path) == {name: [1.5, -2]}


def test_integer_buffers_are_skipped(tmp_path):
    tensors = {"position_ids": np.arange(3), "scale": np.array(4, np.float32), "none": np.zeros(0, np.float32)}
    save_file(tensors, save_checkpoint(tmp_path) / "model.safetensors", metadata={"format": "pt"})
    assert read(tmp_path) == {"scale": [4], "none": []}


@pytest.mark.parametrize(("dtype", "size"), [("F64", 8), ("I8", 1), ("U32", 4)])
def test_other_weight_types_are_refused_by_name(tmp_path, dtype, size):
    save_raw(save_checkpoint(tmp_path) / "model.safetensors", "a.weight", dtype, [1], bytes(size))
    with pytest.raises(ModelError, match=f"a.weight has the unsupported type {dtype}"):
        read(tmp_path)


def test_quantised_checkpoints_are_refused_by_name(tmp_path):
    with pytest.raises(ModelError, match=r"quantization_config \(awq\) is unsupported"):
        read(save_checkpoint(tmp_path, quantization_config={"quant_method": "awq"}))


@pytest.mark.skipif(not Path("/proc/self/smaps").exists(), reason="needs Linux")
def test_weights_are_a_read_only_map_whose_pages_can_be_dropped(tmp_path):
    path = save_checkpoint(tmp_path) / "model.safetensors"
    save_file({"w": np.ones(1 << 20, np.float32)}, path)

    def resident_kilobytes():
        return int(re.search(r"Rss: +(\d+)", Path("/proc/self/smaps").read_text().split(str(path))[1])[1])

    tensor = Checkpoint(tmp_path, "tiny").tensors["w"]
    assert not tensor.data.flags.writeable
    assert tensor.to_float().sum() == 1 << 20
    assert resident_kilobytes() >= 4096
    tensor.release()
    assert resident_kilobytes() == 0
    assert tensor.to_float().sum() == 1 << 20


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda data: data[:-1], "truncated"),
        (lambda data: data[:20], "truncated"),
        (lambda data: data[:3], "truncated"),
        (lambda data: b"", "empty"),
        (lambda data: data.replace(b"[2,3]", b"[9,3]"), "damaged"),
        (lambda data: b"version https://git-lfs.github.com/spec/v1\r\n", "Git LFS pointer"),
    ],
)
def test_damaged_weights(tmp_path, damage, cause):
    path = save_checkpoint(tmp_path) / "model.safetensors"
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(ModelError, match=f"model.safetensors: .*{cause}"):
        read(tmp_path)


def test_missing_shard(tmp_path):
    (save_checkpoint(tmp_path, sharded=True) / "model-00002-of-00002.safetensors").unlink()
    with pytest.raises(ModelError, match=r"00002-of-00002\.safetensors: this shard is missing"):
        read(tmp_path)


def test_pickles_and_missing_weights(tmp_path):
    pickle = (save_checkpoint(tmp_path) / "model.safetensors").rename(tmp_path / "pytorch_model.bin")
    with pytest.raises(ModelError, match=r"only in pickle format \(pytorch_model.bin\)"):
        read(tmp_path)
    pickle.unlink()
    with pytest.raises(ModelError, match=r"there is no model\.safetensors"):
        read(tmp_path)


@pytest.mark.parametrize("shard", ["../model.safetensors", "{outside}/model.safetensors", "..\\x", "C:x"])
def test_the_index_cannot_point_outside(tmp_path, shard):
    folder = save_checkpoint(save_checkpoint(tmp_path) / "inner", sharded=True)
    index = {"weight_map": {"a.weight": shard.format(outside=tmp_path)}}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    with pytest.raises(ModelError, match="points outside the folder"):
        read(folder)


def test_settings_files(tmp_path):
    (save_checkpoint(tmp_path) / "config.json").write_bytes('\ufeff{\r\n"name": "é"}'.encode())
    checkpoint = Checkpoint(tmp_path, "tiny")
    assert checkpoint.config.values == {"name": "é"}
    assert checkpoint.settings("absent.json").integer("size", 3) == 3
    assert checkpoint.settings("absent.json").assumed == {"size": 3}


@pytest.mark.parametrize("text", [b"", b"{", b"[]", b"\xff", b"[" * 100_000], ids=lambda text: repr(text[:2]))
def test_broken_json(tmp_path, text):
    (tmp_path / "config.json").write_bytes(text)
    with pytest.raises(ModelError, match=r"config\.json: not (valid|a) JSON"):
        Checkpoint(tmp_path, "tiny")
