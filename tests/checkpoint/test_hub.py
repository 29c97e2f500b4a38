"""The real hub client against an in-memory hub."""

import json
import shutil
import subprocess
import sys
import threading
import warnings
from http.server import BaseHTTPRequestHandler, HTTPServer

import huggingface_hub
import pytest
from checkpoint.fake_hub import COMMIT
from checkpoint.model_files import save_checkpoint, save_projector, save_text_model
from huggingface_hub import constants

from visum.checkpoint.hub_cache import cache_folder
from visum.checkpoint.sources import open_model
from visum.errors import ModelError


def snapshot():
    return cache_folder() / "models--user--Tiny" / "snapshots" / COMMIT


def test_only_the_needed_files_are_fetched_and_nothing_is_printed(hub, capfd):
    save_checkpoint(hub.folder, sharded=True)
    needed = [path.name for path in hub.folder.iterdir()] + ["chat_template.jinja", "merges.txt"]
    (hub.folder / "onnx").mkdir()
    for name in (*needed[-2:], "onnx/config.json", "pytorch_model.bin", "model.fp16.safetensors", "code.py", "m.gguf"):
        (hub.folder / name).write_text("x")
    checkpoint = open_model("user/Tiny")
    assert (checkpoint.name, checkpoint.tensors["b.weight"].to_float().tolist()) == ("Tiny", [2] * 4)
    assert sorted(hub.fetched) == sorted(needed)
    assert capfd.readouterr() == ("", "")


def test_progress_shows_on_a_terminal(hub, capsys, monkeypatch):
    save_checkpoint(hub.folder)
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    open_model("user/Tiny")
    assert capsys.readouterr().err == ""
    shutil.rmtree(cache_folder())
    open_model("user/Tiny", progress=True)
    assert "100%" in capsys.readouterr().err


def test_a_cached_model_needs_neither_the_network_nor_the_slow_imports(hub):
    hub.add_gguf("m-Q8_0.gguf", "mmproj.gguf")
    save_checkpoint(hub.folder)
    open_model("user/Tiny")
    open_model("hf:user/Tiny")
    script = (
        "import sys; sys.modules.update(huggingface_hub=None, gguf=None, socket=None)\n"
        "from visum.checkpoint.sources import open_model\n"
        "print(sorted(open_model('user/Tiny').tensors), open_model('hf:user/Tiny').text.path.name)"
    )
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert (result.stdout, result.stderr) == ("['a.weight', 'b.weight'] m-Q8_0.gguf\n", "")


def test_an_interrupted_download_goes_on_with_the_missing_files(hub):
    save_checkpoint(hub.folder, sharded=True)
    hub.refused = "model-00002-of-00002.safetensors"
    with pytest.raises(ModelError, match="finished files are kept"):
        open_model("user/Tiny")
    hub.refused = None
    assert sorted(open_model("user/Tiny").tensors) == ["a.weight", "b.weight"]
    assert sorted(hub.fetched) == sorted(path.name for path in hub.folder.iterdir())


def test_a_missing_small_file_is_fetched_if_the_hub_is_there(hub):
    (save_checkpoint(hub.folder) / "extra.json").write_text('{"size": 3}')
    open_model("user/Tiny")
    (snapshot() / "extra.json").unlink()
    hub.online = False
    checkpoint = open_model("user/Tiny")
    with pytest.raises(ModelError, match=r"extra\.json is not in the cache"):
        checkpoint.settings("extra.json")
    with pytest.raises(ModelError, match="this is a checkpoint"):
        open_model("user/Tiny", save_projector(hub.folder.parent / "p"))
    hub.online = True
    assert open_model("user/Tiny").settings("extra.json").values == {"size": 3}


@pytest.mark.parametrize(
    ("name", "quants", "text", "mmproj"),
    [
        ("user/Tiny", "F16 Q4_K_M Q8_0", "Q4_K_M", "Q8_0"),
        ("hf:user/Tiny", "F16 Q2_K Q8_0", "Q8_0", "Q8_0"),
        ("hf:user/Tiny", "F16 Q2_K", "F16", "f16"),
        ("hf:user/Tiny:f16", "BF16 F16", "F16", "f16"),
        ("hf:user/Tiny:Q4_K", "Q4_K_M q4_k", "q4_k", "Q8_0"),
        ("user/Tiny:q8_0", "Q4_K_M Q8_0", "Q8_0", "Q8_0"),
    ],
)
def test_the_choice_of_a_pair(hub, name, quants, text, mmproj):
    hub.add_gguf(*(f"tiny-{quant}.gguf" for quant in quants.split()), "mmproj-Q8_0.gguf", "mmproj-f16.gguf")
    hub.add_gguf("imatrix.gguf")
    (hub.folder / "config.json").write_text("{}")
    expected = [f"tiny-{text}.gguf", f"mmproj-{mmproj}.gguf"]
    pair = open_model(name)
    assert [pair.text.path.name, pair.mmproj.path.name] == sorted(hub.fetched, reverse=True) == expected
    requests = hub.requests
    assert (open_model(name).text.path, hub.requests) == (pair.text.path, requests)


