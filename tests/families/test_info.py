"""`visum info`."""

import json

import pytest
import tiny
from safetensors.numpy import load_file
from tiny.variants import Pair, copy, edit_json, edit_tensors, load

from visum.backends.cpu import CpuBackend
from visum.cli import main


@pytest.fixture
def info(capsys):
    def run(model, mmproj=None, *flags):
        assert main(["info", "-m", str(model), *(["--mmproj", str(mmproj)] if mmproj else []), *flags]) == 0
        out = capsys.readouterr().out
        return json.loads(out) if "--json" in flags else out

    return run


@pytest.mark.parametrize("name", tiny.GGUF_NAMES)
def test_a_checkpoint_and_its_gguf_pair_are_the_same_model(name, info, monkeypatch):
    monkeypatch.delattr(CpuBackend, "compile")  # nothing is packed
    folder, pair = info(tiny.checkpoint(name), None, "--json"), info(*tiny.gguf_pair(name), "--json")
    for part in ("tower", "projector", "decoder", "preprocessing"):
        assert {key: pytest.approx(v) if "canvases" not in key else v for key, v in pair[part].items()} == folder[part]
    for key in ("family", "memory", "weight_types", "backend", "licence"):
        assert pair[key] == folder[key]
    assert (folder["format"], pair["format"]) == ("checkpoint", "gguf")
    assert not pair["corrected"]
    assert ("non-commercial" in info(*tiny.gguf_pair(name))) == (name == "locate-anything")


@pytest.mark.parametrize(("backend", "precision"), [("cpu", "fast"), ("cpu", "exact"), ("numpy", "fast")])
def test_memory_and_back_ends_are_those_of_the_loaded_model(backend, precision, info, tmp_path):
    folder = copy("lfm2-vl", tmp_path)
    # The native cache pads a head to whole vectors. Published decoders have heads of 64 or 128.
    with edit_json(folder / "config.json") as config, edit_tensors(folder) as tensors:
        config["text_config"] |= {"num_attention_heads": 2, "num_key_value_heads": 1}
        tensors |= {
            name: tensor.repeat(2) for name, tensor in tensors.items() if "_layernorm" in name and tensor.size == 16
        }
    facts = info(folder, None, "--json", "--backend", backend, "--precision", precision)
    model = load(folder, backend=backend, precision=precision)
    state = model._decoder.new_state()
    state.reserve(1024)
    scales = 2 * 12 if (backend, precision) == ("cpu", "fast") else 0  # three floats for each of two heads
    assert facts["backend"] == model.backend
    assert facts["memory"] == {
        "weight_bytes": sum(tensor.nbytes for tensor in load_file(folder / "model.safetensors").values()),
        "cache_bytes_per_token": (state.nbytes - state.recurrent.nbytes) / 1024 - scales,
    }


def test_assumed_and_corrected_values(info, tmp_path):
    pair = Pair("llava-1.5", tmp_path)
    pair.mmproj.drop("clip.projector_type", "clip.vision.image_resize_algo")
    pair.text.drop("tokenizer.chat_template", "llama.rope.freq_base")
    files = pair.save()
    facts = info(*files, "--json")
    assert facts["assumed"] == {
        "llama.rope.freq_base": 10000,
        "clip.vision.image_resize_algo": "bicubic",
        "visum.vision.activation": "quick_gelu",
        "visum.projector.activation": "gelu",
    }
    assert facts["corrected"] == [
        "the file names no projector type; its tensors are those of mlp",
        "there is no chat template; LLaVA's own is used",
    ]
    text = " ".join(info(*files).split())
    assert "Assumed llama.rope.freq_base = 10000 " in text
    assert "Preprocessing method=CentreCrop side=336 cells=24 filter=bicubic" in text
    assert all(line in text for line in facts["corrected"] + facts["unrecorded"])


def test_a_missing_model(tmp_path, capsys):
    assert main(["info", "-m", str(tmp_path / "absent.gguf")]) == 1
    assert "absent.gguf: no such file" in capsys.readouterr().err
