"""A server of several models, through its routes."""

import math
import shutil
import socket
import weakref
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
import tiny
from server.harness import (
    Settings,
    bits,
    body,
    eventually,
    expected,
    parts,
    post_and_wait,
    refusal,
    serving,
    serving_all,
    uncached,
)

import visum
from visum.api.loading import check_and_open_backends
from visum.checkpoint.folder import Checkpoint
from visum.cli import main
from visum.server.offers import Offering, Wanted, offer_loaded

pytestmark = pytest.mark.filterwarnings("ignore:.*non-commercial")
FAMILIES = {"small": "smolvlm", "liquid": "lfm2-vl", "boxes": "locate-anything"}
PROMPT = [tiny.picture(60, 40), "What is it?"]


def offering(notes=None, context=None, **settings):
    backends, note = check_and_open_backends("cpu", "exact", 1, None, None), ([] if notes is None else notes).append
    shared = {"threads": 1, "context": context, "cache_mb": 4, "progress": False, "note": note}
    return Offering(settings=Settings(port=0, **settings), backends=backends, **shared)


def wanted(*names):
    return [Wanted(name, str(tiny.checkpoint(FAMILIES[name]))) for name in names]


@pytest.fixture(scope="module")
def offers():
    return offering().named(wanted(*FAMILIES))


@pytest.fixture
def server(offers):
    with serving_all(offers, memory_bytes=sum(offer.memory_bytes for offer in offers) - 1) as client:
        yield client


def loaded(server):
    return [model["name"].removesuffix(":latest") for model in server.get("/api/ps").json()["models"]]


def test_models_are_listed_and_described_without_loading_them(server, offers):
    assert [model["id"] for model in server.get("/v1/models").json()["data"]] == list(FAMILIES)
    assert server.get("/v1/models/Liquid:latest").json()["id"] == "liquid"
    assert [server.get("/props", params={"model": name}).json()["locates"] for name in FAMILIES] == [False, False, True]
    assert offers[2].profile == offer_loaded(uncached("locate-anything"), Settings()).profile
    assert (
        "boxes" in refusal(server.post("/v1/locate", json={"model": "small", "image": "", "phrases": ["a"]}))["message"]
    )
    for name in ("large", str(tiny.checkpoint("smolvlm")), "smolvlm-256m"):
        assert "This server has small, liquid, boxes." in refusal(server.chat(model=name), 404)["message"]
    assert server.get("/health").is_success and not loaded(server) and server.metric("visum_models_bytes") == 0


