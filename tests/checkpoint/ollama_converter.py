"""Writes a checkpoint as Ollama's converter did when it made its library's single files, but in float32.

It follows the converter (convert/ before Ollama moved to llama-server), and shares nothing with visum's reader.
"""

import json
import re

import gguf
import numpy as np

from visum.checkpoint.folder import Checkpoint


def words(text):
    """Pairs of words, each what to replace and its replacement; `-` is nothing."""
    parts = text.split()
    return [(old, new.strip("-")) for old, new in zip(parts[::2], parts[1::2], strict=True)]


def replace(name, pairs):
    """As Go's strings.Replacer: one pass from the left, in which the earliest pair that matches wins."""
    table = dict(reversed(pairs))
    return re.sub("|".join(re.escape(old) for old, _ in pairs), lambda match: table[match[0]], name)


BLOCK = """input_layernorm attn_norm  self_attn.q_proj attn_q  self_attn.k_proj attn_k  self_attn.v_proj attn_v
    self_attn.q_norm attn_q_norm  self_attn.k_norm attn_k_norm  self_attn.o_proj attn_output  lm_head output
    mlp.gate_proj ffn_gate  mlp.up_proj ffn_up  mlp.down_proj ffn_down """
LLAMA = "model.embed_tokens token_embd  model.layers blk  model.norm output_norm "
QWEN3_TOWER = """model.visual v  patch_embed.proj patch_embed  blocks blk  attn.qkv attn_qkv  attn.proj attn_out
    deepstack_merger_list deepstack_merger  model.language_ - """
GEMMA_NORMS = """post_attention_layernorm post_attention_norm  pre_feedforward_layernorm_2 pre_ffw_norm_2
    pre_feedforward_layernorm ffn_norm  post_feedforward_layernorm post_ffw_norm """


def keys(config, text):
    """As Go, with zero for what the config lacks."""
    return {key: config.get(name) or 0 for key, name in words(text)}


SIZES = """block_count num_hidden_layers  context_length max_position_embeddings  embedding_length hidden_size
    feed_forward_length intermediate_size  attention.head_count num_attention_heads
    attention.head_count_kv num_key_value_heads  attention.layer_norm_rms_epsilon rms_norm_eps """
HEAD = "attention.key_length head_dim  attention.value_length head_dim "
QWEN_VISION = """vision.block_count depth  vision.embedding_length hidden_size  vision.attention.head_count num_heads
    vision.patch_size patch_size  vision.spatial_merge_size spatial_merge_size
    vision.temporal_patch_size temporal_patch_size """
HF_VISION = """vision.block_count num_hidden_layers  vision.embedding_length hidden_size  vision.patch_size patch_size
    vision.feed_forward_length intermediate_size  vision.attention.head_count num_attention_heads """


class Source:
    def __init__(self, folder):
        self.folder = folder
        self.config = self.json("config.json")
        self.text, self.vision = self.config.get("text_config", self.config), self.config["vision_config"]
        self.text = {"rms_norm_eps": 1e-5 if self.config["model_type"] == "glm_ocr" else 1e-6} | self.text
        self.rope = self.text.get("rope_parameters") or self.text.get("rope_scaling") or {}
        self.theta = float(self.text.get("rope_theta") or self.rope.get("rope_theta", 0))
        self.images = self.json("preprocessor_config.json")

    def json(self, name):
        path = self.folder / name
        return json.loads(path.read_text(encoding="utf-8")) if path.exists() else {}

    def tensors(self, replacements):
        stored, pairs = Checkpoint(self.folder, "").tensors, words(replacements)
        return {replace(n, pairs): t.type.dequantise(t.data).reshape(t.shape or 1) for n, t in stored.items()}


def split(tensors, fused, names, axis=0):
    for name in [name for name in tensors if fused in name]:
        for new, part in zip(names, np.split(tensors.pop(name), len(names), axis), strict=True):
            tensors[name.replace(fused, new)] = part


def split_frames(tensors, name):
    kernel = tensors.pop(name)
    tensors["v.patch_embd_0.weight"], tensors["v.patch_embd_1.weight"] = kernel[:, :, 0], kernel[:, :, 1]


def swap_axes(array, axis, *sizes):
    """With `axis` cut into the sizes, the first two of which change places."""
    cut = array.reshape(*array.shape[:axis], *sizes, *array.shape[axis + 1 :])
    return cut.swapaxes(axis + len(sizes) - 3, axis + len(sizes) - 2).reshape(array.shape)


