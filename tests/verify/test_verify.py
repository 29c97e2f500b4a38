"""Honest models pass, and a request that cannot be checked is refused."""

import socket
import weakref

import numpy as np
import pytest
import tiny

from visum.layers.encoder_graph import EncoderGraph
from visum.ops.weight_types import WEIGHT_TYPES
from visum.verify import run
from visum.verify.tolerances import storage_error
from visum.verify.trace import relative_error, sketch

WITHOUT_TRANSFORMERS = ("locate-anything", "kimi-vl")


def errors(report):
    return {stage["stage"]: stage["error"] for stage in report["pictures"][0]["stages"]}


@pytest.mark.parametrize("converted", [False, True], ids=["checkpoint", "gguf"])
@pytest.mark.parametrize("name", tiny.NAMES)
def test_every_family_matches(verify, name, converted):
    report = verify(name, pair=tiny.gguf_pair(name) if converted else None)
    assert report["first_difference"] is None
    assert 0 < errors(report)["answer"] < 5e-5  # not 0: the two sides really are two
    notes = report["notes"]
    if name in WITHOUT_TRANSFORMERS:
        assert report["reference"].startswith("visum's NumPy back end")
        assert "transformers does not implement" in notes.pop(0)
    else:
        assert report["reference"].startswith("transformers")
    if "position embeddings" in errors(report):
        assert (notes, report["left_out"]) == ([], [])
    elif name == "gemma-4-unified":
        assert notes == ["position embeddings, patch embeddings, tower blocks: left out, as the model has no tower"]
    else:
        assert notes == ["position embeddings: left out, as the tower has no position table"]
        assert report["left_out"] == ["position embeddings"]


def test_a_stage_that_one_side_lacks_is_said_to_be_left_out(command, image, monkeypatch):
    tap = EncoderGraph.tap
    monkeypatch.setattr(EncoderGraph, "tap", lambda graph, x: tap(graph, x) if len(graph.program.taps) < 2 else x)
    status, out, _ = command("-m", tiny.checkpoint("smolvlm"), "--image", image())
    assert status == 0
    assert "note:      tower block 2: left out, as only one side shows it." in out.splitlines()
    assert out.splitlines()[-1] == "Every stage that could be compared matches."


def test_stages_in_order(verify):
    blocks = ["patch embeddings", "tower block 1", "tower block 2"]
    expected = ["prompt ids", "pixels", "position embeddings", *blocks, "projected rows", "first logits", "answer"]
    assert list(errors(verify("smolvlm"))) == expected


@pytest.mark.parametrize("name", ["smolvlm", "lfm2.5-vl", "llava-1.5", "locate-anything"])
def test_sweep_matches(verify, name):
    report = verify(name, "--sweep")
    assert report["first_difference"] is None
    assert len({tuple(picture["size"]) for picture in report["pictures"]}) >= 8


def test_sweep_goes_on_past_a_size_that_the_reference_cannot_take(verify, monkeypatch):
    from visum.verify.reference_models import Native

    inputs = Native.inputs

    def fussy(self, question, marker):
        if question.size == (23, 14):
            raise ValueError("too small")
        return inputs(self, question, marker)

    monkeypatch.setattr(Native, "inputs", fussy)
    report = verify("qwen3-vl", "--sweep")
    assert report["notes"] == ["sweep 23x14: left out, as the reference fails at that size"]
    assert report["matches"] and [picture["size"] for picture in report["pictures"][1:3]] == [[1021, 87], [131, 701]]


@pytest.mark.parametrize("precision", ["exact", "fast"])
@pytest.mark.parametrize("outtype", ["f16", "bf16", "q8_0"])
def test_tolerance_follows_the_arithmetic(verify, outtype, precision):
    report = verify("smolvlm", "--precision", precision, pair=tiny.gguf_pair("smolvlm", outtype))
    answer = report["pictures"][0]["stages"][-1]
    assert report["first_difference"] is None
    assert answer["tolerance"] < 200 * answer["error"]


@pytest.mark.parametrize("name", ["smolvlm", "lfm2-vl", "nanollava", "qwen3-vl", "gemma-3"])
@pytest.mark.parametrize("words", [("-p", "Look: <__media__> What?", "-sys", "Be brief."), ("-p", "See <image> and")])
def test_prompts_reach_both_sides(verify, name, words):
    report = verify(name, *words)
    assert report["first_difference"] is None


def test_each_picture_is_checked(verify, image):
    report = verify("smolvlm", "--image", image(30, 70))
    assert [picture["size"] for picture in report["pictures"]] == [[210, 90], [30, 70]]


@pytest.mark.parametrize("name", ["smolvlm", "nanollava"])
def test_reference_is_freed_before_visum_loads(verify, monkeypatch, name):
    from visum.verify import reference_side

    weights, alive = [], []
    trace, side = reference_side.TransformersSide.trace, run.VisumSide

    def watch(self, question):
        weights.extend(map(weakref.ref, [*self._reference.model.parameters(), *self._reference.tower.parameters()]))
        return trace(self, question)

    def load(*arguments):
        alive.append(sum(weight() is not None for weight in weights))
        return side(*arguments)

    monkeypatch.setattr(reference_side.TransformersSide, "trace", watch)
    monkeypatch.setattr(run, "VisumSide", load)
    verify(name)
    assert weights and alive == [0]