def test_split_files_in_a_subfolder(hub):
    (hub.folder / "Q8_0").mkdir()
    save_text_model(hub.folder / "Q8_0" / "tiny[1]-Q8_0.gguf", split_max_tensors=1)
    hub.add_gguf("MMPROJ.GGUF")
    assert [tensor.to_float().mean() for tensor in open_model("hf:user/Tiny").text.tensors.values()] == [0, 1, 2]


def test_a_given_projector_is_not_fetched(hub, tmp_path):
    hub.add_gguf("tiny.gguf", "mmproj.gguf")
    assert open_model("hf:user/Tiny", save_projector(tmp_path / "own")).mmproj.path == tmp_path / "own"
    assert hub.fetched == ["tiny.gguf"]


@pytest.mark.parametrize(
    ("name", "files", "cause"),
    [
        ("user/Other", "", "no such repository"),
        ("user/a..b", "", "no such repository"),
        ("user/Tiny", "README.md", "no config.json and no GGUF model"),
        ("user/Tiny", "config.json pytorch_model.bin", "only in pickle format"),
        ("hf:user/Tiny", "config.json model.safetensors", "this is a checkpoint"),
        ("hf:user/Tiny", "m.gguf", "no mmproj file"),
        ("hf:user/Tiny", "m-00001-of-00002.gguf mmproj.gguf", "m-00002-of-00002.gguf of a split model is missing"),
        ("user/Tiny", "config.json model.safetensors adapter_model.safetensors", "holds an adapter"),
        ("user/Tiny", "adapter_config.json adapter_model.safetensors", "holds an adapter"),
        ("user/Tiny@v9", "config.json model.safetensors", "no branch, tag or commit v9"),
        ("hf:user/Tiny:Q2_K", "m-Q8_0.gguf mmproj.gguf", "no Q2_K file. Choose from m-Q8_0.gguf"),
    ],
)
def test_unusable_repositories_are_refused_before_any_download(hub, name, files, cause):
    for file in files.split():
        (hub.folder / file).write_text("x")
    with pytest.raises(ModelError, match=cause):
        open_model(name)
    assert hub.fetched == []


def test_a_quantised_checkpoint_is_refused_before_its_weights(hub):
    save_checkpoint(hub.folder, quantization_config={"quant_method": "gptq"})
    with pytest.raises(ModelError, match="gptq"):
        open_model("user/Tiny")
    assert "model.safetensors" not in hub.fetched


def test_gated_unreachable_and_offline(hub, monkeypatch):
    save_checkpoint(hub.folder)
    hub.gated = True
    with pytest.raises(ModelError, match=r"gated.*HF_TOKEN"):
        open_model("user/Tiny")
    hub.online, hub.requests = False, 0
    with pytest.raises(ModelError, match=r"could not be reached \(no route\)"):
        open_model("user/Tiny")
    assert hub.requests == 1
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(ModelError, match="HF_HUB_OFFLINE forbids"):
        open_model("user/Tiny")


@pytest.mark.parametrize(
    ("status", "cause"), [(429, "limiting the rate.*Wait a few minutes"), (503, "HTTP 503.*later"), (403, "refused")]
)
def test_an_answer_of_the_hub_is_not_called_a_bad_connection(hub, status, cause):
    hub.status = status
    with pytest.raises(ModelError, match=cause) as caught:
        open_model("user/Tiny")
    assert "connection" not in str(caught.value)


