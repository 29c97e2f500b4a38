"""Ollama's layout of Mistral Small 3 and Ministral 3. Only the decoder's Q and K rows have llama.cpp's order."""

import math

import numpy as np

from visum.checkpoint.ollama_layouts.draft import CLIP_PIXELS, Draft, Keys

_NAMES = {
    "patch_conv": "patch_embd",
    "encoder_norm": "pre_ln",
    "attn_output": "attn_out",
    "attn_norm": "ln1",
    "ffn_norm": "ln2",
    r"linear_([12])": r"\1",
    r"patch_merger\.merging_layer": "patch_merger",
    r"mm\.norm": "mm.input_norm",
}
_TEXT_KEYS = {
    "rope.scaling.beta_fast": "rope.scaling.yarn_beta_fast",
    "rope.scaling.beta_slow": "rope.scaling.yarn_beta_slow",
    "rope.scaling.mscale_all_dim": "rope.scaling.yarn_log_multiplier",
    "rope.scaling_beta": "attention.temperature_scale",
}


def mistral3(draft: Draft) -> None:
    text, vision = draft.text, draft.vision
    draft.clip |= {"clip.projector_type": "pixtral", "clip.use_silu": True}
    draft.name_pre_tokenizer("tekken")
    text.rename(_TEXT_KEYS)
    _rope_scaling(text)
    text.expect({"mm.projector_hidden_act": "gelu"})
    text.drop(r"mm\.projector_bias")  # the tensors show it
    heads = vision["attention.head_count"]
    vision.expect({"attention.key_length": vision["embedding_length"] // heads})
    vision.assume(CLIP_PIXELS | {"spatial_merge_size": text.pop("spatial_merge_size", 2)})
    vision["image_size"] = vision.pop("longest_edge", vision.get("image_size", 1540))
    draft.clip["visum.vision.rope_base"] = vision.pop("rope.freq_base", 1e4)
    draft.rename(_NAMES)
    for name in draft.matching(r"v\.blk\.\d+\.attn_[qk]\.weight"):  # from halves of a head to neighbours
        rows = np.arange(draft.tensors[name].shape[0], dtype=np.int32).reshape(heads, 2, -1)
        draft.tensors[name] = draft.tensors[name].take_rows(rows.swapaxes(1, 2).ravel())


def _rope_scaling(text: Keys) -> None:
    if text.get("rope.scaling.type") == "default":
        text["rope.scaling.type"] = "none"
    original = text.get("rope.scaling.original_context_length")
    if original and "rope.scaling.type" not in text:  # the first converter for Ministral 3 left its YaRN out
        text["rope.scaling.type"] = "yarn"
        text.assume({"rope.scaling.factor": text["context_length"] / original, "rope.scaling.yarn_log_multiplier": 1})
    weights = text.pop("rope.scaling.mscale", 1), text.get("rope.scaling.yarn_log_multiplier", 0)
    if weights[0] != 1 and weights[1]:  # llama.cpp's files have no key for the first
        above, below = (1 + 0.1 * weight * math.log(text["rope.scaling.factor"]) for weight in weights)
        text["rope.scaling.yarn_attn_factor"] = above / below
