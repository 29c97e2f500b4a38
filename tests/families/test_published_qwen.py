"""The published configurations of Qwen's families and Kimi-VL load with no warning.

They have their real widths and whole towers, and four decoder layers. transformers says which tensors each has and what
its missing keys mean. The weights are a hole in a sparse file, which `visum info` checks and does not read.
"""

import json
import math
import warnings

import pytest
import tiny
from families.test_published import load_quietly
from tiny.checkpoints import CLIP_PIXELS, HALVES
from tiny.variants import assert_matches, copy, edit_json, edit_tensors

from visum.api.facts import gather_facts
from visum.backends import open_backends

LAYERS = 4
TEXT = {"attention_dropout": 0.0, "hidden_act": "silu", "initializer_range": 0.02, "use_cache": True}
TEXT |= {"rms_norm_eps": 1e-6, "num_hidden_layers": LAYERS, "bos_token_id": 151643, "eos_token_id": 151645}
MARKERS = {"vision_start_token_id": 151652, "vision_end_token_id": 151653}
MARKERS |= {"image_token_id": 151655, "video_token_id": 151656}
PATCHES = {"temporal_patch_size": 2, "merge_size": 2, "image_processor_type": "Qwen2VLImageProcessor"}


def sizes(width, heads, kv_heads, ffn):
    return {"hidden_size": width, "num_attention_heads": heads, "num_key_value_heads": kv_heads} | (
        {"intermediate_size": ffn} if ffn else {}
    )


def qwen2(*decoder, tied=False, kind="qwen2_vl"):
    config = TEXT | MARKERS | sizes(*decoder) | {"model_type": kind, "vision_token_id": 151654}
    config |= {"vocab_size": 151936 if tied else 152064, "tie_word_embeddings": tied, "torch_dtype": "bfloat16"}
    config |= {"sliding_window": 32768, "use_sliding_window": False, "max_window_layers": 28}
    config |= {"max_position_embeddings": 32768, "rope_theta": 1e6}
    config["rope_scaling"] = {"type": "mrope", "mrope_section": [16, 24, 24]}
    vision = {"depth": 32, "num_heads": 16, "in_chans": 3, "patch_size": 14, "spatial_patch_size": 14}
    vision |= {"spatial_merge_size": 2, "temporal_patch_size": 2}
    if kind == "qwen2_vl":
        vision |= {"embed_dim": 1280, "mlp_ratio": 4, "hidden_size": decoder[0]}
    return config | {"vision_config": vision}


def qwen25(*decoder, tied=False, tower_ffn=3420):
    config = qwen2(*decoder, tied=tied, kind="qwen2_5_vl") | {"max_position_embeddings": 128000}
    config["vision_config"] |= {"hidden_size": 1280, "intermediate_size": tower_ffn, "out_hidden_size": decoder[0]}
    config["vision_config"] |= {"hidden_act": "silu", "window_size": 112, "tokens_per_second": 2}
    config["vision_config"]["fullatt_block_indexes"] = [7, 15, 23, 31]
    return config


def with_few_tower_keys(config, *kept):
    kept = ("hidden_size", "in_chans", "spatial_patch_size", *kept)
    return config | {"vision_config": {key: config["vision_config"][key] for key in kept}}


def saved_by_transformers_4(config):
    """From 4.52 on, the decoder's keys stand twice."""
    config = config | {"rope_scaling": config["rope_scaling"] | {"type": "default", "rope_type": "default"}}
    text = {key: value for key, value in config.items() if key not in ("vision_config", "tie_word_embeddings")}
    text |= {
        "model_type": f"{config['model_type']}_text",
        "layer_types": ["full_attention"] * text["num_hidden_layers"],
    }
    text |= dict.fromkeys(("image_token_id", "video_token_id", "sliding_window"))
    vision = {
        "model_type": config["model_type"],
        "in_channels": 3,
        "initializer_range": 0.02,
        "torch_dtype": "bfloat16",
    }
    return config | {"text_config": text, "vision_config": config["vision_config"] | vision}


