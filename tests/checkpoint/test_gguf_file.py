import math
import random
import struct

import gguf
import numpy as np
import pytest
from checkpoint.model_files import entry, raw_gguf, save_gguf, save_text_model, seed_files, string, tensor_entry

from visum.checkpoint import gguf_header
from visum.checkpoint.gguf_file import GgufFile, is_gguf
from visum.errors import ModelError


def opened(folder, data):
    (folder / "blob").write_bytes(data)
    return GgufFile(folder / "blob")


def test_reads_what_the_gguf_package_writes(tmp_path):
    metadata = {"n": -3, "x": 0.5, "on": True, "s": "é", "words": ["", "a b", "日本"], "nested": [[1, 2], [3]]}
    values = np.random.default_rng(0).normal(size=(3, 2, 64)).astype(np.float32)
    kind = gguf.GGMLQuantizationType.Q4_0
    blocks = gguf.quantize(values, kind)
    tensors = {"odd": values[0, 0, :3].astype(np.float16), "f32": values, "q": (blocks, kind)}
    file = GgufFile(save_gguf(tmp_path / "any.name", "llama", metadata, tensors))
    assert file.architecture == "llama"
    assert file.metadata.values == {"general.architecture": "llama", **metadata}
    assert file.metadata.assumed == {}
    for name, expected in (tensors | {"q": gguf.dequantize(blocks, kind)}).items():
        file.tensors[name].release()
        np.testing.assert_array_equal(file.tensors[name].to_float(), expected.astype(np.float32), strict=True)


@pytest.mark.parametrize("name", ["UINT8", "INT8", "UINT16", "INT16", "UINT32", "INT32", "UINT64", "INT64", "FLOAT64"])
def test_every_scalar_type(tmp_path, name):
    value = np.dtype(name.lower()).type(0.1 if name == "FLOAT64" else 0)
    value = value if name == "FLOAT64" else ~value
    file = opened(tmp_path, raw_gguf([entry(b"key", gguf.GGUFValueType[name], value.tobytes())]))
    assert file.metadata.values["key"] == value.item()


@pytest.mark.parametrize("version", [2, 3])
def test_own_alignment(tmp_path, version):
    entries = [entry(b"general.alignment", 4, struct.pack("<I", 512))]
    data = raw_gguf(entries, [tensor_entry(dimensions=(2,))], version, struct.pack("<2f", 1, 2), alignment=512)
    assert opened(tmp_path, data).tensors["w"].to_float().tolist() == [1, 2]


def test_known_by_content(tmp_path):
    (tmp_path / "fake.gguf").write_text("<html>")
    save_text_model(tmp_path / "blob")
    assert [is_gguf(tmp_path / name) for name in ("blob", "fake.gguf", "absent", ".")] == [True, False, False, False]


@pytest.mark.parametrize("small_first_shard", [False, True])
def test_split_files_join_from_any_part(tmp_path, small_first_shard):
    save_text_model(tmp_path / "m.gguf", split_max_tensors=1, small_first_shard=small_first_shard)
    parts = sorted(tmp_path.iterdir())
    assert len(parts) == 3 + small_first_shard
    for part in parts:
        file = GgufFile(part)
        assert (file.path, file.architecture) == (parts[0], "llama")
        assert [tensor.to_float().mean() for tensor in file.tensors.values()] == [0, 1, 2]


def test_broken_splits(tmp_path):
    save_text_model(tmp_path / "m.gguf", split_max_tensors=1)
    first, second, third = sorted(tmp_path.iterdir())
    third.write_bytes(second.read_bytes())
    with pytest.raises(ModelError, match="parts do not belong together"):
        GgufFile(first)
    third.unlink()
    with pytest.raises(ModelError, match=r"00003-of-00003\.gguf: this part .* is missing"):
        GgufFile(first)
    with pytest.raises(ModelError, match="one of 3 parts"):
        GgufFile(first.rename(tmp_path / "renamed.gguf"))


