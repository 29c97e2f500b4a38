"""Choosing a GGUF pair among a hub repository's files, by their names, as llama.cpp does."""

import re

from visum.checkpoint.folder import CONFIG
from visum.checkpoint.gguf_file import part_names
from visum.errors import ModelError

_DEFAULT_QUANTS = ("Q4_K_M", "Q8_0")  # llama.cpp's order; after them it takes the first file
_NOT_A_TEXT_MODEL = re.compile(r"mmproj|imatrix|(mtp|dflash|eagle3|dspark)-", re.IGNORECASE)
_BITS = re.compile(r"(?<![a-z0-9])(?:[it]?q|b?f|fp)(\d+)", re.IGNORECASE)


def choose_pair(files: list[str], quant: str | None, need_projector: bool) -> list[str] | None:
    models = text_models(files)
    quants = [quant] if quant else _DEFAULT_QUANTS
    matches = [name for wanted in quants for name in models if _has_quant(name, wanted)]
    text = next(iter(matches if quant else matches + models), None)
    if text is None or not need_projector:
        return [text] if text else None
    folder = text.rpartition("/")[0]
    projectors = [name for name in gguf_models(files) if "mmproj" in name.lower()]
    if not projectors:
        return None
    # As in llama.cpp: the model's own folder first, then the width in bits that is nearest to the model's.
    return [
        text,
        min(projectors, key=lambda name: (name.rpartition("/")[0] != folder, abs(_bits(name) - _bits(text)))),
    ]


def quant_of(name: str, files: list[str]) -> str:
    """A QUANT that chooses this text model: the type in its name, or as much more of the name as that takes."""
    stem = name.rpartition("/")[2][: -len(".gguf")]
    starts = [found.start() for found in _BITS.finditer(stem)][-1:] or [0]
    starts += [found.end() for found in re.finditer("[-.]", stem[: starts[0]])][::-1]
    quants = (re.sub(r"-\d{5}-of-\d{5}$", "", stem[start:]) for start in starts)
    return next((quant for quant in quants if choose_pair(files, quant, False) == [name]), stem)


def no_pair(repo: str, files: list[str], quant: str | None) -> ModelError:
    models = text_models(files)
    if not models and CONFIG in files:
        return ModelError(f"{repo}: this is a checkpoint, with no GGUF model. Use -m {repo}, with no --mmproj.")
    if not models:
        return ModelError(f"{repo}: the repository has no {CONFIG} and no GGUF model. Check the name.")
    if quant and not any(_has_quant(name, quant) for name in models):
        return ModelError(f"{repo}: there is no {quant} file. Choose from {', '.join(models)}.")
    return ModelError(f"{repo}: the repository has no mmproj file. Give the projector with --mmproj.")


def gguf_models(files: list[str]) -> list[str]:
    """A split model stands once, as its first part."""
    return sorted({part_names(name)[0] for name in files if name.lower().endswith(".gguf")})


def text_models(files: list[str]) -> list[str]:
    return [name for name in gguf_models(files) if not _NOT_A_TEXT_MODEL.search(name.rpartition("/")[2])]


def _has_quant(name: str, quant: str) -> bool:
    """F16 is not BF16, and Q4_K is not Q4_K_M."""
    return re.search(rf"(?<![a-z0-9]){re.escape(quant)}[.-]", name, re.IGNORECASE) is not None


def _bits(name: str) -> int:
    found = _BITS.findall(name)
    return int(found[-1]) if found else 16


def all_parts(pair: list[str]) -> list[str]:
    return [part for name in pair for part in part_names(name)]
