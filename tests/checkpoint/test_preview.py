"""A model that cannot run is refused before its weights are downloaded."""

import json
import shutil
import struct

import numpy as np
import pytest
import tiny
from checkpoint.model_files import raw_gguf, save_gguf, save_projector, tensor_entry

import visum
from visum.checkpoint.sources import open_model
from visum.cli import pull
from visum.cli.parser import CommandParser
from visum.errors import ModelError

WEIGHTS = {"token_embd.weight": np.ones((1 << 17, 8), np.float32)}


def publish(hub, name="smolvlm", **text_config):
    shutil.copytree(tiny.checkpoint(name), hub.folder, dirs_exist_ok=True)
    config = json.loads((hub.folder / "config.json").read_text())
    if text_config:
        config["text_config"] |= text_config
    (hub.folder / "config.json").write_text(json.dumps(config))


def test_an_unknown_model_type_is_refused_from_the_config(hub):
    publish(hub)
    (hub.folder / "config.json").write_text('{"model_type": "novel"}')
    with pytest.raises(ModelError, match="'novel' is unsupported"):
        visum.load("user/Tiny")
    assert "model.safetensors" not in [*hub.fetched, *hub.peeked]


@pytest.mark.parametrize(
    ("change", "cause"), [({"model_type": "novel"}, "novel"), ({"num_hidden_layers": 30}, "have 2 layers")]
)
def test_a_known_family_with_parts_that_cannot_run_is_refused_from_the_headers(hub, change, cause):
    publish(hub, **change)
    with pytest.raises(ModelError, match=cause):
        visum.load("user/Tiny")
    assert "model.safetensors" not in hub.fetched


@pytest.mark.parametrize("data", [b"", b"version https://git-lfs", struct.pack("<Q", 2) + b"[]"])
def test_damaged_weights_are_refused(hub, data):
    publish(hub)
    (hub.folder / "model.safetensors").write_bytes(data)
    with pytest.raises(ModelError, match="damaged"):
        visum.load("user/Tiny")


def test_an_unknown_projector_is_refused_from_the_headers(hub):
    save_gguf(hub.folder / "m.gguf", "llama", {"tokenizer.ggml.tokens": ["word"] * 10_000}, WEIGHTS)
    save_gguf(hub.folder / "mmproj.gguf", "clip", {"clip.projector_type": "novel"}, WEIGHTS)
    with pytest.raises(ModelError, match=r"user/Tiny/mmproj\.gguf.*'novel'"):
        visum.load("hf:user/Tiny")
    assert hub.fetched == []
    assert 120_000 < hub.peeked["m.gguf"] < 4 * 130_000


def test_an_unsupported_weight_type_is_refused_from_the_header(hub, tmp_path):
    (hub.folder / "m.gguf").write_bytes(raw_gguf(tensors=[tensor_entry(dimensions=(256,), kind=15)]))
    with pytest.raises(ModelError, match="unsupported weight type Q8_K"):
        visum.load("hf:user/Tiny", save_projector(tmp_path / "own"))
    assert hub.fetched == []


@pytest.mark.parametrize("ranges", [True, False])
def test_a_preview_has_the_real_settings_and_shapes(hub, ranges):
    tensors = {name: np.ones((2, 8), np.float32) for name in "abc"}
    metadata = {"llama.embedding_length": 8, "tokenizer.ggml.tokens": list(map(str, range(30_000)))}
    save_gguf(hub.folder / "m.gguf", "llama", metadata, tensors, split_max_tensors=2)
    hub.add_gguf("mmproj.gguf")
    hub.ranges, seen = ranges, []
    real = open_model("hf:user/Tiny", check=seen.append).text
    assert seen[0].text.metadata.values == real.metadata.values
    assert {name: tensor.shape for name, tensor in seen[0].text.tensors.items()} == dict.fromkeys("abc", (2, 8))


@pytest.mark.parametrize("name", tiny.NAMES)
@pytest.mark.parametrize("gguf", [False, True])
@pytest.mark.filterwarnings("ignore:.*licen[cs]e")
def test_every_family_passes_the_check_and_is_pulled_whole(hub, capsys, name, gguf):
    shutil.copytree(tiny.gguf_pair(name)[0].parent if gguf else tiny.checkpoint(name), hub.folder, dirs_exist_ok=True)
    parser = CommandParser()
    pull.configure(parser)
    pull.execute(parser.parse_args(["user/Tiny"]))
    assert hub.peeked
    assert sorted(hub.fetched) == sorted(path.name for path in hub.folder.iterdir())
    assert "snapshots" in capsys.readouterr().out
