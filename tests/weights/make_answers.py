"""Writes adapters/ with PEFT, and answers.json with PEFT and transformers: `PYTHONPATH=tests python THIS`."""

import json
import shutil
import tempfile
from pathlib import Path

import peft
import tiny
import torch
from tiny.references import Transformers
from weights import fp8_checkpoints
from weights.stored import FOLDER, PROMPT

ADAPTERS = {
    "everywhere": ("smolvlm", {"target_modules": "all-linear", "lora_alpha": 3}),
    "patterns": (
        "qwen3-vl",
        {
            "target_modules": ["q_proj", "k_proj", "down_proj", "qkv", "linear_fc1"],
            "use_rslora": True,
            "lora_alpha": 2,
            "rank_pattern": {"k_proj": 1, "blocks.0.attn.qkv": 3},
            "alpha_pattern": {r"layers\.1\..*_proj": 5, "down_proj": 1},
        },
    ),
    "whole-modules": (
        "smolvlm",
        {
            "target_modules": ["v_proj", "patch_embedding", "lm_head"],
            "modules_to_save": ["modality_projection", "input_layernorm"],
            "bias": "lora_only",
        },
    ),
    "tied-table": ("gemma-3", {"target_modules": ["embed_tokens", "o_proj"], "modules_to_save": ["q_norm"]}),
    "tied-head": ("lfm2-vl", {"target_modules": ["lm_head", "in_proj", "w1", "patch_embedding"]}),
    "biases": ("smolvlm", {"target_modules": ["fc1"], "lora_bias": True}),
}


def answer(reference):
    found = reference.answer(tiny.prompt_of(PROMPT), 8)
    return {key: found[key] for key in ("output_ids", "logprobs", "min_margin")}


def adapter_answer(name, model, settings):
    torch.manual_seed(0)
    trained = peft.get_peft_model(Transformers(tiny.checkpoint(model)).model, peft.LoraConfig(**{"r": 2} | settings))
    for parameter in trained.parameters():
        if parameter.requires_grad:
            parameter.data += 0.04 * torch.randn_like(parameter)
    trained.peft_config["default"].base_model_name_or_path = None
    trained.save_pretrained(FOLDER / name, save_embedding_layers=False)
    (FOLDER / name / "README.md").unlink()
    reference = Transformers(tiny.checkpoint(model))
    reference.model = peft.PeftModel.from_pretrained(reference.model, FOLDER / name)
    return {"model": model} | answer(reference)


if __name__ == "__main__":
    shutil.rmtree(FOLDER, ignore_errors=True)
    answers = {name: adapter_answer(name, *entry) for name, entry in ADAPTERS.items()}
    with tempfile.TemporaryDirectory() as scratch:
        for variant in fp8_checkpoints.VARIANTS:
            answers[variant] = answer(Transformers(fp8_checkpoints.write(variant, Path(scratch, variant))))
    lines = ",\n".join(f"{json.dumps(name)}: {json.dumps(entry)}" for name, entry in answers.items())
    FOLDER.with_name("answers.json").write_text(f"{{\n{lines}\n}}\n")
