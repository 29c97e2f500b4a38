"""Ollama's layout of GLM-OCR. The decoder's Q and K rows have llama.cpp's order already."""

import numpy as np

from visum.checkpoint.ollama_layouts.draft import CLIP_PIXELS, FRAME_NAMES, Draft
from visum.ops.tensor import Bytes, Ints, Tensor
from visum.ops.weight_types import F32

_TEXT_NAMES = {"attn_out": "attn_output", "post_attn_norm": "post_attention_norm", "post_ffn_norm": "post_ffw_norm"}
_VISION_KEYS = {
    "intermediate_size": "feed_forward_length",
    "out_hidden_size": "projection_dim",
    "attention.layer_norm_rms_epsilon": "attention.layer_norm_epsilon",
}


def glm_ocr(draft: Draft) -> None:
    draft.architecture, draft.clip["clip.projector_type"] = "glm4", "glm4v"
    draft.general["tokenizer.ggml.pre"] = "glm4"  # its pattern is Llama 3's, so Ollama names that, which adds a BOS
    draft.text.expect({"rope.partial_rotary_factor": 1})
    draft.text["rope.dimension_sections"] = [*draft.text.pop("rope.mrope_section"), 0]
    draft.vision.expect({"temporal_patch_size": 2})
    draft.vision.rename(_VISION_KEYS)
    draft.vision.assume(CLIP_PIXELS)
    for limit in {"min_pixels", "max_pixels"} & draft.vision.keys():  # as in the checkpoint, they count both frames
        draft.vision[f"image_{limit}"] = draft.vision.pop(limit) // 2
    draft.rename(_TEXT_NAMES, within="blk.")
    draft.rename(FRAME_NAMES)
    for gate in draft.matching(r"blk\.\d+\.ffn_gate\.weight"):
        up = gate.replace("gate", "up")
        draft.tensors[up] = _one_above_other(draft.tensors.pop(gate), draft.tensors[up])


def _one_above_other(top: Tensor, bottom: Tensor) -> Tensor:
    if top.shape != bottom.shape:
        raise ValueError(f"ffn_gate is {top.shape} and ffn_up is {bottom.shape}")
    kind, height = top.type if top.type is bottom.type else F32, top.shape[0]

    def read(rows: Ints) -> Bytes:
        result = np.empty((len(rows), kind.size(top.shape[1])), np.uint8)
        for half, chosen in ((top, rows < height), (bottom, rows >= height)):
            if len(own := rows[chosen] % height):
                result[chosen] = half.stored(own) if half.type is kind else half.to_float(own).view(np.uint8)
        return result

    return Tensor.derived(kind, (2 * height, top.shape[1]), read, [top, bottom])
