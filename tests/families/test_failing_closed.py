"""No tensor, key or flag is dropped in silence."""

import warnings

import numpy as np
import pytest
import tiny
from tiny.variants import Pair, ask, assert_matches, copy, edit_json, edit_tensors, family, load

import visum
from visum.api.convert import convert
from visum.errors import ModelError
from visum.ops.tensor import Tensor


def with_text_config(name, folder, **keys):
    folder = copy(name, folder)
    with edit_json(folder / "config.json") as config:
        config.get("text_config", config).update(keys)
    return folder


def convert_both(checkpoint, folder):
    return [convert(checkpoint, "f32", folder, mmproj=mmproj) for mmproj in (False, True)]


@pytest.mark.parametrize(
    ("name", "section", "key", "unused"),
    [
        ("smolvlm", "text_config", "num_hidden_layers", r" blk\.1\."),
        ("smolvlm", "vision_config", "num_hidden_layers", r" v\.blk\.1\."),
        ("llava-1.5", "vision_config", "num_hidden_layers", r" v\.blk\.2\."),
        ("gemma-3", "text_config", "num_hidden_layers", r" blk\.3\."),
        ("qwen3-vl", "vision_config", "depth", r" v\.blk\.3\."),
    ],
)
def test_more_layers_than_the_config_says(name, section, key, unused, tmp_path):
    folder = copy(name, tmp_path)
    with edit_json(folder / "config.json") as config:
        config[section][key] -= 1
    for opening in (load, lambda folder: convert(folder, "f32", tmp_path)):
        with pytest.raises(ModelError, match=f"do not call for:{unused}"):
            opening(folder)


@pytest.mark.parametrize(("part", "key"), [("text", "llama.block_count"), ("mmproj", "clip.vision.block_count")])
def test_more_layers_than_a_gguf_file_says(part, key, tmp_path):
    pair = Pair("smolvlm", tmp_path)
    getattr(pair, part).keys[key] = 1
    with pytest.raises(ModelError, match=r"do not call for: (v\.)?blk\.1\."):
        load(*pair.save())


@pytest.mark.parametrize(("key", "tensor"), [("attention_bias", "attn_"), ("mlp_bias", "ffn_")])
def test_a_bias_that_only_the_config_or_only_the_weights_have(key, tensor, tmp_path):
    with pytest.raises(ModelError, match=rf"no tensor for blk\.0\.{tensor}\w+\.bias"):
        load(with_text_config("smolvlm", tmp_path, **{key: True}))
    with pytest.raises(ModelError, match=rf"do not call for: blk\.0\.{tensor}\w+\.bias"):
        load(with_text_config(key.replace("_", "-"), tmp_path, **{key: False}))


@pytest.mark.parametrize("name", ["qwen3-vl", "gemma-3", "lfm2-vl", "mistral-window"])
@pytest.mark.parametrize("key", ["attention_bias", "mlp_bias"])
def test_a_bias_that_the_architecture_lacks(name, key, tmp_path):
    with pytest.raises(ModelError, match=f"text_config.{key} = True is unsupported"):
        load(with_text_config(name, tmp_path, **{key: True}))


@pytest.mark.parametrize(
    ("name", "tensor"),
    [("smolvlm", "blk.1.attn_q.bias"), ("smolvlm", "blk.0.ffn_down.bias"), ("nanollava", "blk.0.attn_output.bias")],
)
def test_a_stray_bias_in_a_gguf_file(name, tensor, tmp_path):
    pair = Pair(name, tmp_path)
    pair.text.tensors[tensor] = Tensor.from_floats(np.ones(64))
    with pytest.raises(ModelError, match=f"do not call for: {tensor}"):
        load(*pair.save())


def test_a_gguf_file_that_has_lost_one_bias(tmp_path):
    pair = Pair("attention-bias", tmp_path)
    pair.text.drop("blk.1.attn_k.bias")
    with pytest.raises(ModelError, match=r"no tensor for blk\.1\.attn_k\.bias"):
        load(*pair.save())


def test_an_unknown_key_in_a_checkpoint_is_named_and_changes_nothing(tmp_path):
    folder = copy("smolvlm", tmp_path)
    with edit_json(folder / "config.json") as config, edit_json(folder / "preprocessor_config.json") as images:
        config["wobble"] = config["text_config"]["tilt"] = config["vision_config"]["skew"] = images["blur"] = 2
        config["text_config"]["rope_scaling"] = {"rope_type": "default", "spin": 2}
    names = r"wobble, text_config\.tilt, text_config\.rope_scaling\.spin, vision_config\.skew, blur\.$"
    with pytest.warns(UserWarning, match=names):
        model = visum.load(folder, precision="exact", threads=1)
    assert_matches(model, [tiny.case("smolvlm", "tall")])
    with pytest.warns(UserWarning, match=names):
        convert(folder, "f32", tmp_path)


def test_an_unknown_key_in_a_gguf_file_is_named(tmp_path):
    pair = Pair("smolvlm", tmp_path)
    pair.text.keys["llama.attention.tilt"] = pair.mmproj.keys["clip.vision.skew"] = 2
    with pytest.warns(UserWarning, match=r"llama\.attention\.tilt, clip\.vision\.skew\.$"):
        visum.load(*pair.save(), threads=1)


