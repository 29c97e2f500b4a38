"""A LoRA adapter as PEFT saves it."""

import math
import re
import warnings
from pathlib import Path
from typing import Any

from visum.adapters.changes import Adapter, low_rank
from visum.checkpoint.folder import ADAPTER_CONFIG, read_safetensors
from visum.checkpoint.settings import Settings
from visum.errors import ModelError
from visum.ops.tensor import Tensor
from visum.ops.weight_types import BF16, F16, F32

ADAPTER_WEIGHTS = "adapter_model.safetensors"

_MERGE = "Merge it into the model with PEFT's merge_and_unload, and run the result."
_REFUSED = {
    "use_dora": "DoRA",
    "use_qalora": "QA-LoRA",
    "use_bdlora": "BD-LoRA",
    "alora_invocation_tokens": "activated LoRA",
    "arrow_config": "Arrow routing",
    "kasa_config": "KaSA",
    "layer_replication": "layer replication",
    "target_parameters": "LoRA on bare parameters",
    "trainable_token_indices": "trainable tokens",
}
# With any other, such as PiSSA, the adapter belongs to changed base weights.
_PLAIN_STARTS = (True, False, "gaussian", "eva", "orthogonal")
# What concerns only training, or shows in the saved tensors' names and shapes.
_INERT = re.compile(
    r"""r | rank_pattern | bias | lora_bias | lora_dropout | fan_in_fan_out | (target|exclude)_modules(_to_tie)?
    | modules_to_(save|tie) | layers_(to_transform|pattern) | ensure_weight_tying | qalora_group_size | megatron_.*
    | (loftq|eva|corda|astra|lora_ga|velora|monteclora|runtime)_config | task_type | auto_mapping | peft_version
    | base_model_name_or_path | revision | inference_mode""",
    re.VERBOSE,
)
_FACTOR = re.compile(r"(.+)\.lora_(embedding_)?([AB])(?:\.weight)?")


def read_peft(folder: Path, strength: float) -> Adapter:
    """Its tensors get the checkpoint's names."""
    config = read_config(folder)
    if not (folder / ADAPTER_WEIGHTS).is_file():
        raise no_adapter_weights(str(folder), [path.name for path in folder.iterdir()])
    adapter = Adapter(folder, [folder / ADAPTER_CONFIG, folder / ADAPTER_WEIGHTS], strength)
    saved = {n.removeprefix("base_model.model."): t for n, t in read_safetensors(folder / ADAPTER_WEIGHTS).items()}
    factors: dict[tuple[str, bool], dict[str, Tensor]] = {}
    for name, tensor in saved.items():
        if tensor.type not in (F32, F16, BF16):
            raise ModelError(f"{folder}: {name} is {tensor.type.name}. Save the adapter in F32, F16 or BF16.")
        if match := _FACTOR.fullmatch(name):
            factors.setdefault((match[1], bool(match[2])), {})[match[3]] = tensor
        elif not name.endswith(".lora_B.bias") and ".original_module." not in name:
            adapter.replacements[re.sub(r"\.(base_layer|modules_to_save)(?=\.)", "", name)] = tensor
    for (module, embedding), pair in factors.items():
        if len(pair) < 2 or any(len(factor.shape) < 2 or not all(factor.shape) for factor in pair.values()):
            raise ModelError(f"{folder}: {module} lacks one of its two matrices. Save the adapter again.")
        scale = strength * _scale(config, module, rank=pair["A"].shape[0])
        up, down = (pair["A"].transposed(), pair["B"].transposed()) if embedding else (pair["B"], pair["A"])
        adapter.deltas[f"{module}.weight"] = low_rank(up, down, scale, f"{folder}: {module}")
        if bias := saved.get(f"{module}.lora_B.bias"):
            adapter.deltas[f"{module}.bias"] = Tensor.from_floats(bias.to_float() * scale)
    return adapter


def read_config(folder: Path) -> Settings:
    if not (folder / ADAPTER_CONFIG).is_file():
        raise ModelError(f"{folder}: there is no {ADAPTER_CONFIG}. Give a PEFT adapter's folder, or a GGUF adapter.")
    config = Settings.from_json(folder / ADAPTER_CONFIG)
    if (kind := config.raw("peft_type")) != "LORA":
        raise ModelError(f"{config.origin}: the peft_type {str(kind)[:40]} is unsupported; LORA is read. {_MERGE}")
    for key, method in _REFUSED.items():
        if config.raw(key):
            raise ModelError(f"{config.origin}: {method} ({key}) is unsupported. {_MERGE}")
    if (start := config.raw("init_lora_weights")) not in (None, *_PLAIN_STARTS):
        raise ModelError(
            f"{config.origin}: init_lora_weights ({str(start)[:40]}) changes the base weights, which is unsupported. "
            f"{_MERGE}"
        )
    for key in ("lora_alpha", "alpha_pattern", "use_rslora"):
        config.raw(key)
    if unknown := [key[:80] for key in config.unread() if config.values[key] and not _INERT.fullmatch(key)]:
        warnings.warn(
            f"{config.origin}: visum does not know, and so does not apply, the settings {', '.join(unknown[:20])}.",
            stacklevel=2,
        )
    return config


def no_adapter_weights(origin: str, files: list[str]) -> ModelError:
    if "adapter_model.bin" in files:
        return ModelError(
            f"{origin}: the adapter is only in pickle format (adapter_model.bin), which can run code when read. "
            "Use a safetensors copy; PEFT's save_pretrained writes one."
        )
    return ModelError(f"{origin}: there is no {ADAPTER_WEIGHTS}. Give a whole PEFT adapter, or a GGUF adapter's file.")


def _scale(config: Settings, module: str, rank: int) -> float:
    """The first pattern that matches the end of the module's name gives its alpha."""
    alpha: Any = config.values.get("lora_alpha", 8)
    try:
        patterns = dict(config.values.get("alpha_pattern") or {})
        alpha = next((value for key, value in patterns.items() if re.match(rf"(.*\.)?({key})$", module)), alpha)
        scale = float(alpha / (math.sqrt(rank) if config.flag("use_rslora", False) else rank))
    except (re.error, TypeError, ValueError, OverflowError):
        scale = math.nan
    if not math.isfinite(scale):
        raise ModelError(f"{config.origin}: lora_alpha and alpha_pattern give {module} no number. Correct them.")
    return scale
