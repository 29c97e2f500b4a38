"""Tiny checkpoints whose decoder is FP8, laid out as Qwen's and Mistral's are."""

import json
import shutil

import numpy as np
import tiny
from safetensors.numpy import load_file

VARIANTS = {
    "fp8-blocks": ("qwen3-vl", {"activation_scheme": "dynamic", "fmt": "e4m3", "weight_block_size": [16, 32]}),
    "fp8-whole": ("smolvlm", {"activation_scheme": "static", "weight_block_size": None}),
}


def e4m3(values):
    """The bits of normal numbers up to 448, cut short."""
    bits = np.abs(values).clip(2**-6, 448).astype(np.float32).view(np.uint32)
    return ((bits >> 20) - (120 << 3) | (values < 0) << 7).astype(np.uint8)


def save_raw(path, tensors):
    """safetensors' NumPy side has no FP8, so here bytes stand for it."""
    header, data = {}, b""
    for name, values in tensors.items():
        kind = {"uint8": "F8_E4M3", "float32": "F32"}[values.dtype.name]
        header[name] = {"dtype": kind, "shape": values.shape, "data_offsets": [len(data), len(data) + values.nbytes]}
        data += values.tobytes()
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    path.write_bytes(len(text).to_bytes(8, "little") + text + data)


def write(variant, folder, change=lambda tensors: None):
    name, settings = VARIANTS[variant]
    shutil.copytree(tiny.checkpoint(name), folder)
    tensors = load_file(folder / "model.safetensors")
    for key in [key for key in tensors if key.endswith("_proj.weight") and "vis" not in key]:
        values = tensors[key]
        height, width = settings["weight_block_size"] or values.shape
        blocks = values.reshape(-1, height, values.shape[1] // width, width)
        scales = np.abs(blocks).max(axis=(1, 3), keepdims=True) / np.float32(448)
        tensors[key] = e4m3(blocks / scales).reshape(values.shape)
        tensors[f"{key}_scale_inv"] = scales[:, 0, :, 0] if settings["weight_block_size"] else scales.reshape(())
        if settings["activation_scheme"] == "static":
            tensors[key.replace("weight", "activation_scale")] = np.array(0.37, np.float32)
    change(tensors)
    save_raw(folder / "model.safetensors", tensors)
    config = json.loads((folder / "config.json").read_text()) | {
        "quantization_config": {"quant_method": "fp8"} | settings
    }
    (folder / "config.json").write_text(json.dumps(config))
    return folder
