"""Short names, `visum models`, and `visum info` on a model that has not been downloaded."""

import json
import re
import shutil
from pathlib import Path

import pytest
import tiny
from checkpoint.test_ollama import PROJECTOR_BLOB, TEXT_BLOB, save_ollama

import visum
from visum.api.catalogue import installed
from visum.checkpoint import catalogue
from visum.checkpoint.catalogue import CATALOGUE, Entry, long_name, source_checkpoint
from visum.checkpoint.hub_cache import cache_folder
from visum.checkpoint.sources import hub_model
from visum.cli import main


@pytest.fixture(autouse=True)
def store(hub, tmp_path, monkeypatch):
    """The hub's one repository has a checkpoint and a GGUF pair, and each has a short name."""
    monkeypatch.setenv("OLLAMA_MODELS", str(tmp_path / "ollama"))
    shutil.copytree(tiny.checkpoint("smolvlm"), hub.folder, dirs_exist_ok=True)
    for file, name in zip(tiny.gguf_pair("smolvlm"), ("tiny-F32.gguf", "mmproj-F32.gguf"), strict=True):
        shutil.copy(file, hub.folder / name)
    for entry in Entry("tiny", "user/Tiny", "", 0, 0), Entry("tiny-pair", "user/Tiny", "", 0, 0, "user/Tiny:F32"):
        monkeypatch.setitem(catalogue._BY_NAME, entry.name, entry)
    return tmp_path / "ollama"


def printed(capsys, *words):
    capsys.readouterr()
    assert main([*words, "--json"]) == 0
    return json.loads(capsys.readouterr().out)


def test_what_names_stand_for():
    assert long_name("SmolVLM-256M@v1") == "HuggingFaceTB/SmolVLM-256M-Instruct@v1"
    assert long_name("qwen3-vl-2b") == "hf:Qwen/Qwen3-VL-2B-Instruct-GGUF:Q4_K_M"
    assert long_name("qwen3-vl-2b:Q8_0@v1") == "hf:Qwen/Qwen3-VL-2B-Instruct-GGUF:Q8_0@v1"
    assert source_checkpoint("qwen3-vl-2b:Q8_0@v1") == "Qwen/Qwen3-VL-2B-Instruct"
    assert [source_checkpoint(name) for name in ("smolvlm-256m", "hf:a/b", Path("qwen3-vl-2b"))] == [None] * 3
    for entry in CATALOGUE:
        assert hub_model(entry.name.upper()).repo == (entry.gguf or entry.checkpoint).partition(":")[0]


def test_the_manual_lists_the_catalogue():
    page = (Path(__file__).parents[2] / "docs/models.md").read_text(encoding="utf-8")
    assert [entry.name for entry in CATALOGUE if f"| `{entry.name}` | `{entry.model}` |" not in page] == []


def test_a_short_name_loads_the_hubs_model_unless_it_is_a_path(hub):
    Path("user").mkdir()  # which would make the long name a mistyped path
    assert (visum.load("TINY").name, visum.load("tiny-pair").name) == ("Tiny", "tiny-F32.gguf")
    shutil.copytree(tiny.checkpoint("lfm2-vl"), "tiny")
    assert visum.load("tiny").family == "LFM2-VL"


def test_convert_takes_the_checkpoint_of_a_name_that_stands_for_a_pair(hub):
    assert main(["convert", "tiny-pair", "--mmproj"]) == 0
    assert Path("mmproj-Tiny-f16.gguf").is_file()
    assert not [name for name in hub.fetched if name.endswith(".gguf")]


def test_a_job_resumes_under_the_other_name():
    shutil.copy(Path(__file__).parents[2] / "examples/receipt.png", "a.png")
    results = []
    for name in ("tiny", "user/Tiny"):
        assert main(["batch", "-m", name, "-p", "Hi", "-n", "1", "-t", "1", "-o", "out.jsonl", "a.png"]) == 0
        results.append(Path("out.jsonl").read_text())
    assert results[0] == results[1]


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        ("granit-docling", "granite-docling"),
        ("SmolVLM-500M-Instruct", "smolvlm-500m"),
        ("qwen3-vl:4b", "qwen3-vl-4b"),
        ("qwen3-vl", "qwen3-vl-2b or qwen3-vl-4b or qwen3-vl-8b"),
        ("smolvlm-256m.gguf", None),
        ("zebra", None),
    ],
)
def test_a_near_miss(hub, typed, meant):
    with pytest.raises(visum.ModelError, match="no such file or folder") as raised:
        visum.load(typed)
    assert (re.findall(r"Did you mean (.*)\?", str(raised.value)), hub.requests) == ([meant] if meant else [], 0)


