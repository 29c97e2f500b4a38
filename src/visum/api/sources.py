"""Opening a model's files, with no download of weights that could not be run."""

import os
import warnings
from collections.abc import Callable

from visum.architectures.recording import Recording
from visum.checkpoint import sources
from visum.checkpoint.folder import Checkpoint
from visum.checkpoint.ollama import OllamaPair
from visum.checkpoint.ollama_preset import Preset
from visum.checkpoint.pairing import GgufPair
from visum.families.base import Family
from visum.families.registry import open_family


def open_model(
    model: str | os.PathLike[str],
    mmproj: str | os.PathLike[str] | None = None,
    *,
    progress: bool = False,
    refresh: bool = False,
    check_fit: Callable[[Family, Recording], None] | None = None,
) -> Checkpoint | GgufPair:
    """`check_fit` is for a caller that will run the model. It may refuse one that has yet to be downloaded."""

    def check(preview: Checkpoint | GgufPair) -> None:
        family = open_family(preview)
        recording = family.record()  # all that loading checks of the settings and the tensors' names, types and shapes
        if check_fit:
            check_fit(family, recording)

    return sources.open_model(model, mmproj, progress=progress, refresh=refresh, check=check)


def preset_of(source: Checkpoint | GgufPair, name: object, own_template: bool) -> Preset:
    """The defaults of an Ollama model, with a warning of what is not applied. Other models have none."""
    if not isinstance(source, OllamaPair):
        return Preset()
    if source.preset.has_template and not own_template:
        warnings.warn(
            f"{name}: its TEMPLATE is in Go's template language, which visum does not run. The GGUF file's chat "
            "template, or else the family's, takes its place. --chat-template gives another.",
            stacklevel=4,
        )
    if unapplied := ", ".join(source.preset.unapplied):
        warnings.warn(f"{name}: visum does not apply its {unapplied}, so answers may not be Ollama's.", stacklevel=4)
    return source.preset


def warn_of_unknown_keys(family: Family) -> None:
    if family.unknown_keys:
        names = ", ".join(name[:80] for name in family.unknown_keys[:20])
        warnings.warn(
            f"{family.origin}: visum does not know, and so does not apply, the settings {names}.", stacklevel=4
        )
