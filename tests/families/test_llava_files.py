"""The LLaVA files that people have, rebuilt from the tiny models. Each must give the reference's answer."""

import numpy as np
import pytest
import tiny
from tiny.variants import Pair, ask, assert_matches, copy, edit_tensors, family, load, shift

from visum.errors import ModelError
from visum.ops.tensor import Tensor

VISION = "clip.vision."


def legacy(name, folder):
    """As llama.cpp's legacy converter writes the projector file."""
    pair = Pair(name, folder)
    mmproj, swap = pair.mmproj, {"ffn_up": "ffn_down", "ffn_down": "ffn_up"}
    mmproj.tensors = {".".join(swap.get(word, word) for word in n.split(".")): t for n, t in mmproj.tensors.items()}
    mmproj.drop(f"{VISION}image_resize_algo", f"{VISION}projector.")
    if name != "granite-vision":
        mmproj.drop(f"{VISION}feature_layer")
    mmproj.keys |= {"clip.use_gelu": False, f"{VISION}projection_dim": 0}
    if "v.image_newline" in mmproj.tensors:
        mmproj.tensors["model.image_newline"] = mmproj.tensors.pop("v.image_newline")
    return pair


def two_cases(name):
    return [tiny.case(name, "two-pictures"), tiny.case(name, "stops-early")]


@pytest.mark.parametrize(
    ("name", "family_name"),
    [("llava-1.5", "LLaVA"), ("llava-1.6", "LLaVA"), ("nanollava", "nanoLLaVA"), ("granite-vision", "Granite Vision")],
)
def test_the_legacy_converters_files(name, family_name, tmp_path):
    model = load(*legacy(name, tmp_path).save())
    assert model.family == family_name
    assert_matches(model, two_cases(name))


def test_early_llava_1_5(tmp_path):
    """GGUF version 2, with no projector type, template, <image> token, rope base or BOS flag."""
    pair = legacy("llava-1.5", tmp_path)
    pair.mmproj.drop("clip.projector_type")
    pair.text.drop("tokenizer.chat_template", "tokenizer.ggml.add_", "llama.rope.freq_base", "llama.attention.key_")
    size = list(pair.text.keys["tokenizer.ggml.tokens"]).index("<image>")
    for key in ("tokens", "scores", "token_type"):
        pair.text.keys[f"tokenizer.ggml.{key}"] = list(pair.text.keys[f"tokenizer.ggml.{key}"])[:size]
    pair.text.drop("tokenizer.ggml.padding_token_id")
    files = pair.save()
    with files[0].open("r+b") as file:
        file.seek(4)
        file.write((2).to_bytes(4, "little"))
    assert_matches(load(*files), two_cases("llava-1.5"))


def test_the_published_nanollava_projector(tmp_path):
    """It says 378 pixels, and has two blocks too many, the final norm and the pooling head."""
    pair = legacy("nanollava", tmp_path)
    tensors = pair.mmproj.tensors
    pair.mmproj.keys |= {f"{VISION}image_size": 378, f"{VISION}block_count": 4, "clip.use_gelu": True}
    for block in (2, 3):
        tensors |= {n.replace("blk.0", f"blk.{block}"): t for n, t in tensors.items() if "blk.0" in n}
    tensors |= {f"v.post_ln.{kind}": tensors[f"v.blk.0.ln1.{kind}"] for kind in ("weight", "bias")}
    tensors["v.head.probe"] = Tensor.from_floats(np.ones((1, 32)))
    assert_matches(load(*pair.save()), two_cases("nanollava"))


@pytest.mark.parametrize("name", ["smolvlm", "nanollava", "granite-vision"])
def test_swapped_ffn_names_and_no_template(name, tmp_path):
    pair = legacy(name, tmp_path)
    pair.mmproj.keys[f"{VISION}projector.scale_factor"] = 2 if name == "smolvlm" else 1
    pair.text.drop("tokenizer.chat_template")
    assert_matches(load(*pair.save()), two_cases(name))


def test_granites_template_for_strings(tmp_path):
    folder = copy("granite-vision", tmp_path)
    (folder / "chat_template.json").unlink()
    assert_matches(load(folder), two_cases("granite-vision"))


def test_use_gelu_means_the_exact_gelu_only_for_clip(tmp_path):
    for name, activation in [("llava-1.5", "gelu"), ("granite-vision", "gelu_tanh")]:
        pair = legacy(name, tmp_path)
        pair.mmproj.keys["clip.use_gelu"] = True
        assert family(*pair.save()).tower.activation == activation


@pytest.mark.parametrize("kind", ["ldp", "ldpv2", "mm.3"])
def test_other_projectors_are_refused_by_name(kind, tmp_path):
    pair = legacy("llava-1.5", tmp_path)
    if kind == "mm.3":
        pair.mmproj.tensors["mm.3.weight"] = pair.mmproj.tensors["mm.2.weight"]
    else:
        pair.mmproj.keys["clip.projector_type"] = kind
    with pytest.raises(ModelError, match=rf"\b{kind}\b.* unsupported"):
        load(*pair.save())


def test_files_of_different_families_are_refused(tmp_path):
    with pytest.raises(ModelError, match="goes with a lfm2 text model, not with llama"):
        load(Pair("llava-1.5", tmp_path).save()[0], tiny.gguf_pair("lfm2-vl")[1])


def test_a_checkpoint_that_transformers_saved_again(tmp_path):
    folder = copy("llava-1.5", tmp_path)
    with edit_tensors(folder) as tensors:
        for name in list(tensors):
            bare = name.replace("vision_model.", "").replace("language_model.model.", "language_model.")
            tensors["lm_head.weight" if "lm_head" in name else f"model.{bare}"] = tensors.pop(name)
    assert_matches(load(folder), two_cases("llava-1.5"))


@pytest.mark.parametrize(("name", "first", "patches"), [("llava-1.5", 1, 576), ("nanollava", 0, 729)])
def test_the_decoder_gets_exactly_the_patch_rows(name, first, patches, monkeypatch):
    case, model = tiny.case(name, "picture"), load(tiny.checkpoint(name), cache_mb=0)
    graph, make_inputs = model._encoder.graph, model._encoder.inputs
    assert shift(ask(model, case), case) < 1e-4
    if first:
        inputs = make_inputs([tiny.picture(336, 336)])
        assert inputs["blocks of 1"].ravel().tolist() == list(range(1, 1 + patches))
        shifted = {"blocks of 1": inputs["blocks of 1"] - 1}
        monkeypatch.setattr(model._encoder, "inputs", lambda views: make_inputs(views) | shifted)
    else:
        encode = model._encoder.encode

        def shifted(views):
            rows = yield from encode(views)
            return rows[np.maximum(np.arange(patches) - 1, 0)]

        monkeypatch.setattr(model._encoder, "encode", shifted)
    assert graph.first_patch_row == first
    assert shift(ask(model, case), case) > 1e-3
