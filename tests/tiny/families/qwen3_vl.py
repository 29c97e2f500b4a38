"""Qwen3-VL, dense and with experts."""

from tiny import qwen
from tiny.checkpoints import text_config
from tiny.families import PROMPTS, Tiny
from tiny.weights import HEADS, KV_HEADS, VISION_FFN, VISION_HEADS, VISION_WIDTH, WIDTH, Weights

HEAD_SIZE, DEEPSTACK, DECODER = 32, [0, 2], "model.language_model."


def tower(weights, depth, deepstack):
    """The tensors, and the `vision_config` that goes with them."""
    width, prefix = VISION_WIDTH, "model.visual."
    weights.draw(f"{prefix}patch_embed.proj.weight", width, 3, 2, 16, 16, scale=1 / 16)
    weights.draw(f"{prefix}patch_embed.proj.bias", width, scale=0.5)
    weights.draw(f"{prefix}pos_embed.weight", 64, width)
    for block in (f"{prefix}blocks.{number}." for number in range(depth)):
        weights.norm(f"{block}norm1", width)
        weights.norm(f"{block}norm2", width)
        weights.linear(f"{block}attn.qkv", 3 * width, width, gain=1.3)
        weights.linear(f"{block}attn.proj", width, width, gain=1.3)
        weights.linear(f"{block}mlp.linear_fc1", VISION_FFN, width)
        weights.linear(f"{block}mlp.linear_fc2", width, VISION_FFN)
    for merger in ["merger", *(f"deepstack_merger_list.{index}" for index in range(len(deepstack)))]:
        weights.norm(f"{prefix}{merger}.norm", width if merger == "merger" else 4 * width)
        weights.linear(f"{prefix}{merger}.linear_fc1", 4 * width, 4 * width)
        weights.linear(f"{prefix}{merger}.linear_fc2", WIDTH, 4 * width)
    config = {"depth": depth, "hidden_size": width, "num_heads": VISION_HEADS, "intermediate_size": VISION_FFN}
    config |= {"patch_size": 16, "temporal_patch_size": 2, "spatial_merge_size": 2, "num_position_embeddings": 64}
    return config | {"out_hidden_size": WIDTH, "deepstack_visual_indexes": deepstack}


def attention(weights, layer, gated=False):
    for part, heads in zip("qkv", (HEADS * (1 + gated), KV_HEADS, KV_HEADS), strict=True):
        weights.linear(f"{layer}self_attn.{part}_proj", heads * HEAD_SIZE, WIDTH, False)
    weights.linear(f"{layer}self_attn.o_proj", WIDTH, HEADS * HEAD_SIZE, False)
    for part in "qk":
        weights.draw(f"{layer}self_attn.{part}_norm.weight", HEAD_SIZE, scale=0.2, centre=1.5)


def write(folder, sparse=False):
    kind, layers = ("qwen3_vl_moe", 2) if sparse else ("qwen3_vl", 3)
    tokenizer, weights = qwen.tokenizer(), Weights()
    text = text_config(f"{kind}_text", tokenizer, layers, head_dim=HEAD_SIZE, rope_theta=500)
    text["rope_scaling"] = {"rope_type": "default", "mrope_interleaved": True, "mrope_section": [8, 4, 4]}
    for layer in (f"{DECODER}layers.{number}." for number in range(layers)):
        attention(weights, layer)
        if sparse:
            text |= qwen.experts(weights, f"{layer}mlp.", transposed=True)
        else:
            qwen.gated_mlp(weights, f"{layer}mlp.")
        for part in ("input", "post_attention"):
            weights.norm(f"{layer}{part}_layernorm", WIDTH, False)
    weights.vocabulary(tokenizer, qwen.END, f"{DECODER}embed_tokens", f"{DECODER}norm", "lm_head")
    config = {"model_type": kind, "tie_word_embeddings": False, "text_config": text}
    config["vision_config"] = {"model_type": kind} | (
        tower(weights, 2, [0]) if sparse else tower(weights, 4, DEEPSTACK)
    )
    qwen.save(folder, weights, tokenizer, config, "Qwen3VL")


_PROMPTS = PROMPTS | {"halves": [(144, 112), "Read it."], "large": [(701, 530), "Read it."]}  # 4.5 and 3.5 tokens
MODELS = {
    "qwen3-vl": Tiny(write, _PROMPTS),
    "qwen3-vl-moe": Tiny(lambda folder: write(folder, sparse=True), qwen.PROMPTS),
}