@pytest.mark.parametrize(
    ("command", "megabytes", "names"),
    [
        (["run"], 16000, ["smolvlm-500m", "qwen3-vl-4b"]),
        (["chat"], 4096, ["smolvlm-500m", "qwen3-vl-2b"]),
        (["run"], 800, ["smolvlm-256m"]),
        (["verify", "--image", "a.png"], 16000, ["smolvlm-500m"]),
        (["locate", "--image", "a.png"], 2500, ["qwen3-vl-2b"]),
        (["locate", "--image", "a.png"], 1000, []),
    ],
)
def test_a_missing_model_gets_a_suggestion_that_fits(command, megabytes, names, capsys, monkeypatch):
    monkeypatch.setenv("VISUM_MEMORY_MB", str(megabytes))
    with pytest.raises(SystemExit) as leaving:
        main(command)
    assert (leaving.value.code, re.findall(r"-m (\S+) \(", capsys.readouterr().err)) == (2, names)


@pytest.mark.parametrize("name", ["tiny", "hf:user/Tiny"])
def test_info_fetches_no_weights_and_says_what_it_says_of_the_download(hub, capsys, name):
    before = printed(capsys, "info", name)
    assert not [file for file in hub.fetched if file.endswith((".gguf", ".safetensors"))]
    assert installed() == []
    assert main(["pull", name]) == 0
    after, (model,) = printed(capsys, "info", "-m", name), installed()
    assert (before.pop("download_bytes"), after.pop("download_bytes")) == (model.file_bytes, 0)
    assert before | {"files": None} == after | {"files": None}


def test_only_whole_models_that_run_are_listed_and_with_no_network(hub, store, capsys):
    for name in ("tiny", "tiny-pair"):
        assert main(["pull", name]) == 0
    save_ollama(store, "registry.ollama.ai/library/small/1b")
    for file, blob in zip(tiny.gguf_pair("smolvlm"), (TEXT_BLOB, PROJECTOR_BLOB), strict=True):
        shutil.copy(file, store / "blobs" / blob)
    (store / "blobs" / f"sha256-{'c' * 64}").touch()
    (store / "manifests/registry.ollama.ai/library/small/damaged").write_text("{")
    other = cache_folder() / "models--user--Text" / "snapshots" / ("2" * 40)
    other.mkdir(parents=True)
    for name in ("config.json", "tokenizer.json", "preprocessor_config.json", "model.safetensors"):
        (other / name).write_text('{"model_type": "bert"}')
    hub.requests = 0
    listed = [model["model"] for model in printed(capsys, "models")["installed"]]
    assert listed == ["user/Tiny", "hf:user/Tiny:F32", "ollama:small:1b"]
    assert {visum.load(model.model, model.mmproj, chat_template="chatml").family for model in installed()} == {
        "SmolVLM"
    }
    for name in ("model.safetensors", "mmproj-F32.gguf"):
        next(cache_folder().glob(f"models--user--Tiny/snapshots/*/{name}")).unlink()
    assert ([model.name for model in installed()], hub.requests) == (["ollama:small:1b"], 0)


def test_the_table_marks_estimates_and_what_does_not_fit(capsys, monkeypatch):
    monkeypatch.setenv("VISUM_MEMORY_MB", "2500")
    assert main(["models"]) == 0
    rows = {line.split()[0]: line.split()[1:7] for line in capsys.readouterr().out.splitlines() if line}
    assert rows["smolvlm-256m"] == ["0.5", "GB", "~0.6", "GB", "Apache-2.0", "yes"]
    assert rows["lightonocr-2"] == ["~2.0", "GB", "~2.7", "GB!", "Apache-2.0", "no"]
