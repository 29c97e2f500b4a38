"""The keys of published files load with no warning, at the tiny models' sizes, and leave the answers as they are."""

import warnings

import pytest
import tiny
from tiny.variants import Pair, assert_matches, copy, edit_json, family

import visum

VISION = "clip.vision."
# What transformers 4 wrote into every nested config.
BOILERPLATE = {"_name_or_path": "", "add_cross_attention": False, "chunk_size_feed_forward": 0, "do_sample": False}
BOILERPLATE |= {"id2label": {"0": "LABEL_0"}, "is_encoder_decoder": False, "max_length": 20, "num_beams": 1}
BOILERPLATE |= {"pruned_heads": {}, "return_dict": True, "top_k": 50, "torch_dtype": "bfloat16", "use_cache": True}
CONFIGS = {
    "smolvlm": {
        "text_config": BOILERPLATE | {"is_llama_config": True, "pixel_shuffle_factor": 4, "rope_interleaved": False},
        "vision_config": BOILERPLATE | {"use_base_siglip": True, "num_channels": 3, "size": {"longest_edge": 256}},
        "transformers.js_config": {"kv_cache_dtype": {"fp16": "float16"}},
    },
    "lfm2-vl": {
        "text_config": {"block_dim": 64, "block_use_swiglu": True, "conv_dim_out": 64, "conv_use_xavier_init": True},
        "max_num_patches": 1024,
        "projector_hidden_act": "gelu",
        "use_image_special_tokens": True,
    },
    "llava-1.5": {"ignore_index": -100, "image_seq_length": 576, "vision_config": {"projection_dim": 768}},
    "nanollava": {
        "attention_bias": True,  # in MLX exports. Qwen2 has its biases whatever this says
        "freeze_mm_mlp_adapter": False,
        "max_window_layers": 21,
        "mm_vision_tower": "google/siglip-so400m-patch14-384",
        "tokenizer_model_max_length": 4096,
        "use_mm_proj": True,
    },
    "granite-vision": {"text_config": {"attention_bias": False, "attention_dropout": 0.1, "mlp_bias": False}},
    "qwen3-vl": {"text_config": {"attention_bias": False}, "vision_config": {"in_channels": 3}},
    "gemma-3": {  # as transformers saves it again
        "text_config": {
            "_sliding_window_pattern": 3,
            "attention_bias": False,
            "cache_implementation": "hybrid",
            "hidden_activation": "gelu_pytorch_tanh",
            "layer_types": ["sliding_attention", "sliding_attention", "full_attention", "sliding_attention"],
            "rope_parameters": {
                "full_attention": {"rope_type": "linear", "factor": 8.0},
                "sliding_attention": {"rope_type": "default", "rope_theta": 100.0},
            },
            **dict.fromkeys(("rope_local_base_freq", "rope_scaling", "sliding_window_pattern")),
        }
    },
}
LEGACY = {"image_crop_resolution": 224, "image_split_resolution": 224, "mm_projector_type": "mlp2x_gelu"}
MMPROJ_KEYS = {
    "llava-1.5": LEGACY | {"image_aspect_ratio": "pad", "mm_patch_merge_type": "flat"},
    "llava-1.6": LEGACY | {"image_aspect_ratio": "anyres"},
    "nanollava": LEGACY | {"image_aspect_ratio": "pad"},
}


def load_quietly(*files):
    with warnings.catch_warnings(action="error"):
        warnings.filterwarnings("ignore", ".*[Ll]icen[cs]e")
        return visum.load(*files, backend="cpu", precision="exact", threads=1)


@pytest.mark.parametrize("name", tiny.NAMES)
def test_every_key_of_a_tiny_model_is_known(name):
    assert family(tiny.checkpoint(name)).unknown_keys == []
    assert name not in tiny.GGUF_NAMES or family(*tiny.gguf_pair(name)).unknown_keys == []


@pytest.mark.parametrize("name", CONFIGS)
def test_checkpoints(name, tmp_path):
    folder = copy(name, tmp_path)
    with edit_json(folder / "config.json") as config:
        config |= {key: config[key] | value if key in config else value for key, value in CONFIGS[name].items()}
    assert_matches(load_quietly(folder), [tiny.case(name, "text-only")])


@pytest.mark.parametrize("name", MMPROJ_KEYS)
def test_the_keys_of_llama_cpps_legacy_converter(name, tmp_path):
    pair = Pair(name, tmp_path)
    pair.mmproj.keys |= {VISION + key: value for key, value in MMPROJ_KEYS[name].items()}
    pair.mmproj.keys["clip.has_text_encoder"] = False
    assert_matches(load_quietly(*pair.save()), [tiny.case(name, "text-only")])


def test_idefics3_8b():
    assert_matches(load_quietly(tiny.checkpoint("idefics3-8b")), tiny.cases("idefics3-8b"))


def test_an_early_gemma_3_file(tmp_path):
    """It names neither the local base nor the pattern nor the attention's scale, nor a pooling of 4."""
    pair = Pair("gemma-3", tmp_path)
    pair.text.drop("gemma3.rope.freq_base_swa", "gemma3.attention.sliding_window_pattern")
    pair.mmproj.drop(f"{VISION}projector.scale_factor", f"{VISION}image_resize_algo")
    described = family(*pair.save())
    assert (described.decoder.local_base, described.decoder.period, described.decoder.query_scalar) == (1e4, 6, 32)
    assert (described.projector.merge, described.preprocessing.filter, described.unknown_keys) == (4, "bilinear", [])
