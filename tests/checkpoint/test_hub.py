"""The real hub client against an in-memory hub: no socket is opened."""

import hashlib
import importlib
import shutil
import subprocess
import sys

import pytest
from checkpoint.model_files import save_checkpoint, save_projector, save_text_model
from huggingface_hub import constants
from huggingface_hub.utils import _http, enable_progress_bars

from visum.checkpoint import hub_client
from visum.checkpoint.hub_cache import cache_folder
from visum.checkpoint.sources import open_model
from visum.errors import ModelError

http = importlib.import_module(hub_client._HttpError.__module__.split(".")[0])
COMMIT = "1" * 40


class FakeHub:
    """Serves `folder` as the repository user/Tiny."""

    def __init__(self, folder):
        self.folder, self.requests, self.fetched = folder, 0, []
        self.online, self.gated, self.refused = True, False, None

    def add_gguf(self, *names):
        for name in names:
            (self.folder / name).parent.mkdir(exist_ok=True)
            (save_projector if "mmproj" in name.lower() else save_text_model)(self.folder / name)

    def __call__(self, request):
        self.requests += 1
        path = request.url.path
        if not self.online:
            raise http.ConnectError("no route", request=request)
        if "/user/Tiny" not in path:
            return http.Response(404, headers={"X-Error-Code": "RepoNotFound"})
        files = {f.relative_to(self.folder).as_posix(): f.read_bytes() for f in self.folder.rglob("*") if f.is_file()}
        tags = {name: hashlib.sha1(name.encode() + data).hexdigest() for name, data in files.items()}
        if "/tree/" in path:
            tree = [{"type": "file", "path": name, "size": len(files[name]), "oid": tags[name]} for name in files]
            return http.Response(200, json=tree)
        if "/resolve/" not in path:
            return http.Response(200, json={"id": "user/Tiny", "sha": COMMIT})
        name = path.split(f"/{COMMIT}/")[1]
        if self.gated:
            return http.Response(401, headers={"X-Error-Code": "GatedRepo"})
        if name == self.refused:
            return http.Response(418)
        if request.method == "GET":
            self.fetched.append(name)
        return http.Response(200, headers={"X-Repo-Commit": COMMIT, "ETag": tags[name]}, content=files[name])


@pytest.fixture
def hub(tmp_path, monkeypatch):
    (tmp_path / "remote").mkdir()
    fake = FakeHub(tmp_path / "remote")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    for name in ("HF_HUB_DISABLE_TELEMETRY", "HF_HUB_DISABLE_IMPLICIT_TOKEN", "HF_HUB_DISABLE_XET"):
        monkeypatch.setattr(constants, name, True)
    monkeypatch.setattr(constants, "HF_TOKEN_PATH", str(tmp_path / "token"))
    enable_progress_bars()  # `visum verify` turns them off for its whole process
    hooks = {"request": [_http.hf_request_event_hook]}
    _http.set_client_factory(lambda: http.Client(transport=http.MockTransport(fake), event_hooks=hooks))
    yield fake
    _http.set_client_factory(_http.default_client_factory)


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


@pytest.mark.parametrize("keep_listing", [True, False])
def test_a_cached_model_needs_neither_the_network_nor_the_slow_imports(hub, keep_listing):
    hub.add_gguf("m-Q8_0.gguf", "mmproj.gguf")
    save_checkpoint(hub.folder)
    open_model("user/Tiny")
    open_model("hf:user/Tiny")
    if not keep_listing:
        shutil.rmtree(snapshot().parents[1] / "trees", ignore_errors=True)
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
    assert open_model("user/Tiny").settings("extra.json").values == {}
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