REFUSED = {
    "old GGJT format": b"tjgg" + bytes(60),
    "not a GGUF file": b"<!DOCTYPE html>",
    "Git LFS pointer": b"version https://git-lfs.github.com/spec/v1\n",
    "is empty": b"",
    "version 1 is unsupported": raw_gguf(version=1),
    "version 4 is unsupported": raw_gguf(version=4),
    "big-endian": raw_gguf(version=3 << 24),
    "general.architecture is missing": b"GGUF" + struct.pack("<IQQ", 3, 0, 0),
    "claims .* tensors": b"GGUF" + struct.pack("<IQQ", 3, 1 << 63, 0),
    "claims .* metadata entries": b"GGUF" + struct.pack("<IQQ", 3, 0, 1 << 63),
    "claims .* array items": raw_gguf([entry(b"k", 9, struct.pack("<IQ", 0, 1 << 60))]),
    "calls for at least 18,446": raw_gguf([entry(b"k", 8, struct.pack("<Q", (1 << 64) - 1))]),
    "nested more than": raw_gguf([entry(b"k", 9, struct.pack("<IQ", 9, 1) * 5000)]),
    "unknown type 13": raw_gguf([entry(b"k", 13, b"")]),
    "key 'k' appears twice": raw_gguf([entry(b"k", 0, b"1")] * 2),
    "alignment must be": raw_gguf([entry(b"general.alignment", 4, bytes(4))]),
    "not a power of two": raw_gguf([entry(b"general.alignment", 0, b"\x18")]),
    "split.count must be": raw_gguf([entry(b"split.count", 8, string(b"2"))]),
    "weight type Q8_K": raw_gguf(tensors=[tensor_entry(kind=15)]),
    "weight type number 999": raw_gguf(tensors=[tensor_entry(kind=999)]),
    "5 dimensions": raw_gguf(tensors=[tensor_entry(dimensions=(1,) * 5)]),
    "whole Q8_0 blocks": raw_gguf(tensors=[tensor_entry(dimensions=(16, 2), kind=8)]),
    "whole F32 blocks": raw_gguf(tensors=[tensor_entry(dimensions=(0, 1 << 63))]),
    "truncated": raw_gguf(tensors=[tensor_entry(dimensions=(1 << 32, 1 << 32))]),
    "misaligned": raw_gguf(tensors=[tensor_entry(offset=4)]),
    "overlaps": raw_gguf(tensors=[tensor_entry(b"a", (16,)), tensor_entry(b"b", offset=32)]),
    "tensor 'w' appears twice": raw_gguf(tensors=[tensor_entry(), tensor_entry(offset=32)]),
}


@pytest.mark.parametrize("cause", REFUSED)
def test_bad_files_are_refused_with_their_cause(tmp_path, cause):
    with pytest.raises(ModelError, match=f"blob: .*{cause}"):
        opened(tmp_path, REFUSED[cause])


@pytest.mark.parametrize(("limit", "value"), [("MAX_HEADER_BYTES", 250), ("MAX_ARRAY_ITEMS", 150)])
def test_limits_count_the_whole_header(tmp_path, monkeypatch, limit, value):
    monkeypatch.setattr(gguf_header, limit, value)
    first, second = (entry(key, 9, struct.pack("<IQ", 0, 100) + bytes(100)) for key in (b"a", b"b"))
    assert opened(tmp_path, raw_gguf([first])).metadata.values["a"] == [0] * 100
    with pytest.raises(ModelError, match="limit"):
        opened(tmp_path, raw_gguf([first, second]))


@pytest.mark.parametrize("seed", seed_files(), ids=["v3", "v2"])
def test_every_cut_is_reported_as_truncated(tmp_path, seed):
    assert opened(tmp_path, seed).architecture == "llama"
    for size in range(1, len(seed)):
        with pytest.raises(ModelError, match="the file is truncated"):
            opened(tmp_path, seed[:size])


def test_mutated_files_open_soundly_or_are_refused(tmp_path):
    generator, seeds, refused = random.Random(0), seed_files(), 0
    for _ in range(1500):
        data = bytearray(generator.choice(seeds))
        for _ in range(generator.randint(1, 3)):
            data[generator.randrange(len(data))] = generator.choice([0, 1, 8, 9, 255, generator.randrange(256)])
        try:
            tensors = opened(tmp_path, data).tensors.values()
        except ModelError:
            refused += 1
            continue
        with np.errstate(all="ignore"):
            assert all(tensor.to_float().size == math.prod(tensor.shape) for tensor in tensors)
    assert 100 < refused < 1400
