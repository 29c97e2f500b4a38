"""LoRA adapters, against PEFT's answers."""

import json
import shutil

import gguf
import numpy as np
import pytest
import tiny
from safetensors.numpy import load_file, save_file
from tiny.weights import VISION_WIDTH
from weights.stored import FOLDER, answers, ask, assert_answers_as

import visum
from visum.adapters.sources import open_adapters
from visum.api.adapting import adapt
from visum.api.convert import convert
from visum.api.sources import open_model
from visum.families.registry import open_family

ADAPTERS = {name: entry["model"] for name, entry in answers().items() if "model" in entry}
WEIGHTS = "adapter_model.safetensors"
LAYER = "base_model.model.model.text_model.layers.0.self_attn.q_proj"


def load(model="smolvlm", form="checkpoint", **options):
    files = [tiny.checkpoint(model)] if form == "checkpoint" else tiny.gguf_pair(model)
    return visum.load(*files, precision="exact", threads=1, **{"backend": "cpu"} | options)


def changed(folder, name="everywhere", tensors=lambda tensors: tensors, **settings):
    shutil.copytree(FOLDER / name, folder, dirs_exist_ok=True)
    config = folder / "adapter_config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | settings))
    save_file(tensors(load_file(FOLDER / name / WEIGHTS)), folder / WEIGHTS)
    return folder


def write_gguf_adapter(path, tensors, architecture="llama", alpha=3.0):
    writer = gguf.GGUFWriter(path, architecture)
    writer.add_type("adapter")
    writer.add_string("adapter.type", "lora")
    writer.add_float32("adapter.lora.alpha", alpha)
    for name, values in tensors.items():
        writer.add_tensor(name, np.ascontiguousarray(values))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


@pytest.mark.parametrize("form", ["checkpoint", "gguf"])
@pytest.mark.parametrize("name", ADAPTERS)
@pytest.mark.filterwarnings("error")
def test_the_answer_is_pefts(name, form):
    assert_answers_as(load(ADAPTERS[name], form, lora=FOLDER / name), name)


def test_numpy_and_a_converted_pair_give_it_too(tmp_path):
    adapter = FOLDER / "tied-table"
    assert_answers_as(load("gemma-3", lora=adapter / WEIGHTS, backend="numpy"), "tied-table")
    pair = [convert(tiny.checkpoint("gemma-3"), "f32", tmp_path, tower, lora=adapter) for tower in (False, True)]
    assert_answers_as(visum.load(*pair, precision="exact", threads=1), "tied-table")


def test_names_from_another_version_of_transformers(tmp_path):
    def nested(tensors):
        return {name.replace("model.text_model", "language_model.model"): t for name, t in tensors.items()}

    assert_answers_as(load(lora=changed(tmp_path, tensors=nested)), "everywhere")


def test_scales_multiply_and_adapters_add_up(tmp_path):
    assert_answers_as(load(lora={FOLDER / "everywhere": 0.25, changed(tmp_path, lora_alpha=9): 0.25}), "everywhere")


def test_caches_belong_to_one_loaded_model():
    """So no picture's rows and no prompt's state can pass between a model and an adapted one."""
    plain, adapted = load(), load(lora=FOLDER / "everywhere")
    before = ask(plain).logprobs
    for _ in range(2):
        assert_answers_as(adapted, "everywhere")
    assert ask(plain).logprobs == before
    assert abs(before[0] - answers()["everywhere"]["logprobs"][0]) > 0.005


@pytest.mark.parametrize("form", ["checkpoint", "gguf"])
def test_a_gguf_adapter_equals_the_folder_that_it_was_made_from(form, tmp_path):
    """As convert_lora_to_gguf.py lays it out: Q's rows are interleaved, and a table's first factor is transposed."""
    rng, tokens = np.random.default_rng(0), json.loads((tiny.checkpoint("smolvlm") / "config.json").read_text())
    shapes = (2, 64), (64, 2), (2, tokens["text_config"]["vocab_size"]), (64, 2)
    a, b, table_a, table_b = (0.2 * rng.standard_normal(shape, np.float32) for shape in shapes)
    table = "base_model.model.model.text_model.embed_tokens.lora_embedding"
    folder = {f"{LAYER}.lora_A.weight": a, f"{LAYER}.lora_B.weight": b, f"{table}_A": table_a, f"{table}_B": table_b}
    file = {"blk.0.attn_q.weight.lora_a": a, "token_embd.weight.lora_a": table_a.T, "token_embd.weight.lora_b": table_b}
    file["blk.0.attn_q.weight.lora_b"] = b.reshape(4, 2, 8, 2).swapaxes(1, 2).reshape(64, 2)
    expected = ask(load(lora=changed(tmp_path, tensors=lambda _: folder)))
    answer = ask(load(form=form, lora=write_gguf_adapter(tmp_path / "adapter.gguf", file)))
    np.testing.assert_allclose(answer.logprobs, expected.logprobs, atol=1e-4)
    assert abs(answer.logprobs[0] - ask(load()).logprobs[0]) > 0.005


