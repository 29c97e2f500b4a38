"""Ollama's layouts of Gemma 3 and Gemma 4. Gemma 3's norms have their 1 added already."""

import itertools
import math
import re

import numpy as np

from visum.checkpoint.ollama_layouts.draft import HALF_PIXELS, Draft

_GEMMA3_NAMES = {
    "patch_embedding": "patch_embd",
    "position_embedding": "position_embd",
    "post_layernorm": "post_ln",
    r"layer_norm([12])": r"ln\1",
    "attn_output": "attn_out",
    r"mlp\.fc1": "ffn_up",
    r"mlp\.fc2": "ffn_down",
    r"mm_(input_projection|soft_emb_norm)": r"\1",
}
_GEMMA3_DEFAULTS = {"attention.layer_norm_rms_epsilon": 1e-6, "rope.scaling.type": "linear", "rope.scaling.factor": 8.0}
_NORMAL, _CONTROL, _USER_DEFINED = 1, 3, 4
_MARKERS = re.compile(r"<(start|end)_of_(turn|image)>|<image_soft_token>")
_ADDED = re.compile(r"<.+>|\[.+\]|\n+|\t+")

_GEMMA4_TEXT_NAMES = {
    r"ffn_gate_inp\.per_expert_scale": "ffn_down_exps.scale",
    "attn_post_norm": "post_attention_norm",
    "ffn_pre_norm": "ffn_norm",
    "ffn_pre_norm_2": "pre_ffw_norm_2",
    r"ffn_post_norm(_[12]|)": r"post_ffw_norm\1",
    "layer_scalar$": "layer_output_scale.weight",
}
_CLAMPED = ("attn_q", "attn_k", "attn_v", "attn_out", "ffn_gate", "ffn_up", "ffn_down")
_BOUNDS = ("input_min", "input_max", "output_min", "output_max")


def gemma3(draft: Draft) -> None:
    draft.clip["clip.projector_type"] = "gemma3"
    draft.text.rename({"rope.global.freq_base": "rope.freq_base", "rope.local.freq_base": "rope.freq_base_swa"})
    draft.text.assume(_GEMMA3_DEFAULTS)  # the converter records neither, and every size with a tower has these
    draft.vision.assume(HALF_PIXELS | {"attention.layer_norm_epsilon": 1e-6})
    side = math.isqrt(draft.text.pop("mm.tokens_per_image", 256))
    draft.vision["projector.scale_factor"] = draft.vision["image_size"] // draft.vision["patch_size"] // side
    draft.rename(_GEMMA3_NAMES)
    if draft.general.get("tokenizer.ggml.model") == "llama":
        _mend_vocabulary(draft)


def _mend_vocabulary(draft: Draft) -> None:
    """The converter makes SentencePiece's user-defined pieces normal ones, which leaves only their score of 0."""
    rows, general = draft.tensors["token_embd.weight"].shape[0], draft.general
    tokens, scores, types = (general[f"tokenizer.ggml.{name}"][:rows] for name in ("tokens", "scores", "token_type"))
    for token in np.flatnonzero((np.array(scores) == 0) | (np.array(types) == _USER_DEFINED)).tolist():
        if _MARKERS.fullmatch(tokens[token]):
            types[token] = _CONTROL
        elif types[token] == _NORMAL and _ADDED.fullmatch(tokens[token]):
            types[token] = _USER_DEFINED
    general |= {"tokenizer.ggml.tokens": tokens, "tokenizer.ggml.scores": scores, "tokenizer.ggml.token_type": types}
    general.setdefault("tokenizer.ggml.add_space_prefix", False)


def gemma4(draft: Draft) -> None:
    draft.clip["clip.vision.projector_type"] = "gemma4v"
    draft.general["tokenizer.ggml.model"] = "gemma4"  # it says llama, and must be run by merges
    draft.text.rename({"rope.local.freq_base": "rope.freq_base_swa"})
    draft.vision.assume({"image_mean": [0.0] * 3, "image_std": [1.0] * 3})
    draft.rename(_GEMMA4_TEXT_NAMES, within="blk.")
    draft.rename({r"model\.vision_tower\.(std_bias|std_scale)": r"v.\1"}, within="model.")
    if packed := draft.tensors.pop("v.clamp_data", None):  # its last four are the projector's, which has no bounds
        names = itertools.product(range(min(draft.vision["block_count"], len(draft.tensors))), _CLAMPED, _BOUNDS)
        for index, (layer, linear, bound) in zip(range(packed.shape[0]), names, strict=False):
            value = packed.take_rows(np.array([index], np.int32))
            draft.tensors.setdefault(f"v.blk.{layer}.{linear}.{bound}", value)
