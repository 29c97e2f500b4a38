"""nanoLLaVA, which transformers does not have."""

from tiny import vocabularies
from tiny.checkpoints import save, text_config, vision_config
from tiny.families import PROMPTS, Tiny
from tiny.weights import VISION_WIDTH, WIDTH, Weights


def write(folder):
    """No processor files, no <image> token, and a template that takes strings."""
    end = "<|im_end|>"
    tokenizer, weights = vocabularies.byte_level("qwen2", ["<|endoftext|>", "<|im_start|>", end]), Weights()
    weights.tower("model.vision_tower.vision_tower.vision_model.", 3, 14, 729)
    weights.linear("model.mm_projector.0", WIDTH, VISION_WIDTH)
    weights.linear("model.mm_projector.2", WIDTH, WIDTH)
    weights.llama("model.", 2, bias=True)
    weights.vocabulary(tokenizer, end, "model.embed_tokens", "model.norm", "lm_head")
    config = text_config("llava-qwen2", tokenizer, 2, rope_theta=1e6, rms_norm_eps=1e-6, tie_word_embeddings=False)
    config |= {"mm_projector_type": "mlp2x_gelu", "mm_hidden_size": VISION_WIDTH, "image_aspect_ratio": "pad"}
    config |= {"sliding_window": 4096, "use_sliding_window": False}
    config["vision_config"] = vision_config("siglip_vision_model", 3, 14, image_size=384)
    template = (
        "{{ '<|im_start|>system\\nAnswer the questions.<|im_end|>' if messages[0].role != 'system' }}"
        "{% for m in messages %}{{ '<|im_start|>' + m.role + '\\n' + m.content + '<|im_end|>' }}{% endfor %}"
        "{{ '<|im_start|>assistant\\n' if add_generation_prompt }}"
    )
    save(folder, weights, tokenizer, {"eos_token": end, "chat_template": template}, config=config)


def reference(folder):
    from tiny.references import NanoLlava

    return NanoLlava(folder)


_PROMPTS = PROMPTS | {"large": [(701, 530), "Read it."], "text-only": ["Spell {word}"]}
MODELS = {"nanollava": Tiny(write, _PROMPTS, reference)}
