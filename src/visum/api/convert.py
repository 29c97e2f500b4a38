"""Writing a checkpoint as the GGUF pair that visum and llama.cpp read."""

import os
import re
import warnings
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext, suppress
from pathlib import Path
from typing import Any

from visum.adapters.sources import Lora, open_adapters
from visum.api.adapting import adapt
from visum.api.sources import open_model, warn_of_unknown_keys
from visum.checkpoint.catalogue import long_name
from visum.checkpoint.folder import Checkpoint
from visum.checkpoint.gguf_file import is_gguf, peek_architecture
from visum.checkpoint.gguf_writer import Tensors, write_gguf
from visum.engine.generation import generation_metadata
from visum.errors import ModelError, RequestError
from visum.families.base import Family
from visum.families.registry import FAMILY_KEY, FORMAT_KEY, FORMAT_VERSION, open_family
from visum.ops.tensor import Tensor
from visum.ops.weight_types import TYPE_NAMED
from visum.quantising.mixes import MIXES, choose_types, mix_name
from visum.quantising.search import Quantiser
from visum.text.gguf_tokenizer import SUPPRESS_TOKENS, to_gguf

_VISION_PREFIXES = ("v.", "mm.")


def convert(
    model: str | os.PathLike[str],
    outtype: str,
    outfile: str | os.PathLike[str] | None = None,
    mmproj: bool = False,
    progress: Callable[[int, int], None] | None = None,
    opening: Callable[[], AbstractContextManager[None]] = nullcontext,
    *,
    lora: Lora | None = None,
    threads: int | None = None,
) -> Path:
    """Write the text file, or with `mmproj` the tower and projector. `progress` gets bytes done, and their total.

    `opening` surrounds the download, during which there is nothing to undo.
    """
    outtype = mix_name(outtype)
    path = _destination(outfile, mmproj)
    with opening():
        adapters = open_adapters(lora, progress is not None)
        checkpoint = open_model(long_name(model, checkpoint=True), progress=progress is not None)
    if not isinstance(checkpoint, Checkpoint):
        raise ModelError(f"{model} is GGUF already. Convert its checkpoint, or use llama-quantize on it.")
    if path.is_dir():
        path = _destination(path / f"{'mmproj-' if mmproj else ''}{checkpoint.name}-{outtype}.gguf", mmproj)
    family = adapt(open_family(checkpoint), adapters)
    tensors = tensors_of(family, mmproj)
    warn_of_unknown_keys(family)

    metadata: dict[str, Any] = {
        "general.type": "mmproj" if mmproj else "model",
        "general.name": checkpoint.name,
        "general.file_type": MIXES[outtype].file_type,
        "general.quantization_version": 2,
        FORMAT_KEY: FORMAT_VERSION,
        FAMILY_KEY: family.name,
    }
    if family.licence:
        name, notice = family.licence
        warnings.warn(notice, stacklevel=2)
        metadata |= {"general.license": "other", "general.license.name": name, "general.description": notice}
    entries = _vision_entries(family, tensors) if mmproj else _text_entries(family, tensors)
    metadata |= {key: value for key, value in entries.items() if not isinstance(value, Tensor)}
    tensors |= {name: value for name, value in entries.items() if isinstance(value, Tensor)}
    architecture = "clip" if mmproj else family.decoder.architecture
    write_gguf(path, architecture, metadata, stored_types(family, tensors, outtype), progress, Quantiser(threads))
    return path


def tensors_of(family: Family, mmproj: bool) -> dict[str, Tensor]:
    """Those of one file of the pair."""
    used = family.record().weights.used
    return {name: tensor for name, tensor in used.items() if name.startswith(_VISION_PREFIXES) == mmproj}


def stored_types(family: Family, tensors: Mapping[str, Tensor], mix: str) -> Tensors:
    unquantised = "|".join(part.unquantised for part in family.parts)
    shapes = {name: tensor.shape for name, tensor in tensors.items()}
    types = choose_types(MIXES[mix], shapes, unquantised, family.decoder.heads // family.decoder.kv_heads)
    return {name: (tensor, TYPE_NAMED[types[name]]) for name, tensor in tensors.items()}


def _destination(outfile: str | os.PathLike[str] | None, mmproj: bool) -> Path:
    path = Path(outfile or ".").expanduser()
    folder = path if os.fspath(outfile or "").endswith(("/", os.sep)) else path.parent
    if not folder.is_dir():
        raise RequestError(f"{outfile} cannot be written: there is no folder {folder}. Make it, or choose another.")
    if path.is_file() and path.stat().st_size:
        if not is_gguf(path):
            raise RequestError(f"{path} exists and is not a GGUF file. Choose another --outfile.")
        with suppress(ModelError):  # a damaged file is no loss
            if (peek_architecture(path) == "clip") != mmproj:
                held, new = ("text model", "projector") if mmproj else ("projector", "text model")
                raise RequestError(f"{path} holds a {held}, and the {new} is a file of its own. Change --outfile.")
    return path


def _vision_entries(family: Family, tensors: Mapping[str, Tensor]) -> dict[str, Any]:
    entries = {
        "clip.projector_type": family.projector_type,
        "clip.has_vision_encoder": True,
        "clip.vision.projection_dim": family.decoder.width,
        "clip.vision.feed_forward_length": _feed_forward_length(tensors, "v.blk"),
    }
    for part in (family.tower, family.projector, family.preprocessing):
        entries |= part.gguf_entries("clip.vision.")
    try:
        entries |= family.video_sampling.gguf_entries("") if family.takes_video else {}
    except ModelError as error:
        warnings.warn(f"for video, the converted file will use {family.name}'s usual settings. {error}", stacklevel=3)
    return entries | family.mmproj_metadata()


def _feed_forward_length(tensors: Mapping[str, Tensor], prefix: str) -> int:
    """llama.cpp wants it stated; visum takes it from the tensors."""
    pattern = re.compile(rf"{re.escape(prefix)}\.\d+\.ffn_down\.weight")
    return next((tensors[name].shape[-1] for name in filter(pattern.fullmatch, tensors)), 0)


def _text_entries(family: Family, tensors: Mapping[str, Tensor]) -> dict[str, Any]:
    kept = {"eos_token_id": sorted(family.end_tokens)} | generation_metadata(family.generation)
    prefix = f"{family.decoder.architecture}."
    return (
        {
            f"{prefix}vocab_size": tensors["token_embd.weight"].shape[0],
            f"{prefix}feed_forward_length": _feed_forward_length(tensors, "blk"),
        }
        | family.decoder.gguf_entries(prefix)
        | to_gguf(family.tokenizer, tensors["token_embd.weight"].shape[0], family.end_tokens)
        | {"tokenizer.chat_template": family.template.source}
        | ({SUPPRESS_TOKENS: kept["suppress_tokens"]} if kept.get("suppress_tokens") else {})
        | {f"visum.generation.{key}": value for key, value in kept.items()}
    )