def saved_by_transformers_5(config):
    """They stand only in `text_config`, and those of the rope together."""
    config = saved_by_transformers_4(config)
    text = config["text_config"]
    text["rope_parameters"] = text.pop("rope_scaling") | {"rope_theta": text.pop("rope_theta")}
    kept = ("model_type", "text_config", "vision_config", "tie_word_embeddings", *MARKERS)
    return {key: config[key] for key in kept} | {"dtype": "bfloat16"}


TOWERS = {768: (12, 12, 3072, []), 1024: (24, 16, 4096, [5, 11, 17]), 1152: (27, 16, 4304, [8, 16, 24])}


def qwen3(*decoder, tower=1152, tied=False, expert_width=None):
    kind = "qwen3_vl_moe" if expert_width else "qwen3_vl"
    text = TEXT | sizes(*decoder) | {"model_type": f"{kind}_text", "attention_bias": False, "dtype": "bfloat16"}
    text |= {"head_dim": 128, "max_position_embeddings": 262144, "vocab_size": 151936, "rope_theta": 5000000}
    text["rope_scaling"] = {"mrope_interleaved": True, "mrope_section": [24, 20, 20], "rope_type": "default"}
    text |= {"tie_word_embeddings": True} if tied else {}
    if expert_width:
        text |= {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": expert_width}
        text |= {"decoder_sparse_step": 1, "mlp_only_layers": [], "norm_topk_prob": True}
    vision = dict(
        zip(("depth", "num_heads", "intermediate_size", "deepstack_visual_indexes"), TOWERS[tower], strict=True)
    )
    vision |= {"model_type": kind, "hidden_size": tower, "out_hidden_size": decoder[0], "in_channels": 3}
    vision |= {"hidden_act": "gelu_pytorch_tanh", "initializer_range": 0.02, "num_position_embeddings": 2304}
    vision |= {"patch_size": 16, "spatial_merge_size": 2, "temporal_patch_size": 2}
    return MARKERS | {"model_type": kind, "text_config": text, "vision_config": vision, "tie_word_embeddings": tied}


def qwen35(*decoder, value_heads, expert_width=None, **options):
    config, kind = qwen3(*decoder, **options), "qwen3_5_moe" if expert_width else "qwen3_5"
    text = config["text_config"]
    rope = {"mrope_section": [11, 11, 10], "rope_theta": 10000000, "partial_rotary_factor": 0.25}
    text["rope_parameters"] = text.pop("rope_scaling") | rope
    del text["rope_theta"]
    text |= {"model_type": f"{kind}_text", "head_dim": 256, "vocab_size": 248320, "attn_output_gate": True}
    text |= {"full_attention_interval": 4, "layer_types": ["linear_attention"] * 3 + ["full_attention"]}
    text |= {"linear_num_key_heads": 16, "linear_num_value_heads": value_heads, "linear_conv_kernel_dim": 4}
    text |= {"linear_key_head_dim": 128, "linear_value_head_dim": 128, "mamba_ssm_dtype": "float32"}
    text |= {"mlp_only_layers": [], "mtp_num_hidden_layers": 1, "mtp_use_dedicated_embeddings": False}
    if expert_width:
        text |= {"num_experts": 256, "num_experts_per_tok": 8, "router_aux_loss_coef": 0.001}
        text |= dict.fromkeys(("moe_intermediate_size", "shared_expert_intermediate_size"), expert_width)
    config["vision_config"] |= {"model_type": kind, "deepstack_visual_indexes": []}
    return config | {"model_type": kind}


def as_qwen36(config):
    config["text_config"] |= {"output_gate_type": "swish", "pad_token_id": None, "partial_rotary_factor": 0.25}
    return config | {"language_model_only": False}


SIZE_7B, SIZE_72B = (3584, 28, 4, 18944), (8192, 64, 8, 29568)
QWENS = {
    "Qwen2-VL-2B": qwen2(1536, 12, 2, 8960, tied=True),
    "Qwen2-VL-7B": qwen2(*SIZE_7B),
    "Qwen2-VL-72B": qwen2(*SIZE_72B),
    "Qwen2-VL-7B-few-keys": with_few_tower_keys(qwen2(*SIZE_7B)),
    "Qwen2-VL-7B-nested": saved_by_transformers_4(qwen2(*SIZE_7B)),
    "Qwen2.5-VL-3B": qwen25(2048, 16, 2, 11008, tied=True),
    "Qwen2.5-VL-7B": qwen25(*SIZE_7B),
    "Qwen2.5-VL-32B": with_few_tower_keys(
        qwen25(5120, 40, 8, 27648, tower_ffn=3456), "intermediate_size", "out_hidden_size", "tokens_per_second"
    ),
    "Qwen2.5-VL-72B": qwen25(*SIZE_72B, tower_ffn=3456),
    "Seg-Zero-7B": with_few_tower_keys(qwen25(*SIZE_7B)),
    "olmOCR-2-7B": saved_by_transformers_4(qwen25(*SIZE_7B)),
    "Qwen2.5-VL-3B-nested": saved_by_transformers_5(qwen25(2048, 16, 2, 11008, tied=True)),
    "Qwen3-VL-2B": qwen3(2048, 16, 8, 6144, tower=1024, tied=True),
    "Qwen3-VL-4B": qwen3(2560, 32, 8, 9728, tower=1024, tied=True),
    "Qwen3-VL-8B": qwen3(4096, 32, 8, 12288),
    "Qwen3-VL-32B": qwen3(5120, 64, 8, 25600),
    "Qwen3-VL-30B-A3B": qwen3(2048, 32, 4, 6144, expert_width=768),
    "Qwen3-VL-235B-A22B": qwen3(4096, 64, 4, 12288, expert_width=1536),
    "Qwen3.5-0.8B": qwen35(1024, 8, 2, 3584, value_heads=16, tower=768, tied=True),
    "Qwen3.5-2B": qwen35(2048, 8, 2, 6144, value_heads=16, tower=1024, tied=True),
    "Qwen3.5-4B": qwen35(2560, 16, 4, 9216, value_heads=32, tower=1024, tied=True),
    "Qwen3.5-9B": qwen35(4096, 16, 4, 12288, value_heads=32),
    "Qwen3.5-27B": qwen35(5120, 24, 4, 17408, value_heads=48),
    "Qwen3.6-27B": as_qwen36(qwen35(5120, 24, 4, 17408, value_heads=48)),
    "Qwen3.5-35B-A3B": qwen35(2048, 16, 2, None, value_heads=32, expert_width=512),
}


def write_json(folder, **files):
    for name, content in files.items():
        (folder / f"{name}.json").write_text(json.dumps(content), encoding="utf-8")


@pytest.fixture
def describe(tmp_path):
    """What `visum info` says of the settings in `tmp_path`, with bfloat16 tensors of these shapes."""

    def run(shapes):
        header, end, path = {}, 0, tmp_path / "model.safetensors"
        for name, shape in shapes.items():
            header[name] = {"dtype": "BF16", "shape": shape, "data_offsets": [end, end := end + 2 * math.prod(shape)]}
        text = json.dumps(header).encode()
        with path.open("wb") as file:
            file.write(len(text).to_bytes(8, "little") + text)
            file.truncate(file.tell() + end)
        write_json(tmp_path, chat_template={"chat_template": "{{ messages[0].content }}"})
        with warnings.catch_warnings(action="error"):
            facts = json.loads(json.dumps(gather_facts(tmp_path, None, open_backends("cpu", "fast", 1, None), "fast")))
        path.unlink()
        assert (facts["unknown"], facts["corrected"]) == ([], [])
        assert all(name.startswith("cpu") for name in facts["backend"].values())
        return facts

    return run


@pytest.mark.parametrize("name", QWENS)
def test_qwen(name, tmp_path, describe):
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    config = QWENS[name]
    older = config["model_type"].startswith("qwen2")
    least, most = (3136, 12845056) if older else (65536, 16777216)
    if older:
        images = {"min_pixels": least, "max_pixels": most, "patch_size": 14} | CLIP_PIXELS
    else:
        images = {"size": {"shortest_edge": least, "longest_edge": most}, "patch_size": 16} | HALVES
    write_json(tmp_path, config=config, preprocessor_config=PATCHES | images)
    with torch.device("meta"):
        reference = transformers.AutoModelForImageTextToText.from_config(
            transformers.AutoConfig.from_pretrained(tmp_path)
        )
    shapes = {key: tuple(tensor.shape) for key, tensor in reference.named_parameters()}
    if config["model_type"] == "qwen3_vl_moe":  # published as [experts, inputs, outputs]
        shapes |= {key: (shape[0], *shape[:0:-1]) for key, shape in shapes.items() if ".experts." in key}

    facts, text, vision = describe(shapes), reference.config.text_config, reference.config.vision_config
    decoder, tower = facts["decoder"], facts["tower"]
    assert decoder["rope_size"] == 2 * len(reference.model.language_model.rotary_emb.inv_freq)
    assert decoder["rope_base"] == text.rope_parameters["rope_theta"]
    assert decoder["rope_sections"] == text.rope_parameters["mrope_section"]
    assert (decoder["context"], decoder["tied"]) == (text.max_position_embeddings, config["tie_word_embeddings"])
    assert (tower["layers"], tower["heads"]) == (vision.depth, vision.num_heads)
    assert tower["activation"] == vision.hidden_act.replace("_pytorch", "")
    if config["model_type"] == "qwen2_5_vl":
        assert (tower["window"], tower["full_layers"]) == (vision.window_size, list(vision.fullatt_block_indexes))
    assert (facts["preprocessing"]["min_pixels"], facts["preprocessing"]["max_pixels"]) == (least, most)


def kimi_shapes():
    shapes = {"vision_tower.patch_embed.pos_emb.weight": (64, 64, 1152)}
    biased = {"patch_embed.proj": (1152, 3, 14, 14), "encoder.final_layernorm": (1152,)}
    block = {"norm0": (1152,), "norm1": (1152,), "wqkv": (3456, 1152), "wo": (1152, 1152)}
    block |= {"mlp.fc0": (4304, 1152), "mlp.fc1": (1152, 4304)}
    biased |= {f"encoder.blocks.{number}.{name}": shape for number in range(27) for name, shape in block.items()}
    biased = {f"vision_tower.{name}": shape for name, shape in biased.items()}
    for name, shape in {"pre_norm": (1152,), "linear_1": (4608, 4608), "linear_2": (2048, 4608)}.items():
        biased[f"multi_modal_projector.{name}"] = shape
    shapes |= {
        f"{name}.{part}": s for name, shape in biased.items() for part, s in (("weight", shape), ("bias", shape[:1]))
    }

    text = {"model.embed_tokens": (163840, 2048), "model.norm": (2048,), "lm_head": (163840, 2048)}
    attention = {"q_proj": (3072, 2048), "kv_a_proj_with_mqa": (576, 2048), "kv_a_layernorm": (512,)}
    attention |= {"kv_b_proj": (4096, 512), "o_proj": (2048, 2048)}
    experts = {"shared_experts.": 2816} | {f"experts.{number}.": 1408 for number in range(64)}
    for number in range(LAYERS):
        layer = f"model.layers.{number}."
        text |= {f"{layer}self_attn.{name}": shape for name, shape in attention.items()}
        text |= {f"{layer}{name}_layernorm": (2048,) for name in ("input", "post_attention")}
        for name, hidden in (experts if number else {"": 11264}).items():
            for part, shape in (("gate", (hidden, 2048)), ("up", (hidden, 2048)), ("down", (2048, hidden))):
                text[f"{layer}mlp.{name}{part}_proj"] = shape
        shapes[f"language_model.{layer}self_attn.rotary_emb.inv_freq"] = (32,)
        if number:
            text[f"{layer}mlp.gate"] = 64, 2048
            shapes[f"language_model.{layer}mlp.gate.e_score_correction_bias"] = (64,)
    return shapes | {f"language_model.{name}.weight": shape for name, shape in text.items()}


@pytest.mark.parametrize(("patches", "more"), [(4096, {}), (16384, {"model_type": "deepseek_v3"})])
def test_kimi_vl(patches, more, tmp_path, describe):
    text = TEXT | sizes(2048, 16, 16, 11264) | more | {"vocab_size": 163840, "max_position_embeddings": 131072}
    text |= {"rms_norm_eps": 1e-5, "rope_theta": 800000.0, "rope_scaling": None, "attention_bias": False}
    text |= {"kv_lora_rank": 512, "q_lora_rank": None, "qk_nope_head_dim": 128, "qk_rope_head_dim": 64}
    text |= {"v_head_dim": 128, "first_k_dense_replace": 1, "n_routed_experts": 64, "moe_intermediate_size": 1408}
    text |= {"num_experts_per_tok": 6, "n_shared_experts": 2, "moe_layer_freq": 1, "routed_scaling_factor": 2.446}
    text |= {"scoring_func": "sigmoid", "topk_method": "noaux_tc", "norm_topk_prob": True, "n_group": 1}
    text |= {"topk_group": 1, "ep_size": 1, "aux_loss_alpha": 0.001, "seq_aux": True, "pretraining_tp": 1}
    text |= {"pad_token_id": 163839, "tie_word_embeddings": False}
    vision = {"model_type": "moonvit", "hidden_size": 1152, "num_hidden_layers": 27, "num_attention_heads": 16}
    vision |= {"intermediate_size": 4304, "patch_size": 14, "merge_kernel_size": [2, 2]}
    vision |= {"init_pos_emb_height": 64, "init_pos_emb_width": 64}
    config = {"model_type": "kimi_vl", "text_config": text, "vision_config": vision, "ignore_index": -100}
    config |= {"media_placeholder_token_id": 163605, "tie_word_embeddings": False, "vocab_size": 163840}
    images = {"in_token_limit": patches, "patch_size": 14, "num_pooled_tokens": 1024, "pad_input": True} | HALVES
    write_json(tmp_path, config=config, preprocessor_config=images | ({"merge_kernel_size": [2, 2]} if more else {}))
    facts = describe(kimi_shapes())
    assert facts["memory"]["cache_bytes_per_token"] == LAYERS * (576 + 512) * 2
    assert (facts["decoder"]["rope_base"], facts["preprocessing"]["patch_limit"]) == (800000, patches)


@pytest.mark.parametrize("name", ["qwen2-vl", "qwen2.5-vl"])
@pytest.mark.parametrize("save", [saved_by_transformers_4, saved_by_transformers_5])
def test_a_fine_tune_in_the_newer_layout_gives_the_same_answer(name, save, tmp_path):
    folder = copy(name, tmp_path)
    config = json.loads((folder / "config.json").read_text(encoding="utf-8"))
    write_json(folder, config=save(config))
    with edit_json(folder / "preprocessor_config.json") as images:
        images["size"] = {"shortest_edge": 3136, "longest_edge": 12845056}  # stale: the two older keys win
    with edit_tensors(folder) as tensors:
        for key in list(tensors):
            moved = key.replace("model.", "model.language_model.").replace("visual.", "model.visual.")
            tensors[moved] = tensors.pop(key)
    if save is saved_by_transformers_5:
        (folder / "preprocessor_config.json").unlink()
        write_json(folder, processor_config={"image_processor": images, "video_processor": images})
    assert_matches(load_quietly(folder), [tiny.case(name, "large")])
