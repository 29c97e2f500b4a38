"""Ministral 3, Mistral Small 3 and LightOnOCR, which share Pixtral's tower."""

from functools import partial

from tiny import vocabularies
from tiny.checkpoints import CLIP_PIXELS, IN_ORDER, save, text_config, vision_config
from tiny.families import PROMPTS, Tiny, from_transformers
from tiny.weights import VISION_HEADS, VISION_WIDTH, WIDTH, Weights

LONGEST = 224
# Every prompt is longer than the first context, so its later queries are scaled.
_YARN = {"rope_type": "yarn", "type": "yarn", "rope_theta": 100.0, "factor": 16.0, "llama_4_scaling_beta": 0.1}
_YARN |= {"original_max_position_embeddings": 16, "beta_fast": 2.0, "beta_slow": 0.25}
_YARN |= {"mscale": 1.0, "mscale_all_dim": 1.0}
_MINISTRAL = {"model_type": "ministral3", "rope_parameters": _YARN, "tie_word_embeddings": True}
_SMALL = {"model_type": "mistral", "rope_theta": 500.0}


def tower(weights, vision, text_width, prefix, projector):
    width, ffn = vision["hidden_size"], vision["intermediate_size"]
    weights.draw(f"{prefix}patch_conv.weight", width, 3, 14, 14, scale=0.1)
    weights.norm(f"{prefix}ln_pre", width, False)
    for layer in (f"{prefix}transformer.layers.{number}." for number in range(vision["num_hidden_layers"])):
        for part in "qkvo":
            weights.linear(f"{layer}attention.{part}_proj", width, width, False, 1.3)
        for part, shape in (("gate", (ffn, width)), ("up", (ffn, width)), ("down", (width, ffn))):
            weights.linear(f"{layer}feed_forward.{part}_proj", *shape, False)
        weights.norm(f"{layer}attention_norm", width, False)
        weights.norm(f"{layer}ffn_norm", width, False)
    weights.norm(f"{projector}norm", width, False)
    weights.linear(f"{projector}patch_merger.merging_layer", width, 4 * width, False)
    weights.linear(f"{projector}linear_1", text_width, width, False, 1.5)
    weights.linear(f"{projector}linear_2", text_width, text_width, False, 2)


def _settings(text, markers):
    """config.json and processor_config.json."""
    vision = vision_config("pixtral", 2, 14, head_dim=VISION_WIDTH // VISION_HEADS, image_size=LONGEST)
    vision |= {"hidden_act": "silu", "rope_theta": 1e4}
    config = {"model_type": "mistral3", "text_config": text, "vision_config": vision, "spatial_merge_size": 2}
    config |= {"multimodal_projector_bias": False, "projector_hidden_act": "gelu", "vision_feature_layer": -1}
    images = {"image_processor_type": "PixtralImageProcessorFast", "patch_size": 14, "size": {"longest_edge": LONGEST}}
    processor = {"processor_class": "PixtralProcessor", "patch_size": 14, "spatial_merge_size": 2}
    return config, processor | markers | {"image_processor": images | CLIP_PIXELS}


def _markers(*tokens):
    return dict(zip(("image_token", "image_break_token", "image_end_token"), tokens, strict=True))


def write(own, folder):
    markers, decoder = _markers("[IMG]", "[IMG_BREAK]", "[IMG_END]"), "language_model.model."
    controls = ["<s>", "</s>", "<pad>", "[INST]", "[/INST]", "[SYSTEM_PROMPT]", "[/SYSTEM_PROMPT]", *markers.values()]
    tokenizer, weights = vocabularies.byte_level("tekken", controls, "<s>"), Weights()
    text = text_config("", tokenizer, 2, head_dim=16, rms_norm_eps=1e-5, sliding_window=None) | own
    config, processor = _settings(text, markers)
    tied = own.get("tie_word_embeddings", False)
    config |= {"image_token_index": tokenizer.token_to_id("[IMG]"), "tie_word_embeddings": tied}
    tower(weights, config["vision_config"], WIDTH, "vision_tower.", "multi_modal_projector.")
    weights.llama(decoder, 2, gain=1.5)
    head = None if tied else "language_model.lm_head"
    weights.vocabulary(tokenizer, "</s>", f"{decoder}embed_tokens", f"{decoder}norm", head)
    template = (
        "{{ bos_token }}{% for m in messages %}{% set tag = {'user': 'INST', 'system': 'SYSTEM_PROMPT'}.get(m.role) %}"
        "{{ '[' + tag + ']' if tag }}" + IN_ORDER.replace("<image>", "[IMG]")
    ) + "{{ '[/' + tag + ']' if tag else eos_token }}{% endfor %}"
    (folder / "chat_template.jinja").write_text(template, encoding="utf-8")
    special = {"bos_token": "<s>", "eos_token": "</s>", "pad_token": "<pad>"}
    save(folder, weights, tokenizer, special, config=config, processor_config=processor)


def write_lighton(folder):
    end, decoder = "<|im_end|>", "model.language_model."
    markers = _markers("<|image_pad|>", "<|vision_pad|>", "<|vision_end|>")
    tokenizer = vocabularies.byte_level("qwen2", ["<|endoftext|>", "<|im_start|>", end, *markers.values()])
    text = text_config("qwen3", tokenizer, 2, head_dim=16, rope_theta=500, use_qk_norm=True, tie_word_embeddings=True)
    (config, processor), weights = _settings(text, markers), Weights()
    config |= {"architectures": ["LightOnOCRForConditionalGeneration"]}
    config["image_token_id"] = tokenizer.token_to_id("<|image_pad|>")
    tower(weights, config["vision_config"], WIDTH, "model.vision_encoder.", "model.vision_projection.")
    weights.llama(decoder, 2)
    for name in (f"{decoder}layers.{number}.self_attn.{part}_norm.weight" for number in range(2) for part in "qk"):
        weights.draw(name, 16, scale=0.2, centre=1.5)
    weights.vocabulary(tokenizer, end, f"{decoder}embed_tokens", f"{decoder}norm")
    (folder / "chat_template.jinja").write_text(
        "{{ '<|im_start|>system<|im_end|>\\n' if messages[0].role != 'system' }}"
        "{% for m in messages %}<|im_start|>{{ m.role }}\n"
        + IN_ORDER.replace("<image>", "<|image_pad|>")
        + "<|im_end|>\n{% endfor %}{{ '<|im_start|>assistant\\n' if add_generation_prompt }}",
        encoding="utf-8",
    )
    special = {"eos_token": end, "pad_token": "<|endoftext|>"} | markers
    save(folder, weights, tokenizer, special, config=config, processor_config=processor)


def _lighton_reference(folder):
    """The Auto classes would take it for Mistral 3."""
    import transformers

    return from_transformers(folder, transformers.LightOnOcrProcessor, transformers.LightOnOcrForConditionalGeneration)


_PROMPTS = {name: PROMPTS[name] for name in ("picture", "tall", "two-pictures", "text-only")}
MODELS = {
    "ministral-3": Tiny(partial(write, _MINISTRAL), _PROMPTS),
    "mistral-small-3": Tiny(partial(write, _SMALL), {"picture": PROMPTS["picture"]}, built_in=False),
    "lighton-ocr": Tiny(write_lighton, _PROMPTS | {"no-text": [(150, 100)]}, _lighton_reference),
}
