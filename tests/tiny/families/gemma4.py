"""Gemma 4 in three layouts. The dense 31B has the unified model's decoder and the expert model's tower."""

from functools import partial

from tiny import vocabularies
from tiny.checkpoints import IN_ORDER, save, text_config, vision_config
from tiny.families import PROMPTS, Tiny, from_transformers
from tiny.weights import VISION_HEADS, VISION_WIDTH, WIDTH, Weights

LOCAL, GLOBAL = "sliding_attention", "full_attention"
BUDGET = 70  # the least that transformers takes, and more than the window
_TEXT = {"head_dim": 16, "global_head_dim": 32, "sliding_window": 24, "final_logit_softcapping": 30.0}
_TEXT["rope_parameters"] = {
    GLOBAL: {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1000.0},
    LOCAL: {"rope_type": "default", "rope_theta": 100.0},
}
_SMALL = {"layer_types": [LOCAL, GLOBAL] * 2, "num_kv_shared_layers": 2, "hidden_size_per_layer_input": 16}
_SMALL |= {"use_double_wide_mlp": True}
_LARGE = {"layer_types": [LOCAL, GLOBAL], "num_kv_shared_layers": 0, "hidden_size_per_layer_input": 0}
_LARGE |= {"attention_k_eq_v": True, "num_global_key_value_heads": 1, "use_bidirectional_attention": "vision"}
_EXPERTS = {"enable_moe_block": True, "num_experts": 6, "top_k_experts": 2, "moe_intermediate_size": 32}
_NORMS = ("input", "post_attention", "pre_feedforward", "post_feedforward")


def _layer(weights, layer, width, heads, kv_heads, size, ffn, wrapper=""):
    """What the decoder's layers and the tower's share. Attention is unscaled, so the heads' norms are small."""
    shapes = {"self_attn.q": (heads * size, width), "self_attn.o": (width, heads * size)}
    shapes |= dict.fromkeys(("self_attn.k", "self_attn.v"), (kv_heads * size, width))
    shapes |= {"mlp.gate": (ffn, width), "mlp.up": (ffn, width), "mlp.down": (width, ffn)}
    for name, shape in shapes.items():
        weights.linear(f"{layer}{name}_proj{wrapper}", *shape, False)
    for part in "qk":
        weights.draw(f"{layer}self_attn.{part}_norm.weight", size, scale=0.1, centre=1.25 * size**-0.25)
    for part in _NORMS:
        weights.draw(f"{layer}{part}_layernorm.weight", width, scale=0.15, centre=0.6 if "post" in part else 1)
    return [f"{layer}{name}_proj" for name in shapes]


def decoder(weights, text, prefix="model.language_model."):
    """Every tensor but the embedding table and the final norm, in the sizes that `text` gives."""
    width, kinds, extra = text["hidden_size"], text["layer_types"], text["hidden_size_per_layer_input"]
    for number, kind in enumerate(kinds):
        layer, shared = f"{prefix}layers.{number}.", number >= len(kinds) - text["num_kv_shared_layers"]
        keys_only = kind == GLOBAL and text.get("attention_k_eq_v")
        kv_heads = text["num_global_key_value_heads" if keys_only else "num_key_value_heads"]
        size = text["global_head_dim" if kind == GLOBAL else "head_dim"]
        ffn = text["intermediate_size"] * (2 if shared and text.get("use_double_wide_mlp") else 1)
        _layer(weights, layer, width, text["num_attention_heads"], kv_heads, size, ffn)
        if keys_only:
            del weights[f"{layer}self_attn.v_proj.weight"]
        weights.draw(f"{layer}layer_scalar", 1, scale=0.1, centre=0.8)
        if extra:
            weights.linear(f"{layer}per_layer_input_gate", extra, width, False)
            weights.linear(f"{layer}per_layer_projection", width, extra, False)
            weights.draw(f"{layer}post_per_layer_input_norm.weight", width, scale=0.1, centre=0.3)
        if text.get("enable_moe_block"):
            count, hidden = text["num_experts"], text["moe_intermediate_size"]
            weights.linear(f"{layer}router.proj", count, width, False, 3 * width**0.5)
            weights.draw(f"{layer}router.scale", width, scale=0.2, centre=1)
            weights.draw(f"{layer}router.per_expert_scale", count, scale=0.3, centre=1)
            weights.draw(f"{layer}experts.gate_up_proj", count, 2 * hidden, width, scale=width**-0.5)
            weights.draw(f"{layer}experts.down_proj", count, width, hidden, scale=hidden**-0.5)
            for name in ("pre_feedforward_layernorm_2", "post_feedforward_layernorm_1", "post_feedforward_layernorm_2"):
                weights.norm(layer + name, width, False)
    if extra:
        weights.draw(f"{prefix}embed_tokens_per_layer.weight", text["vocab_size"], len(kinds) * extra, scale=0.25)
        weights.linear(f"{prefix}per_layer_model_projection", len(kinds) * extra, width, False)
        weights.norm(f"{prefix}per_layer_projection_norm", extra, False)


