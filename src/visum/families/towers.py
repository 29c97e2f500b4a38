"""A vision tower's settings, from a checkpoint, from GGUF and to GGUF."""

import math
from collections.abc import Mapping
from typing import Any, get_args

from visum.checkpoint.gguf_file import GgufFile
from visum.checkpoint.settings import Settings
from visum.errors import ModelError
from visum.layers.tower import ProjectorConfig, TowerConfig
from visum.ops.program import Activation
from visum.ops.tensor import Tensor

_ACTIVATIONS: dict[str, Activation] = {
    "gelu": "gelu",
    "gelu_pytorch_tanh": "gelu_tanh",
    "gelu_new": "gelu_tanh",
    "quick_gelu": "quick_gelu",
    "silu": "silu",
}


def checkpoint_activation(settings: Settings, key: str, default: str) -> Activation:
    settings.require(key, *_ACTIVATIONS)
    return _ACTIVATIONS[settings.string(key, default)]


def gguf_activation(metadata: Settings, part: str, default: Activation) -> Activation:
    """`part` is "vision" or "projector". Only visum's own files say which GELU they mean."""
    key = f"visum.{part}.activation"
    metadata.require(key, *get_args(Activation))
    return next(name for name in _ACTIVATIONS.values() if name == metadata.string(key, default))


def checkpoint_tower(vision: Settings, defaults: Mapping[str, Any]) -> dict[str, Any]:
    """The TowerConfig fields that every vision_config has, taking the output of the last block."""
    defaults = {"layer_norm_eps": 1e-6, "hidden_act": "gelu_pytorch_tanh", **defaults}
    vision.require("num_channels", 3)
    return {
        "width": vision.integer("hidden_size", defaults["hidden_size"]),
        "heads": vision.integer("num_attention_heads", defaults["num_attention_heads"]),
        "patch": vision.integer("patch_size", defaults["patch_size"]),
        "features": (vision.integer("num_hidden_layers", defaults["num_hidden_layers"]),),
        "eps": vision.number("layer_norm_eps", defaults["layer_norm_eps"]),
        "activation": checkpoint_activation(vision, "hidden_act", defaults["hidden_act"]),
    }


def gguf_tower(file: GgufFile, corrections: list[str]) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """The TowerConfig fields that every mmproj file has, taking the output of the last block, and its tensors."""
    metadata, tensors = file.metadata, dict(file.tensors)
    width = metadata.integer("clip.vision.embedding_length")
    table = tensors.get("v.position_embd.weight")
    if table is None or len(table.shape) < 2:
        raise ModelError(f"{file.path}: the file has no position table (v.position_embd). Download it again.")
    side = math.isqrt(table.shape[0] - ("v.class_embd" in tensors))
    if (up := tensors.get("v.blk.0.ffn_up.weight")) and up.shape[-1] != width:
        corrections.append("the tower's ffn_up and ffn_down are swapped in the file; they are told apart by shape")
        swap = {"ffn_up": "ffn_down", "ffn_down": "ffn_up"}
        tensors = {".".join(swap.get(word, word) for word in name.split(".")): t for name, t in tensors.items()}
    fields = {
        "width": width,
        "heads": metadata.integer("clip.vision.attention.head_count"),
        "patch": metadata.integer("clip.vision.patch_size"),
        "table": table.shape[:2] if len(table.shape) == 3 else (side, side),
        "features": (metadata.integer("clip.vision.block_count"),),
        "eps": metadata.number("clip.vision.attention.layer_norm_epsilon"),
        "mean": metadata.numbers("clip.vision.image_mean"),
        "std": metadata.numbers("clip.vision.image_std"),
    }
    return fields, tensors


def tower_to_gguf(tower: TowerConfig, projector: ProjectorConfig, tensors: Mapping[str, Tensor]) -> dict[str, Any]:
    vision = {
        "image_size": tower.table[0] * tower.patch,
        "patch_size": tower.patch,
        "embedding_length": tower.width,
        "feed_forward_length": tensors["v.blk.0.ffn_up.weight"].shape[0],
        "block_count": tower.blocks,
        "projection_dim": tensors[f"{projector.layers[-1]}.weight"].shape[0],
        "attention.head_count": tower.heads,
        "attention.layer_norm_epsilon": tower.eps,
        "image_mean": [float(value) for value in tower.mean],
        "image_std": [float(value) for value in tower.std],
        "projector.scale_factor": tower.merge,
    }
    return {f"clip.vision.{key}": value for key, value in vision.items()} | {
        "clip.has_vision_encoder": True,
        "clip.use_gelu": tower.activation in ("gelu", "gelu_tanh"),
        "visum.vision.activation": tower.activation,
        "visum.projector.activation": projector.activation,
    }
