"""Qwen3-VL, with pictures of 4 to 64 tokens."""

from tiny import vocabularies
from tiny.checkpoints import HALVES, IN_ORDER, save, text_config
from tiny.families import PROMPTS, Tiny
from tiny.weights import FFN, HEADS, KV_HEADS, VISION_FFN, VISION_HEADS, VISION_WIDTH, WIDTH, Weights

HEAD_SIZE, DEEPSTACK = 32, [0, 2]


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


def write(folder):
    end, decoder = "<|im_end|>", "model.language_model."
    named = {"vision_start": "<|vision_start|>", "vision_end": "<|vision_end|>"}
    named |= {"image": "<|image_pad|>", "video": "<|video_pad|>"}
    controls = ["<|endoftext|>", "<|im_start|>", end, *named.values()]
    tokenizer, weights = vocabularies.byte_level("qwen2", controls), Weights()
    for layer in (f"{decoder}layers.{number}." for number in range(3)):
        for part, heads in zip("qkv", (HEADS, KV_HEADS, KV_HEADS), strict=True):
            weights.linear(f"{layer}self_attn.{part}_proj", heads * HEAD_SIZE, WIDTH, False)
        weights.linear(f"{layer}self_attn.o_proj", WIDTH, HEADS * HEAD_SIZE, False)
        for part, shape in (("gate", (FFN, WIDTH)), ("up", (FFN, WIDTH)), ("down", (WIDTH, FFN))):
            weights.linear(f"{layer}mlp.{part}_proj", *shape, False)
        for part in "qk":
            weights.draw(f"{layer}self_attn.{part}_norm.weight", HEAD_SIZE, scale=0.2, centre=1.5)
        for part in ("input", "post_attention"):
            weights.norm(f"{layer}{part}_layernorm", WIDTH, False)
    weights.vocabulary(tokenizer, end, f"{decoder}embed_tokens", f"{decoder}norm", "lm_head")
    text = text_config("qwen3_vl_text", tokenizer, 3, head_dim=HEAD_SIZE, rope_theta=500)
    text["rope_scaling"] = {"rope_type": "default", "mrope_interleaved": True, "mrope_section": [8, 4, 4]}
    config = {"model_type": "qwen3_vl", "tie_word_embeddings": False, "text_config": text}
    config["vision_config"] = {"model_type": "qwen3_vl"} | tower(weights, 4, DEEPSTACK)
    config |= {f"{name}_token_id": tokenizer.token_to_id(token) for name, token in named.items()}
    images = {"processor_class": "Qwen3VLProcessor", "patch_size": 16, "temporal_patch_size": 2, "merge_size": 2}
    images |= {"size": {"shortest_edge": 4 * 32**2, "longest_edge": 64 * 32**2}} | HALVES
    template = (
        "{% for m in messages %}<|im_start|>{{ m.role }}\n"
        + IN_ORDER.replace("<image>", "<|vision_start|><|image_pad|><|vision_end|>")
        + "<|im_end|>\n{% endfor %}{{ '<|im_start|>assistant\\n' if add_generation_prompt }}"
    )
    save(
        folder,
        weights,
        tokenizer,
        {"eos_token": end, "pad_token": "<|endoftext|>"},
        config=config,
        preprocessor_config=images | {"image_processor_type": "Qwen2VLImageProcessorFast"},
        video_preprocessor_config=images | {"video_processor_type": "Qwen3VLVideoProcessor"},
        chat_template={"chat_template": template},
    )


_PROMPTS = PROMPTS | {"halves": [(144, 112), "Read it."], "large": [(701, 530), "Read it."]}  # 4.5 and 3.5 tokens
MODELS = {"qwen3-vl": Tiny(write, _PROMPTS)}
