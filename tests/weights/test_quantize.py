"""Quantised files from `convert`, and `load(quantize=...)`."""

import os
import shutil

import gguf
import numpy as np
import pytest
import tiny
from weights.stored import FOLDER, ask

import visum
from visum.api import quantised
from visum.api.facts import gather_facts
from visum.api.sources import open_model
from visum.backends import open_backends
from visum.backends.footprint import held_bytes
from visum.backends.memory_limits import Limit
from visum.checkpoint.gguf_file import GgufFile
from visum.families.registry import open_family
from visum.quantising.search import Quantiser

WIDE = "k-quant"  # the tiny model whose rows fill blocks of 256


@pytest.fixture(autouse=True)
def kept(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return lambda: sorted(quantised.cache_folder().glob("*.gguf"))


def load(*files, **options):
    return visum.load(*files, precision="exact", threads=1, **{"backend": "cpu"} | options)


def rewritten(source, path, change):
    """A copy of a GGUF file, by the gguf package. `change` gives each tensor's new bytes and type."""
    reader = gguf.GGUFReader(source)
    writer = gguf.GGUFWriter(path, reader.fields["general.architecture"].contents())
    for name, field in reader.fields.items():
        if not name.startswith("GGUF.") and name != "general.architecture":
            writer.add_key_value(name, field.contents(), *field.types[:2])
    for tensor in reader.tensors:
        data, kind = change(tensor)
        writer.add_tensor(tensor.name, data, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def as_floats(tensor):
    return gguf.dequantize(tensor.data, tensor.tensor_type), None


@pytest.mark.parametrize(("mix", "bound"), [("Q4_K_M", 0.08), ("iq4_xs", 0.085), ("q2_k", 0.3)])
def test_a_mix_holds_the_weights_and_runs_as_its_values_do(mix, bound, tmp_path):
    (text, _), (original, mmproj) = tiny.gguf_pair(WIDE, mix), tiny.gguf_pair(WIDE)
    floats = rewritten(text, tmp_path / "floats.gguf", as_floats)
    assert text.stat().st_size < original.stat().st_size / 5
    for name, tensor in GgufFile(floats).tensors.items():
        values = GgufFile(original).tensors[name].to_float()
        assert np.linalg.norm(tensor.to_float() - values) <= bound * np.linalg.norm(values), name
    answer = ask(load(text, mmproj))
    np.testing.assert_allclose(answer.logprobs, ask(load(floats, mmproj)).logprobs, atol=2e-4)
    np.testing.assert_allclose(answer.logprobs, ask(load(tiny.checkpoint(WIDE), quantize=mix)).logprobs, atol=2e-4)


@pytest.mark.parametrize("backend", ["cpu", "numpy", "torch"])
def test_a_file_of_rare_types_runs_and_its_memory_is_shown(backend, tmp_path):
    if backend == "torch":
        pytest.importorskip("torch")
    kinds, rng = gguf.GGMLQuantizationType, np.random.default_rng(0)

    def rare(tensor):
        if "ffn_up" in tensor.name:
            return gguf.quantize(tensor.data, kinds.MXFP4), kinds.MXFP4
        if "ffn_gate" in tensor.name or "token_embd" in tensor.name:
            blocks = rng.integers(0, 256, (tensor.n_elements // 256, 74), np.uint8)
            blocks[:, :2] = np.float16([1e-3]).view(np.uint8)
            return blocks.reshape(len(tensor.data), -1), kinds.IQ2_XS
        return tensor.data, None

    original, mmproj = tiny.gguf_pair(WIDE)
    text = rewritten(original, tmp_path / "rare.gguf", rare)
    expected = ask(load(rewritten(text, tmp_path / "floats.gguf", as_floats), mmproj))
    np.testing.assert_allclose(ask(load(text, mmproj, backend=backend)).logprobs, expected.logprobs, atol=2e-4)
    blocks = sum(t.n_elements for t in gguf.GGUFReader(text).tensors if t.tensor_type == kinds.IQ2_XS) // 256
    facts = gather_facts(text, mmproj, open_backends("cpu", "fast", 1, None), "fast")
    assert facts["widened"]["IQ2_XS"] == {"to": "Q8_WIDE", "file_bytes": 74 * blocks, "bytes": 274 * blocks}


def test_the_result_is_kept_until_its_inputs_change(kept, tmp_path, monkeypatch):
    folder = shutil.copytree(tiny.checkpoint("smolvlm"), tmp_path / "model")
    plain = ask(load(folder)).logprobs
    assert not kept()
    first = ask(load(folder, quantize="Q4_K_M")).logprobs
    assert first != plain
    with monkeypatch.context() as patch:
        patch.delattr(Quantiser, "__call__")
        assert ask(load(folder, quantize="q4_k")).logprobs == first
    (path,) = kept()
    os.truncate(path, path.stat().st_size // 2)
    assert ask(load(folder, quantize="q4_k_m")).logprobs == first

    others = [{"quantize": "q4_0"}, {"lora": FOLDER / "everywhere"}, {"lora": {FOLDER / "everywhere": 2}}]
    assert len({tuple(ask(load(folder, **{"quantize": "q4_k_m"} | other)).logprobs) for other in others}) == 3
    weights = folder / "model.safetensors"
    before = weights.stat()
    weights.write_bytes(weights.read_bytes()[:-4] + bytes(4))
    os.utime(weights, ns=(before.st_atime_ns, before.st_mtime_ns))
    load(folder, quantize="q4_k_m")
    assert len(kept()) == 5


def test_what_cannot_be_quantised_is_refused(tmp_path):
    with pytest.raises(visum.RequestError, match=r"type q9\. Choose from .*q4_k_m"):
        load("no/such-model", quantize="q9")
    with pytest.raises(visum.RequestError, match="this model is GGUF"):
        load(*tiny.gguf_pair("smolvlm"), quantize="q4_0")
    (tmp_path / "cache").touch()
    with pytest.raises(visum.ModelError, match="XDG_CACHE_HOME"):
        load(tiny.checkpoint("smolvlm"), quantize="q4_0")


def test_the_quantised_size_decides_whether_it_fits_before_the_work(kept, monkeypatch):
    def allow(size):
        monkeypatch.setattr("visum.api.memory.memory_limits", lambda: [Limit("the limit", size, 0)])

    stages = open_family(open_model(tiny.gguf_pair(WIDE, "q2_k")[0], tiny.gguf_pair(WIDE)[1])).record().stages
    size = sum(held_bytes(open_backends("cpu", "exact", 1, None), stage) for stage in stages.values())
    allow(size - 1)
    with pytest.raises(visum.ModelError, match="does not fit"):
        load(tiny.checkpoint(WIDE), quantize="q2_k")
    assert not kept()
    allow(size)
    load(tiny.checkpoint(WIDE), quantize="q2_k")
