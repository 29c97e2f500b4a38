"""Ollama's own GGUF files, seen as the pair that llama.cpp's converter would have written. No weight is copied."""

from importlib import import_module

from visum.checkpoint.gguf_file import GgufFile
from visum.checkpoint.ollama_layouts.draft import Draft
from visum.errors import ModelError

# By the file's architecture: the module, and the function in it that edits a draft.
LAYOUTS = {
    "qwen25vl": "qwen.qwen25_vl",
    "qwen3vl": "qwen.qwen3_vl",
    "qwen3vlmoe": "qwen.qwen3_vl",
    "qwen35": "qwen.qwen35",
    "qwen35moe": "qwen.qwen35",
    "gemma3": "gemma.gemma3",
    "gemma4": "gemma.gemma4",
    "glmocr": "glm_ocr.glm_ocr",
    "mistral3": "mistral3.mistral3",
}


def split_file(file: GgufFile) -> tuple[GgufFile, GgufFile]:
    """The text model and the projector of a file that holds both."""
    if file.architecture not in LAYOUTS:
        raise ModelError(
            f"{file.path}: this file holds both a text model and a tower, as Ollama's do, and its architecture "
            f"{file.architecture[:80]!r} is unsupported. Use one of {', '.join(LAYOUTS)}."
        )
    return _translate(file, None)


def tidy_pair(text: GgufFile, projector: GgufFile) -> tuple[GgufFile, GgufFile]:
    """Ollama now writes Qwen3-VL and Qwen3.5 as two files, with some keys of its own. llama.cpp's pass unchanged."""
    ours = LAYOUTS.get(text.architecture, "").startswith("qwen.qwen3")
    fits = projector.metadata.values.get("clip.projector_type") == "qwen3vl_merger"
    return _translate(text, projector) if ours and fits else (text, projector)


def _translate(file: GgufFile, projector: GgufFile | None) -> tuple[GgufFile, GgufFile]:
    module, _, name = LAYOUTS[file.architecture].partition(".")
    try:
        draft = Draft(file, projector)
        getattr(import_module(f"{__name__}.{module}"), name)(draft)
        return draft.finish()
    except (LookupError, TypeError, ValueError, ArithmeticError) as error:
        raise ModelError(
            f"{file.path}: its settings or tensors are not as Ollama writes them ({type(error).__name__}: "
            f"{str(error)[:200]}). Pull the model again."
        ) from error