def tower(weights, vision, text_width, prefix="model.vision_tower."):
    width, heads = vision["hidden_size"], vision["num_attention_heads"]
    weights.linear(f"{prefix}patch_embedder.input_proj", width, 3 * 16**2, False, 2)
    weights.draw(f"{prefix}patch_embedder.position_embedding_table", 2, vision["position_embedding_size"], width)
    for layer in (f"{prefix}encoder.layers.{number}." for number in range(vision["num_hidden_layers"])):
        linears = _layer(weights, layer, width, heads, heads, width // heads, vision["intermediate_size"], ".linear")
        for name in linears if vision["use_clipped_linears"] else ():
            for bound, centre in {"input_min": -2, "input_max": 2, "output_min": -1.5, "output_max": 1.5}.items():
                weights.draw(f"{name}.{bound}", scale=0.2, centre=centre)
    if vision["standardize"]:
        weights.draw(f"{prefix}std_bias", width, scale=3)
        weights.draw(f"{prefix}std_scale", width, scale=0.05, centre=0.2)
    weights.linear("model.embed_vision.embedding_projection", text_width, width, False, 2)


def embedder(weights, vision, text_width, prefix="model.vision_embedder."):
    width, pixels = vision["mm_embed_dim"], 3 * 48**2
    weights.norm(f"{prefix}patch_ln1", pixels)
    weights.linear(f"{prefix}patch_dense", width, pixels)
    weights.norm(f"{prefix}patch_ln2", width)
    weights.draw(f"{prefix}pos_embedding", vision["mm_posemb_size"], 2, width, scale=0.5)
    weights.norm(f"{prefix}pos_norm", width)
    weights.linear("model.embed_vision.embedding_projection", text_width, width, False, 2)


def write(text, folder, unified=False):
    end, kind = "<turn|>", "gemma4_unified" if unified else "gemma4"
    named = {"boi_token": "<|image>", "eoi_token": "<image|>", "image_token": "<|image|>"}
    named |= {"boa_token": "<|audio>", "eoa_token": "<audio|>", "audio_token": "<|audio|>", "video_token": "<|video|>"}
    controls = ["<|turn>", end, "<|think|>", "<|channel>", "<channel|>", *named.values()]
    tokenizer, weights = vocabularies.unprefixed_sentencepiece(controls), Weights()
    text = text_config(f"{kind}_text", tokenizer, len(text["layer_types"]), **_TEXT, **text)
    text["vocab_size_per_layer_input"] = text["vocab_size"]
    decoder(weights, text)
    weights.vocabulary(tokenizer, end, "model.language_model.embed_tokens", "model.language_model.norm", size=0.25)
    if unified:
        vision = {"model_type": f"{kind}_vision", "mm_embed_dim": VISION_WIDTH, "output_proj_dims": VISION_WIDTH}
        vision |= {"mm_posemb_size": BUDGET, "patch_size": 16, "pooling_kernel_size": 3}
        embedder(weights, vision, WIDTH)
        del text["use_bidirectional_attention"]  # here it is the default
    else:
        small = bool(text["hidden_size_per_layer_input"])
        vision = vision_config(f"{kind}_vision", 1, 16, use_clipped_linears=small, standardize=not small)
        vision |= {"head_dim": VISION_WIDTH // VISION_HEADS, "num_key_value_heads": VISION_HEADS}
        vision |= {"position_embedding_size": 3 * BUDGET, "pooling_kernel_size": 3}
        tower(weights, vision, WIDTH)
    config = {"model_type": kind, "text_config": text, "vision_config": vision, "audio_config": None}
    config |= {f"{name}_id": tokenizer.token_to_id(token) for name, token in named.items()}
    stem = "Gemma4Unified" if unified else "Gemma4"
    processor = {
        "processor_class": f"{stem}Processor",
        "image_processor": {"image_processor_type": f"{stem}ImageProcessor", "max_soft_tokens": BUDGET},
        "video_processor": {"video_processor_type": f"{stem}VideoProcessor"},
        "feature_extractor": {"feature_extractor_type": f"{stem}AudioFeatureExtractor"},
    }
    (folder / "chat_template.jinja").write_text(
        "{{ bos_token }}{% for m in messages %}<|turn>{{ 'model' if m.role == 'assistant' else m.role }}\n"
        + IN_ORDER.replace("<image>", named["image_token"])
        + "<turn|>\n{% endfor %}{{ '<|turn>model\\n' if add_generation_prompt }}",
        encoding="utf-8",
    )
    special = {"bos_token": "<s>", "eos_token": end, "pad_token": "<unk>", "extra_special_tokens": named}
    save(folder, weights, tokenizer, special, config=config, processor_config=processor)


def _with_static_cache(folder):
    """Only then does transformers 5.27 keep the unified model's global layers causal, as it does the other sizes'."""
    reference = from_transformers(folder)
    reference.model.generation_config.cache_implementation = "static"
    return reference


_PROMPTS = {name: PROMPTS[name] for name in ("picture", "tall", "two-pictures", "text-only")}
MODELS = {
    "gemma-4": Tiny(partial(write, _SMALL), _PROMPTS | {"sliver": [(400, 4), "Read it."]}),  # one row of tokens
    "gemma-4-moe": Tiny(partial(write, _LARGE | _EXPERTS), _PROMPTS),
    "gemma-4-unified": Tiny(partial(write, _LARGE, unified=True), _PROMPTS, _with_static_cache),
}
