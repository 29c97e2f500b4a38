"""The five steps in which LFM2-VL is easily wrong, and the spellings of its files."""

import math
from dataclasses import replace

import numpy as np
import pytest
import tiny
from tiny.variants import Pair, ask, assert_matches, copy, edit_json, edit_tensors, family, load, shift

import visum
from visum.backends import Backends
from visum.backends.cpu import CpuBackend
from visum.backends.numpy import NumpyBackend
from visum.errors import BackendError
from visum.families import lfm2_vl
from visum.layers.encoder_graph import EncoderGraph
from visum.media.resample import resize
from visum.ops.program import Interpolate


def without_start_and_end(monkeypatch):
    plan = lfm2_vl.TilesAndThumbnail._plan
    monkeypatch.setattr(
        lfm2_vl.TilesAndThumbnail, "_plan", lambda self, *given: plan(replace(self, markers=False), *given)
    )


def halves_up(monkeypatch):
    monkeypatch.setattr(lfm2_vl, "round", lambda value: math.floor(value + 0.5), raising=False)


def rounded_down(monkeypatch):
    monkeypatch.setattr(lfm2_vl, "round", math.floor, raising=False)


def padded(monkeypatch):
    def pad(pixels, size, *rest):
        height, width, _ = pixels.shape
        scale = min(size[0] / width, size[1] / height)
        fitted = resize(pixels, (int(width * scale), int(height * scale)), *rest)
        return np.pad(fitted, [(0, size[1] - fitted.shape[0]), (0, size[0] - fitted.shape[1]), (0, 0)])

    monkeypatch.setattr(lfm2_vl, "resize", pad)


def picture_last(monkeypatch):
    monkeypatch.setattr(lfm2_vl.Lfm2Vl, "normalise_parts", lambda self, parts: parts[::-1])


def without_antialiasing(monkeypatch):
    resized = EncoderGraph.resized_positions
    monkeypatch.setattr(EncoderGraph, "resized_positions", lambda *given, antialias: resized(*given))


@pytest.mark.parametrize(
    ("fault", "case_name"),
    [
        (without_start_and_end, "picture"),
        (halves_up, "halves"),
        (rounded_down, "halves"),
        (padded, "halves"),
        (picture_last, "picture"),
        (without_antialiasing, "strip"),
    ],
)
def test_each_fix_is_needed_for_the_reference_answer(fault, case_name, monkeypatch):
    case = tiny.case("lfm2-vl", case_name)
    picture, text = case.prompt

    def distance():
        return shift(load(tiny.checkpoint("lfm2-vl")).ask(text, [picture], max_tokens=len(case.output_ids)), case)

    assert distance() < 1e-4
    fault(monkeypatch)
    assert distance() > 1e-2


class Plain(CpuBackend):
    def declines(self, op):
        return "antialiasing" if isinstance(op, Interpolate) and op.antialias else super().declines(op)


def test_a_back_end_without_antialiasing_hands_the_stage_on(monkeypatch):
    plain, case = Plain("exact", 1), tiny.case("lfm2-vl", "strip")
    monkeypatch.setattr("visum.api.loading.open_backends", lambda *_: Backends([plain, NumpyBackend()]))
    with pytest.warns(UserWarning, match="lacks antialiasing.*runs on NumPy"):
        answer = ask(visum.load(tiny.checkpoint("lfm2-vl")), case)
    assert answer.backend == {"encode": plain.name, "positions": "numpy", "decode": plain.name}
    assert shift(answer, case) < 1e-4
    assert load(tiny.checkpoint("locate-anything")).backend["positions"] == plain.name  # it needs no antialiasing

    monkeypatch.setattr("visum.api.loading.open_backends", lambda *_: Backends([plain]))
    with pytest.raises(BackendError, match="lacks antialiasing"):
        load(tiny.checkpoint("lfm2-vl"))


