"""What the tiny models of Qwen's generations share. Their pictures have 4 to 64 tokens."""

import numpy as np

from tiny import checkpoints, families, vocabularies
from tiny.weights import FFN, WIDTH

END, EXPERTS = "<|im_end|>", 8
PROMPTS = {name: outline for name, outline in families.PROMPTS.items() if name != "stops-early"}
_NAMED = {"vision_start": "<|vision_start|>", "vision_end": "<|vision_end|>"}
_NAMED |= {"image": "<|image_pad|>", "video": "<|video_pad|>"}
_TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n"
    + checkpoints.IN_ORDER.replace("<image>", "<|vision_start|><|image_pad|><|vision_end|>").replace(
        "p.text", "'<|vision_start|><|video_pad|><|vision_end|>' if p.type == 'video' else p.text"
    )
    + "<|im_end|>\n{% endfor %}{{ '<|im_start|>assistant\\n' if add_generation_prompt }}"
)


def tokenizer():
    return vocabularies.byte_level("qwen2", ["<|endoftext|>", "<|im_start|>", END, *_NAMED.values()])


def gated_mlp(weights, prefix, hidden=FFN, width=WIDTH, bias=False):
    for part, shape in (("gate", (hidden, width)), ("up", (hidden, width)), ("down", (width, hidden))):
        weights.linear(f"{prefix}{part}_proj", *shape, bias)


def experts(weights, prefix, transposed=False):
    """The tensors and their keys. The router is sharp, so that where rounding changes a choice, its share is small."""
    weights.linear(f"{prefix}gate", EXPERTS, WIDTH, False, gain=3)
    for part, shape in (("gate_up", (2 * FFN, WIDTH)), ("down", (WIDTH, FFN))):
        name = f"{prefix}experts.{part}_proj"
        weights.draw(name, EXPERTS, *shape, scale=shape[1] ** -0.5)
        if transposed:
            weights[name] = np.ascontiguousarray(weights[name].swapaxes(1, 2))
    return {"num_experts": EXPERTS, "num_experts_per_tok": 5, "moe_intermediate_size": FFN}


def save(folder, weights, tokenizer, config, processor):
    """`processor` is the beginning of its class's name."""
    newer = processor == "Qwen3VL"
    patch = 16 if newer else 14
    least, most = (tokens * (2 * patch) ** 2 for tokens in (4, 64))
    images = {"processor_class": f"{processor}Processor", "patch_size": patch}
    images |= {"temporal_patch_size": 2, "merge_size": 2}
    if newer:
        images |= {"size": {"shortest_edge": least, "longest_edge": most}} | checkpoints.HALVES
    else:
        images |= {"min_pixels": least, "max_pixels": most} | checkpoints.CLIP_PIXELS
    checkpoints.save(
        folder,
        weights,
        tokenizer,
        {"eos_token": END, "pad_token": "<|endoftext|>"},
        config=config | {f"{name}_token_id": tokenizer.token_to_id(token) for name, token in _NAMED.items()},
        preprocessor_config=images | {"image_processor_type": "Qwen2VLImageProcessorFast"},
        video_preprocessor_config=images | {"video_processor_type": f"Qwen{2 + newer}VLVideoProcessor"},
        chat_template={"chat_template": _TEMPLATE},
    )