@pytest.mark.parametrize("name", ["smolvlm", "nanollava", "locate-anything"])
def test_no_checkpoint_code_and_no_network(verify, edited_checkpoint, monkeypatch, tmp_path, name):
    classes = dict.fromkeys(["AutoConfig", "AutoModel", "AutoModelForImageTextToText", "AutoProcessor"], "own.Own")
    edited_checkpoint(name, "tokenizer_config.json", auto_map={"AutoTokenizer": ["own.Own", "own.Own"]})
    folder = edited_checkpoint(name, auto_map=classes)
    (folder / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w').close()\nclass Own: pass\n")
    monkeypatch.setattr(socket, "getaddrinfo", lambda *_, **__: pytest.fail("a host was looked up"))
    monkeypatch.setattr(socket.socket, "connect", lambda *_: pytest.fail("a connection was opened"))
    assert verify(name, folder=folder)["matches"]
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (lambda: ["-m", tiny.gguf_pair("smolvlm")[0]], "--against CHECKPOINT"),
        (lambda: ["-m", tiny.checkpoint("smolvlm"), "--against", tiny.gguf_pair("smolvlm")[0]], "is GGUF"),
        (lambda: ["-m", tiny.gguf_pair("smolvlm")[0], "--against", tiny.checkpoint("lfm2-vl")], "is LFM2-VL"),
        (lambda: ["-m", tiny.checkpoint("locate-anything"), "--backend", "numpy"], "a run with itself"),
        (lambda: ["-m", tiny.checkpoint("smolvlm"), "-c", "20"], "the context holds 20"),
        (lambda: ["-m", tiny.checkpoint("smolvlm"), "-p", "<__media__><__media__>"], "one at a time"),
        (lambda: ["-m", tiny.checkpoint("smolvlm"), "-p", "<image>", "-sys", "Hi"], "no system message"),
    ],
)
def test_refused_before_any_model_loads(command, image, monkeypatch, words, message):
    monkeypatch.setattr(run, "_trace_transformers", None)
    monkeypatch.setattr(run, "VisumSide", None)
    status, out, err = command(*words(), "--image", image())
    assert (status, out) == (1, "")
    assert message in err


def test_missing_extra(command, verify, image, edited_checkpoint, monkeypatch):
    monkeypatch.setattr(run, "find_spec", lambda name: None)
    status, _, err = command("-m", tiny.checkpoint("smolvlm"), "--image", image())
    assert status == 1
    assert "torch, torchvision, transformers" in err and "[verify]" in err
    own_code = edited_checkpoint("locate-anything", auto_map={"AutoModel": "own.Own"})  # as it is published
    report = verify("locate-anything", folder=own_code)
    assert report["matches"] and "transformers is not installed" in report["notes"][0]


def test_the_named_class_outranks_the_model_type(verify, edited_checkpoint):
    folder = edited_checkpoint("lfm2-vl", model_type="lfm2-vl", architectures=["Lfm2VlForConditionalGeneration"])
    report = verify("lfm2-vl", folder=folder)
    assert report["matches"] and report["reference"].startswith("transformers")


def test_checkpoint_that_transformers_cannot_read(command, edited_checkpoint, image):
    folder = edited_checkpoint("smolvlm", "preprocessor_config.json", image_processor_type="NoSuchImageProcessor")
    status, _, err = command("-m", folder, "--image", image())
    assert status == 1
    assert "transformers cannot load it" in err


def test_weights_that_transformers_would_make_up(command, edited_checkpoint, image):
    vision = run.open_model(tiny.checkpoint("lfm2-vl")).config.values["vision_config"] | {"num_hidden_layers": 3}
    folder = edited_checkpoint("lfm2-vl", vision_config=vision, vision_feature_layer=-2)
    status, _, err = command("-m", folder, "--image", image())
    assert status == 1
    assert "finds no weights for" in err and "layers.2" in err


def test_sketch_keeps_distances_and_sees_every_value():
    random = np.random.default_rng(0)
    rows, noise = random.standard_normal((2, 2000, 768), np.float32)
    assert relative_error(sketch(rows + noise / 100), sketch(rows)) == pytest.approx(0.01, rel=0.1)
    changed = rows.copy()
    changed[1234, 567] += 1
    assert np.flatnonzero((sketch(changed) != sketch(rows)).any(axis=1)).tolist() == [1234]


@pytest.mark.parametrize("name", ["Q8_0", "Q5_0", "Q5_1", "Q4_0", "Q4_1"])
def test_storage_error_is_that_of_gguf_quantisers(name):
    import gguf

    kind = next(kind for kind in WEIGHT_TYPES.values() if kind.name == name)
    values = np.random.default_rng(0).standard_normal((64, 256), np.float32)
    stored = gguf.quantize(values, gguf.GGMLQuantizationType[name])
    measured = relative_error(kind.dequantise(stored).reshape(values.shape), values)
    assert storage_error(kind) == pytest.approx(measured, rel=0.25)


@pytest.mark.real_weights
def test_real_smolvlm(command, image):
    status, out, err = command("-m", "HuggingFaceTB/SmolVLM-256M-Instruct", "--image", image(1024, 88), "-t", 2)
    assert (status, out.splitlines()[-1:]) == (0, ["Every stage matches."]), out + err
