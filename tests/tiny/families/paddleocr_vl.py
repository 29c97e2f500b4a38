"""PaddleOCR-VL, with pictures of 4 to 48 tokens, so that its position table both grows and shrinks."""

from tiny import vocabularies
from tiny.checkpoints import HALVES, IN_ORDER, save, text_config, vision_config
from tiny.families import PROMPTS, Tiny
from tiny.weights import VISION_WIDTH, WIDTH, Weights


def write(folder):
    named = {"vision_start": "<|IMAGE_START|>", "image": "<|IMAGE_PLACEHOLDER|>", "vision_end": "<|IMAGE_END|>"}
    marker, named["video"] = "".join(named.values()), "<|video_pad|>"
    tokenizer, weights = vocabularies.unprefixed_sentencepiece(["<|begin_of_sentence|>", *named.values()]), Weights()
    weights.tower("visual.vision_model.", 2, 14, 81)
    weights.draw("visual.vision_model.embeddings.packing_position_embedding.weight", 8, VISION_WIDTH)  # unused
    weights.norm("mlp_AR.pre_norm", VISION_WIDTH)
    weights.linear("mlp_AR.linear_1", 4 * VISION_WIDTH, 4 * VISION_WIDTH)
    weights.linear("mlp_AR.linear_2", WIDTH, 4 * VISION_WIDTH, gain=2)
    weights.llama("model.", 2, gain=1.5)
    weights.vocabulary(tokenizer, "</s>", "model.embed_tokens", "model.norm", "lm_head")
    config = text_config("paddleocr_vl", tokenizer, 2, head_dim=16, rope_theta=100, rms_norm_eps=1e-5)
    config |= {"rope_scaling": {"rope_type": "default", "mrope_section": [2, 3, 3]}, "tie_word_embeddings": False}
    config["vision_config"] = vision_config("paddleocr_vl", 2, 14, image_size=128, spatial_merge_size=2)
    config |= {f"{name}_token_id": tokenizer.token_to_id(token) for name, token in named.items()}
    images = {"image_processor_type": "PaddleOCRVLImageProcessor", "processor_class": "PaddleOCRVLProcessor"}
    images |= {"min_pixels": 4 * 28**2, "max_pixels": 48 * 28**2, "patch_size": 14, "merge_size": 2} | HALVES
    (folder / "chat_template.jinja").write_text(
        "<|begin_of_sentence|>{% for m in messages %}"
        "{{ {'user': 'User: ', 'assistant': 'Assistant:\\n'}.get(m.role, '') }}"
        + IN_ORDER.replace("<image>", marker)
        + "{{ eos_token if m.role == 'assistant' else '\\n' }}{% endfor %}"
        "{{ 'Assistant:\\n' if add_generation_prompt }}",
        encoding="utf-8",
    )
    special = {"bos_token": "<s>", "eos_token": "</s>", "pad_token": "<unk>", "image_token": named["image"]}
    save(folder, weights, tokenizer, special, config=config, preprocessor_config=images)


_PROMPTS = {name: PROMPTS[name] for name in ("picture", "tall", "two-pictures", "text-only")}
MODELS = {"paddleocr-vl": Tiny(write, _PROMPTS | {"thin": [(300, 20), "OCR:"]})}  # a side under one token
