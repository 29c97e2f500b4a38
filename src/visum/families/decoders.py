"""A text model's settings, from a checkpoint, from GGUF and to GGUF."""

import re
from collections.abc import Mapping
from typing import Any

import numpy as np

from visum.checkpoint.gguf_file import GgufFile
from visum.checkpoint.settings import Settings
from visum.errors import ModelError
from visum.layers.transformer import DecoderConfig
from visum.ops.tensor import Tensor

# What transformers assumes where config.json is silent: eps, rope base, context, key heads (None: as many as heads).
_DEFAULTS = {
    "llama": (1e-6, 1e4, 2048, None),
    "mistral": (1e-6, 1e4, 131072, 8),
    "granite": (1e-6, 1e4, 2048, None),
    "qwen2": (1e-6, 1e4, 32768, 32),
    "lfm2": (1e-5, 1e6, 128000, 8),
}
_GRANITE_KEYS = {  # field: the checkpoint's key, and GGUF's
    "embedding_scale": ("embedding_multiplier", "embedding_scale"),
    "attention_scale": ("attention_multiplier", "attention.scale"),
    "residual_scale": ("residual_multiplier", "residual_scale"),
    "logit_divisor": ("logits_scaling", "logit_scale"),
}
_LFM2_FINAL_NORM = "token_embd_norm.weight"
_WINDOW_KEY = "attention.sliding_window"


