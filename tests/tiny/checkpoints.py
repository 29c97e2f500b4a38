"""Each family's checkpoint folder, with the keys and files of the published ones."""

import json
import shutil
from pathlib import Path

from safetensors.numpy import save_file

from tiny import vocabularies
from tiny.weights import FFN, HEADS, KV_HEADS, VISION_FFN, VISION_HEADS, VISION_WIDTH, WIDTH, Weights, vocabulary_rows

HALVES = {"image_mean": [0.5] * 3, "image_std": [0.5] * 3}
CLIP_PIXELS = {"image_mean": [0.48145466, 0.4578275, 0.40821073], "image_std": [0.26862954, 0.26130258, 0.27577711]}
GRANITE_SYSTEM = (
    "A chat between a curious user and an artificial intelligence assistant. The assistant gives helpful, detailed, "
    "and polite answers to the user's questions."
)
_IN_ORDER = (
    "{% if m.content is string %}{{ m.content }}{% else %}"
    "{% for p in m.content %}{{ '<image>' if p.type == 'image' else p.text }}{% endfor %}{% endif %}"
)
_IMAGES_FIRST = "{% for p in m.content if p.type == 'image' %}{{ '<image>\\n' }}{% endfor %}"
_EACH_TEXT = "{% for p in m.content if p.type == 'text' %}"


def _vision(kind, blocks, patch, **more):
    sizes = {"hidden_size": VISION_WIDTH, "num_attention_heads": VISION_HEADS, "intermediate_size": VISION_FFN}
    return {"model_type": kind, "num_hidden_layers": blocks, "patch_size": patch} | sizes | more


def _text(kind, tokenizer, layers, **more):
    sizes = {"hidden_size": WIDTH, "num_attention_heads": HEADS, "num_key_value_heads": KV_HEADS}
    sizes |= {"intermediate_size": FFN, "vocab_size": vocabulary_rows(tokenizer), "max_position_embeddings": 8192}
    return {"model_type": kind, "num_hidden_layers": layers} | sizes | more


def _save(folder, weights, tokenizer, special, shards=1, **files):
    """`special` is tokenizer_config.json, and `files` are the other JSON files."""
    tokenizer.save(str(folder / "tokenizer.json"))
    files["tokenizer_config"] = {"tokenizer_class": "PreTrainedTokenizerFast"} | special
    files["generation_config"] = {"eos_token_id": tokenizer.token_to_id(special["eos_token"])}
    homes = {name: f"model-{index % shards + 1:05}-of-{shards:05}.safetensors" for index, name in enumerate(weights)}
    if shards == 1:
        homes = dict.fromkeys(weights, "model.safetensors")
    else:
        files["model.safetensors.index"] = {"metadata": {}, "weight_map": homes}
    for home in set(homes.values()):
        save_file({name: weights[name] for name in weights if homes[name] == home}, folder / home, {"format": "pt"})
    for name, content in files.items():
        (folder / f"{name}.json").write_text(json.dumps(content, indent=1), encoding="utf-8")


def smolvlm(folder):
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
        "text_config": _text("llama", tokenizer, 2, rope_theta=1e5, rms_norm_eps=1e-5),
        "vision_config": _vision("idefics3_vision", 2, 8, image_size=64),
    }
    sizes = {"size": {"longest_edge": 256}, "max_image_size": {"longest_edge": 64}}
    template = (
        "<|im_start|>{% for m in messages %}{{ m.role | capitalize }}:"
        "{{ ' ' if m.content is string or m.content[0].type != 'image' }}" + _IN_ORDER + "<end_of_utterance>\n"
        "{% endfor %}{{ 'Assistant:' if add_generation_prompt }}"
    )
    _save(
        folder,
        weights,
        tokenizer,
        {"bos_token": "<|im_start|>", "eos_token": end, "pad_token": "<|endoftext|>"},
        config=config,
        preprocessor_config={"image_processor_type": "Idefics3ImageProcessor", "resample": 1} | sizes | HALVES,
        processor_config={"processor_class": "Idefics3Processor", "image_seq_len": 16},
        chat_template={"chat_template": template},
    )


