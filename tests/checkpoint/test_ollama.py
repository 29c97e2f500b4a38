import hashlib
import json

import pytest
import tiny
from checkpoint.model_files import save_projector, save_text_model

import visum
from visum.checkpoint import ollama
from visum.checkpoint.sources import open_model
from visum.errors import ModelError


@pytest.fixture(autouse=True)
def isolated(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.delenv("OLLAMA_MODELS", raising=False)
    monkeypatch.setattr(ollama, "_LINUX_SERVICE_STORE", tmp_path / "service")


def names(pair):
    return pair.text.path.name, pair.mmproj.path.name


TEXT_BLOB, PROJECTOR_BLOB = "sha256-" + "a" * 64, "sha256-" + "b" * 64
LAYERS = {"model": "sha256:" + "a" * 64, "template": "sha256:" + "c" * 64, "projector": "sha256:" + "b" * 64}


def save_ollama(store, name, layers=LAYERS):
    (store / "blobs").mkdir(parents=True)
    save_text_model(store / "blobs" / TEXT_BLOB)
    save_projector(store / "blobs" / PROJECTOR_BLOB)
    manifest = store / "manifests" / name
    manifest.parent.mkdir(parents=True)
    entries = [{"mediaType": f"application/vnd.ollama.image.{kind}", "digest": d} for kind, d in layers.items()]
    manifest.write_text(json.dumps({"schemaVersion": 2, "layers": entries}))


@pytest.mark.parametrize(
    ("name", "manifest", "store"),
    [
        ("llava", "registry.ollama.ai/library/llava/latest", ".ollama/models"),
        ("LLaVA:7B-q4_k_m", "registry.ollama.ai/library/llava/7b-q4_K_M", "service"),
        ("someone/nano", "registry.ollama.ai/someone/nano/latest", "chosen"),
        ("hf.co/user/repo:Q8_0", "hf.co/user/repo/Q8_0", "chosen"),
    ],
)
def test_ollama_names(tmp_path, monkeypatch, name, manifest, store):
    save_ollama(tmp_path / store, manifest)
    if store == "chosen":
        monkeypatch.setenv("OLLAMA_MODELS", "~/chosen")
    before = sorted(tmp_path.rglob("*"))
    assert names(open_model(f"ollama:{name}")) == (TEXT_BLOB, PROJECTOR_BLOB)
    assert sorted(tmp_path.rglob("*")) == before
    assert names(open_model(f"ollama:{name}", save_projector(tmp_path / "own"))) == (TEXT_BLOB, "own")


@pytest.mark.parametrize(
    ("name", "layers", "cause"),
    [
        ("llava", LAYERS, r"no such model .*it has the tags 7b\).*ollama pull llava"),
        ("../llava", LAYERS, "not a model name"),
        ("llava:7b", {"model": LAYERS["model"]}, "no projector layer"),
        ("llava:7b", {}, "no GGUF model layer"),
        ("llava:7b", LAYERS | {"adapter": LAYERS["model"]}, "adapters are unsupported"),
        ("llava:7b", LAYERS | {"model": "../../x"}, "digest is not valid"),
        ("llava:7b", LAYERS | {"projector": LAYERS["template"]}, "projector blob is missing"),
    ],
)
def test_ollama_failures(tmp_path, name, layers, cause):
    save_ollama(tmp_path / "service", "registry.ollama.ai/library/llava/7b", layers)
    with pytest.raises(ModelError, match=cause):
        open_model(f"ollama:{name}")


def add_blob(store, content):
    data = content if isinstance(content, bytes) else json.dumps(content).encode()
    (store / "blobs" / f"sha256-{hashlib.sha256(data).hexdigest()}").write_bytes(data)
    return f"sha256:{hashlib.sha256(data).hexdigest()}"


def manifest_of(layers):
    return {"layers": [{"mediaType": f"application/vnd.ollama.image.{k}", "digest": d} for k, d in layers.items()]}


def tag_in_v2(store, content):
    """Newer stores link a tag to a blob."""
    link = store / "manifests-v2/ollama.com/library/llava/latest"
    link.parent.mkdir(parents=True)
    link.symlink_to(f"../../../../blobs/{add_blob(store, content).replace(':', '-')}")


@pytest.fixture
def store(tmp_path):
    """With a manifest of the older layout that cannot be used, as an upgrade leaves one."""
    save_ollama(tmp_path / "service", "registry.ollama.ai/library/llava/latest", {"model": LAYERS["model"]})
    return tmp_path / "service"


@pytest.mark.parametrize("name", ["llava", "ollama.com/library/llava", "registry.ollama.ai/library/llava:latest"])
def test_the_newer_layout_comes_first(store, name):
    tag_in_v2(store, manifest_of(LAYERS))
    assert names(open_model(f"ollama:{name}")) == (TEXT_BLOB, PROJECTOR_BLOB)


@pytest.mark.parametrize("build", ["llamacpp", "inline", "ggml"])
def test_a_manifest_list_gives_the_gguf_build_that_was_pulled(store, build):
    whole, absent = add_blob(store, manifest_of(LAYERS)), f"sha256:{'0' * 64}"
    children = [
        {"runner": "mlx", "digest": add_blob(store, manifest_of({"tensor": absent}))},
        {"runner": "ggml", "digest": whole if build == "ggml" else add_blob(store, manifest_of({}))},
        {"runner": "llamacpp"}
        | {"llamacpp": {"digest": whole}, "inline": manifest_of(LAYERS)}.get(build, {"digest": absent}),
    ]
    tag_in_v2(store, {"mediaType": "application/vnd.ollama.manifest.list.v2+json", "manifests": children})
    assert names(open_model("ollama:llava")) == (TEXT_BLOB, PROJECTOR_BLOB)


def test_a_manifest_list_with_no_gguf_build(store):
    tag_in_v2(store, {"manifests": [{"runner": "mlx", "digest": add_blob(store, manifest_of({}))}]})
    with pytest.raises(ModelError, match="builds for mlx, and the store holds none that is GGUF"):
        open_model("ollama:llava")


def load_with(store, **layers):
    """The tiny SmolVLM as an Ollama model, and as a plain pair."""
    pair = tiny.gguf_pair("smolvlm")
    layers |= {"model": pair[0].read_bytes(), "projector": pair[1].read_bytes()}
    tag_in_v2(store, manifest_of({kind: add_blob(store, content) for kind, content in layers.items()}))
    return visum.load("ollama:llava", threads=1), visum.load(*pair, threads=1)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("params", "options"),
    [
        ({"temperature": 0, "num_keep": 4, "seed": -1, "mirostat": 0}, {}),
        ({"top_p": 0.99, "seed": 0}, {"temperature": 0.8, "top_k": 40, "top_p": 0.99, "seed": 0}),
        ({"repeat_penalty": 0.1}, {"repeat_penalty": 0.1, "repeat_last_n": 64}),
        ({"presence_penalty": -50, "repeat_last_n": 2}, {"presence_penalty": -50, "repeat_last_n": 2}),
        ({"stop": list("aeiou")}, {"stop": list("aeiou")}),
    ],
)
def test_the_params_layer_gives_the_default_options(store, params, options):
    preset, plain = load_with(store, params=params | {"num_predict": 12, "num_ctx": 99})
    answer = preset.ask("Hi").output_ids
    assert answer == plain.ask("Hi", max_tokens=12, **options).output_ids
    assert (answer != plain.ask("Hi", max_tokens=12).output_ids) == bool(options)
    assert (preset.context, len(preset.ask("Hi", max_tokens=1).output_ids)) == (99, 1)


def test_what_is_not_applied_is_named(store):
    with pytest.warns(UserWarning) as caught:
        load_with(store, template=b"{{ .Prompt }}", messages=[], params={"typical_p": 0.5})
    template, others = (str(warning.message) for warning in caught)
    assert "TEMPLATE is in Go's template language" in template
    assert "does not apply its PARAMETER typical_p, MESSAGE," in others


def test_a_bad_parameter_is_refused_at_load(store):
    with pytest.raises(ModelError, match=r"ollama:llava's Modelfile.*stop"):
        load_with(store, params={"stop": [1]})