def qwen25vl(source):
    names = "post_attention_layernorm ffn_norm  visual v  blocks blk  attn.proj attn_out  norm1 ln1  norm2 ln2"
    tensors = source.tensors(BLOCK + LLAMA + names)
    split_frames(tensors, "v.patch_embed.proj.weight")
    split(tensors, "attn.qkv", ["attn_q", "attn_k", "attn_v"])
    kv = keys(source.text, SIZES) | {"rope.freq_base": source.theta, "rope.mrope_section": source.rope["mrope_section"]}
    kv |= keys(source.vision, QWEN_VISION + "vision.num_channels in_chans vision.spatial_patch_size spatial_patch_size")
    kv |= keys(source.vision, "vision.window_size window_size  vision.fullatt_block_indexes fullatt_block_indexes")
    return "qwen25vl", kv | {"vision.attention.layer_norm_epsilon": 1e-6, "vision.rope.freq_base": 1e4}, tensors


def qwen3_tower(source, tensors):
    for name in [name for name in tensors if name.startswith("v.blk.") and "attn_qkv" in name]:
        for part, rows in zip("qkv", np.split(tensors.pop(name), 3), strict=True):
            tensors[name.replace("qkv", part)] = rows
    kernel = tensors["v.patch_embed.weight"]
    tensors["v.patch_embed.weight"] = kernel.reshape(-1, *kernel.shape[2:])
    kv = keys(source.vision, QWEN_VISION + "vision.num_channels in_channels")
    kv |= keys(source.images["size"], "vision.shortest_edge shortest_edge  vision.longest_edge longest_edge")
    kv |= keys(source.images, "vision.image_mean image_mean  vision.image_std image_std")
    return kv | {"vision.deepstack_visual_indexes": source.vision["deepstack_visual_indexes"]}


def qwen3vl(source):
    names = """post_attention_layernorm ffn_norm  mlp.gate.weight ffn_gate_inp.weight
        mlp.experts.down_proj ffn_down_exps.weight  mlp.experts.gate_up_proj ffn_gate_up_exps.weight """
    tensors = source.tensors(BLOCK + LLAMA + names + QWEN3_TOWER)
    split(tensors, "gate_up", ["gate", "up"], axis=2)
    tensors |= {name: array.swapaxes(1, 2) for name, array in tensors.items() if "_exps" in name}
    kv = keys(source.text, SIZES + HEAD) | qwen3_tower(source, tensors) | {"rope.freq_base": source.theta}
    kv |= {"vision.attention.layer_norm_epsilon": 1e-6, "vision.rope.freq_base": 1e4}
    if source.text.get("num_experts"):
        kv |= keys(source.text, "expert_count num_experts  expert_used_count num_experts_per_tok")
        return "qwen3vlmoe", kv | {"norm_top_k_prob": source.text.get("norm_topk_prob", False)}, tensors
    return "qwen3vl", kv, tensors