@pytest.mark.parametrize(
    ("name", "key", "harmless", "value"),
    [
        ("smolvlm", "partial_rotary_factor", 1.0, 0.5),
        ("smolvlm", "num_local_experts", 0, 8),
        ("smolvlm", "embedding_multiplier", 1, 12),
        ("smolvlm", "qk_layer_norms", False, True),
        ("gemma-3", "final_logit_softcapping", None, 30.0),
        ("gemma-3", "attn_logit_softcapping", None, 50.0),
        ("gemma-3", "use_bidirectional_attention", False, True),
        ("qwen3-vl", "use_sliding_window", False, True),
    ],
)
def test_a_known_key_that_would_change_the_answer(name, key, harmless, value, tmp_path):
    assert not family(with_text_config(name, tmp_path / "harmless", **{key: harmless})).unknown_keys
    with pytest.raises(ModelError, match=f"text_config.{key} = {value} is unsupported"):
        load(with_text_config(name, tmp_path, **{key: value}))


@pytest.mark.parametrize(
    ("name", "key", "value"),
    [
        ("smolvlm", "llama.attention.causal", False),
        ("smolvlm", "llama.logit_scale", 8.0),
        ("smolvlm", "llama.attention.scale", 0.5),
        ("rope-yarn", "llama.rope.scaling.yarn_truncate", False),
        ("rope-yarn", "llama.rope.scaling.yarn_ext_factor", 0.5),
        ("gemma-3", "gemma3.final_logit_softcapping", 30.0),
        ("qwen3-vl", "qwen3vl.attention.sliding_window", 16),
    ],
)
def test_a_known_gguf_key_that_would_change_the_answer(name, key, value, tmp_path):
    pair = Pair(name, tmp_path)
    pair.text.keys[key] = value
    with pytest.raises(ModelError, match=f"{key} = {value} is unsupported"):
        load(*pair.save())


def test_a_named_template_wins_over_the_files_own(tmp_path):
    pair, case = Pair("llava-1.5", tmp_path), tiny.case("llava-1.5", "text-only")
    pair.text.keys["tokenizer.chat_template"] = "[INST] {{ messages[0].content }} [/INST]"
    files = pair.save()
    assert ask(load(*files), case).prompt_ids != case.prompt_ids
    assert_matches(load(*files, chat_template="vicuna"), [case])


def test_the_end_of_turn_token_ends_an_answer(tmp_path):
    pair, case = Pair("smolvlm", tmp_path), tiny.case("smolvlm", "text-only")
    end = next(index for index in range(2, 12) if case.output_ids[index] not in case.output_ids[:index])
    pair.text.keys["tokenizer.ggml.eot_token_id"] = case.output_ids[end]
    answer = ask(load(*pair.save()), case)
    assert (answer.output_ids, answer.finish_reason) == (case.output_ids[: end + 1], "stop")


def test_a_converted_llava_with_siglip_and_qwen2_is_not_taken_for_nanollava(tmp_path):
    """The two differ in what no key of llama.cpp's records: one crops a picture, and the other pads it."""
    folder, square = copy("nanollava", tmp_path), {"height": 384, "width": 384}
    with edit_json(folder / "config.json") as config:
        vision = config.pop("vision_config")
        text = {key: value for key, value in config.items() if not key.startswith(("mm_", "image_"))}
        config.clear()
        config |= {"model_type": "llava", "vision_feature_select_strategy": "full", "vision_config": vision}
        config["text_config"] = text | {"model_type": "qwen2"}
    (folder / "preprocessor_config.json").write_text("{}")
    with edit_json(folder / "preprocessor_config.json") as images:
        images |= {"crop_size": square, "size": {"shortest_edge": 384}, "image_mean": 0.5, "image_std": 0.5}
    with edit_tensors(folder) as tensors:
        for name in [name for name in tensors if "mm_projector" in name]:
            linear = name.replace("mm_projector.0", "mm.linear_1").replace("mm_projector.2", "mm.linear_2")
            tensors[linear.replace("mm.", "multi_modal_projector.")] = tensors.pop(name)
    case, original, converted = tiny.case("nanollava", "tall"), load(folder), load(*convert_both(folder, tmp_path))
    assert original.family == converted.family == "LLaVA"
    assert ask(converted, case).logprobs == pytest.approx(ask(original, case).logprobs, abs=1e-4)


@pytest.mark.parametrize("recorded", [True, False], ids=["visum's files", "llama.cpp's files"])
@pytest.mark.parametrize(
    ("text", "projector"),
    [
        ("smolvlm", "llava-1.5"),
        ("llava-1.5", "smolvlm"),
        ("locate-anything", "nanollava"),
        ("nanollava", "locate-anything"),
        ("qwen3-vl", "gemma-3"),
    ],
)
def test_a_projector_of_the_same_width_from_another_family(text, projector, recorded, tmp_path):
    files = tiny.gguf_pair(text)[0], tiny.gguf_pair(projector)[1]
    if not recorded:
        files = Pair(text, tmp_path).text.save(tmp_path / "t"), Pair(projector, tmp_path).mmproj.save(tmp_path / "p")
    with pytest.raises(ModelError, match=r"do not belong together: the second is a|tower goes with a"):
        load(*files)


def test_a_very_long_encode_is_announced_before_it_starts(tmp_path, monkeypatch):
    folder, photograph = copy("qwen3-vl", tmp_path), np.zeros((2560, 2560, 3), np.uint8)
    with edit_json(folder / "preprocessor_config.json") as images:
        images["size"]["longest_edge"] = 16777216  # as published
    model = load(folder)
    monkeypatch.setattr(model._encoder._backend, "operations_per_second", lambda: 1e9)
    # 25,600 patches in four blocks of width 32: 3.4e11 operations, nearly all of them attention's.
    with pytest.warns(UserWarning, match=r"6,400 tokens.* about 6 minutes\. --image-max-tokens"):
        model.stream("Describe it.", photograph).close()
    with warnings.catch_warnings(action="error"):
        model.stream("Describe it.", photograph, image_max_tokens=1024).close()
        model.stream("Describe it.", photograph[:1024, :1024]).close()