def test_a_failed_xet_download_is_put_into_words(hub, monkeypatch, tmp_path):
    pytest.importorskip("hf_xet")

    class Storage(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_error(404)

    save_checkpoint(hub.folder)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_XET", False)
    monkeypatch.setenv("HF_XET_CACHE", str(tmp_path / "xet"))
    with HTTPServer(("127.0.0.1", 0), Storage) as server:
        hub.xet = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        with pytest.raises(ModelError, match=r"download failed.*HF_HUB_DISABLE_XET=1"):
            open_model("user/Tiny")
        server.shutdown()


def fetch_one_by_one(*names):
    """As transformers fills the cache, with no list of the repository's files."""
    for name in names:
        huggingface_hub.hf_hub_download("user/Tiny", name, cache_dir=cache_folder())


@pytest.mark.parametrize("listed", [True, False])
def test_a_part_of_a_model_in_the_cache_is_not_taken_for_the_whole(hub, listed):
    (save_checkpoint(hub.folder) / "preprocessor_config.json").write_text('{"size": 3}')
    some = ["config.json", "tokenizer.json", "model.safetensors"]
    if listed:
        huggingface_hub.snapshot_download("user/Tiny", allow_patterns=some, cache_dir=cache_folder())
    else:
        fetch_one_by_one(*some)
    hub.online = False
    with pytest.raises(ModelError, match=r"The cache lacks preprocessor_config\.json"):
        open_model("user/Tiny")
    hub.online = True
    assert open_model("user/Tiny").settings("preprocessor_config.json").values == {"size": 3}
    assert hub.fetched.count("model.safetensors") == 1


def test_a_cache_with_no_list_serves_without_the_hub_and_says_what_it_cannot_know(hub):
    (save_checkpoint(hub.folder) / "preprocessor_config.json").write_text("{}")
    (hub.folder / "chat_template.jinja").write_text("x")
    fetch_one_by_one(*(path.name for path in hub.folder.iterdir()))
    hub.online = False
    with pytest.warns(
        UserWarning, match="has no processor_config.json, generation_config.json, tokenizer_config.json,"
    ):
        open_model("user/Tiny")
    hub.online = True
    for name in ("processor_config.json", "generation_config.json", "tokenizer_config.json"):
        with pytest.raises(huggingface_hub.errors.EntryNotFoundError):
            fetch_one_by_one(name)
    hub.online = False
    with warnings.catch_warnings(action="error"):
        assert sorted(open_model("user/Tiny").tensors) == ["a.weight", "b.weight"]


def test_a_whole_model_that_another_program_cached_needs_no_network(hub):
    save_checkpoint(hub.folder)
    huggingface_hub.snapshot_download("user/Tiny", cache_dir=cache_folder())
    hub.requests = 0
    assert (open_model("user/Tiny").folder, hub.requests) == (snapshot(), 0)


def edition(name, **options):
    return open_model(name, **options).config.values["edition"]


@pytest.mark.parametrize("revision", ["v1.0", "refs/pr/3", COMMIT])
def test_a_revision_is_named_after_an_at_sign(hub, revision):
    save_checkpoint(hub.folder, edition=1)
    hub.tag("v1.0" if revision == COMMIT else revision)
    save_checkpoint(hub.folder, edition=2)
    assert (edition(f"user/Tiny@{revision}"), edition("user/Tiny")) == (1, 2)
    hub.requests = 0
    assert (edition(f"user/Tiny@{revision}"), edition("user/Tiny"), hub.requests) == (1, 2, 0)


@pytest.mark.parametrize("name", ["hf:user/Tiny:F16@old", "user/Tiny@old:F16"])
def test_a_revision_of_a_gguf_pair(hub, name):
    hub.add_gguf("m-F16.gguf", "m-Q8_0.gguf", "mmproj.gguf")
    hub.tag("old")
    (hub.folder / "m-F16.gguf").unlink()
    assert open_model(name).text.path == snapshot() / "m-F16.gguf"


def test_a_refresh_takes_the_newer_commit_and_a_failed_one_loses_nothing(hub):
    save_checkpoint(hub.folder, edition=1)
    assert edition("user/Tiny") == 1
    hub.tag("old")
    save_checkpoint(hub.folder, sharded=True, edition=2)
    (hub.folder / "model.safetensors").unlink()
    hub.refused = "model-00002-of-00002.safetensors"
    with pytest.raises(ModelError, match="HTTP 418"):
        edition("user/Tiny", refresh=True)
    hub.online, hub.refused = False, None
    with pytest.raises(ModelError, match="could not be reached"):
        edition("user/Tiny", refresh=True)
    assert edition("user/Tiny") == 1
    hub.online = True
    assert [edition("user/Tiny", refresh=refresh) for refresh in (False, True, False)] == [1, 2, 2]


def test_an_update_by_another_program_is_followed(hub):
    save_checkpoint(hub.folder, edition=1)
    assert edition("user/Tiny") == 1
    hub.tag("old")
    (hub.folder / "config.json").write_text(json.dumps({"edition": 2}))
    huggingface_hub.snapshot_download("user/Tiny", cache_dir=cache_folder())
    assert edition("user/Tiny") == 2


def test_the_order_of_the_cache_variables(tmp_path, monkeypatch):
    steps = [
        ("XDG_CACHE_HOME", "xdg", "xdg/huggingface/hub"),
        ("HF_HOME", "home", "home/hub"),
        ("HUGGINGFACE_HUB_CACHE", "old", "old"),
        ("HF_HUB_CACHE", "new", "new"),
    ]
    monkeypatch.setenv("HOME", str(tmp_path))
    for variable, _, _ in steps:
        monkeypatch.delenv(variable, raising=False)
    assert cache_folder() == tmp_path / ".cache/huggingface/hub"
    for variable, value, expected in steps:
        monkeypatch.setenv(variable, f"~/{value}")
        assert cache_folder() == tmp_path / expected
