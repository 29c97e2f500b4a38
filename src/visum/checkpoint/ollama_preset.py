"""What an Ollama Modelfile sets besides the weights, in visum's terms."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from visum.checkpoint.settings import Settings

# Ollama's defaults, for a Modelfile that samples and sets only some of these.
_SAMPLING = {"temperature": 0.8, "top_k": 40, "top_p": 0.9, "min_p": 0.0}
_RENAMED = {"repeat_penalty": "repetition_penalty", "stop": "stop_strings"}
_OWN_OPTIONS = ("presence_penalty", "frequency_penalty", "repeat_last_n", "seed")  # transformers has no such keys
_PENALTY_WINDOW = 64
_OFF = {"seed": -1, "typical_p": 1, "tfs_z": 1, "mirostat": 0}
# These say how Ollama runs a model, and not what it answers.
_INERT = ("num_keep", "num_batch", "num_gpu", "main_gpu", "use_mmap", "num_thread", "draft_num_predict")


@dataclass(frozen=True)
class Preset:
    """Defaults that come with a model. Whatever the user gives replaces them."""

    system: str | None = None
    generation: Mapping[str, Any] = field(default_factory=dict)  # under generation_config.json's keys
    context: int | None = None
    has_template: bool = False  # in Go's template language, which is not run
    unapplied: tuple[str, ...] = ()  # in the Modelfile's words


def read_preset(system: Path | None, params: Path | None, layers: Collection[str]) -> Preset:
    settings = Settings.from_json(params) if params else Settings({}, "")
    given = {key: value for key, value in settings.values.items() if value not in (None, [], _OFF.get(key))}
    generation = {renamed: given[key] for key, renamed in _RENAMED.items() if key in given}
    if sampling := {key: given[key] for key in _SAMPLING if key in given}:
        greedy = sampling.get("temperature") == 0
        generation |= {"do_sample": False} if greedy else {"do_sample": True} | _SAMPLING | sampling
    if (most := settings.integer("num_predict", 0, minimum=-2)) > 0:  # -1 and -2 set no limit
        generation["max_new_tokens"] = most
    own = {"repeat_last_n": _PENALTY_WINDOW} if any(key.endswith("_penalty") for key in given) else {}
    if own := own | {key: given[key] for key in _OWN_OPTIONS if key in given}:
        generation["visum_options"] = own
    known = (*_SAMPLING, *_RENAMED, *_OWN_OPTIONS, *_INERT, "num_predict", "num_ctx")
    unapplied = [f"PARAMETER {key}" for key in given if key not in known] + ["MESSAGE"] * ("messages" in layers)
    return Preset(
        system=(system.read_text(encoding="utf-8-sig", errors="replace") or None) if system else None,
        generation=generation,
        context=settings.integer("num_ctx", 0, minimum=0) or None,
        has_template="template" in layers or "prompt" in layers,
        unapplied=tuple(unapplied),
    )