def checkpoint_decoder(
    config: Settings, text: Settings, tensors: Mapping[str, Tensor], kind: str | None = None
) -> DecoderConfig:
    """`text` is the section of `config` that describes the text model; `kind` overrides its `model_type`."""
    if kind is None:
        text.require("model_type", *_DEFAULTS)
        kind = text.string("model_type", "llama")
    eps, theta, context, kv_heads = _DEFAULTS[kind]
    rope = text.section("rope_parameters" if "rope_parameters" in text else "rope_scaling")
    for settings in (rope, text):
        settings.require("partial_rotary_factor", 1)
    for key in ("rope_type", "type"):
        rope.require(key, "default")
    for key in ("use_sliding_window", "conv_bias"):
        text.require(key, False)
    text.require("hidden_act", "silu")
    width, heads = text.integer("hidden_size", 4096), text.integer("num_attention_heads", 32)
    layers, context = text.integer("num_hidden_layers", 32), text.integer("max_position_embeddings", context)
    if layers > len(tensors):
        raise ModelError(f"{text.origin}: num_hidden_layers is {layers}, more than the weights hold. Correct it.")

    options: dict[str, Any] = {}
    if kind == "mistral" and text.values.get("sliding_window", 4096) is not None:
        options["sliding_window"] = text.integer("sliding_window", 4096)
    if kind == "granite":
        options = {field: text.number(key, 1.0) for field, (key, _) in _GRANITE_KEYS.items()}
    if kind == "lfm2":
        options = {"conv_layers": _conv_layers(text, layers), "conv_taps": text.integer("conv_L_cache", 3)}
    ties = [s.flag(key) for s in (config, text) for key in ("tie_word_embeddings", "tie_embedding") if key in s]
    return DecoderConfig(
        architecture="llama" if kind == "mistral" else kind,
        width=width,
        layers=layers,
        heads=heads,
        kv_heads=text.integer("num_key_value_heads", kv_heads or heads),
        head_size=text.integer("head_dim", width // heads),
        eps=text.number("norm_eps" if kind == "lfm2" else "rms_norm_eps", eps),
        rope_theta=rope.number("rope_theta") if "rope_theta" in rope else text.number("rope_theta", theta),
        context=min(context, options.get("sliding_window", context)),
        # As in transformers, a stored head is used even if the settings say that it is tied.
        tied="output.weight" not in tensors and (any(ties) or (kind == "lfm2" and not ties)),
        qkv_bias=kind == "qwen2",
        head_norms=kind == "lfm2",
        **options,
    )


def _conv_layers(text: Settings, layers: int) -> frozenset[int]:
    if "layer_types" not in text:
        return frozenset(range(layers)) - set(text.integers("full_attn_idxs", tuple(range(layers))))
    kinds = text.values["layer_types"]
    if not isinstance(kinds, list) or len(kinds) != layers or any(k not in ("conv", "full_attention") for k in kinds):
        raise ModelError(f"{text.origin}: layer_types must say conv or full_attention for each of {layers} layers.")
    return frozenset(layer for layer, kind in enumerate(kinds) if kind == "conv")


def gguf_decoder(file: GgufFile) -> tuple[DecoderConfig, dict[str, Tensor]]:
    kind, metadata, tensors = file.architecture, file.metadata, dict(file.tensors)
    metadata.require("general.architecture", "llama", "granite", "qwen2", "lfm2")
    metadata.require(f"{kind}.rope.scaling.type", "none")
    metadata.require(f"{kind}.rope.scale_linear", 1)
    metadata.require(f"{kind}.expert_count", 0)
    if scaled := [name for name in tensors if name.startswith("rope_f")]:
        raise ModelError(f"{file.path}: scaled rotary positions ({scaled[0]}) are unsupported. Use another model.")
    width, heads = metadata.integer(f"{kind}.embedding_length"), metadata.integer(f"{kind}.attention.head_count")
    head_size = metadata.integer(f"{kind}.attention.key_length", width // heads)
    metadata.require(f"{kind}.rope.dimension_count", head_size)
    kv_heads = metadata.integers(f"{kind}.attention.head_count_kv", (heads,))  # LFM2: per layer, 0 for a convolution
    context = metadata.integer(f"{kind}.context_length")

    options: dict[str, Any] = {}
    if kind == "llama" and metadata.values.get(f"llama.{_WINDOW_KEY}"):
        options["sliding_window"] = metadata.integer(f"llama.{_WINDOW_KEY}")
    if kind == "granite":
        options = {field: metadata.number(f"{kind}.{key}") for field, (_, key) in _GRANITE_KEYS.items()}
    if kind == "lfm2":
        options["conv_layers"] = frozenset(layer for layer, count in enumerate(kv_heads) if not count)
        options["conv_taps"] = metadata.integer("lfm2.shortconv.l_cache", 3)
        if _LFM2_FINAL_NORM in tensors:
            tensors["output_norm.weight"] = tensors.pop(_LFM2_FINAL_NORM)
    config = DecoderConfig(
        architecture=kind,
        width=width,
        layers=metadata.integer(f"{kind}.block_count"),
        heads=heads,
        kv_heads=max((1, *kv_heads)),
        head_size=head_size,
        eps=metadata.number(f"{kind}.attention.layer_norm_rms_epsilon"),
        rope_theta=metadata.number(f"{kind}.rope.freq_base", 1e4),
        context=min(context, options.get("sliding_window", context)),
        tied="output.weight" not in tensors,
        qkv_bias=kind == "qwen2",
        head_norms=kind == "lfm2",
        **options,
    )
    if f"blk.{config.layers}.attn_norm.weight" in tensors:
        raise ModelError(f"{file.path}: the file has more than the {config.layers} blocks it states. Convert it again.")
    return config, _permute_heads(config, tensors, to_gguf=False)


def decoder_to_gguf(config: DecoderConfig, tensors: Mapping[str, Tensor]) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """The metadata and tensors of a text file, without the tokenizer."""
    stored = _permute_heads(config, tensors, to_gguf=True)
    keys: dict[str, Any] = {
        "vocab_size": tensors["token_embd.weight"].shape[0],
        "block_count": config.layers,
        "context_length": config.context,
        "embedding_length": config.width,
        "feed_forward_length": tensors["blk.0.ffn_up.weight"].shape[0],
        "attention.head_count": config.heads,
        "attention.head_count_kv": config.kv_heads,
        "attention.key_length": config.head_size,
        "attention.value_length": config.head_size,
        "attention.layer_norm_rms_epsilon": config.eps,
        "rope.dimension_count": config.head_size,
        "rope.freq_base": config.rope_theta,
    }
    if config.sliding_window:
        keys[_WINDOW_KEY] = config.sliding_window
    if config.architecture == "granite":
        keys |= {key: getattr(config, field) for field, (_, key) in _GRANITE_KEYS.items()}
    if config.architecture == "lfm2":
        per_layer = [0 if layer in config.conv_layers else config.kv_heads for layer in range(config.layers)]
        keys |= {"attention.head_count_kv": per_layer, "shortconv.l_cache": config.conv_taps}
        stored[_LFM2_FINAL_NORM] = stored.pop("output_norm.weight")
    return {f"{config.architecture}.{key}": value for key, value in keys.items()}, stored


def _permute_heads(config: DecoderConfig, tensors: Mapping[str, Tensor], *, to_gguf: bool) -> dict[str, Tensor]:
    """llama and granite files interleave the two halves of each Q and K head."""
    permuted = dict(tensors)
    half = config.head_size // 2
    for name, tensor in tensors.items() if config.architecture in ("llama", "granite") else ():
        if re.fullmatch(r"blk\.\d+\.attn_[qk]\.\w+", name) and tensor.shape and tensor.shape[0] % config.head_size == 0:
            rows = np.arange(tensor.shape[0], dtype=np.int32).reshape((-1, 2, half) if to_gguf else (-1, half, 2))
            permuted[name] = tensor.take_rows(rows.swapaxes(1, 2).reshape(-1))
    return permuted
