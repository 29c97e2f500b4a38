"""A checkpoint folder as transformers saves it: JSON settings and safetensors weights."""

import json
from functools import cached_property
from pathlib import Path, PureWindowsPath
from typing import Any

from safetensors import SafetensorError, safe_open

from visum.checkpoint.fp8 import E8M0, USE_ANOTHER, apply_scales, quantisation_of
from visum.checkpoint.mapped_file import MappedFile, truncated
from visum.checkpoint.settings import Settings
from visum.checkpoint.widening import F8_E4M3
from visum.errors import ModelError
from visum.ops.tensor import Tensor
from visum.ops.weight_types import BF16, F16, F32

CONFIG = "config.json"
ADAPTER_CONFIG = "adapter_config.json"
WEIGHTS = "model.safetensors"
WEIGHTS_INDEX = "model.safetensors.index.json"

_FLOAT_TYPES = {weight_type.name: weight_type for weight_type in (F32, F16, BF16, F8_E4M3, E8M0)}
_INTEGER_TYPES = ("BOOL", "I8", "I16", "I32", "I64", "U8", "U16", "U32", "U64")
_PICKLE_SUFFIXES = (".bin", ".pt", ".pth", ".ckpt")
_ADAPTER_FILES = (ADAPTER_CONFIG, "adapter_model.safetensors", "adapter_model.bin", "adapters.safetensors")


class Checkpoint:
    def __init__(self, folder: Path, name: str) -> None:
        self.folder = folder
        self.name = name
        self.uncached: frozenset[str] = frozenset()  # files that its hub repository has and the folder lacks
        self._settings: dict[str, Settings] = {}
        refuse_adapter(str(folder), [name for name in _ADAPTER_FILES if (folder / name).exists()])
        if not (folder / CONFIG).is_file():
            raise ModelError(f"{folder}: there is no {CONFIG}. Download the whole checkpoint into this folder.")
        self.config = self.settings(CONFIG)

    def settings(self, filename: str) -> Settings:
        """One of the folder's JSON files; empty if it is absent."""
        if filename in self.uncached:
            raise ModelError(f"{self.folder}: {filename} is not in the cache. Run again when the hub can be reached.")
        if filename not in self._settings:
            path = self.folder / filename
            self._settings[filename] = Settings.from_json(path) if path.is_file() else Settings({}, str(path))
        return self._settings[filename]

    def weight_files(self) -> list[str]:
        """The files that should hold the weights, present or not. As in transformers, a single file beats an index."""
        quantisation_of(self.config)  # the hub asks for these names first, so a refusal precedes the download
        if (self.folder / WEIGHTS).is_file() or not (self.folder / WEIGHTS_INDEX).is_file():
            return [WEIGHTS]
        weight_map = self.settings(WEIGHTS_INDEX).section("weight_map")
        shards = sorted({weight_map.string(name) for name in weight_map.values})
        if not shards:
            raise ModelError(f"{weight_map.origin}: weight_map lists no tensors. Download the file again.")
        for shard in shards:
            path = PureWindowsPath(shard)  # knows both separators, and drives
            if path.anchor or ".." in path.parts:
                raise ModelError(
                    f"{weight_map.origin}: the entry {shard!r} points outside the folder. "
                    "Put the shards beside the index and list them by name."
                )
        return shards

    def weight_paths(self) -> list[Path]:
        return [self.folder / name for name in self.weight_files()]

    @cached_property
    def tensors(self) -> dict[str, Tensor]:
        tensors: dict[str, Tensor] = {}
        for name in self.weight_files():
            tensors |= self._read(name)
        return apply_scales(tensors, quantisation_of(self.config), str(self.folder))

    def _read(self, name: str) -> dict[str, Tensor]:
        if not (self.folder / name).is_file():
            raise self._missing(name)
        return read_safetensors(self.folder / name)

    def _missing(self, name: str) -> ModelError:
        if name != WEIGHTS:
            return ModelError(f"{self.folder / name}: this shard is missing, though the index lists it. Download it.")
        return no_weights(str(self.folder), [path.name for path in self.folder.iterdir()])


def refuse_adapter(origin: str, files: list[str]) -> None:
    """transformers applies a PEFT adapter that lies beside the weights, so the base model's answer would be wrong."""
    if found := [name for name in _ADAPTER_FILES if name in files]:
        raise ModelError(
            f"{origin}: it holds an adapter ({', '.join(found)}). Give it with --lora (in Python, lora=), "
            "and as the model give the base that it was trained on, in a folder or repository without these files."
        )


def no_weights(origin: str, files: list[str]) -> ModelError:
    """The error for a checkpoint whose `files` include neither the weights nor their index."""
    pickles = sorted(name for name in files if name.endswith(_PICKLE_SUFFIXES))
    if pickles and not any(name.endswith(".safetensors") for name in files):
        return ModelError(
            f"{origin}: the weights are only in pickle format ({pickles[0]}), which can run code when read. "
            "Use a safetensors copy; transformers' save_pretrained writes one."
        )
    return ModelError(f"{origin}: there is no {WEIGHTS} and no {WEIGHTS_INDEX}. Download the whole checkpoint.")


def read_safetensors(path: Path) -> dict[str, Tensor]:
    """The library checks the file. The views are made here, because its arrays are copies and lack BF16."""
    file = MappedFile(path)
    start = 8 + int.from_bytes(file.data[:8], "little")
    if file.data[8:9] == b"{" and start > len(file.data):
        raise truncated(path, len(file.data), start)
    try:
        safe_open(path, "numpy")
    except SafetensorError as error:
        raise ModelError(f"{path}: the file is truncated or damaged ({error}). Download it again.") from error
    return safetensors_views(file, json.loads(file.data[8:start]), start)


def safetensors_views(file: MappedFile, header: dict[str, Any], start: int) -> dict[str, Tensor]:
    tensors = {}
    for name, entry in header.items():
        if name == "__metadata__":
            continue
        dtype = E8M0.name if entry["dtype"] == "U8" and name.endswith("_scale_inv") else entry["dtype"]
        if dtype in _INTEGER_TYPES and not name.endswith("weight"):
            continue  # buffers such as position_ids
        if dtype not in _FLOAT_TYPES:
            raise ModelError(f"{file.path}: {name} has the unsupported type {dtype}. {USE_ANOTHER}")
        tensors[name] = file.tensor(_FLOAT_TYPES[dtype], tuple(entry["shape"]), start + entry["data_offsets"][0])
    return tensors