def test_the_first_releases_spelling(tmp_path):
    folder = copy("lfm2-vl", tmp_path)
    with edit_json(folder / "config.json") as config:
        config |= {"model_type": "lfm2-vl", "auto_map": {"AutoConfig": "absent.Config"}, "torch_dtype": "bfloat16"}
        config |= {"image_token_index": config.pop("image_token_id"), "vision_feature_layer": -2}
        config["vision_config"]["num_hidden_layers"] += 1  # the last block is not stored
        del config["text_config"]["layer_types"], config["text_config"]["intermediate_size"]
        config["text_config"] |= {"full_attn_idxs": [1, 3], "tie_embedding": True}
    assert_matches(load(folder), [tiny.case("lfm2-vl", "picture")])


@pytest.mark.parametrize("layer", [-1, -1.0, None])
def test_the_newest_spelling(layer, tmp_path):
    folder = copy("lfm2-vl", tmp_path)
    with edit_json(folder / "config.json") as config:
        config |= {"tie_word_embeddings": True, "projector_use_layernorm": True, "vision_feature_layer": layer}
        text = config["text_config"]
        text["rope_parameters"] = {"rope_type": "default", "rope_theta": text.pop("rope_theta")}
        del text["block_ff_dim"]
    with edit_json(folder / "preprocessor_config.json") as images, edit_json(folder / "processor_config.json") as outer:
        outer["image_processor"] = dict(images)
        images["resample"] = 2  # the nested settings win
    with edit_tensors(folder) as tensors:
        for name in list(tensors):
            tensors[name.replace("vision_model.", "")] = tensors.pop(name)
    assert_matches(load(folder), [tiny.case("lfm2-vl", "picture")])


@pytest.mark.parametrize("name", ["lfm2-vl", "lfm2.5-vl"])
def test_older_gguf_without_resize_and_tiling_keys(name, tmp_path):
    pair = Pair(name, tmp_path)
    pair.mmproj.drop("clip.vision.image_resize_algo", "clip.vision.preproc_")
    pair.text.drop("lfm2.attention.key_length", "lfm2.attention.value_length", "lfm2.rope.dimension_count")
    assert pair.text.keys["tokenizer.ggml.add_bos_token"]  # and the template writes one too
    assert_matches(load(*pair.save()), [tiny.case(name, "strip"), tiny.case(name, "tiled")])


def test_the_large_vocabulary_implies_bicubic_unless_the_file_names_a_filter(tmp_path):
    pair = Pair("lfm2.5-vl", tmp_path)
    pair.text.keys["lfm2.vocab_size"] = 128000
    assert family(*pair.save()).preprocessing.filter == "bilinear"
    pair.mmproj.drop("clip.vision.image_resize_algo")
    assert family(*pair.save()).preprocessing.filter == "bicubic"


def test_ollamas_text_file_without_a_template(tmp_path):
    pair = Pair("lfm2-vl", tmp_path)
    pair.text.tensors["output_norm.weight"] = pair.text.tensors.pop("token_embd_norm.weight")
    pair.text.keys["lfm2.feed_forward_length"] = 128
    pair.text.drop("tokenizer.chat_template")
    assert_matches(load(*pair.save()), [tiny.case("lfm2-vl", "two-pictures"), tiny.case("lfm2-vl", "stops-early")])


def test_one_tile_at_most_means_no_splitting(tmp_path):
    pair = Pair("lfm2-vl", tmp_path)
    pair.mmproj.keys |= {"clip.vision.preproc_min_tiles": 1, "clip.vision.preproc_max_tiles": 1}
    assert next(family(*pair.save()).preprocessing.plans((1920, 1080), None)).views == ((672, 384),)


def test_a_q8_0_projector_mixes_types():
    tensors = family(*tiny.gguf_pair("lfm2-vl", "q8_0")).files.tensors
    names = "v.blk.0.ffn_up", "v.blk.0.ffn_down", "v.patch_embd", "v.position_embd"
    assert [tensors[f"{name}.weight"].type.name for name in names] == ["Q8_0", "F16", "F32", "F32"]
