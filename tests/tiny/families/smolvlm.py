"""SmolVLM."""

from tiny import vocabularies
from tiny.checkpoints import HALVES, IN_ORDER, save, text_config, vision_config
from tiny.families import PROMPTS, Tiny
from tiny.weights import VISION_WIDTH, WIDTH, Weights


def write(folder):
    """Tiles of 64 pixels and 16 tokens, and a long side of four tiles."""
    end = "<end_of_utterance>"
    controls = ["<|endoftext|>", "<|im_start|>", "<global-img>", "<fake_token_around_image>", "<image>", end]
    controls += [f"<row_{row}_col_{column}>" for row in range(1, 7) for column in range(1, 7)]
    tokenizer, weights = vocabularies.byte_level("digits", controls), Weights()
    weights.tower("model.vision_model.", 2, 8, 64)
    weights.linear("model.connector.modality_projection.proj", WIDTH, 4 * VISION_WIDTH, False)
    weights.llama("model.text_model.", 2)
    weights.vocabulary(tokenizer, end, "model.text_model.embed_tokens", "model.text_model.norm", "lm_head")
    config = {
        "model_type": "idefics3",
        "image_token_id": tokenizer.token_to_id("<image>"),
        "pad_token_id": tokenizer.token_to_id("<|endoftext|>"),
        "scale_factor": 2,
        "tie_word_embeddings": False,
        "text_config": text_config("llama", tokenizer, 2, rope_theta=1e5, rms_norm_eps=1e-5),
        "vision_config": vision_config("idefics3_vision", 2, 8, image_size=64),
    }
    sizes = {"size": {"longest_edge": 256}, "max_image_size": {"longest_edge": 64}}
    template = (
        "<|im_start|>{% for m in messages %}{{ m.role | capitalize }}:"
        "{{ ' ' if m.content is string or m.content[0].type != 'image' }}" + IN_ORDER + "<end_of_utterance>\n"
        "{% endfor %}{{ 'Assistant:' if add_generation_prompt }}"
    )
    save(
        folder,
        weights,
        tokenizer,
        {"bos_token": "<|im_start|>", "eos_token": end, "pad_token": "<|endoftext|>"},
        config=config,
        preprocessor_config={"image_processor_type": "Idefics3ImageProcessor", "resample": 1} | sizes | HALVES,
        processor_config={"processor_class": "Idefics3Processor", "image_seq_len": 16},
        chat_template={"chat_template": template},
    )


MODELS = {"smolvlm": Tiny(write, PROMPTS | {"large": [(701, 530), "Read it."]})}