def lfm2_vl(folder, second=False):
    """The real picture geometry. `second` gives LFM2.5's layout: no projector norm, bilinear, nested settings."""
    bos, end = "<|startoftext|>", "<|im_end|>"
    named = {"image_token": "<image>", "image_start_token": "<|image_start|>", "image_end_token": "<|image_end|>"}
    named["image_thumbnail"] = "<|img_thumbnail|>"
    controls = ["<|pad|>", bos, "<|im_start|>", end, *named.values()]
    controls += [f"<|img_row_{row}_col_{column}|>" for row in range(1, 11) for column in range(1, 11)]
    tokenizer, weights = vocabularies.byte_level("lfm2", controls, bos), Weights()
    kinds, decoder = ["conv", "full_attention", "conv", "full_attention"], "model.language_model."
    weights.tower("model.vision_tower." + ("" if second else "vision_model."), 2, 16, 256, naflex=True)
    weights.norm("model.multi_modal_projector.layer_norm", 4 * VISION_WIDTH)  # LFM2.5 exports can carry it, unused
    weights.linear("model.multi_modal_projector.linear_1", 96, 4 * VISION_WIDTH)
    weights.linear("model.multi_modal_projector.linear_2", WIDTH, 96)
    weights.lfm2(decoder, kinds)
    weights.vocabulary(tokenizer, end, f"{decoder}embed_tokens", f"{decoder}embedding_norm")
    text = _text("lfm2", tokenizer, 4, layer_types=kinds, norm_eps=1e-5, conv_L_cache=3, conv_bias=False)
    config = {
        "model_type": "lfm2_vl",
        "image_token_id": tokenizer.token_to_id("<image>"),
        "downsample_factor": 2,
        "projector_hidden_size": 96,
        "text_config": text,
        "vision_config": _vision("siglip2_vision_model", 2, 16, num_patches=256, vision_use_head=False),
    }
    images = {"image_processor_type": "Lfm2VlImageProcessorFast", "downsample_factor": 2, "encoder_patch_size": 16}
    images |= {"min_image_tokens": 64, "max_image_tokens": 256, "min_tiles": 2, "max_tiles": 10, "tile_size": 512}
    images |= {"max_pixels_tolerance": 2.0, "use_thumbnail": True, "do_image_splitting": True} | HALVES
    files = {"processor_config": {"processor_class": "Lfm2VlProcessor"}}
    if second:
        config["projector_use_layernorm"] = False
        text |= {"block_auto_adjust_ff_dim": False, "rope_parameters": {"rope_type": "default", "rope_theta": 1e6}}
        files["processor_config"]["image_processor"] = images | {"resample": 2}
    else:
        config |= {"max_pixels_tolerance": 1.5, "use_thumbnail": False}  # stale, as in the published files
        text |= {"block_ff_dim": 128, "intermediate_size": 128, "block_multiple_of": 32, "rope_theta": 1e6}
        files["preprocessor_config"] = images | {"resample": 3, "do_resize": False}
    (folder / "chat_template.jinja").write_text(
        "{{ bos_token }}{% for m in messages %}<|im_start|>{{ m.role }}\n" + _IN_ORDER + "<|im_end|>\n{% endfor %}"
        "{{ '<|im_start|>assistant\\n' if add_generation_prompt }}",
        encoding="utf-8",
    )
    special = {"bos_token": bos, "eos_token": end, "pad_token": "<|pad|>", "extra_special_tokens": named}
    _save(folder, weights, tokenizer, special, config=config, **files)


def _llava_processor(kind, clip):
    strategy = {"vision_feature_select_strategy": "default" if clip else "full"}
    return {"processor_class": kind, "patch_size": 14, "num_additional_image_tokens": int(clip)} | strategy


