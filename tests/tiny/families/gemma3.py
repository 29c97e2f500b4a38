"""Gemma 3. A picture's 36 rows are more than the window, and more than a page of the KV cache."""

from tokenizers import decoders, normalizers

from tiny import vocabularies
from tiny.checkpoints import HALVES, IN_ORDER, save, text_config, vision_config
from tiny.families import PROMPTS, Tiny
from tiny.weights import FFN, HEADS, KV_HEADS, VISION_WIDTH, WIDTH, Weights

WINDOW, HEAD_SIZE, LAYERS = 24, 32, 4


def write(folder):
    end, decoder = "<end_of_turn>", "language_model.model."
    named = {"boi_token": "<start_of_image>", "eoi_token": "<end_of_image>", "image_token": "<image_soft_token>"}
    tokenizer, weights = vocabularies.sentencepiece(["<pad>", "<start_of_turn>", end, *named.values()]), Weights()
    tokenizer.normalizer = normalizers.Replace(" ", "▁")  # no space is put in front
    tokenizer.decoder = decoders.Sequence([decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()])
    weights.tower("vision_tower.vision_model.", 2, 14, 144)
    weights.draw("multi_modal_projector.mm_input_projection_weight", VISION_WIDTH, WIDTH, scale=0.3)
    weights.draw("multi_modal_projector.mm_soft_emb_norm.weight", VISION_WIDTH, scale=0.2)
    for layer in (f"{decoder}layers.{number}." for number in range(LAYERS)):
        for part, heads in zip("qkv", (HEADS, KV_HEADS, KV_HEADS), strict=True):
            weights.linear(f"{layer}self_attn.{part}_proj", heads * HEAD_SIZE, WIDTH, False)
        weights.linear(f"{layer}self_attn.o_proj", WIDTH, HEADS * HEAD_SIZE, False)
        for part, shape in (("gate", (FFN, WIDTH)), ("up", (FFN, WIDTH)), ("down", (WIDTH, FFN))):
            weights.linear(f"{layer}mlp.{part}_proj", *shape, False)
        for part in "qk":  # every norm's weight is stored less one
            weights.draw(f"{layer}self_attn.{part}_norm.weight", HEAD_SIZE, scale=0.2, centre=0.3)
        for part in ("input", "post_attention", "pre_feedforward", "post_feedforward"):
            weights.draw(f"{layer}{part}_layernorm.weight", WIDTH, scale=0.2, centre=-0.4 * ("post" in part))
    weights.vocabulary(tokenizer, end, f"{decoder}embed_tokens", f"{decoder}norm", size=0.25)
    weights[f"{decoder}norm.weight"] -= 1
    text = text_config("gemma3_text", tokenizer, LAYERS, head_dim=HEAD_SIZE, query_pre_attn_scalar=24)
    text |= {"sliding_window": WINDOW, "sliding_window_pattern": 3, "rope_local_base_freq": 100.0}
    text["rope_scaling"] = {"rope_type": "linear", "factor": 8.0}
    config = {"model_type": "gemma3", "mm_tokens_per_image": 36, "text_config": text}
    config |= {f"{name}_index": tokenizer.token_to_id(token) for name, token in named.items()}
    config["vision_config"] = vision_config("siglip_vision_model", 2, 14, image_size=168, vision_use_head=False)
    images = {"image_processor_type": "Gemma3ImageProcessor", "resample": 2, "size": {"height": 168, "width": 168}}
    template = (
        "{{ bos_token }}{% for m in messages %}<start_of_turn>{{ 'model' if m.role == 'assistant' else 'user' }}\n"
        + IN_ORDER.replace("<image>", named["boi_token"])
        + "<end_of_turn>\n{% endfor %}{{ '<start_of_turn>model\\n' if add_generation_prompt }}"
    )
    save(
        folder,
        weights,
        tokenizer,
        {"bos_token": "<s>", "eos_token": end, "pad_token": "<pad>", "extra_special_tokens": named},
        config=config,
        preprocessor_config=images | {"do_pan_and_scan": None, "image_seq_length": 36} | HALVES,
        processor_config={"processor_class": "Gemma3Processor", "image_seq_length": 36},
        chat_template={"chat_template": template},
    )


_PROMPTS = PROMPTS | {"tall": [(45, 301), "Read café, 中文 and {word}"], "long-text": ["Read this. " * 9 + "{word}"]}
MODELS = {"gemma-3": Tiny(write, _PROMPTS)}
