"""Ollama's layouts of Qwen2.5-VL, Qwen3-VL and Qwen3.5. Their towers' Q, K and V stay apart, as their types differ."""

from functools import partial

from visum.checkpoint.ollama_layouts.draft import CLIP_PIXELS, FRAME_NAMES, HALF_PIXELS, Draft
from visum.ops.tensor import Bytes, Ints, Tensor

_TOWER_CONSTANTS = {"temporal_patch_size": 2, "rope.freq_base": 10000}
_PIXEL_LIMITS = {"shortest_edge": "image_min_pixels", "longest_edge": "image_max_pixels"}
_QWEN25_NAMES = FRAME_NAMES | {r"v\.merger\.ln_q": "v.post_ln", r"v\.merger\.mlp": "mm"}
_QWEN3_NAMES = {
    "patch_embed": "patch_embd",
    "pos_embed": "position_embd",
    r"norm([12])": r"ln\1",
    r"mlp\.linear_fc1": "ffn_up",
    r"mlp\.linear_fc2": "ffn_down",
    r"v\.merger\.norm": "v.post_ln",
    r"v\.merger\.linear_fc1": "mm.0",
    r"v\.merger\.linear_fc2": "mm.2",
    r"linear_fc([12])": r"fc\1",
}
_KERNEL = "v.patch_embd.weight"


def qwen25_vl(draft: Draft) -> None:
    draft.architecture, draft.clip["clip.projector_type"] = "qwen2vl", "qwen2.5vl_merger"
    draft.name_pre_tokenizer("qwen2")
    _rope_sections(draft, [16, 24, 24])
    draft.vision.expect(_TOWER_CONSTANTS)
    draft.vision.drop("spatial_patch_size")
    draft.vision.rename({"min_pixels": "image_min_pixels", "max_pixels": "image_max_pixels"})
    draft.vision.assume(CLIP_PIXELS | {"attention.layer_norm_epsilon": 1e-6})
    draft.vision.assume({"patch_size": 14, "block_count": 32, "attention.head_count": 16})  # many configs omit these
    if full_layers := draft.vision.pop("fullatt_block_indexes", None):
        draft.clip["visum.vision.full_attention_layers"] = full_layers
    draft.rename(_QWEN25_NAMES)


def qwen3_vl(draft: Draft) -> None:
    draft.name_pre_tokenizer("qwen2")
    _rope_sections(draft, [24, 20, 20])  # the converter misses the published configs' sections
    if deepstack := draft.vision.get("deepstack_visual_indexes"):
        draft.text.assume({"n_deepstack_layers": len(deepstack)})
    _experts(draft)
    _qwen3_tower(draft)


def qwen35(draft: Draft) -> None:
    draft.name_pre_tokenizer("qwen35")
    _rope_sections(draft, [11, 11, 10])
    draft.text.expect({"ssm.v_head_reordered": True})
    draft.text.drop(r"rope\.mrope_interleaved")  # the reference never reads it
    if isinstance(heads := draft.text.get("attention.head_count_kv"), list):  # a delta layer has none
        draft.text |= {"attention.head_count_kv": max(heads), "attention.recurrent_layers": [not n for n in heads]}
    draft.rename({"ssm_dt$": "ssm_dt.bias"}, within="blk.")
    _experts(draft)
    _qwen3_tower(draft)


def _rope_sections(draft: Draft, published: list[int]) -> None:
    draft.text.rename({"rope.mrope_section": "rope.dimension_sections"})
    draft.text.rename({"mrope_sections": "rope.dimension_sections"})
    draft.text["rope.dimension_sections"] = [*draft.text.get("rope.dimension_sections", published)[:3], 0]


def _experts(draft: Draft) -> None:
    draft.text.drop("norm_top_k_prob")  # the reference always normalises
    for key, part in (("expert_feed_forward_length", "exps"), ("expert_shared_feed_forward_length", "shexp")):
        for name in draft.matching(rf"blk\.\d+\.ffn_down_{part}\.weight")[:1]:
            draft.text.assume({key: draft.tensors[name].shape[-1]})


def _qwen3_tower(draft: Draft) -> None:
    draft.clip["clip.projector_type"] = "qwen3vl_merger"
    vision = draft.vision
    vision.expect(_TOWER_CONSTANTS)
    vision.rename(_PIXEL_LIMITS)
    vision.assume(HALF_PIXELS | {"attention.layer_norm_epsilon": 1e-6})
    if deepstack := sorted(vision.pop("deepstack_visual_indexes", ())):
        depth = min(vision["block_count"], len(draft.tensors))
        vision["is_deepstack_layers"] = [layer in deepstack for layer in range(depth)]
    # Ollama counts the mergers, and llama.cpp numbers each by its layer.
    draft.rename({rf"deepstack_merger\.{index}": f"deepstack.{layer}" for index, layer in enumerate(deepstack[:64])})
    draft.rename(_QWEN3_NAMES)
    if (kernel := draft.tensors.get(_KERNEL)) and f"{_KERNEL}.1" not in draft.tensors and kernel.shape[1] == 2:
        shape = kernel.shape[0] // 3, 3, *kernel.shape[2:]  # from [outputs x channels, frames, y, x]
        for frame, name in enumerate((_KERNEL, f"{_KERNEL}.1")):
            draft.tensors[name] = Tensor.derived(kernel.type, shape, partial(_frame, kernel, frame), [kernel])


def _frame(kernel: Tensor, frame: int, outputs: Ints) -> Bytes:
    frames = kernel.stored()[: kernel.shape[0] // 3 * 3].reshape(kernel.shape[0] // 3, 3, 2, -1)
    return frames[:, :, frame][outputs].reshape(len(outputs), -1)
