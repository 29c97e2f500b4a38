"""The published settings of Gemma, Mistral 3 and the OCR models load with no warning, and mean what they should.

Widths are the real ones and depths are cut. The weights are holes in a sparse file, so nothing is answered here.
"""

import json
import math

import pytest
import tiny
from api.thinkers import script
from tiny.families import gemma4, glm_ocr, mistral3
from tiny.variants import Pair, assert_matches, copy, edit_json, family, load
from tiny.weights import Weights
from tokenizers import Tokenizer

import visum
from visum.api.convert import convert
from visum.api.facts import gather_facts
from visum.backends import open_backends
from visum.checkpoint.gguf_file import GgufFile
from visum.preprocessing.plan import plan_within

pytestmark = pytest.mark.filterwarnings("error")

TRAINING = {"attention_dropout": 0.0, "initializer_range": 0.02, "dtype": "bfloat16"}
SIGLIP = {"hidden_size": 1152, "num_attention_heads": 16, "intermediate_size": 4304, "num_hidden_layers": 1}


class Shapes(Weights):
    def draw(self, name, *shape, **_):
        self[name] = shape

    def save(self, path):
        header, end = {}, 0
        for name, shape in self.items():
            start, end = end, end + 2 * math.prod(shape)
            header[name] = {"dtype": "BF16", "shape": list(shape), "data_offsets": [start, end]}
        text = json.dumps(header).encode()
        text += b" " * (-len(text) % 8)
        with path.open("wb") as file:
            file.write(len(text).to_bytes(8, "little") + text)
            file.truncate(file.tell() + end)

    def tables(self, prefix, rows, width, head=None):
        self[f"{prefix}norm.weight"] = (width,)
        self.update({f"{name}.weight": (rows, width) for name in (f"{prefix}embed_tokens", head) if name})

    def decoder(self, prefix, text, norms=("input", "post_attention"), head_norms=False, head=None):
        width, size, ffn = text["hidden_size"], text["head_dim"], text["intermediate_size"]
        queries, keys = size * text["num_attention_heads"], size * text["num_key_value_heads"]
        shapes = {"self_attn.q_proj": (queries, width), "self_attn.o_proj": (width, queries)}
        shapes |= {f"self_attn.{part}_proj": (keys, width) for part in "kv"}
        shapes |= {"mlp.gate_proj": (ffn, width), "mlp.up_proj": (ffn, width), "mlp.down_proj": (width, ffn)}
        shapes |= {f"{name}_layernorm": (width,) for name in norms}
        shapes |= {f"self_attn.{part}_norm": (size,) for part in "qk" if head_norms}
        for number in range(text["num_hidden_layers"]):
            self.update({f"{prefix}layers.{number}.{name}.weight": shape for name, shape in shapes.items()})
        self.tables(prefix, text["vocab_size"], width, head)

    def siglip(self, prefix, positions):
        """One block of SO400M."""
        self[f"{prefix}embeddings.patch_embedding.weight"] = (1152, 3, 14, 14)
        self[f"{prefix}embeddings.patch_embedding.bias"] = (1152,)
        self[f"{prefix}embeddings.position_embedding.weight"] = (positions, 1152)
        block = f"{prefix}encoder.layers.0."
        for part in ("q", "k", "v", "out"):
            self.linear(f"{block}self_attn.{part}_proj", 1152, 1152)
        self.linear(f"{block}mlp.fc1", 4304, 1152)
        self.linear(f"{block}mlp.fc2", 1152, 4304)
        for name in (f"{block}layer_norm1", f"{block}layer_norm2", f"{prefix}post_layernorm"):
            self.norm(name, 1152)


@pytest.fixture
def opened(tmp_path):
    """A tiny model's tokenizer and template with other weights and settings, checked as `visum info` checks them."""

    def run(name, shapes, config, images):
        folder = copy(name, tmp_path)
        shapes.save(folder / "model.safetensors")
        (folder / "config.json").write_text(json.dumps(config))
        if (folder / "preprocessor_config.json").exists():
            (folder / "preprocessor_config.json").write_text(json.dumps(images))
        else:
            with edit_json(folder / "processor_config.json") as processor:
                processor["image_processor"] = images
        facts = gather_facts(folder, None, open_backends("cpu", "fast", None, None), "fast")
        assert (facts["unknown"], facts["corrected"], facts["backend"]["decode"][:3]) == ([], [], "cpu")
        assert facts["backend"]["encode"][:3] == "cpu"
        return family(folder)

    return run


