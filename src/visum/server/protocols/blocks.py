"""An answer as a row of blocks, as Responses and Anthropic's Messages give it."""

from abc import abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, Literal

from pydantic_core import to_json

from visum.engine.results import Answer, Piece, ToolCall
from visum.server.answering import Reply, server_event
from visum.server.protocols.openai_tools import arguments_text

Events = Iterator[dict[str, Any]]


@dataclass
class Block:
    kind: Literal["reasoning", "text", "call"]
    index: int
    call: ToolCall | None = None
    texts: list[str] = field(default_factory=list)

    @property
    def text(self) -> str:
        return "".join(self.texts)


class BlocksReply(Reply):
    """Each block is opened, extended and closed before the next. A whole reply is what those events add up to."""

    def __init__(self) -> None:
        self.blocks: list[Block] = []

    @abstractmethod
    def opened(self, block: Block) -> Events: ...

    @abstractmethod
    def extended(self, block: Block, text: str) -> Events: ...

    @abstractmethod
    def closed(self, block: Block, answer: Answer | None) -> Events:
        """`answer` is given if this is its last block."""

    @abstractmethod
    def ended(self, answer: Answer) -> Events: ...

    @abstractmethod
    def body(self, answer: Answer) -> dict[str, Any]: ...

    def whole(self, choice: int, event: Piece | Answer) -> bytes:
        for _ in self.follow(event):
            pass
        return to_json(self.body(event)) if isinstance(event, Answer) else b""

    def chunk(self, choice: int, event: Piece | Answer) -> bytes:
        return b"".join(map(self.event, self.follow(event)))

    def event(self, data: dict[str, Any]) -> bytes:
        return server_event(data, named=True)

    def follow(self, event: Piece | Answer) -> Events:
        if isinstance(event, Answer):
            if not self.blocks:  # clients read the first block without looking
                yield from self._begin(Block("text", 0))
            yield from self.closed(self.blocks[-1], event)
            yield from self.ended(event)
            return
        yield from self._write("reasoning", event.reasoning)
        yield from self._write("text", event.text)
        for call in event.tool_calls:
            yield from self._begin(Block("call", len(self.blocks), call))
            yield from self._write("call", arguments_text(call))

    def _write(self, kind: Literal["reasoning", "text", "call"], text: str) -> Events:
        if text:
            if not self.blocks or self.blocks[-1].kind != kind:
                yield from self._begin(Block(kind, len(self.blocks)))
            self.blocks[-1].texts.append(text)
            yield from self.extended(self.blocks[-1], text)

    def _begin(self, block: Block) -> Events:
        if self.blocks:
            yield from self.closed(self.blocks[-1], None)
        self.blocks.append(block)
        yield from self.opened(block)
