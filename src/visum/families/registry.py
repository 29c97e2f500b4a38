"""Finding the family of a checkpoint or a GGUF pair."""

from collections.abc import Iterator

from visum.checkpoint.folder import Checkpoint
from visum.checkpoint.pairing import GgufPair
from visum.errors import ModelError
from visum.families.base import Family
from visum.families.granite_vision import GraniteVision
from visum.families.lfm2_vl import Lfm2Vl
from visum.families.llava import Llava
from visum.families.locate_anything import LocateAnything
from visum.families.nanollava import NanoLlava
from visum.families.smolvlm import SmolVlm

BUILT_IN: tuple[type[Family], ...] = (SmolVlm, Lfm2Vl, GraniteVision, NanoLlava, Llava, LocateAnything)
ENTRY_POINTS = "visum.families"
FORMAT_KEY, FORMAT_VERSION = "visum.format_version", 1  # of the `visum.` keys in converted files


def _families() -> Iterator[type[Family]]:
    """Scanning the installed packages is slow, so it waits until no built-in family has matched."""
    yield from BUILT_IN
    from importlib.metadata import entry_points

    for entry in entry_points(group=ENTRY_POINTS):
        try:
            family = entry.load()
        except (ImportError, AttributeError) as error:
            raise ModelError(f"the family {entry.value} cannot be loaded ({error}). Reinstall or remove it.") from error
        if not (isinstance(family, type) and issubclass(family, Family)):
            raise ModelError(f"the entry point {entry.value} is not a subclass of Family. Correct or remove it.")
        yield family


def open_family(source: Checkpoint | GgufPair) -> Family:
    if isinstance(source, GgufPair):
        for file in (source.text, source.mmproj):
            if FORMAT_KEY in file.metadata and file.metadata.integer(FORMAT_KEY) > FORMAT_VERSION:
                raise ModelError(f"{file.path}: a newer visum wrote this file. Upgrade visum, or convert it again.")
    tried = []
    for family in _families():
        if family.recognises(source):
            return family.from_checkpoint(source) if isinstance(source, Checkpoint) else family.from_gguf(source)
        tried.append(family.name)
    if isinstance(source, Checkpoint):
        unknown = f"{source.config.origin}: the model type {source.config.values.get('model_type')!r}"
    else:
        kind = source.mmproj.metadata.values.get("clip.projector_type")
        unknown = f"{source.mmproj.path}: the projector type {kind!r}"
    raise ModelError(f"{unknown} is unsupported. Use a model of one of these families: {', '.join(tried)}.")
