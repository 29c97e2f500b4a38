"""Rewrites choices.json: each spelling's log-probability in transformers. Needs the `verify` extra.

cd tests && python -m api.make_choices
"""

import json
from pathlib import Path

import numpy as np
import tiny
import torch
from PIL import Image
from tiny import references

# Recurrent state, sliding windows, M-RoPE, and SentencePiece with and without a space in front.
FAMILIES = ("smolvlm", "lfm2-vl", "qwen3.5", "qwen2.5-vl", "gemma-3", "llava-1.5")
LABELS = {
    "cat": ["cat", "Cat"],
    "car park": ["car park", "Car park"],
    "Dog": ["Dog", "dog"],
    "the USA": ["the USA", "The USA"],
    "7": ["7"],
    "猫": ["猫"],
    "école": ["école", "École"],
}
REAL_LABELS = {"receipt": ["receipt", "Receipt"], "shopping list": ["shopping list", "Shopping list"]}


def logprob(reference, inputs, spelling):
    tokenizer, length = reference.processor.tokenizer, inputs["input_ids"].shape[1]
    start, whole = (tokenizer.encode(text, add_special_tokens=False) for text in ("\n", f"\n{spelling}"))
    assert whole[: len(start)] == start
    ids = whole[len(start) :]
    written, logits = references.greedy(
        reference.model, len(ids), **inputs, prefix_allowed_tokens_fn=lambda _, before: [ids[len(before) - length]]
    )
    assert written.tolist() == ids
    return round(torch.cat(logits).double().log_softmax(-1)[range(len(ids)), ids].sum().item(), 5)


def scores(reference, prompt, labels):
    inputs = reference.inputs(prompt)
    return {
        label: {space + text: logprob(reference, inputs, space + text) for text in texts for space in ("", " ")}
        for label, texts in labels.items()
    }


def real_smolvlm():
    reference = references.Transformers("HuggingFaceTB/SmolVLM-256M-Instruct")
    reference.processor.image_processor.size = {"longest_edge": 512}
    picture = np.array(Image.open(Path(__file__).parents[2] / "examples/receipt.png").convert("RGB"))
    return scores(reference, [picture, "Is this a receipt or a shopping list?"], REAL_LABELS)


if __name__ == "__main__":
    torch.set_grad_enabled(False)
    found = {
        name: scores(tiny.MODELS[name].reference(tiny.checkpoint(name)), tiny.case(name, "picture").prompt, LABELS)
        for name in FAMILIES
    }
    found["smolvlm-256m"] = real_smolvlm()
    lines = ",\n".join(f'"{name}": {json.dumps(entry, ensure_ascii=False)}' for name, entry in found.items())
    Path(__file__).with_name("choices.json").write_text(f"{{\n{lines}\n}}\n", encoding="utf-8")
