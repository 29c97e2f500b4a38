"""DeepSeek-VL, the family that docs/adding-a-model.md adds."""

from tiny import vocabularies
from tiny.checkpoints import HALVES, IN_ORDER, save, text_config, vision_config
from tiny.families import PROMPTS, Tiny
from tiny.weights import VISION_WIDTH, WIDTH, Weights


def write(folder):
    bos, end, image = "<|begin|>", "<|end|>", "<image_placeholder>"
    tokenizer, weights = vocabularies.byte_level("digits", [bos, end, image], bos), Weights()
    weights.tower("model.vision_model.", 2, 16, 36)
    weights.linear("model.aligner.linear1", WIDTH, VISION_WIDTH)
    weights.linear("model.aligner.linear2", WIDTH, WIDTH)
    weights.llama("model.language_model.", 2)
    weights.vocabulary(tokenizer, end, "model.language_model.embed_tokens", "model.language_model.norm", "lm_head")
    config = {
        "model_type": "deepseek_vl",
        "image_token_id": tokenizer.token_to_id(image),
        "tie_word_embeddings": False,
        "text_config": text_config("llama", tokenizer, 2),
        "vision_config": vision_config("siglip_vision_model", 2, 16, image_size=96, vision_use_head=False),
    }
    images = {"image_processor_type": "DeepseekVLImageProcessor", "resample": 3, "size": {"height": 96, "width": 96}}
    turn = "{{ m.role | capitalize }}: " + IN_ORDER.replace("<image>", image) + "{{ '\\n\\n' }}"
    save(
        folder,
        weights,
        tokenizer,
        {"bos_token": bos, "eos_token": end, "pad_token": end, "extra_special_tokens": {"image_token": image}},
        config=config,
        preprocessor_config=images | HALVES,
        processor_config={"processor_class": "DeepseekVLProcessor", "num_image_tokens": 36},
        chat_template={"chat_template": "{% for m in messages %}" + turn + "{% endfor %}Assistant:"},
    )


_PROMPTS = {name: PROMPTS[name] for name in ("picture", "tall", "two-pictures")}
MODELS = {"deepseek-vl": Tiny(write, _PROMPTS, built_in=False)}