def test_a_gguf_adapter_for_experts(tmp_path):
    a, b = (np.random.default_rng(0).standard_normal(shape, np.float32) for shape in ((3, 2, 8), (3, 5, 2)))
    path = write_gguf_adapter(tmp_path / "a.gguf", {"w.lora_a": a, "w.lora_b": b}, alpha=0)
    np.testing.assert_allclose(
        open_adapters(path)[0].deltas["w"].to_float(), np.einsum("eor,eri->eoi", b, a), atol=1e-5
    )


def test_a_pair_may_lack_the_tower_block_that_is_never_run(tmp_path):
    def blocks(*numbers):
        module = "base_model.model.model.vision_tower.encoder.layers.{}.self_attn.q_proj.lora_{}.weight".format
        rng, shapes = np.random.default_rng(0), {"A": (2, VISION_WIDTH), "B": (VISION_WIDTH, 2)}
        factors = {module(n, f): rng.standard_normal(shapes[f], np.float32) for n in numbers for f in shapes}
        return changed(tmp_path, tensors=lambda _: factors)

    expected = ask(load("llava-1.5", lora=blocks(1))).logprobs
    np.testing.assert_allclose(ask(load("llava-1.5", "gguf", lora=blocks(1, 2))).logprobs, expected, atol=1e-4)
    with pytest.raises(visum.ModelError, match="which the model lacks"):
        load("llava-1.5", "gguf", lora=blocks(1, 3))


def test_an_adapter_for_one_expert_of_a_half_precision_checkpoint(tmp_path):
    folder, name = shutil.copytree(tiny.checkpoint("kimi-vl"), tmp_path / "model"), "layers.1.mlp.experts.{}.up_proj"
    weights = {key: values.astype(np.float16) for key, values in load_file(folder / "model.safetensors").items()}
    save_file(weights, folder / "model.safetensors")
    module, rng = f"language_model.model.{name.format(2)}", np.random.default_rng(0)
    a, b = (rng.standard_normal(shape, np.float32) for shape in ((2, 64), (32, 2)))
    factors = {f"{module}.lora_A.weight": a, f"{module}.lora_B.weight": b}
    adapter = changed(tmp_path / "adapter", tensors=lambda _: factors, lora_alpha=2)
    family = adapt(open_family(open_model(folder)), open_adapters(adapter))
    expected = np.float32([weights[f"language_model.model.{name.format(expert)}.weight"] for expert in range(6)])
    expected[2] += b @ a
    np.testing.assert_allclose(family.record().weights.used["blk.1.ffn_up_exps.weight"].to_float(), expected, atol=1e-5)


def renamed(old, new):
    return lambda tensors: {name.replace(old, new): tensor for name, tensor in tensors.items()}


@pytest.mark.parametrize("form", ["checkpoint", "gguf"])
@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"use_dora": True}, "DoRA"),
        ({"peft_type": "IA3"}, "peft_type IA3"),
        ({"init_lora_weights": "pissa"}, "pissa"),
        ({"trainable_token_indices": [1]}, "trainable tokens"),
        ({"lora_alpha": "much"}, "no number"),
        ({"alpha_pattern": {"(": 1}}, "no number"),
        ({"tensors": renamed("text_model.layers.1.", "text_model.layers.7.")}, r"\.7\..*which the model lacks"),
        ({"tensors": renamed("gate_proj", "side_proj")}, "side_proj.weight, which the model lacks"),
        ({"tensors": lambda t: t | {f"{LAYER}.lora_B.weight": np.ones((65, 2), "f")}}, "65 x 64 in the adapter"),
        ({"tensors": lambda t: t | {f"{LAYER}.lora_B.weight": np.ones((64, 3), "f")}}, "do not fit"),
        ({"tensors": lambda t: {n: v for n, v in t.items() if "lora_A" in n}}, "lacks one of its two"),
        ({"tensors": lambda t: {}}, "no tensors"),
    ],
)
def test_what_cannot_be_applied_is_refused(change, message, form, tmp_path):
    with pytest.raises(visum.ModelError, match=message):
        load(form=form, lora=changed(tmp_path, **change))


def test_other_things_are_not_taken_for_adapters(tmp_path):
    ones = {"w.lora_a": np.ones((1, 2), "f"), "w.lora_b": np.ones((2, 1), "f")}
    for lora, message in [
        (tmp_path / "absent", "no such adapter"),
        (tiny.checkpoint("smolvlm"), "no adapter_config.json"),
        (tiny.gguf_pair("smolvlm")[0], "not a LoRA adapter"),
        (write_gguf_adapter(tmp_path / "a.gguf", ones, "qwen2"), "is for a qwen2 model"),
        (3, "lora must be"),
        ({"a": float("nan")}, "must be a number"),
    ]:
        with pytest.raises(visum.Error, match=message):
            load(lora=lora)
    with pytest.raises(visum.ModelError, match="--lora"):
        visum.load(FOLDER / "everywhere")
