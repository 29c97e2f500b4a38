"""Granite Vision."""

from tiny import vocabularies
from tiny.checkpoints import EACH_TEXT, HALVES, IMAGES_FIRST, save, text_config, vision_config
from tiny.families import PROMPTS, Tiny
from tiny.families.llava import processor_config
from tiny.weights import VISION_WIDTH, WIDTH, Weights

GRANITE_SYSTEM = (
    "A chat between a curious user and an artificial intelligence assistant. The assistant gives helpful, detailed, "
    "and polite answers to the user's questions."
)


def write(folder):
    """The real canvases and multipliers; four blocks, of which three are features."""
    end, decoder = "<|end_of_text|>", "language_model.model."
    tokenizer, weights = vocabularies.byte_level("digits", [end, "<image>"]), Weights()
    weights.tower("vision_tower.vision_model.", 4, 14, 729)
    weights.linear("multi_modal_projector.linear_1", WIDTH, 3 * VISION_WIDTH)
    weights.linear("multi_modal_projector.linear_2", WIDTH, WIDTH, gain=0.1)
    weights["multi_modal_projector.linear_2.bias"] *= 0.1
    weights.draw("image_newline", WIDTH, scale=0.1)
    weights.llama(decoder, 2, gain=8.0)
    weights.vocabulary(tokenizer, end, f"{decoder}embed_tokens", f"{decoder}norm", size=0.04, logits=28.0)
    grids = {"image_grid_pinpoints": [[384 * a, 384 * b] for a in range(1, 11) for b in range(1, 10 // a + 1)]}
    multipliers = {"embedding_multiplier": 12.0, "attention_multiplier": 0.015625, "residual_multiplier": 0.22}
    multipliers |= {"logits_scaling": 8.0, "tie_word_embeddings": True, "max_position_embeddings": 16384}
    config = {
        "model_type": "llava_next",
        "image_token_index": tokenizer.token_to_id("<image>"),
        "tie_word_embeddings": True,
        "vision_feature_layer": [-4, -3, -1],
        "vision_feature_select_strategy": "full",
        "text_config": text_config("granite", tokenizer, 2, rope_theta=300000, rms_norm_eps=1e-5, **multipliers),
        "vision_config": vision_config("siglip_vision_model", 4, 14, image_size=384, vision_use_head=False),
    }
    square = {"height": 384, "width": 384}
    images = {"image_processor_type": "LlavaNextImageProcessor", "resample": 3, "size": square, "crop_size": square}

    def template(content):
        return (
            "{% if messages[0].role != 'system' %}<|system|>\n" + GRANITE_SYSTEM + "\n{% endif %}"
            "{% for m in messages %}{% set close = eos_token if m.role == 'assistant' else '\\n' %}<|{{ m.role }}|>\n"
            + content
            + "{% endfor %}{{ '<|assistant|>\\n' if add_generation_prompt }}"
        )

    save(
        folder,
        weights,
        tokenizer,
        {"eos_token": end, "pad_token": end, "chat_template": template("{{ m.content + close }}")},
        config=config | grids,
        preprocessor_config=images | grids | HALVES,
        processor_config=processor_config("LlavaNextProcessor", clip=False),
        chat_template={"chat_template": template(IMAGES_FIRST + EACH_TEXT + "{{ p.text + close }}{% endfor %}")},
    )


_PROMPTS = PROMPTS | {"tiled": [(451, 300), "Read it."], "two-pictures": ["See", (24, 15), (45, 301), "{word}"]}
MODELS = {"granite-vision": Tiny(write, _PROMPTS)}