def test_ollama_is_told_each_models_size_and_type(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    folder, (text, _) = tiny.checkpoint("smolvlm"), tiny.gguf_pair("smolvlm", "q8_0")
    models = [Wanted("a", str(folder)), Wanted("b", str(text)), Wanted("c", str(folder), None, {"quantize": "q4_k_m"})]
    stored = Checkpoint(folder, "a").tensors.values()
    count, (kind,) = sum(math.prod(tensor.shape) for tensor in stored), {tensor.type.name for tensor in stored}
    with serving_all(offering().named(models)) as server:
        shown = [server.post("/api/show", json={"model": name}).json() for name in "abc"]
        details = [model["details"] for model in server.get("/api/tags").json()["models"]]
    assert details == [model["details"] for model in shown]
    assert [model["model_info"]["general.parameter_count"] for model in shown] == [count] * 3
    assert {model["parameter_size"] for model in details} == {f"{count / 1e6:.2f}M"}
    assert [(model["format"], model["quantization_level"]) for model in details] == [
        ("safetensors", kind),
        ("gguf", "Q8_0"),
        ("safetensors", "Q4_K_M"),
    ]


def test_each_model_gives_its_own_answer_under_a_budget_that_holds_two(server):
    names = [*FAMILIES] * 3
    with ThreadPoolExecutor(len(names)) as pool:
        responses = list(pool.map(lambda name: server.chat(parts(PROMPT), model=f"{name.upper()}:latest"), names))
    assert list(map(bits, responses)) == [expected(PROMPT, family) for family in FAMILIES.values()] * 3
    assert [response.json()["model"] for response in responses] == names
    assert len(loaded(server)) == 2 and server.metric("visum_cache_bytes", cache="images") > 0
    assert server.chat().json()["model"] == "small"


def test_ollamas_keep_alive_loads_keeps_and_frees_a_model(server):
    def keep(value, **more):
        return server.post(
            "/api/generate", json={"model": "liquid", "keep_alive": value, "stream": False} | more
        ).json()

    assert keep(-1)["done_reason"] == "load" and server.get("/api/ps").json()["models"][0]["expires_at"] > "2900"
    weights = weakref.ref(server.server.service._residency.residents[1].model._decoder.executable)
    assert keep(0)["done_reason"] == "unload" and not loaded(server)
    eventually(lambda: server.metric("visum_models_bytes") == 0)
    assert weights() is None
    assert keep("10ms", prompt="Hello", options={"num_predict": 2})["eval_count"] == 2
    eventually(lambda: not loaded(server))
    assert server.metric("visum_model_loads_total", model="liquid", outcome="loaded") == 2


def test_a_model_that_is_served_alone_stays_and_answers_to_any_name():
    with serving(uncached(), alias="mine") as server:
        assert server.post("/api/generate", json={"model": "other", "keep_alive": 0}).is_success
        assert server.post(
            "/api/generate", json={"keep_alive": 0, "prompt": "Hi", "options": {"num_predict": 1}}
        ).is_success
        assert bits(server.chat(model="other")) == expected("Hello") and loaded(server) == ["mine"]


def test_the_cached_models_are_served_and_a_lost_one_is_not_downloaded(tmp_path, monkeypatch):
    from huggingface_hub import constants

    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setenv("HF_ASSETS_CACHE", str(tmp_path / "assets"))
    monkeypatch.setenv("OLLAMA_MODELS", str(tmp_path))
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    downloads = []
    monkeypatch.setattr(
        "visum.checkpoint.hub.HubModel.download", lambda model, *_: downloads.append(model) or model.offline()
    )
    with pytest.raises(visum.ModelError, match=r"this machine has none to serve"):
        offering().on_this_machine()

    name, repository = (
        "HuggingFaceTB/SmolVLM-256M-Instruct",
        tmp_path / "hub/models--HuggingFaceTB--SmolVLM-256M-Instruct",
    )
    shutil.copytree(tiny.checkpoint("smolvlm"), repository / "snapshots" / ("a" * 40))
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text("a" * 40)
    assert [offer.name for offer in offering().on_this_machine()] == [name]
    with serving_all(offering().named([Wanted(None, "smolvlm-256m")])) as server:
        downloads.clear()
        repository.rename(tmp_path / "moved")
        assert "could not be loaded" in refusal(server.chat(model=name), 503)["message"]
        (tmp_path / "moved").rename(repository)
        assert bits(server.chat(model="smolvlm-256m")) == expected("Hello")
    assert not downloads


def test_a_gguf_file_finds_its_projector():
    (offer,) = offering().named([Wanted("packed", str(tiny.gguf_pair("smolvlm")[0]))])
    assert offer.load().ask(PROMPT, max_tokens=6).output_ids == expected(PROMPT)[0]


def test_a_default_is_for_the_models_that_can_honour_it(monkeypatch):
    monkeypatch.setattr(type(uncached("lfm2-vl")._family), "reasoning_markers", ("<think>", "</think>"))
    thinker = replace(wanted("liquid")[0], changes={"chat_template": "{{ messages[0].content }}{{ enable_thinking }}"})
    notes, defaults = [], {"think": True, "decode": "hybrid", "max_tokens": 3}
    liquid, boxes = offering(notes, defaults=defaults).named([thinker, *wanted("boxes")])
    assert liquid.defaults == {"think": True, "max_tokens": 3}
    assert boxes.defaults == {"decode": "hybrid", "max_tokens": 3, "template_arguments": {}}
    assert notes == ["--decode does not apply to liquid.", "--think does not apply to boxes."]


def test_the_estimate_counts_the_weights_and_states_that_a_model_really_holds():
    short, long = (offering(context=context, parallel=3).named(wanted("small"))[0] for context in (256, 512))
    model = long.load()
    state = model._decoder.new_state()
    state.reserve(256)
    assert model.context == 512 and long.memory_bytes - short.memory_bytes == 3 * state.nbytes
    packed = sum(sum(runner.executable.lowered.weights._sizes) for runner in (model._encoder, model._decoder))
    assert short.memory_bytes == packed + 3 * state.nbytes + ((4 + 192) << 20)


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--add-model a=/no/such/model", "no such file"),
        ("--add-model a=MODEL --add-model A:latest=MODEL", "two models are called A:latest"),
        ("--add-model a=MODEL --think on", "a: thinking cannot be turned on"),
        ("--add-model a=MODEL --idle-timeout -2", "--idle-timeout must be"),
        ("--add-model a=MODEL --quantize q8_0", "--quantize is for the model of -m"),
        ("-m MODEL --models-ram 100", "Name the model with --add-model"),
    ],
)
def test_bad_flags_fail_at_the_start(flags, cause, capsys):
    words = [word.replace("MODEL", str(tiny.checkpoint("smolvlm"))) for word in flags.split()]
    assert main(["serve", "--port", "0", "-t", "1", "--backend", "cpu", *words]) == 1
    assert cause in capsys.readouterr().err


def test_a_model_with_no_name_and_one_over_the_budget(capsys):
    with pytest.raises(SystemExit):
        main(["serve", "--add-model", "model.gguf"])
    assert "is not NAME=MODEL" in capsys.readouterr().err
    with pytest.raises(visum.ModelError, match=r"small: its weights need .* Raise --models-ram"):
        offering(memory_bytes=1000).named(wanted("small"))


def test_a_client_that_does_not_read_keeps_no_model_loaded(offers):
    with serving_all(offers, idle_seconds=0) as server:
        server.server._socket.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 4096)
        with post_and_wait(server, body(stream=True, max_tokens=60, ignore_eos=True, top_logprobs=100)):
            eventually(lambda: server.metric("visum_tokens_total", kind="completion") and not loaded(server))
            assert server.metric("visum_requests_sending") == 1


def test_a_picture_budget_is_for_the_models_that_can_keep_it():
    fixed, notes = Wanted("fixed", str(tiny.checkpoint("gemma-3"))), []
    small, large = offering(notes, defaults={"image_max_tokens": 2}).named([*wanted("liquid"), fixed])
    assert (small.defaults, large.defaults) == ({"image_max_tokens": 2}, {})
    assert notes == ["--image-max-tokens does not apply to fixed."]
    with pytest.raises(visum.RequestError, match="fixed: this model needs at least"):
        offering(defaults={"image_max_tokens": 2}).named([fixed])