def qwen35(source):
    names = """post_attention_layernorm post_attention_norm  linear_attn.in_proj_qkv attn_qkv
        linear_attn.in_proj_z attn_gate  linear_attn.in_proj_a ssm_alpha  linear_attn.in_proj_b ssm_beta
        linear_attn.conv1d ssm_conv1d  linear_attn.dt_bias ssm_dt  linear_attn.A_log ssm_a  linear_attn.norm ssm_norm
        linear_attn.out_proj ssm_out  mlp.gate.weight ffn_gate_inp.weight  mlp.shared_expert.down_proj ffn_down_shexp
        mlp.shared_expert.gate_proj ffn_gate_shexp  mlp.shared_expert.up_proj ffn_up_shexp
        mlp.shared_expert_gate ffn_gate_inp_shexp """
    text, tensors = source.text, source.tensors(BLOCK + LLAMA + names + QWEN3_TOWER)
    for name in list(tensors):  # experts that are stored one by one
        if match := re.fullmatch(r"(blk\.\d+)\.mlp\.experts\.0\.(\w+)_proj\.weight", name):
            each = [tensors.pop(name.replace("experts.0", f"experts.{n}")) for n in range(text["num_experts"])]
            tensors[f"{match[1]}.ffn_{match[2]}_exps.weight"] = np.stack(each)
    split(tensors, ".mlp.experts.gate_up_proj", [".ffn_gate_exps.weight", ".ffn_up_exps.weight"], axis=1)
    split(tensors, ".mlp.experts.down_proj", [".ffn_down_exps.weight"])
    kv = keys(text, SIZES + HEAD) | qwen3_tower(source, tensors)
    groups, heads, size = text["linear_num_key_heads"], text["linear_num_value_heads"], text["linear_value_head_dim"]
    for name, array in tensors.items():
        if name.endswith("_norm.weight") and not name.endswith(".ssm_norm.weight"):
            tensors[name] = array + 1
        elif name.endswith((".ssm_a", ".ssm_dt", ".ssm_alpha.weight", ".ssm_beta.weight")):
            tensors[name] = swap_axes(-np.exp(array) if name.endswith("_a") else array, 0, groups, -1, 1)
        elif name.endswith((".attn_qkv.weight", ".attn_gate.weight", ".ssm_conv1d.weight")):
            rest, values = np.split(array.reshape(len(array), -1), [len(array) - heads * size])
            tensors[name] = np.vstack([rest, swap_axes(values, 0, groups, -1, size)])
        elif name.endswith(".ssm_out.weight"):
            tensors[name] = swap_axes(array, 1, groups, -1, size)
    share = text.get("partial_rotary_factor") or source.rope["partial_rotary_factor"]
    kv |= {"rope.freq_base": source.theta, "rope.dimension_count": int(text["head_dim"] * share)}
    kv |= dict.fromkeys(
        ("mrope_sections", "rope.mrope_section", "rope.dimension_sections"), source.rope["mrope_section"]
    )
    kv |= {"rope.mrope_interleaved": True, "ssm.v_head_reordered": True, "ssm.inner_size": heads * size}
    kv |= {"ssm.group_count": groups, "ssm.time_step_rank": heads}
    kv |= keys(text, "ssm.state_size linear_key_head_dim  ssm.conv_kernel linear_conv_kernel_dim")
    kv |= keys(text, "full_attention_interval full_attention_interval")
    kv |= {key: source.config[key] for key in ("image_token_id", "vision_start_token_id", "vision_end_token_id")}
    every = text.get("full_attention_interval")
    full = [kind == "full_attention" for kind in text.get("layer_types", ())]
    full = full or [(layer + 1) % every == 0 for layer in range(text["num_hidden_layers"])]
    kv["attention.head_count_kv"] = [text["num_key_value_heads"] * own for own in full]
    if not text.get("num_experts"):
        return "qwen35", kv, tensors
    experts = """expert_count num_experts  expert_used_count num_experts_per_tok
        expert_feed_forward_length moe_intermediate_size
        expert_shared_feed_forward_length shared_expert_intermediate_size"""
    return "qwen35moe", kv | keys(text, experts), tensors


def gemma3(source):
    names = """vision_tower.vision_model.embeddings v  vision_tower.vision_model v  language_model. -
        encoder.layers blk  self_attn.out_proj attn_output  input_projection_weight input_projection.weight
        multi_modal_projector mm"""
    tensors = source.tensors(BLOCK + LLAMA + GEMMA_NORMS + names)
    tensors |= {n: a + 1 for n, a in tensors.items() if n.endswith("_norm.weight") and not n.startswith("v.")}
    kv = keys(source.text, SIZES + "attention.sliding_window sliding_window") | {"context_length": 131072}
    del kv["attention.layer_norm_rms_epsilon"]
    kv |= dict.fromkeys(("attention.key_length", "attention.value_length"), source.text.get("head_dim", 256))
    kv |= keys(source.vision, HF_VISION + "vision.image_size image_size")
    kv |= {"vision.num_channels": 3, "vision.attention.layer_norm_epsilon": source.vision.get("layer_norm_eps", 1e-6)}
    return "gemma3", kv | {"mm.tokens_per_image": source.config["mm_tokens_per_image"]}, tensors


