"""Vision-language models on your own machine: the PyTorch reference's answer, at native speed."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from visum.errors import BackendError, ContextError, Error, ImageError, ModelError, RequestError

if TYPE_CHECKING:
    from visum.api.async_stream import AsyncStream
    from visum.api.conversation import Conversation
    from visum.api.grounding import Finding, Findings
    from visum.api.loading import load
    from visum.api.model import Model
    from visum.api.stream import Stream
    from visum.documents.blocks import Block
    from visum.documents.pages import Document, Page
    from visum.engine.messages import Message
    from visum.engine.options import Options
    from visum.engine.results import Answer, Choice, Piece, Token, ToolCall
    from visum.media.pages import read_pages
    from visum.media.video import Video

__version__ = "0.1.0"
__all__ = [
    "Answer",
    "AsyncStream",
    "BackendError",
    "Block",
    "Choice",
    "ContextError",
    "Conversation",
    "Document",
    "Error",
    "Finding",
    "Findings",
    "ImageError",
    "Message",
    "Model",
    "ModelError",
    "Options",
    "Page",
    "Piece",
    "RequestError",
    "Stream",
    "Token",
    "ToolCall",
    "Video",
    "load",
    "read_pages",
]

# Imported on first use, so that `visum --help` and a bad command line need no NumPy.
_HOMES = {
    "Answer": "engine.results",
    "AsyncStream": "api.async_stream",
    "Block": "documents.blocks",
    "Choice": "engine.results",
    "Conversation": "api.conversation",
    "Document": "documents.pages",
    "Finding": "api.grounding",
    "Findings": "api.grounding",
    "Message": "engine.messages",
    "Model": "api.model",
    "Options": "engine.options",
    "Page": "documents.pages",
    "Piece": "engine.results",
    "Stream": "api.stream",
    "Token": "engine.results",
    "ToolCall": "engine.results",
    "Video": "media.video",
    "load": "api.loading",
    "read_pages": "media.pages",
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name not in _HOMES:
            raise AttributeError(f"module 'visum' has no attribute {name!r}")
        return getattr(import_module(f"visum.{_HOMES[name]}"), name)

    def __dir__() -> list[str]:
        return __all__
