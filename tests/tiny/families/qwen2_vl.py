"""Qwen2-VL and Qwen2.5-VL, with the decoder's keys at the top level of config.json, as they were published."""

from tiny import qwen
from tiny.checkpoints import text_config
from tiny.families import Tiny
from tiny.weights import VISION_FFN, VISION_HEADS, VISION_WIDTH, WIDTH, Weights


def tower(weights, windows):
    """The tensors, and the `vision_config` that goes with them."""
    width, depth = VISION_WIDTH, 3 if windows else 2
    weights.draw("visual.patch_embed.proj.weight", width, 3, 2, 14, 14, scale=1 / 28)
    for block in (f"visual.blocks.{number}." for number in range(depth)):
        weights.norm(f"{block}norm1", width, not windows)
        weights.norm(f"{block}norm2", width, not windows)
        weights.linear(f"{block}attn.qkv", 3 * width, width, gain=1.3)
        weights.linear(f"{block}attn.proj", width, width, gain=1.3)
        if windows:
            qwen.gated_mlp(weights, f"{block}mlp.", VISION_FFN, width, bias=True)
        else:
            weights.linear(f"{block}mlp.fc1", 4 * width, width)
            weights.linear(f"{block}mlp.fc2", width, 4 * width)
    weights.norm("visual.merger.ln_q", width, not windows)
    weights.linear("visual.merger.mlp.0", 4 * width, 4 * width)
    weights.linear("visual.merger.mlp.2", WIDTH, 4 * width)
    config = {"depth": depth, "num_heads": VISION_HEADS, "in_chans": 3, "spatial_patch_size": 14}
    if not windows:
        return config | {"embed_dim": width, "hidden_size": WIDTH, "mlp_ratio": 4}
    config |= {"hidden_size": width, "intermediate_size": VISION_FFN, "out_hidden_size": WIDTH}
    return config | {"fullatt_block_indexes": [1], "window_size": 112, "tokens_per_second": 2}


def write(folder, windows=False):
    """Like the smallest published Qwen2.5-VL, that one is tied."""
    tokenizer, weights = qwen.tokenizer(), Weights()
    weights.llama("model.", 2, bias=True)
    weights.vocabulary(tokenizer, qwen.END, "model.embed_tokens", "model.norm", None if windows else "lm_head")
    config = text_config("qwen2_5_vl" if windows else "qwen2_vl", tokenizer, 2, rope_theta=200, rms_norm_eps=1e-6)
    config |= {"rope_scaling": {"type": "mrope", "mrope_section": [2, 3, 3]}, "tie_word_embeddings": windows}
    config |= {"sliding_window": 32768, "use_sliding_window": False, "vision_config": tower(weights, windows)}
    qwen.save(folder, weights, tokenizer, config, "Qwen2_5_VL" if windows else "Qwen2VL")


_PROMPTS = qwen.PROMPTS | {"large": [(701, 530), "Read it."]}  # 9 x 6 tokens: six windows, of four sizes
MODELS = {
    "qwen2-vl": Tiny(write, _PROMPTS),
    "qwen2.5-vl": Tiny(lambda folder: write(folder, windows=True), _PROMPTS),
}
