"""LLaVA-1.5 and LLaVA-1.6."""

from tiny import vocabularies
from tiny.checkpoints import CLIP_PIXELS, EACH_TEXT, IMAGES_FIRST, save, text_config, vision_config
from tiny.families import PROMPTS, Tiny
from tiny.weights import VISION_WIDTH, WIDTH, Weights


def processor_config(kind, clip):
    strategy = {"vision_feature_select_strategy": "default" if clip else "full"}
    return {"processor_class": kind, "patch_size": 14, "num_additional_image_tokens": int(clip)} | strategy


def write(folder, tiled=False):
    """LLaVA-1.5 with Llama or, if `tiled`, LLaVA-1.6 with Mistral. Three blocks, so that layer -2 means two."""
    tokenizer, weights = vocabularies.sentencepiece(["<image>", "<pad>"]), Weights()
    decoder = "language_model.model."
    weights.tower("vision_tower.vision_model.", 3, 14, 576, clip=True)
    weights.linear("multi_modal_projector.linear_1", WIDTH, VISION_WIDTH)
    weights.linear("multi_modal_projector.linear_2", WIDTH, WIDTH)
    weights.llama(decoder, 2)
    weights.vocabulary(tokenizer, "</s>", f"{decoder}embed_tokens", f"{decoder}norm", "language_model.lm_head")
    config = {
        "model_type": "llava",
        "image_token_index": tokenizer.token_to_id("<image>"),
        "tie_word_embeddings": False,
        "vision_feature_layer": -2,
        "vision_feature_select_strategy": "default",
        "text_config": text_config("llama", tokenizer, 2, rms_norm_eps=1e-5),
        "vision_config": vision_config("clip_vision_model", 3, 14, image_size=336),
    }
    images = {"image_processor_type": "CLIPImageProcessor", "resample": 3, "size": {"shortest_edge": 336}}
    images |= {"crop_size": {"height": 336, "width": 336}, "do_center_crop": True} | CLIP_PIXELS
    turn = "{{ m.role | upper ~ ': ' if m.role != 'system' }}" + IMAGES_FIRST + EACH_TEXT
    turn += "{% generation %}{{ p.text }} {% endgeneration %}{% endfor %}"
    template = "{% for m in messages %}" + turn + "{% endfor %}{{ 'ASSISTANT:' if add_generation_prompt }}"
    if tiled:
        weights.draw("image_newline", WIDTH)
        grids = {"image_grid_pinpoints": [[336, 672], [672, 336], [672, 672], [1008, 336], [336, 1008]]}
        config |= {"model_type": "llava_next", "use_image_newline_parameter": True} | grids
        config["text_config"] |= {"model_type": "mistral", "rope_theta": 1e6, "sliding_window": None}
        images |= {"image_processor_type": "LlavaNextImageProcessor"} | grids
        turn = "{{ '[INST] ' if m.role == 'user' }}" + IMAGES_FIRST + EACH_TEXT + "{{ p.text }}{% endfor %}"
        turn += "{{ {'user': ' [/INST]', 'assistant': eos_token, 'system': '\\n\\n'}[m.role] }}"
        template = "{% for m in messages %}" + turn + "{% endfor %}"
    save(
        folder,
        weights,
        tokenizer,
        {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>", "pad_token": "<pad>"},
        shards=2,
        config=config,
        preprocessor_config=images,
        processor_config=processor_config("LlavaNextProcessor" if tiled else "LlavaProcessor", clip=True),
        chat_template={"chat_template": template},
    )


MODELS = {
    "llava-1.5": Tiny(write, PROMPTS | {"large": [(701, 530), "Read it."]}),
    "llava-1.6": Tiny(lambda folder: write(folder, tiled=True), PROMPTS | {"tiled": [(701, 530), "Read it."]}),
}
