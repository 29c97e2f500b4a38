"""Finding the family of a checkpoint or a GGUF pair."""

from collections.abc import Iterator
from importlib import import_module

from visum.checkpoint.folder import Checkpoint
from visum.checkpoint.pairing import GgufPair
from visum.errors import ModelError
from visum.families.base import Family

# Each with its model types and projector type, so that a run imports only the family that it needs. Where several
# share one, the first that recognises the files takes them.
BUILT_IN = {
    "smolvlm.SmolVlm": "idefics3 smolvlm",
    "lfm2_vl.Lfm2Vl": "lfm2_vl lfm2-vl lfm2",
    "granite_vision.GraniteVision": "llava_next mlp",
    "nanollava.NanoLlava": "llava-qwen2 mlp",
    "llava.Llava": "llava llava_next mlp",
    "locate_anything.LocateAnything": "locateanything",
    "qwen2_vl.Qwen2Vl": "qwen2_vl qwen2vl_merger",
    "qwen2_vl.Qwen25Vl": "qwen2_5_vl qwen2.5vl_merger",
    "qwen35.Qwen35": "qwen3_5 qwen3_5_moe qwen3vl_merger",
    "qwen3_vl.Qwen3Vl": "qwen3_vl qwen3_vl_moe qwen3vl_merger",
    "gemma3.Gemma3": "gemma3",
    "gemma4.Gemma4": "gemma4 gemma4v",
    "gemma4.Gemma4Unified": "gemma4_unified gemma4uv",
    "kimi_vl.KimiVl": "kimi_vl kimivl",
    "lighton_ocr.LightOnOcr": "lighton_ocr mistral3 lightonocr",
    "mistral3.Mistral3": "mistral3 pixtral",
    "paddleocr_vl.PaddleOcrVl": "paddleocr_vl paddleocr",
    "glm_ocr.GlmOcr": "glm_ocr glm4v",
}
ENTRY_POINTS = "visum.families"
FORMAT_KEY, FORMAT_VERSION = "visum.format_version", 1  # of the `visum.` keys in converted files
FAMILY_KEY = "visum.family"


def families(kind: object = None) -> Iterator[type[Family]]:
    """Those listed for a model type or projector type come first. Scanning the installed packages is slow, and last."""
    for entry in sorted(BUILT_IN, key=lambda entry: kind not in BUILT_IN[entry].split()):
        module, _, name = entry.partition(".")
        yield getattr(import_module(f"visum.families.{module}"), name)

    from importlib.metadata import entry_points

    for point in entry_points(group=ENTRY_POINTS):
        try:
            family = point.load()
        except (ImportError, AttributeError) as error:
            raise ModelError(f"the family {point.value} cannot be loaded ({error}). Reinstall or remove it.") from error
        if not (isinstance(family, type) and issubclass(family, Family)):
            raise ModelError(f"the entry point {point.value} is not a subclass of Family. Correct or remove it.")
        yield family


def open_family(source: Checkpoint | GgufPair) -> Family:
    if isinstance(source, Checkpoint):
        kind, recorded = source.config.values.get("model_type"), None
        unknown = f"{source.config.origin}: the model type {kind!r}"
    else:
        kind, recorded = source.projector_type, _recorded_family(source)
        unknown = f"{source.mmproj.path}: the " + (f"family {recorded!r}" if recorded else f"projector type {kind!r}")
    tried = []
    for family in families(kind):
        if family.name == recorded if recorded else family.recognises(source):
            return family.load(source)
        tried.append(family.name)
    raise ModelError(f"{unknown} is unsupported. Use a model of one of these families: {', '.join(tried)}.")


def check_vocabulary(family: Family) -> None:
    """A projector fits any text model of its width and architecture, so the vocabulary must tell the family."""
    source, tokenizer = family.source, family.tokenizer
    family.token(tokenizer.eos_token or family.end_token)
    if not isinstance(source, GgufPair):
        return
    if family.signature_token:
        if tokenizer.id_of(family.signature_token) is None:
            raise _mismatch(source, f"a {family.name} projector, and the text model lacks {family.signature_token}")
    elif FAMILY_KEY not in source.text.metadata and family.projector_type == "mlp":  # the type that names no family
        for token, name in _SIGNATURES.items():
            if tokenizer.id_of(token) is not None:
                raise _mismatch(source, f"a {family.name} projector, and the text model has {name}'s {token}")


# Of the families whose text models have an architecture that LLaVA's have too.
_SIGNATURES = {"<fake_token_around_image>": "SmolVLM", "<IMG_CONTEXT>": "LocateAnything"}


def _recorded_family(pair: GgufPair) -> str | None:
    """What `visum convert` wrote."""
    for file in (pair.text, pair.mmproj):
        if FORMAT_KEY in file.metadata and file.metadata.integer(FORMAT_KEY) > FORMAT_VERSION:
            raise ModelError(f"{file.path}: a newer visum wrote this file. Upgrade visum, or convert it again.")
    text, projector = (
        f.metadata.string(FAMILY_KEY) if FAMILY_KEY in f.metadata else None for f in (pair.text, pair.mmproj)
    )
    if text and projector and text != projector:
        raise _mismatch(pair, f"a {projector} projector, and the text model is {text}'s")
    for family in families(pair.projector_type) if text and not projector else ():
        if family.name == text and family.projector_type != pair.projector_type:
            raise _mismatch(pair, f"a projector of type {pair.projector_type}, and the text model is {text}'s")
        if family.name == text:
            break
    return text or projector


def _mismatch(pair: GgufPair, cause: str) -> ModelError:
    return ModelError(
        f"{pair.text.path} and {pair.mmproj.path} do not belong together: the second is {cause}. "
        "Use the mmproj file that was published with this model."
    )
