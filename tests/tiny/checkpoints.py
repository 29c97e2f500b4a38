"""What the writers of checkpoint folders share. Each writes the keys and files of the published ones."""

import json

from safetensors.numpy import save_file

from tiny.weights import FFN, HEADS, KV_HEADS, VISION_FFN, VISION_HEADS, VISION_WIDTH, WIDTH, vocabulary_rows

HALVES = {"image_mean": [0.5] * 3, "image_std": [0.5] * 3}
CLIP_PIXELS = {"image_mean": [0.48145466, 0.4578275, 0.40821073], "image_std": [0.26862954, 0.26130258, 0.27577711]}
IN_ORDER = (
    "{% if m.content is string %}{{ m.content }}{% else %}"
    "{% for p in m.content %}{{ '<image>' if p.type == 'image' else p.text }}{% endfor %}{% endif %}"
)
IMAGES_FIRST = "{% for p in m.content if p.type == 'image' %}{{ '<image>\\n' }}{% endfor %}"
EACH_TEXT = "{% for p in m.content if p.type == 'text' %}"


def vision_config(kind, blocks, patch, **more):
    sizes = {"hidden_size": VISION_WIDTH, "num_attention_heads": VISION_HEADS, "intermediate_size": VISION_FFN}
    return {"model_type": kind, "num_hidden_layers": blocks, "patch_size": patch} | sizes | more


def text_config(kind, tokenizer, layers, **more):
    sizes = {"hidden_size": WIDTH, "num_attention_heads": HEADS, "num_key_value_heads": KV_HEADS}
    sizes |= {"intermediate_size": FFN, "vocab_size": vocabulary_rows(tokenizer), "max_position_embeddings": 8192}
    return {"model_type": kind, "num_hidden_layers": layers} | sizes | more


def save(folder, weights, tokenizer, special, shards=1, **files):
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
