"""Ollama's single files give the reference's answers, with no warning."""

import json

import gguf
import numpy as np
import pytest
import tiny
from checkpoint import ollama_converter
from checkpoint.model_files import save_gguf
from checkpoint.test_ollama import add_blob, manifest_of

import visum
from visum.checkpoint.sources import open_model
from visum.errors import ModelError
from visum.text.template import read_template

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
NAMES = ["qwen3-vl", "gemma-3"]


def write(name, path, change=lambda kv, tensors: None):
    unrecorded = ollama_converter.add_unrecorded(tiny.checkpoint(name))
    return ollama_converter.convert(tiny.checkpoint(name), path, lambda *file: (unrecorded(*file), change(*file)))


def check_answers(name, model, mmproj=None, tolerance=2e-3, **settings):
    loaded = visum.load(model, mmproj, precision="exact", backend="cpu", threads=1, **settings)
    for case in (tiny.case(name, case_name) for case_name in ("picture", "text-only")):
        result = loaded.ask(case.prompt, max_tokens=len(case.output_ids))
        assert (result.prompt_ids, result.output_ids) == (case.prompt_ids, case.output_ids)
        assert result.logprobs == pytest.approx(case.logprobs, abs=tolerance)


@pytest.fixture
def store(tmp_path, monkeypatch):
    monkeypatch.setenv("OLLAMA_MODELS", str(tmp_path))
    (tmp_path / "blobs").mkdir()

    def pull(name, config=None, **layers):
        manifest = manifest_of({kind: add_blob(tmp_path, content) for kind, content in layers.items()})
        path = tmp_path / "manifests/registry.ollama.ai/library" / name / "latest"
        path.parent.mkdir(parents=True)
        path.write_text(json.dumps(manifest | {"config": {"digest": add_blob(tmp_path, config or {})}}))
        return f"ollama:{name}"

    return pull


@pytest.mark.parametrize("name", NAMES)
def test_a_pulled_model_gives_the_references_answers(tmp_path, store, name):
    data = write(name, tmp_path / "single").read_bytes()
    check_answers(name, store("mine", {"renderer": name}, model=data, template=b"{{ .Prompt }}"))


@pytest.mark.parametrize(
    "name", ["qwen2.5-vl", "qwen3-vl-moe", "qwen3.5", "qwen3.5-moe", "gemma-4", "gemma-4-moe", "glm-ocr", "ministral-3"]
)
def test_the_other_layouts(tmp_path, name):
    """These tiny models' templates are plainer than their families'."""
    check_answers(name, write(name, tmp_path / "single"), chat_template=read_template(tiny.checkpoint(name)).source)


def test_the_file_can_be_named_alone_as_its_own_projector_or_by_its_folder(tmp_path):
    path = write("qwen3-vl", tmp_path / "single.gguf")
    for model, mmproj in ((path, None), (path, path), (tmp_path, None), (path, tiny.gguf_pair("qwen3-vl")[1])):
        check_answers("qwen3-vl", model, mmproj)


def test_only_a_template_that_may_be_the_users_own_is_warned_of(tmp_path, store):
    layers = {"model": write("gemma-3", tmp_path / "single").read_bytes(), "template": b"{{ range .Messages }}"}
    visum.load(store("gemma3", **layers), backend="numpy")
    with pytest.warns(UserWarning, match="TEMPLATE"):
        visum.load(store("mine", **layers), backend="numpy")


def test_a_tower_may_mix_types_in_q_k_and_v(tmp_path):
    def quantise(kv, tensors):
        kind = gguf.GGMLQuantizationType.Q8_0
        for name in [name for name in tensors if name.startswith("v.") and name.endswith("attn_v.weight")]:
            tensors[name] = gguf.quantize(tensors[name], kind), kind
        kernel = tensors["v.patch_embed.weight"]
        tensors["v.patch_embed.weight"] = kernel.astype(np.float16), gguf.GGMLQuantizationType.F16

    check_answers("qwen3-vl", write("qwen3-vl", tmp_path / "single", quantise), tolerance=0.1)


def test_gemma_3_may_have_more_tokens_than_rows_and_its_added_pieces_stay_whole(tmp_path):
    def change(kv, tensors):
        tokens, scores, types = (kv[f"tokenizer.ggml.{name}"] for name in ("tokens", "scores", "token_type"))
        place = tokens.index("<image_soft_token>")
        tokens[place], scores[place], types[place] = "<table>", 0.0, 1
        for values, last in ((tokens, "<image_soft_token>"), (scores, -1000.0), (types, 4)):
            values.append(last)
        ids.extend([place, tokens.index("<start_of_image>"), len(tokens) - 1])

    ids = []
    model = visum.load(write("gemma-3", tmp_path / "single", change), backend="numpy")
    prompt = model.ask([tiny.picture(9, 9), "a<table>b<start_of_image>"], max_tokens=1).prompt_ids
    assert [prompt.count(token) for token in ids] == [1, 1, 36]


def test_a_pair_from_ollamas_newer_converter_loads_without_a_warning(tmp_path, store):
    own = {"clip.vision.temporal_patch_size": 2, "clip.vision.rope.freq_base": 1e4, "clip.vision.num_channels": 3}
    text, projector = tiny.gguf_pair("qwen3-vl")
    reader = gguf.GGUFReader(projector)
    metadata = {name: field.contents() for name, field in reader.fields.items() if name.startswith("clip.")}
    save_gguf(tmp_path / "tower", "clip", metadata | own, {tensor.name: tensor.data for tensor in reader.tensors})
    check_answers("qwen3-vl", store("mine", model=text.read_bytes(), projector=(tmp_path / "tower").read_bytes()))


def test_no_weight_is_copied(tmp_path):
    pair = open_model(write("qwen3-vl", tmp_path / "single"))
    assert not any(t.data.size and t.data.flags.writeable for f in (pair.text, pair.mmproj) for t in f.tensors.values())


@pytest.mark.parametrize(
    ("keys", "tensors", "cause"),
    [
        ({"vision.rope.freq_base": 5.0}, {}, r"qwen3vl\.vision\.rope\.freq_base = 5\.0 is unsupported"),
        ({"vision.deepstack_visual_indexes": 3}, {}, "not as Ollama writes them"),
        ({"attention.sliding_window": 8}, {}, "sliding_window = 8 is unsupported"),
        ({}, {"v.blk.0.novel.weight": np.ones(4)}, r"do not call for: v\.blk\.0\.novel"),
        ({}, {"v.blk.0.ln1.weight": np.ones(32)}, r"do not call for: v\.blk\.0\.norm1"),
    ],
)
def test_what_would_change_the_answer_is_refused(tmp_path, keys, tensors, cause):
    path = write("qwen3-vl", tmp_path / "single", lambda kv, held: (kv.update(keys), held.update(tensors)))
    with pytest.raises(ModelError, match=cause):
        visum.load(path)


def test_an_unknown_key_is_still_reported(tmp_path):
    with pytest.warns(UserWarning, match=r"clip\.vision\.novel"):
        visum.load(write("qwen3-vl", tmp_path / "single", lambda kv, _: kv.update({"vision.novel": 1})))


def test_an_unknown_architecture_is_named(tmp_path):
    save_gguf(tmp_path / "single", "mllama", {}, {"v.class_embd": np.ones(8, np.float32)})
    with pytest.raises(ModelError, match="'mllama' is unsupported"):
        open_model(tmp_path / "single")
