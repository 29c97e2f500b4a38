"""GLM-OCR, with pictures of 4 to 48 tokens."""

from tiny import vocabularies
from tiny.checkpoints import CLIP_PIXELS, IN_ORDER, save, text_config
from tiny.families import PROMPTS, Tiny
from tiny.weights import VISION_FFN, VISION_HEADS, VISION_WIDTH, WIDTH, Weights


def _gated(weights, prefix, width, hidden, bias):
    for part, shape in (("gate", (hidden, width)), ("up", (hidden, width)), ("down", (width, hidden))):
        weights.linear(f"{prefix}{part}_proj", *shape, bias, 1.3)


def tower(weights, vision, prefix="model.visual."):
    width, out = vision["hidden_size"], vision["out_hidden_size"]
    weights.draw(f"{prefix}patch_embed.proj.weight", width, 3, 2, 14, 14, scale=0.03)
    weights.draw(f"{prefix}patch_embed.proj.bias", width, scale=0.5)
    for block in (f"{prefix}blocks.{number}." for number in range(vision["depth"])):
        weights.linear(f"{block}attn.qkv", 3 * width, width)
        weights.linear(f"{block}attn.proj", width, width, gain=1.3)
        for part in "qk":
            weights.draw(f"{block}attn.{part}_norm.weight", width // vision["num_heads"], scale=0.2, centre=1.3)
        weights.norm(f"{block}norm1", width, False)
        weights.norm(f"{block}norm2", width, False)
        _gated(weights, f"{block}mlp.", width, vision["intermediate_size"], True)
    weights.norm(f"{prefix}post_layernorm", width, False)
    weights.draw(f"{prefix}downsample.weight", out, width, 2, 2, scale=0.1)
    weights.draw(f"{prefix}downsample.bias", out, scale=0.2)
    weights.linear(f"{prefix}merger.proj", out, out, False)
    weights.norm(f"{prefix}merger.post_projection_norm", out)
    _gated(weights, f"{prefix}merger.", out, 3 * out, False)


def decoder(weights, text, prefix="model.language_model."):
    """The layers, and after them the one for multi-token prediction."""
    width, ffn, size = text["hidden_size"], text["intermediate_size"], text["head_dim"]
    heads, kv_heads = text["num_attention_heads"], text["num_key_value_heads"]
    for layer in (f"{prefix}layers.{number}." for number in range(text["num_hidden_layers"] + 1)):
        for part, count in zip("qkv", (heads, kv_heads, kv_heads), strict=True):
            weights.linear(f"{layer}self_attn.{part}_proj", count * size, width, False, 1.5)
        weights.linear(f"{layer}self_attn.o_proj", width, heads * size, False)
        weights.linear(f"{layer}mlp.gate_up_proj", 2 * ffn, width, False)
        weights.linear(f"{layer}mlp.down_proj", width, ffn, False)
        for part in ("input", "post_self_attn", "post_attention", "post_mlp"):
            weights.norm(f"{layer}{part}_layernorm", width, False)
    weights.linear(f"{layer}eh_proj", width, 2 * width, False)


def write(folder):
    end, named = (
        "<|user|>",
        {"image_start": "<|begin_of_image|>", "image": "<|image|>", "image_end": "<|end_of_image|>"},
    )
    marker = "".join(named.values())
    named |= {"video_start": "<|begin_of_video|>", "video": "<|video|>", "video_end": "<|end_of_video|>"}
    controls = ["<|endoftext|>", "[gMASK]", "<sop>", "<|system|>", end, "<|assistant|>", *named.values()]
    tokenizer, weights = vocabularies.byte_level("lfm2", controls), Weights()
    text = text_config("glm_ocr_text", tokenizer, 2, head_dim=16, num_nextn_predict_layers=1, pad_token_id=0)
    text["rope_parameters"] = {"rope_type": "default", "mrope_section": [2, 3, 3], "rope_theta": 100}
    vision = {"model_type": "glm_ocr_vision", "depth": 2, "hidden_size": VISION_WIDTH, "num_heads": VISION_HEADS}
    vision |= {"intermediate_size": VISION_FFN, "out_hidden_size": WIDTH, "patch_size": 14, "spatial_merge_size": 2}
    vision["rms_norm_eps"] = 1e-5
    tower(weights, vision)
    decoder(weights, text)
    weights.vocabulary(tokenizer, end, "model.language_model.embed_tokens", "model.language_model.norm", "lm_head")
    config = {"model_type": "glm_ocr", "text_config": text, "vision_config": vision}
    config |= {f"{name}_token_id": tokenizer.token_to_id(token) for name, token in named.items()}
    images = {"image_processor_type": "Glm46VImageProcessor", "processor_class": "Glm46VProcessor"} | CLIP_PIXELS
    images["size"] = {"shortest_edge": 2 * 4 * 28**2, "longest_edge": 2 * 48 * 28**2}  # of two frames
    (folder / "chat_template.jinja").write_text(
        "[gMASK]<sop>{% for m in messages %}<|{{ m.role }}|>\n"
        + IN_ORDER.replace("<image>", marker)
        + "{% endfor %}{{ '<|assistant|>\\n' if add_generation_prompt }}",
        encoding="utf-8",
    )
    special = {"eos_token": end, "pad_token": "<|endoftext|>"}
    save(folder, weights, tokenizer, special, config=config, preprocessor_config=images)


_PROMPTS = {name: PROMPTS[name] for name in ("picture", "tall", "two-pictures", "text-only")}
MODELS = {"glm-ocr": Tiny(write, _PROMPTS | {"thin": [(300, 20), "Text Recognition:"]})}  # a side under one token
