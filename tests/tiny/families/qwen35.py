"""Qwen3.5, dense and with experts."""

from tiny import qwen
from tiny.checkpoints import text_config
from tiny.families import Tiny
from tiny.families.qwen3_vl import DECODER, HEAD_SIZE, attention, tower
from tiny.weights import WIDTH, Weights

KEY_HEADS, VALUE_HEADS, SIZE = 2, 6, 16  # with three value heads to a key head, GGUF's order is not its own inverse


def delta_net(weights, prefix):
    keys, values = KEY_HEADS * SIZE, VALUE_HEADS * SIZE
    for part, outputs in (("qkv", 2 * keys + values), ("z", values), ("b", VALUE_HEADS), ("a", VALUE_HEADS)):
        weights.linear(f"{prefix}in_proj_{part}", outputs, WIDTH, False)
    weights.draw(f"{prefix}conv1d.weight", 2 * keys + values, 1, 4, scale=0.5)
    weights.draw(f"{prefix}A_log", VALUE_HEADS, centre=-3.0)  # a slow decay, so that the picture is remembered
    weights.draw(f"{prefix}dt_bias", VALUE_HEADS)
    weights.norm(f"{prefix}norm", SIZE, False)
    weights.linear(f"{prefix}out_proj", WIDTH, values, False)


def write(folder, sparse=False):
    """Like the smallest published ones, the dense one is tied."""
    kind, tokenizer, weights = "qwen3_5_moe" if sparse else "qwen3_5", qwen.tokenizer(), Weights()
    tokenizer.add_tokens(["<think>", "</think>"])
    kinds = ["linear_attention", "full_attention", "linear_attention"][: 2 if sparse else 3]
    text = text_config(f"{kind}_text", tokenizer, len(kinds), head_dim=HEAD_SIZE, layer_types=kinds)
    text |= {"linear_num_key_heads": KEY_HEADS, "linear_num_value_heads": VALUE_HEADS}
    text |= {"linear_key_head_dim": SIZE, "linear_value_head_dim": SIZE}
    text["rope_parameters"] = {"rope_type": "default", "rope_theta": 300, "partial_rotary_factor": 0.5}
    text["rope_parameters"]["mrope_section"] = [3, 3, 2]
    for number, layer_kind in enumerate(kinds):
        layer = f"{DECODER}layers.{number}."
        if layer_kind == "full_attention":
            attention(weights, layer, gated=True)
        else:
            delta_net(weights, f"{layer}linear_attn.")
        if sparse:
            text |= qwen.experts(weights, f"{layer}mlp.") | {"shared_expert_intermediate_size": 32}
            qwen.gated_mlp(weights, f"{layer}mlp.shared_expert.", 32)
            weights.linear(f"{layer}mlp.shared_expert_gate", 1, WIDTH, False)
        else:
            qwen.gated_mlp(weights, f"{layer}mlp.")
        for part in ("input", "post_attention"):
            weights.norm(f"{layer}{part}_layernorm", WIDTH, False)
    head = {"head": "lm_head"} if sparse else {"size": 0.5}  # long tied rows would drown the layers, and answers loop
    weights.vocabulary(tokenizer, qwen.END, f"{DECODER}embed_tokens", f"{DECODER}norm", **head)
    for name in [name for name in weights if name.endswith("norm.weight") and "linear_attn" not in name]:
        weights[name] -= 1  # these are stored as offsets
    config = {"model_type": kind, "tie_word_embeddings": not sparse, "text_config": text}
    config["vision_config"] = {"model_type": kind} | tower(weights, 2, [])
    qwen.save(folder, weights, tokenizer, config, "Qwen3VL")


_PROMPTS = qwen.PROMPTS | {"long": [(701, 530), "Read the text. " * 20]}  # several of the reference's chunks of 64
MODELS = {
    "qwen3.5": Tiny(write, _PROMPTS),
    "qwen3.5-moe": Tiny(lambda folder: write(folder, sparse=True), qwen.PROMPTS),
}