def sizes(width, ffn, heads, kv_heads, layers=1):
    names = ("hidden_size", "intermediate_size", "num_attention_heads", "num_key_value_heads", "num_hidden_layers")
    return dict(zip(names, (width, ffn, heads, kv_heads, layers), strict=True))


def views(described, *pictures):
    """The size of each picture's one view, and its tokens."""
    plans = [plan_within(described.preprocessing, size, None) for size in pictures]
    return [(*plan.views[0], sum(part for part in plan.layout if isinstance(part, int))) for plan in plans]


PIXELS = {"do_convert_rgb": True, "do_normalize": True, "do_rescale": True, "do_resize": True, "resample": 3}
PIXELS |= {"rescale_factor": 1 / 255, "image_mean": [0.5] * 3, "image_std": [0.5] * 3}
CLIP = {"image_mean": [0.48145466, 0.4578275, 0.40821073], "image_std": [0.26862954, 0.26130258, 0.27577711]}
OCR_PICTURES = (24, 15), (1024, 88), (640, 480), (1700, 2200)

GEMMA3 = {
    "4b": {"hidden_size": 2560, "intermediate_size": 10240},
    "12b": sizes(3840, 15360, 16, 8),
    "27b": sizes(5376, 21504, 32, 16) | {"head_dim": 128, "query_pre_attn_scalar": 168},
}


