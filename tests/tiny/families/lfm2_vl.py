"""LFM2-VL and LFM2.5-VL."""

from tiny import vocabularies
from tiny.checkpoints import HALVES, IN_ORDER, save, text_config, vision_config
from tiny.families import PROMPTS, Tiny
from tiny.weights import VISION_WIDTH, WIDTH, Weights


def write(folder, second=False):
    """The real picture geometry. `second` gives LFM2.5's layout: no projector norm, bilinear, nested settings."""
    bos, end = "<|startoftext|>", "<|im_end|>"
    named = {"image_token": "<image>", "image_start_token": "<|image_start|>", "image_end_token": "<|image_end|>"}
    named["image_thumbnail"] = "<|img_thumbnail|>"
    controls = ["<|pad|>", bos, "<|im_start|>", end, *named.values()]
    controls += [f"<|img_row_{row}_col_{column}|>" for row in range(1, 11) for column in range(1, 11)]
    tokenizer, weights = vocabularies.byte_level("lfm2", controls, bos), Weights()
    kinds, decoder = ["conv", "full_attention", "conv", "full_attention"], "model.language_model."
    weights.tower("model.vision_tower." + ("" if second else "vision_model."), 2, 16, 256, naflex=True)
    weights.norm("model.multi_modal_projector.layer_norm", 4 * VISION_WIDTH)  # LFM2.5 exports can carry it, unused
    weights.linear("model.multi_modal_projector.linear_1", 96, 4 * VISION_WIDTH)
    weights.linear("model.multi_modal_projector.linear_2", WIDTH, 96)
    weights.lfm2(decoder, kinds)
    weights.vocabulary(tokenizer, end, f"{decoder}embed_tokens", f"{decoder}embedding_norm")
    text = text_config("lfm2", tokenizer, 4, layer_types=kinds, norm_eps=1e-5, conv_L_cache=3, conv_bias=False)
    config = {
        "model_type": "lfm2_vl",
        "image_token_id": tokenizer.token_to_id("<image>"),
        "downsample_factor": 2,
        "projector_hidden_size": 96,
        "text_config": text,
        "vision_config": vision_config("siglip2_vision_model", 2, 16, num_patches=256, vision_use_head=False),
    }
    images = {"image_processor_type": "Lfm2VlImageProcessorFast", "downsample_factor": 2, "encoder_patch_size": 16}
    images |= {"min_image_tokens": 64, "max_image_tokens": 256, "min_tiles": 2, "max_tiles": 10, "tile_size": 512}
    images |= {"max_pixels_tolerance": 2.0, "use_thumbnail": True, "do_image_splitting": True} | HALVES
    files = {"processor_config": {"processor_class": "Lfm2VlProcessor"}}
    if second:
        config["projector_use_layernorm"] = False
        text |= {"block_auto_adjust_ff_dim": False, "rope_parameters": {"rope_type": "default", "rope_theta": 1e6}}
        files["processor_config"]["image_processor"] = images | {"resample": 2}
    else:
        config |= {"max_pixels_tolerance": 1.5, "use_thumbnail": False}  # stale, as in the published files
        text |= {"block_ff_dim": 128, "intermediate_size": 128, "block_multiple_of": 32, "rope_theta": 1e6}
        files["preprocessor_config"] = images | {"resample": 3, "do_resize": False}
    (folder / "chat_template.jinja").write_text(
        "{{ bos_token }}{% for m in messages %}<|im_start|>{{ m.role }}\n" + IN_ORDER + "<|im_end|>\n{% endfor %}"
        "{{ '<|im_start|>assistant\\n' if add_generation_prompt }}",
        encoding="utf-8",
    )
    special = {"bos_token": bos, "eos_token": end, "pad_token": "<|pad|>", "extra_special_tokens": named}
    save(folder, weights, tokenizer, special, config=config, **files)


_PROMPTS = PROMPTS | {
    "halves": [(432, 400), "Read it."],  # 13.5 and 12.5 tokens a side
    "strip": [(1030, 90), "Read it."],  # under 16 patches high
    "tiled": [(1100, 500), "Read it."],
}
MODELS = {"lfm2-vl": Tiny(write, _PROMPTS), "lfm2.5-vl": Tiny(lambda folder: write(folder, second=True), _PROMPTS)}
