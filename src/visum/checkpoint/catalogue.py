"""A short list of models to begin with, and the short names that stand for them."""

import os
import re
from dataclasses import dataclass
from typing import TypeVar

Name = TypeVar("Name", bound=str | os.PathLike[str])

_SHORT_NAME = re.compile(r"([^:@]+)(:[^:@]+)?(@.+)?")


@dataclass(frozen=True)
class Entry:
    name: str
    checkpoint: str  # the makers' repository
    good_for: str
    download_gb: float
    memory_gb: float  # an estimate, for one picture on the cpu back end
    gguf: str | None = None  # REPO:QUANT of a smaller pair, which the name then stands for
    licence: str = "Apache-2.0"
    suggested_for: tuple[str, ...] = ()  # "answer" or "locate", when no model has been named
    real_weights: bool = False  # whether visum has run them
    estimated: bool = False  # the download, from the number of parameters

    @property
    def model(self) -> str:
        return f"hf:{self.gguf}" if self.gguf else self.checkpoint


def _qwen3_vl(size: str, good_for: str, download_gb: float, memory_gb: float, suggested: bool = True) -> Entry:
    repo = f"Qwen/Qwen3-VL-{size}-Instruct"
    pair, jobs = f"{repo}-GGUF:Q4_K_M", ("answer", "locate") if suggested else ()
    return Entry(f"qwen3-vl-{size.lower()}", repo, good_for, download_gb, memory_gb, pair, suggested_for=jobs)


CATALOGUE = (
    Entry(
        "smolvlm-256m",
        "HuggingFaceTB/SmolVLM-256M-Instruct",
        "A first try; simple questions",
        0.5,
        0.6,
        suggested_for=("answer",),
        real_weights=True,
    ),
    Entry(
        "smolvlm-500m",
        "HuggingFaceTB/SmolVLM-500M-Instruct",
        "Captions and simple questions",
        1.0,
        1.1,
        suggested_for=("answer",),
        real_weights=True,
    ),
    Entry("smolvlm2-256m", "HuggingFaceTB/SmolVLM2-256M-Video-Instruct", "Short videos", 1.0, 0.7, real_weights=True),
    Entry("granite-docling", "ibm-granite/granite-docling-258M", "Documents to Markdown", 0.5, 1.0, real_weights=True),
    Entry(
        "lfm2.5-vl-450m",
        "LiquidAI/LFM2.5-VL-450M",
        "Quick answers on a small CPU",
        0.9,
        1.1,
        licence="LFM Open 1.0",
        estimated=True,
    ),
    Entry("lightonocr-2", "lightonai/LightOnOCR-2-1B", "Scans, tables and formulas", 2.0, 2.7, estimated=True),
    _qwen3_vl("2B", "Questions, text, boxes, video", 1.6, 2.0),
    _qwen3_vl("4B", "Harder questions; boxes, video", 3.0, 3.6),
    _qwen3_vl("8B", "The largest Qwen here; slow on a CPU", 5.8, 6.5, suggested=False),
    Entry(
        "gemma-4-e2b",
        "google/gemma-4-E2B-it",
        "Chat, reasoning, boxes",
        3.4,
        3.8,
        "ggml-org/gemma-4-E2B-it-GGUF:Q4_0",
    ),
    Entry("locateanything-3b", "nvidia/LocateAnything-3B", "Boxes and points", 7.7, 8.3, licence="Non-commercial"),
)
_BY_NAME = {entry.name: entry for entry in CATALOGUE}


def long_name(model: Name, *, checkpoint: bool = False) -> Name | str:
    """What `NAME[:QUANT][@REVISION]` stands for, in any letter case. Any other name, or a path that exists, stays.

    With `checkpoint`, a name that stands for a GGUF pair gives the checkpoint that the pair was made from.
    """
    match = _SHORT_NAME.fullmatch(model) if isinstance(model, str) else None
    if not match or not (entry := _BY_NAME.get(match[1].lower())) or os.path.exists(model):  # noqa: PTH110 (never raises)
        return model
    quant, revision = match[2] or "", match[3] or ""
    if checkpoint or not entry.gguf:
        return entry.checkpoint + ("" if entry.gguf else quant) + revision
    return (entry.model.rpartition(":")[0] + quant if quant else entry.model) + revision


def source_checkpoint(model: str | os.PathLike[str]) -> str | None:
    """For a short name that stands for a GGUF pair. The pair's revision means nothing in the other repository."""
    name = long_name(model)
    if name != model and str(name).startswith("hf:"):
        return long_name(str(model), checkpoint=True).partition("@")[0]
    return None


def did_you_mean(model: str) -> str:
    """A sentence or two for the error about a name that was not found; none if it looks like a path."""
    from difflib import get_close_matches

    if re.search(r"[/\\]|\.[A-Za-z]+$", model) or not model.strip():
        return ""
    typed = _bare(model)
    spellings = {_bare(text): e.name for e in CATALOGUE for text in (e.name, e.checkpoint.partition("/")[2])}
    near = [text for text in spellings if typed == text]
    near = near or [text for text in spellings if len(typed) > 2 and typed in text]
    near = near or get_close_matches(typed, spellings, 1, cutoff=0.75)
    names = " or ".join(dict.fromkeys(spellings[text] for text in near))
    return f"{f' Did you mean {names}?' if names else ''} `visum models` lists models by name."


def _bare(name: str) -> str:
    return re.sub(r"[^a-z0-9]", "", name[:100].lower())