def gemma4(source):
    names = """.linear.weight .weight  model.audio_tower a  model.embed_audio mm.a
        model.vision_tower.encoder.layers v.blk  model.vision_tower.patch_embedder.input_proj v.patch_embd
        model.vision_tower.patch_embedder.position_embedding_table v.position_embd.weight
        model.vision_tower.std_bias v.std_bias  model.vision_tower.std_scale v.std_scale
        model.embed_vision.embedding_projection mm.input_projection
        model.language_model.embed_tokens_per_layer per_layer_token_embd  model.language_model.embed_tokens token_embd
        model.language_model.per_layer_model_projection per_layer_model_proj  model.language_model.norm output_norm
        model.language_model.per_layer_projection_norm per_layer_proj_norm  model.language_model.layers blk
        per_layer_input_gate inp_gate  per_layer_projection proj  post_per_layer_input_norm post_norm
        router.proj ffn_gate_inp  router.scale ffn_gate_inp.scale  router.per_expert_scale ffn_down_exps.scale
        experts.gate_up_proj ffn_gate_up_exps.weight  experts.down_proj ffn_down_exps.weight
        layer_scalar layer_output_scale.weight """
    in_tower = words(""".attn_norm. .ln1.  .ffn_norm. .ln2.  .attn_output. .attn_out.
        .post_attention_norm. .attn_post_norm.  .post_ffw_norm. .ffn_post_norm.""")
    text, tensors = source.text, source.tensors(names + BLOCK + GEMMA_NORMS)
    tensors = {replace(n, in_tower) if n.startswith("v.blk.") else n: array for n, array in tensors.items()}
    tensors = {name[:63]: array for name, array in tensors.items()}  # the audio encoder's names are not followed
    patch, whole, local = source.vision["patch_size"], source.rope["full_attention"], source.rope["sliding_attention"]
    tensors["v.patch_embd.weight"] = tensors["v.patch_embd.weight"].reshape(-1, patch, patch, 3).transpose(0, 3, 1, 2)
    turned = int(text["global_head_dim"] * whole["partial_rotary_factor"] / 2)
    tensors["rope_freqs.weight"] = np.where(np.arange(text["global_head_dim"] // 2) < turned, 1, 1e30)
    sizes = """attention.key_length global_head_dim  attention.value_length global_head_dim
        attention.key_length_swa head_dim  attention.value_length_swa head_dim  rope.dimension_count global_head_dim
        rope.dimension_count_swa head_dim  attention.sliding_window sliding_window
        attention.shared_kv_layers num_kv_shared_layers  embedding_length_per_layer_input hidden_size_per_layer_input
        final_logit_softcapping final_logit_softcapping"""
    pattern = [kind == "sliding_attention" for kind in text["layer_types"]]
    kv = keys(text, SIZES + sizes) | {"attention.sliding_window_pattern": pattern}
    kv |= {"rope.freq_base": float(whole["rope_theta"]), "rope.freq_base_swa": float(local["rope_theta"])}
    if (few := text.get("num_global_key_value_heads")) not in (None, text["num_key_value_heads"]):
        kv["attention.head_count_kv"] = [text["num_key_value_heads"] if own else few for own in pattern]
    if text.get("enable_moe_block"):
        kv |= keys(text, "expert_count num_experts  expert_used_count top_k_experts")
        kv |= keys(text, "expert_feed_forward_length moe_intermediate_size")
    kv |= keys(source.vision, HF_VISION) | {"vision.num_channels": 3, "vision.attention.layer_norm_epsilon": 1e-6}
    kv["vision.projector.scale_factor"] = source.vision.get("pooling_kernel_size", 3)
    return "gemma4", kv | {"audio.block_count": 12, "audio.conv_kernel_size": 5}, tensors


def glmocr(source):
    names = """model.visual.patch_embed.proj v.patch_embd  model.visual.blocks v.blk  norm1 ln1  norm2 ln2
        model.visual.post_layernorm v.post_ln  model.visual.downsample mm.patch_merger  attn.qkv attn_qkv
        attn.proj attn_out  attn.q_norm attn_q_norm  attn.k_norm attn_k_norm  model.visual.merger.proj mm.model.fc
        model.visual.merger.post_projection_norm mm.post_norm  model.visual.merger.gate_proj mm.gate
        model.visual.merger.up_proj mm.up  model.visual.merger.down_proj mm.down  model.language_ -
        self_attn.o_proj attn_out  post_attention_layernorm ffn_norm  post_self_attn_layernorm post_attn_norm
        post_mlp_layernorm post_ffn_norm  mlp.gate_up_proj ffn_gate_up """
    text, tensors = source.text, source.tensors(names + BLOCK + LLAMA)
    tensors = {n: a for n, a in tensors.items() if not n.startswith(f"blk.{text['num_hidden_layers']}.")}
    split(tensors, "ffn_gate_up", ["ffn_gate", "ffn_up"])
    split_frames(tensors, "v.patch_embd.weight")
    for name in [name for name in tensors if "attn_q." in name or "attn_k." in name]:
        heads = tensors[name].reshape(-1, text["head_dim"], text["hidden_size"])
        tensors[name] = np.concatenate([heads[:, 0::2], heads[:, 1::2]], axis=1).reshape(tensors[name].shape)
    kv = keys(text, SIZES + HEAD) | {"rope.freq_base": source.theta or 1e4, "rope.partial_rotary_factor": 1.0}
    vision = """vision.image_size image_size  vision.out_hidden_size out_hidden_size
        vision.intermediate_size intermediate_size  vision.attention.layer_norm_rms_epsilon rms_norm_eps"""
    kv |= keys(source.vision, QWEN_VISION + vision) | {"rope.mrope_section": source.rope["mrope_section"]}
    kv |= keys(source.images["size"], "vision.min_pixels shortest_edge  vision.max_pixels longest_edge")
    kv |= keys(source.images, "vision.image_mean image_mean  vision.image_std image_std")
    ids = [f"{kind}{part}_token_id" for kind in ("image", "video") for part in ("", "_start", "_end")]
    return "glmocr", kv | {key: source.config.get(key, 0) for key in ids}, tensors


def mistral3(source):
    names = """language_model.model.norm output_norm  language_model.model. -  language_model. -  layers blk
        transformer.layers blk  vision_tower v  ln_pre encoder_norm  post_attention_layernorm ffn_norm
        embed_tokens token_embd  attention.q_proj attn_q  attention.k_proj attn_k  attention.v_proj attn_v
        attention.o_proj attn_output  attention_norm attn_norm  feed_forward.gate_proj ffn_gate
        feed_forward.down_proj ffn_down  feed_forward.up_proj ffn_up  multi_modal_projector mm """
    text, tensors, rope = source.text, source.tensors(names + BLOCK), source.text.get("rope_parameters", {})
    for name, array in tensors.items():
        if name.endswith((".attn_q.weight", ".attn_k.weight")) and not name.startswith("v."):
            heads = array.reshape(-1, 2, text["head_dim"] // 2, array.shape[1])
            tensors[name] = heads.transpose(0, 2, 1, 3).reshape(array.shape)
    kv = keys(text, SIZES + HEAD + "vocab_size vocab_size  rope.dimension_count head_dim")
    kv |= {f"rope.scaling.{name}": float(rope.get(name, 0)) for name in ("factor", "beta_fast", "beta_slow")}
    kv |= {f"rope.scaling.{name}": float(rope[name]) for name in ("mscale", "mscale_all_dim") if name in rope}
    optional = "rope.scaling.original_context_length original_max_position_embeddings"
    kv |= {k: v for k, v in keys(rope, optional + " rope.scaling_beta llama_4_scaling_beta").items() if v}
    kv |= {"rope.freq_base": source.theta, "rope.scaling.type": rope.get("rope_type", "")}
    more = "vision.attention.key_length head_dim  vision.image_size image_size  vision.num_channels num_channels"
    theta = source.vision.get("rope_theta") or source.vision.get("rope_parameters", {}).get("rope_theta", 0)
    kv |= keys(source.vision, HF_VISION + more) | {"vision.rope.freq_base": float(theta)}
    kv |= keys(source.config, "image_token_index image_token_index  spatial_merge_size spatial_merge_size")
    kv["mm.projector_bias"] = source.config.get("multimodal_projector_bias", False)
    return "mistral3", kv | {"mm.projector_hidden_act": source.config.get("projector_hidden_act", "gelu")}, tensors


CONVERTERS = {"qwen2_5_vl": qwen25vl, "qwen3_vl": qwen3vl, "qwen3_vl_moe": qwen3vl, "qwen3_5": qwen35}
CONVERTERS |= {"qwen3_5_moe": qwen35, "gemma3": gemma3, "gemma4": gemma4, "glm_ocr": glmocr, "mistral3": mistral3}
PRE_TOKENIZERS = {"qwen25vl": "qwen2", "qwen3vl": "qwen2", "qwen3vlmoe": "qwen2", "qwen35": "qwen35"}
PRE_TOKENIZERS |= {"qwen35moe": "qwen35", "glmocr": "llama-bpe", "gemma4": "gemma4"}


def vocabulary(source, architecture):
    described, settings = source.json("tokenizer.json"), source.json("tokenizer_config.json")
    added = {token["content"]: token for token in described["added_tokens"]}
    ids = described["model"]["vocab"] | {piece: token["id"] for piece, token in added.items()}
    tokens = sorted(ids, key=ids.get)
    merges = [pair if isinstance(pair, str) else " ".join(pair) for pair in described["model"]["merges"]]
    scores = [float(number) for number in range(len(tokens))]
    types = [1 if piece not in added else 3 if added[piece]["special"] else 4 for piece in tokens]
    if architecture == "gemma3":  # from tokenizer.model, whose user-defined pieces score 0 and become normal ones
        ranks = {pair.replace(" ", ""): rank for rank, pair in reversed(list(enumerate(merges)))}
        scores = [0.0 if piece in added else -1.0 - ranks.get(piece, len(merges)) for piece in tokens]
        controls = ("<pad>", "<eos>", "<bos>", "<s>", "</s>", "<start_of_turn>", "<end_of_turn>")
        kinds = {"<unk>": 2, "<image_soft_token>": 4} | dict.fromkeys(controls, 3)
        types = [6 if re.fullmatch("<0x..>", piece) else kinds.get(piece, 1) for piece in tokens]
    for number in range(source.text.get("vocab_size", 0) - len(tokens)):
        tokens, scores, types = [*tokens, f"[PAD{number}]"], [*scores, -1.0], [*types, 4]
    kv = {"model": "llama" if architecture.startswith("gemma") else "gpt2", "tokens": tokens, "scores": scores}
    kv |= {"token_type": types, "merges": merges, "pre": PRE_TOKENIZERS.get(architecture, "default")}
    for kind, key in (("bos", "bos"), ("eos", "eos"), ("unk", "unknown"), ("pad", "padding")):
        piece = settings.get(f"{kind}_token")
        if (piece := piece["content"] if isinstance(piece, dict) else piece) in added:
            kv |= {f"{key}_token_id": ids[piece], f"add_{key}_token": settings.get(f"add_{kind}_token", False)}
            if isinstance(listed := source.json("generation_config.json").get(f"{kind}_token_id"), list):
                kv[f"{key}_token_ids"] = listed
    template = {"tokenizer.chat_template": settings["chat_template"]} if "chat_template" in settings else {}
    return {f"tokenizer.ggml.{key}": value for key, value in kv.items()} | template


def convert(folder, path, change=lambda kv, tensors: None):
    """`change` may edit the keys, which are without the architecture's prefix, and the tensors."""
    source = Source(folder)
    architecture, kv, tensors = CONVERTERS[source.config["model_type"]](source)
    kv |= vocabulary(source, architecture)
    change(kv, tensors)
    writer = gguf.GGUFWriter(path, architecture)
    for key, value in kv.items():
        name = key if key.startswith(("tokenizer.", "visum.")) else f"{architecture}.{key}"
        if value not in ([], ""):  # the library cannot write these
            writer.add_key_value(name, value, gguf.GGUFValueType.get_type(value))
    for name, array in tensors.items():
        data, kind = array if isinstance(array, tuple) else (np.ascontiguousarray(array, np.float32), None)
        writer.add_tensor(name, data, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def add_unrecorded(folder):
    """A `change` that adds the settings in which a small model departs from the published ones, which Ollama's
    converter leaves out and its engine assumes.
    """
    source = Source(folder)
    text, kind, extra = source.text, source.config["model_type"], {}
    if kind.startswith("qwen3_vl"):
        extra = {"mrope_sections": source.rope["mrope_section"]}
    elif kind == "qwen2_5_vl":
        size = source.images.get("size", {})
        extra = {
            f"vision.{name}": source.images.get(name) or size.get(name) or size[edge]
            for name, edge in words("min_pixels shortest_edge  max_pixels longest_edge")
        }
    elif kind == "gemma3":
        names = """rope.local.freq_base rope_local_base_freq  rope.global.freq_base rope_theta
            attention.sliding_window_pattern sliding_window_pattern  visum.query_scalar query_pre_attn_scalar
            attention.layer_norm_rms_epsilon rms_norm_eps"""
        extra = {key: value for key, value in keys(text, names).items() if value not in (0, 1e-6)}
    elif kind == "gemma4":
        images = source.json("processor_config.json").get("image_processor", source.images)
        extra = {"visum.vision.max_soft_tokens": images.get("max_soft_tokens", 280)}
    elif kind == "mistral3":
        images = source.json("processor_config.json").get("image_processor", source.images)
        extra = {"vision.longest_edge": images["size"]["longest_edge"]}
    return lambda kv, tensors: kv.update(extra)