def llava(folder, tiled=False):
    """LLaVA-1.5 with Llama or, if `tiled`, LLaVA-1.6 with Mistral. Three blocks, so that layer -2 means two."""
    tokenizer, weights = vocabularies.sentencepiece(["<image>", "<pad>"]), Weights()
    decoder = "language_model.model."
    weights.tower("vision_tower.vision_model.", 3, 14, 576, clip=True)
    weights.linear("multi_modal_projector.linear_1", WIDTH, VISION_WIDTH)
    weights.linear("multi_modal_projector.linear_2", WIDTH, WIDTH)
    weights.llama(decoder, 2)
    weights.vocabulary(tokenizer, "</s>", f"{decoder}embed_tokens", f"{decoder}norm", "language_model.lm_head")
    config = {
        "model_type": "llava",
        "image_token_index": tokenizer.token_to_id("<image>"),
        "tie_word_embeddings": False,
        "vision_feature_layer": -2,
        "vision_feature_select_strategy": "default",
        "text_config": _text("llama", tokenizer, 2, rms_norm_eps=1e-5),
        "vision_config": _vision("clip_vision_model", 3, 14, image_size=336),
    }
    images = {"image_processor_type": "CLIPImageProcessor", "resample": 3, "size": {"shortest_edge": 336}}
    images |= {"crop_size": {"height": 336, "width": 336}, "do_center_crop": True} | CLIP_PIXELS
    turn = "{{ m.role | upper ~ ': ' if m.role != 'system' }}" + _IMAGES_FIRST + _EACH_TEXT
    turn += "{% generation %}{{ p.text }} {% endgeneration %}{% endfor %}"
    template = "{% for m in messages %}" + turn + "{% endfor %}{{ 'ASSISTANT:' if add_generation_prompt }}"
    if tiled:
        weights.draw("image_newline", WIDTH)
        grids = {"image_grid_pinpoints": [[336, 672], [672, 336], [672, 672], [1008, 336], [336, 1008]]}
        config |= {"model_type": "llava_next", "use_image_newline_parameter": True} | grids
        config["text_config"] |= {"model_type": "mistral", "rope_theta": 1e6, "sliding_window": None}
        images |= {"image_processor_type": "LlavaNextImageProcessor"} | grids
        turn = "{{ '[INST] ' if m.role == 'user' }}" + _IMAGES_FIRST + _EACH_TEXT + "{{ p.text }}{% endfor %}"
        turn += "{{ {'user': ' [/INST]', 'assistant': eos_token, 'system': '\\n\\n'}[m.role] }}"
        template = "{% for m in messages %}" + turn + "{% endfor %}"
    _save(
        folder,
        weights,
        tokenizer,
        {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>", "pad_token": "<pad>"},
        shards=2,
        config=config,
        preprocessor_config=images,
        processor_config=_llava_processor("LlavaNextProcessor" if tiled else "LlavaProcessor", clip=True),
        chat_template={"chat_template": template},
    )


def nanollava(folder):
    """No processor files, no <image> token, and a template that takes strings."""
    end = "<|im_end|>"
    tokenizer, weights = vocabularies.byte_level("qwen2", ["<|endoftext|>", "<|im_start|>", end]), Weights()
    weights.tower("model.vision_tower.vision_tower.vision_model.", 3, 14, 729)
    weights.linear("model.mm_projector.0", WIDTH, VISION_WIDTH)
    weights.linear("model.mm_projector.2", WIDTH, WIDTH)
    weights.llama("model.", 2, bias=True)
    weights.vocabulary(tokenizer, end, "model.embed_tokens", "model.norm", "lm_head")
    config = _text("llava-qwen2", tokenizer, 2, rope_theta=1e6, rms_norm_eps=1e-6, tie_word_embeddings=False)
    config |= {"mm_projector_type": "mlp2x_gelu", "mm_hidden_size": VISION_WIDTH, "image_aspect_ratio": "pad"}
    config |= {"sliding_window": 4096, "use_sliding_window": False}
    config["vision_config"] = _vision("siglip_vision_model", 3, 14, image_size=384)
    template = (
        "{{ '<|im_start|>system\\nAnswer the questions.<|im_end|>' if messages[0].role != 'system' }}"
        "{% for m in messages %}{{ '<|im_start|>' + m.role + '\\n' + m.content + '<|im_end|>' }}{% endfor %}"
        "{{ '<|im_start|>assistant\\n' if add_generation_prompt }}"
    )
    _save(folder, weights, tokenizer, {"eos_token": end, "chat_template": template}, config=config)


def granite_vision(folder):
    """The real canvases and multipliers; four blocks, of which three are features."""
    end, decoder = "<|end_of_text|>", "language_model.model."
    tokenizer, weights = vocabularies.byte_level("digits", [end, "<image>"]), Weights()
    weights.tower("vision_tower.vision_model.", 4, 14, 729)
    weights.linear("multi_modal_projector.linear_1", WIDTH, 3 * VISION_WIDTH)
    weights.linear("multi_modal_projector.linear_2", WIDTH, WIDTH, gain=0.1)
    weights["multi_modal_projector.linear_2.bias"] *= 0.1
    weights.draw("image_newline", WIDTH, scale=0.1)
    weights.llama(decoder, 2, gain=8.0)
    weights.vocabulary(tokenizer, end, f"{decoder}embed_tokens", f"{decoder}norm", size=0.04, logits=28.0)
    grids = {"image_grid_pinpoints": [[384 * a, 384 * b] for a in range(1, 11) for b in range(1, 10 // a + 1)]}
    multipliers = {"embedding_multiplier": 12.0, "attention_multiplier": 0.015625, "residual_multiplier": 0.22}
    multipliers |= {"logits_scaling": 8.0, "tie_word_embeddings": True, "max_position_embeddings": 16384}
    config = {
        "model_type": "llava_next",
        "image_token_index": tokenizer.token_to_id("<image>"),
        "tie_word_embeddings": True,
        "vision_feature_layer": [-4, -3, -1],
        "vision_feature_select_strategy": "full",
        "text_config": _text("granite", tokenizer, 2, rope_theta=300000, rms_norm_eps=1e-5, **multipliers),
        "vision_config": _vision("siglip_vision_model", 4, 14, image_size=384, vision_use_head=False),
    }
    square = {"height": 384, "width": 384}
    images = {"image_processor_type": "LlavaNextImageProcessor", "resample": 3, "size": square, "crop_size": square}

    def template(content):
        return (
            "{% if messages[0].role != 'system' %}<|system|>\n" + GRANITE_SYSTEM + "\n{% endif %}"
            "{% for m in messages %}{% set close = eos_token if m.role == 'assistant' else '\\n' %}<|{{ m.role }}|>\n"
            + content
            + "{% endfor %}{{ '<|assistant|>\\n' if add_generation_prompt }}"
        )

    _save(
        folder,
        weights,
        tokenizer,
        {"eos_token": end, "pad_token": end, "chat_template": template("{{ m.content + close }}")},
        config=config | grids,
        preprocessor_config=images | grids | HALVES,
        processor_config=_llava_processor("LlavaNextProcessor", clip=False),
        chat_template={"chat_template": template(_IMAGES_FIRST + _EACH_TEXT + "{{ p.text + close }}{% endfor %}")},
    )


def deepseek_vl(folder):
    """For the family that docs/adding-a-model.md adds."""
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
        "text_config": _text("llama", tokenizer, 2),
        "vision_config": _vision("siglip_vision_model", 2, 16, image_size=96, vision_use_head=False),
    }
    images = {"image_processor_type": "DeepseekVLImageProcessor", "resample": 3, "size": {"height": 96, "width": 96}}
    turn = "{{ m.role | capitalize }}: " + _IN_ORDER.replace("<image>", image) + "{{ '\\n\\n' }}"
    _save(
        folder,
        weights,
        tokenizer,
        {"bos_token": bos, "eos_token": end, "pad_token": end, "extra_special_tokens": {"image_token": image}},
        config=config,
        preprocessor_config=images | HALVES,
        processor_config={"processor_class": "DeepseekVLProcessor", "num_image_tokens": 36},
        chat_template={"chat_template": "{% for m in messages %}" + turn + "{% endfor %}Assistant:"},
    )


def locate_anything(folder):
    """Stored, because random weights never write a box: its decoder was fitted to a few made-up answers."""
    shutil.copytree(Path(__file__).parent / "locate-anything", folder, dirs_exist_ok=True)


WRITERS = {
    "smolvlm": smolvlm,
    "lfm2-vl": lfm2_vl,
    "lfm2.5-vl": lambda folder: lfm2_vl(folder, second=True),
    "llava-1.5": llava,
    "llava-1.6": lambda folder: llava(folder, tiled=True),
    "nanollava": nanollava,
    "granite-vision": granite_vision,
    "locate-anything": locate_anything,
}
OUTSIDE = {"deepseek-vl": deepseek_vl}
