"""Kimi-VL, which transformers does not have."""

import base64

from tiny import qwen, vocabularies
from tiny.checkpoints import HALVES, IN_ORDER, save, text_config, vision_config
from tiny.families import Tiny
from tiny.weights import HEADS, VISION_FFN, VISION_WIDTH, WIDTH, Weights

END, EXPERTS = "<|im_end|>", 6
LATENT, PLAIN, ROTARY, VALUE = 96, 32, 16, 64
CONTROLS = ["[BOS]", "[EOS]", END, *(f"<|im_{name}|>" for name in ("user", "assistant", "system", "middle"))]
CONTROLS += [f"<|media_{name}|>" for name in ("start", "content", "end", "pad")]
IMAGE = "<|media_start|>image<|media_content|><|media_pad|><|media_end|>"


def tower(weights):
    width = VISION_WIDTH
    weights.draw("vision_tower.patch_embed.proj.weight", width, 3, 14, 14, scale=1.5 / 14)
    weights.draw("vision_tower.patch_embed.proj.bias", width, scale=0.5)
    weights.draw("vision_tower.patch_embed.pos_emb.weight", 8, 8, width)
    for block in (f"vision_tower.encoder.blocks.{number}." for number in range(2)):
        weights.norm(f"{block}norm0", width)
        weights.norm(f"{block}norm1", width)
        weights.linear(f"{block}wqkv", 3 * width, width, gain=1.3)
        weights.linear(f"{block}wo", width, width, gain=1.3)
        weights.linear(f"{block}mlp.fc0", VISION_FFN, width)
        weights.linear(f"{block}mlp.fc1", width, VISION_FFN)
    weights.norm("vision_tower.encoder.final_layernorm", width)
    weights.norm("multi_modal_projector.pre_norm", width)
    weights.linear("multi_modal_projector.linear_1", 4 * width, 4 * width)
    weights.linear("multi_modal_projector.linear_2", WIDTH, 4 * width)
    return vision_config("moonvit", 2, 14, init_pos_emb_height=8, init_pos_emb_width=8, merge_kernel_size=[2, 2])


def decoder(weights, tokenizer):
    """Only the last layer has experts, so only the rows that predict a token need a clear choice of them."""
    model = "language_model.model."
    dense, sparse = (f"{model}layers.{number}." for number in range(2))
    for layer in (dense, sparse):
        weights.linear(f"{layer}self_attn.q_proj", HEADS * (PLAIN + ROTARY), WIDTH, False, 2)
        weights.linear(f"{layer}self_attn.kv_a_proj_with_mqa", LATENT + ROTARY, WIDTH, False)
        weights.norm(f"{layer}self_attn.kv_a_layernorm", LATENT, False)
        weights.linear(f"{layer}self_attn.kv_b_proj", HEADS * (PLAIN + VALUE), LATENT, False)
        weights.linear(f"{layer}self_attn.o_proj", WIDTH, HEADS * VALUE, False)
        for part in ("input", "post_attention"):
            weights.norm(f"{layer}{part}_layernorm", WIDTH, False)
    qwen.gated_mlp(weights, f"{dense}mlp.")
    qwen.gated_mlp(weights, f"{sparse}mlp.shared_experts.", 2 * 32)
    for expert in range(EXPERTS):
        qwen.gated_mlp(weights, f"{sparse}mlp.experts.{expert}.", 32)
    weights.linear(f"{sparse}mlp.gate", EXPERTS, WIDTH, False)
    weights.draw(f"{sparse}mlp.gate.e_score_correction_bias", EXPERTS, scale=0.2)
    weights.vocabulary(tokenizer, END, f"{model}embed_tokens", f"{model}norm", "language_model.lm_head")
    text = text_config(None, tokenizer, 2, num_key_value_heads=HEADS, rope_theta=800, rms_norm_eps=1e-5)
    text |= {"q_lora_rank": None, "kv_lora_rank": LATENT, "qk_nope_head_dim": PLAIN, "qk_rope_head_dim": ROTARY}
    text |= {"v_head_dim": VALUE, "first_k_dense_replace": 1, "n_routed_experts": EXPERTS, "num_experts_per_tok": 2}
    text |= {"n_shared_experts": 2, "moe_intermediate_size": 32, "routed_scaling_factor": 2.446}
    text |= {"scoring_func": "sigmoid", "topk_method": "noaux_tc", "norm_topk_prob": True, "n_group": 1}
    del text["model_type"]
    return text | {"topk_group": 1}


def spelling(piece):
    """A byte-level piece's bytes. Those that do not print are written as the characters from U+0100 on."""
    hidden = [*range(33), *range(127, 161), 173]
    return bytes(ord(letter) if ord(letter) < 256 else hidden[ord(letter) - 256] for letter in piece)


def write(folder):
    """The vocabulary is tiktoken's ranks, which 256 special tokens follow."""
    tokenizer, weights = vocabularies.byte_level("qwen2", []), Weights()
    ranks = sorted((rank, spelling(piece)) for piece, rank in tokenizer.get_vocab().items())
    tokenizer.add_special_tokens(CONTROLS + [f"<|unused_{number}|>" for number in range(256 - len(CONTROLS))])
    named = {tokenizer.token_to_id(text): {"content": text, "special": True} for text in CONTROLS}
    config = {"model_type": "kimi_vl", "text_config": decoder(weights, tokenizer), "vision_config": tower(weights)}
    template = (
        "{{ '<|im_system|>system<|im_middle|>You are a helpful assistant<|im_end|>' if messages[0].role != 'system' }}"
        "{% for m in messages %}<|im_{{ m.role }}|>{{ m.role }}<|im_middle|>"
        + IN_ORDER.replace("<image>", IMAGE)
        + "<|im_end|>{% endfor %}{{ '<|im_assistant|>assistant<|im_middle|>' if add_generation_prompt }}"
    )
    special = {"tokenizer_class": "TikTokenTokenizer", "bos_token": "[BOS]", "eos_token": "[EOS]"}
    special |= {"added_tokens_decoder": named, "chat_template": template}
    images = {"in_token_limit": 200, "patch_size": 14, "num_pooled_tokens": 1024, "pad_input": True} | HALVES
    save(folder, weights, tokenizer, special, config=config, preprocessor_config=images)
    (folder / "tokenizer.json").unlink()
    lines = (f"{base64.b64encode(piece).decode()} {rank}\n" for rank, piece in ranks)
    (folder / "tiktoken.model").write_text("".join(lines), encoding="ascii")


def reference(folder):
    from tiny.kimi_reference import KimiVl

    return KimiVl(folder)


MODELS = {"kimi-vl": Tiny(write, qwen.PROMPTS | {"large": [(701, 530), "Don't parseInt."]}, reference)}