@pytest.mark.parametrize("size", GEMMA3)
def test_gemma_3(size, opened):
    text = GEMMA3[size] | {"model_type": "gemma3_text", "num_hidden_layers": 6, "sliding_window": 1024}
    text["rope_scaling"] = {"factor": 8.0, "rope_type": "linear"}
    left_out = {"num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 256, "vocab_size": 262208}
    shapes, norms = Shapes(), ("input", "post_attention", "pre_feedforward", "post_feedforward")
    shapes.decoder("language_model.model.", left_out | text, norms, head_norms=True)
    shapes.siglip("vision_tower.vision_model.", 4096)
    shapes["multi_modal_projector.mm_input_projection_weight"] = (1152, text["hidden_size"])
    shapes["multi_modal_projector.mm_soft_emb_norm.weight"] = (1152,)
    vision = SIGLIP | {"model_type": "siglip_vision_model", "image_size": 896, "patch_size": 14}
    config = {"model_type": "gemma3", "text_config": text, "vision_config": vision | {"vision_use_head": False}}
    config |= {"mm_tokens_per_image": 256, "boi_token_index": 255999, "eos_token_id": [1, 106]}
    images = PIXELS | {"resample": 2, "size": {"height": 896, "width": 896}, "image_seq_length": 256}
    described = opened("gemma-3", shapes, config, images | {"do_pan_and_scan": None})
    decoder = described.decoder
    assert (decoder.query_scalar, decoder.period, decoder.tied) == (168 if size == "27b" else 256, 6, True)
    assert (decoder.rope.base, decoder.rope.linear_factor, decoder.local_base) == (1e6, 8, 1e4)
    assert views(described, (640, 480)) == [(896, 896, 256)]


_SMALL = {"sliding_window": 512, "hidden_size_per_layer_input": 256, "max_position_embeddings": 131072}
_LARGE = {"sliding_window": 1024, "attention_k_eq_v": True, "use_bidirectional_attention": "vision"}
_EXPERTS = {"enable_moe_block": True, "num_experts": 128, "top_k_experts": 8, "moe_intermediate_size": 704}
GEMMA4 = {  # one run of local layers and its global one, and another where layers share keys
    "E2B": sizes(1536, 6144, 8, 1, 10) | _SMALL | {"num_kv_shared_layers": 5, "use_double_wide_mlp": True},
    "E4B": sizes(2560, 10240, 8, 2, 12) | _SMALL | {"num_kv_shared_layers": 6},
    "12B": sizes(3840, 15360, 16, 8, 6) | _LARGE | {"num_global_key_value_heads": 1},
    "26B-A4B": sizes(2816, 2112, 16, 8, 6) | _LARGE | _EXPERTS | {"num_global_key_value_heads": 2},
    "31B": sizes(5376, 21504, 32, 16, 6) | _LARGE | {"num_global_key_value_heads": 4},
}
GEMMA4_TEXT = TRAINING | {"head_dim": 256, "global_head_dim": 512, "final_logit_softcapping": 30.0, "use_cache": True}
GEMMA4_TEXT |= {"hidden_activation": "gelu_pytorch_tanh", "max_position_embeddings": 262144, "rms_norm_eps": 1e-6}
GEMMA4_TEXT |= {"vocab_size": 262144, "vocab_size_per_layer_input": 262144, "tie_word_embeddings": True}
GEMMA4_TEXT |= dict.fromkeys(("attention_bias", "attention_k_eq_v", "enable_moe_block", "use_double_wide_mlp"), False)
GEMMA4_TEXT |= dict.fromkeys(("hidden_size_per_layer_input", "num_kv_shared_layers", "pad_token_id"), 0)
GEMMA4_TEXT |= dict.fromkeys(("num_experts", "top_k_experts", "expert_intermediate_size"))
GEMMA4_TEXT |= dict.fromkeys(("num_global_key_value_heads", "use_bidirectional_attention"))
GEMMA4_TEXT["rope_parameters"] = {
    "full_attention": {"partial_rotary_factor": 0.25, "rope_theta": 1e6, "rope_type": "proportional"},
    "sliding_attention": {"rope_theta": 1e4, "rope_type": "default"},
}


def gemma4_vision(size, shapes, text_width):
    if size == "12B":
        vision = {"model_type": "gemma4_unified_vision", "mm_embed_dim": 3840, "mm_posemb_size": 1120}
        vision |= {"model_patch_size": 48, "num_soft_tokens": 280, "output_proj_dims": 3840}
        gemma4.embedder(shapes, vision, text_width)
    else:
        small = size.startswith("E")
        vision = sizes(768, 3072, 12, 12) if small else sizes(1152, 4304, 16, 16)
        vision |= dict.fromkeys(("head_dim", "global_head_dim"), 64 if small else 72)
        vision |= {"model_type": "gemma4_vision", "use_clipped_linears": small, "standardize": not small}
        vision |= {"position_embedding_size": 10240, "default_output_length": 280, "max_position_embeddings": 131072}
        vision |= {"attention_bias": False, "hidden_activation": "gelu_pytorch_tanh"}
        vision["rope_parameters"] = {"rope_theta": 100.0, "rope_type": "default"}
        gemma4.tower(shapes, vision, text_width)
    return TRAINING | vision | {"patch_size": 16, "pooling_kernel_size": 3, "rms_norm_eps": 1e-6}


@pytest.mark.parametrize(("size", "saved_again"), [*((size, False) for size in GEMMA4), ("E2B", True), ("31B", True)])
def test_gemma_4(size, saved_again, opened):
    text, shapes, kind = GEMMA4_TEXT | GEMMA4[size], Shapes(), "gemma4_unified" if size == "12B" else "gemma4"
    period, layers = 5 if size == "E2B" else 6, range(text["num_hidden_layers"])
    text |= {"model_type": f"{kind}_text"}
    text["layer_types"] = [gemma4.LOCAL if (layer + 1) % period else gemma4.GLOBAL for layer in layers]
    gemma4.decoder(shapes, text)
    shapes.tables("model.language_model.", 262144, text["hidden_size"])
    config = {"model_type": kind, "text_config": text, "vision_soft_tokens_per_image": 280, "eoa_token_index": 258883}
    config |= {"vision_config": gemma4_vision(size, shapes, text["hidden_size"]), "audio_config": None}
    if size in ("E2B", "E4B", "12B"):
        config["audio_config"] = {"model_type": f"{kind}_audio", "hidden_size": 640, "output_proj_dims": 640}
        shapes.linear("model.embed_audio.embedding_projection", text["hidden_size"], 640, False)
    global_heads = text["num_global_key_value_heads"] or text["num_key_value_heads"]
    if saved_again:  # by a late transformers
        own = {"head_dim": text.pop("global_head_dim"), "num_key_value_heads": text.pop("num_global_key_value_heads")}
        own = {key: value for key, value in own.items() if value}
        text["per_layer_config"] = {f"{layer:02}": own for layer in layers[period - 1 :: period]}
        config["vision_config"]["rope_parameters"]["rope_type"] = "axial"
    images = PIXELS | {"do_normalize": False, "image_mean": [0.0] * 3, "image_std": [1.0] * 3, "patch_size": 16}
    images |= {"max_soft_tokens": 280, "image_seq_length": 280, "pooling_kernel_size": 3}
    described = opened("gemma-4", shapes, config, images)
    decoder = described.decoder
    assert (decoder.local_head_size, decoder.head_size, decoder.global_kv_heads) == (256, 512, global_heads)
    assert (decoder.whole_pictures, decoder.rope.divisors.count(1)) == (not size.startswith("E"), 64)
    assert views(described, (24, 15), (640, 480), (10000, 20)) == [(1008, 624, 273), (912, 672, 266), (13440, 48, 280)]


def pixtral(name, text, shapes, opened, **top):
    vision = TRAINING | sizes(1024, 4096, 16, None) | {"model_type": "pixtral", "head_dim": 64, "hidden_act": "silu"}
    vision |= {"image_size": 1540, "num_channels": 3, "patch_size": 14, "rope_theta": 1e4}
    lighton = "model.vision_encoder.", "model.vision_projection."
    prefixes = lighton if name == "lighton-ocr" else ("vision_tower.", "multi_modal_projector.")
    mistral3.tower(shapes, vision, text["hidden_size"], *prefixes)
    config = {"model_type": "mistral3", "multimodal_projector_bias": False, "projector_hidden_act": "gelu"} | top
    config |= {"spatial_merge_size": 2, "vision_feature_layer": -1, "text_config": text, "vision_config": vision}
    images = PIXELS | CLIP | {"data_format": "channels_first", "default_to_square": True, "patch_size": 14}
    return opened(name, shapes, config, images | {"size": {"longest_edge": 1540}, "crop_size": None})


_LLAMA = TRAINING | {"head_dim": 128, "hidden_act": "silu", "sliding_window": None, "use_cache": True}
_YARN = {"rope_type": "yarn", "type": "yarn", "factor": 16.0, "original_max_position_embeddings": 16384}
_YARN |= {"beta_fast": 32.0, "beta_slow": 1.0, "mscale": 1.0, "mscale_all_dim": 1.0, "llama_4_scaling_beta": 0.1}


def test_mistral_small_3_2(opened):
    text, shapes = _LLAMA | sizes(5120, 32768, 32, 8) | {"model_type": "mistral", "vocab_size": 131072}, Shapes()
    text |= {"max_position_embeddings": 131072, "rms_norm_eps": 1e-5, "rope_theta": 1e9}
    shapes.decoder("language_model.model.", text, head="language_model.lm_head")
    described = pixtral("ministral-3", text, shapes, opened, image_token_index=10)
    assert (described.decoder.rope.base, described.decoder.window, described.decoder.tied) == (1e9, None, False)
    assert views(described, (640, 480)) == [(644, 504, 414)]


def test_ministral_3_3b(opened):
    text, shapes = _LLAMA | sizes(3072, 9216, 32, 8) | {"model_type": "ministral3", "vocab_size": 131072}, Shapes()
    text |= {"max_position_embeddings": 262144, "rms_norm_eps": 1e-5, "tie_word_embeddings": True}
    text["rope_parameters"] = _YARN | {"rope_theta": 1e6}
    shapes.decoder("language_model.model.", text)
    decoder = pixtral("ministral-3", text, shapes, opened, image_token_index=10).decoder
    yarn = decoder.rope.yarn
    assert (yarn.factor, yarn.original_context, yarn.amplitude, decoder.query_growth) == (16, 16384, 1, 0.1)


def test_lighton_ocr_2(opened):
    text, shapes = _LLAMA | sizes(1024, 3072, 16, 8) | {"model_type": "qwen3", "vocab_size": 151936}, Shapes()
    text |= {"architectures": ["Qwen3ForCausalLM"], "attention_bias": False, "layer_types": ["full_attention"]}
    text |= {"max_position_embeddings": 16384, "max_window_layers": 28, "rms_norm_eps": 1e-6, "rope_theta": 1e6}
    text |= {"rope_parameters": {"rope_theta": 1e6, "rope_type": "default"}, "tie_word_embeddings": True}
    text |= {"use_qk_norm": True, "use_sliding_window": False}
    shapes.decoder("model.language_model.", text, head_norms=True)
    described = pixtral("lighton-ocr", text, shapes, opened, architectures=["LightOnOCRForConditionalGeneration"])
    assert views(described, *OCR_PICTURES) == [(28, 28, 1), (1036, 98, 111), (644, 490, 391), (1190, 1540, 2310)]


@pytest.mark.parametrize(
    ("limits", "pictures", "expected"),
    [
        ((147384, 2822400), [(640, 480)], [(644, 476, 391)]),
        ((112896, 1003520), OCR_PICTURES, [(448, 280, 160), (1148, 112, 164), (644, 476, 391), (868, 1120, 1240)]),
        ((112896, 1003520), [(23, 3), (300, 20)], [(952, 140, 170), (1316, 112, 188)]),
    ],
    ids=["1.0", "1.5", "1.5 on thin crops"],
)
def test_paddleocr_vl(limits, pictures, expected, opened):
    config, shapes = _LLAMA | sizes(1024, 3072, 16, 2) | {"model_type": "paddleocr_vl", "vocab_size": 103424}, Shapes()
    config |= {"auto_map": {"AutoConfig": "configuration_paddleocr_vl.PaddleOCRVLConfig"}, "compression_ratio": 1.0}
    config |= {"ignored_index": -100, "max_position_embeddings": 131072, "max_sequence_length": None}
    config |= {"rms_norm_eps": 1e-5, "rope_theta": 500000, "hidden_dropout_prob": 0.0}
    config |= dict.fromkeys(("tie_word_embeddings", "use_bias", "use_cache", "use_flash_attention"), False)
    config |= dict.fromkeys(("weight_share_add_bias", "use_3d_rope", "rope_is_neox_style"), True)
    config["rope_scaling"] = {"mrope_section": [16, 24, 24], "rope_type": "default", "type": "default"}
    vision = SIGLIP | {"model_type": "paddleocr_vl", "hidden_act": "gelu_pytorch_tanh", "image_size": 384}
    vision |= {"layer_norm_eps": 1e-6, "num_channels": 3, "patch_size": 14, "spatial_merge_size": 2}
    config["vision_config"] = vision | {"temporal_patch_size": 2, "tokens_per_second": 2}
    shapes.decoder("model.", config, head="lm_head")
    shapes.siglip("visual.vision_model.", 729)
    shapes["visual.vision_model.head.probe"] = (1, 1, 1152)
    shapes.norm("mlp_AR.pre_norm", 1152)
    shapes.linear("mlp_AR.linear_1", 4608, 4608)
    shapes.linear("mlp_AR.linear_2", 1024, 4608)
    images = PIXELS | {"min_pixels": limits[0], "max_pixels": limits[1], "merge_size": 2, "patch_size": 14}
    assert views(opened("paddleocr-vl", shapes, config, images | {"temporal_patch_size": 1}), *pictures) == expected


def test_glm_ocr(opened):
    text, shapes = _LLAMA | sizes(1536, 4608, 16, 8) | {"model_type": "glm_ocr_text", "vocab_size": 59392}, Shapes()
    text |= {"attention_bias": False, "max_position_embeddings": 131072, "num_nextn_predict_layers": 1}
    text |= {"rms_norm_eps": 1e-5, "tie_word_embeddings": False, "eos_token_id": [59246, 59253]}
    rope = {"rope_type": "default", "mrope_section": [16, 24, 24], "partial_rotary_factor": 1.0, "rope_theta": 10000}
    vision = {"model_type": "glm_ocr_vision", "hidden_size": 1024, "depth": 1, "num_heads": 16, "attention_bias": True}
    vision |= {"intermediate_size": 4096, "hidden_act": "silu", "image_size": 336, "out_hidden_size": 1536}
    vision |= {"patch_size": 14, "rms_norm_eps": 1e-5, "spatial_merge_size": 2, "temporal_patch_size": 2}
    glm_ocr.decoder(shapes, text)
    glm_ocr.tower(shapes, vision)
    shapes.tables("model.language_model.", 59392, 1536, "lm_head")
    config = {"model_type": "glm_ocr", "text_config": text | {"rope_parameters": rope}, "vision_config": vision}
    images = CLIP | {"size": {"shortest_edge": 12544, "longest_edge": 9633792}, "do_rescale": True, "patch_size": 14}
    described = opened("glm-ocr", shapes, config, images | {"temporal_patch_size": 2, "merge_size": 2})
    assert views(described, *OCR_PICTURES) == [(112, 84, 12), (1036, 84, 111), (644, 476, 391), (1708, 2212, 4819)]


_GEMMA4_TURNS = (
    "<s><|turn>system\nBe brief. <turn|>\n<|turn>user\nA<|image><image|>B<turn|>\n<|turn>model\nC<turn|>\n"
    "<|turn>user\nD<turn|>\n<|turn>model\n"
)
PROMPTS = {  # as the published templates write them, less the picture's rows
    "gemma-3": "<s><start_of_turn>user\nBe brief.\n\nA\n\n<start_of_image><end_of_image>\n\nB<end_of_turn>\n"
    "<start_of_turn>model\nC<end_of_turn>\n<start_of_turn>user\nD<end_of_turn>\n<start_of_turn>model\n",
    "gemma-4": _GEMMA4_TURNS,
    "gemma-4-moe": _GEMMA4_TURNS + "<|channel>thought\n<channel|>",
    "ministral-3": "<s>[SYSTEM_PROMPT]Be brief.[/SYSTEM_PROMPT][INST]A [IMG_END] B[/INST]C</s>[INST]D[/INST]",
    "lighton-ocr": "<|im_start|>system\nBe brief.\n<|im_end|>\n<|im_start|>user\nA \n B\n<|im_end|>\n"
    "<|im_start|>assistant\nC\n<|im_end|>\n<|im_start|>user\nD\n<|im_end|>\n<|im_start|>assistant\n",
    "paddleocr-vl": "<|begin_of_sentence|>Be brief.\nUser: <|IMAGE_START|><|IMAGE_END|>A  B\nAssistant:\nC</s>"
    "User: D\nAssistant:\n",
    "glm-ocr": "[gMASK]<sop><|system|>\nBe brief.<|user|>\nA <|begin_of_image|><|end_of_image|> B"
    "<|assistant|>\n<think></think>\nC<|user|>\nD<|assistant|>\n",
}


@pytest.mark.parametrize("name", PROMPTS)
def test_a_gguf_file_with_no_template_gets_the_published_prompt(name, tmp_path):
    pair = Pair(name, tmp_path)
    pair.text.drop("tokenizer.chat_template")
    model = load(*pair.save())
    turns = [("user", ["A ", tiny.picture(28, 28), " B"]), ("assistant", "C"), ("user", "D")]
    ids = model.ask([visum.Message(*turn) for turn in turns], system="Be brief.", max_tokens=1).prompt_ids
    library = Tokenizer.from_file(str(tiny.checkpoint(name) / "tokenizer.json"))
    text = library.decode([token for token in ids if token != model._family.placeholder], skip_special_tokens=False)
    assert text == PROMPTS[name]


@pytest.mark.parametrize("architecture", ["llama", "mistral3"])
def test_mistral_small_3_under_both_of_llama_cpps_names(architecture, tmp_path):
    pair, cases = Pair("mistral-small-3", tmp_path), tiny.cases("mistral-small-3")
    assert (pair.text.architecture, pair.text.keys["tokenizer.ggml.pre"]) == ("llama", "tekken")
    pair.text.architecture = architecture
    pair.text.keys = {key.replace("llama.", f"{architecture}."): value for key, value in pair.text.keys.items()}
    assert_matches(load(*pair.save()), cases)


def test_ministral_3s_reasoning_comes_apart(monkeypatch):
    model = load(tiny.checkpoint("ministral-3"))
    script(monkeypatch, model, "[THINK]", "Hm.", "[/THINK]", "Yes.")
    answer = model.ask("Well?")
    assert (answer.reasoning, answer.text) == ("Hm.", "Yes.")


def test_suppressed_tokens_go_by_llama_cpps_key_too(tmp_path):
    """The unified Gemma 4 has some."""
    name, case = "gemma-4-unified", tiny.case("gemma-4-unified", "text-only")
    folder, pair = copy(name, tmp_path), Pair(name, tmp_path)
    with edit_json(folder / "generation_config.json") as generation:
        generation["suppress_tokens"] = case.output_ids[:1]
    written = GgufFile(convert(folder, "f32", tmp_path)).metadata.values["tokenizer.ggml.suppress_tokens"]
    pair.text.keys["tokenizer.ggml.suppress_tokens"] = written
    assert case.output_ids[0] not in load(*pair.save()).ask(case.prompt, max_tokens=3).output_ids


def test_per_layer_inputs_need_the_pad_token_first(tmp_path):
    folder = copy("gemma-4", tmp_path)
    with edit_json(folder / "config.json") as config:
        config["text_config"]["pad_token_id"] = 3
    with pytest.raises(visum.ModelError, match="pad_token_id = 3 is unsupported"):
        load(folder)
