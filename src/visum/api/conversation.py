"""Several turns with one model."""

import math
import os
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Unpack

from visum.api.handle import Progress
from visum.api.stream import Stream
from visum.engine.caches import Caches
from visum.engine.messages import (
    Images,
    Media,
    Message,
    Prompt,
    Videos,
    as_media,
    as_messages,
    check_content,
    fill_places,
)
from visum.engine.options import Options
from visum.engine.results import Answer, ToolCall
from visum.errors import RequestError
from visum.media.images import read_image
from visum.media.video import Video, open_video
from visum.preprocessing.plan import LowDetail

if TYPE_CHECKING:
    from visum.api.async_stream import AsyncStream


class Conversation:
    """Made by `Model.chat`. It keeps its own state and encoded pictures, so a turn computes only what is new.

    A turn joins `messages` once its answer has been read to the end. One that fails or is stopped leaves no trace.
    """

    def __init__(
        self,
        start: Callable[..., Stream],
        system: str | None,
        as_message: Callable[[str, str, Sequence[ToolCall]], Message],
        defer: Callable[[Callable[[], Stream], Progress | None], "AsyncStream"],
    ) -> None:
        self._start, self._system, self._as_message, self._defer = start, system, as_message, defer
        self.clear()

    def ask(
        self,
        prompt: Prompt,
        images: Images = (),
        *,
        videos: Videos = (),
        progress: Progress | None = None,
        **options: Unpack[Options],
    ) -> Answer:
        return self.stream(prompt, images, videos=videos, progress=progress, **options).result()

    def stream(
        self,
        prompt: Prompt,
        images: Images = (),
        *,
        videos: Videos = (),
        progress: Progress | None = None,
        **options: Unpack[Options],
    ) -> Stream:
        turns = _new_turns(prompt, as_media(images, videos))
        messages = self.messages  # not the list that a later `clear` begins

        def remember(text: str, reasoning: str, tool_calls: Sequence[ToolCall]) -> None:
            messages.extend([*turns, self._as_message(text, reasoning, tool_calls)])

        return self._start([*messages, *turns], (), self._system, False, progress, options, self._caches, remember)

    async def ask_async(
        self,
        prompt: Prompt,
        images: Images = (),
        *,
        videos: Videos = (),
        progress: Progress | None = None,
        **options: Unpack[Options],
    ) -> Answer:
        return await self.stream_async(prompt, images, videos=videos, progress=progress, **options).result()

    def stream_async(
        self,
        prompt: Prompt,
        images: Images = (),
        *,
        videos: Videos = (),
        progress: Progress | None = None,
        **options: Unpack[Options],
    ) -> "AsyncStream":
        return self._defer(lambda: self.stream(prompt, images, videos=videos, **options), progress)

    def clear(self) -> None:
        """Forget every turn. The system message stays."""
        self.messages: list[Message] = []
        self._caches = Caches(math.inf, most_prefixes=1)  # even a stopped turn's state holds all the earlier turns


def _new_turns(prompt: Prompt, images: Sequence[Media]) -> list[Message]:
    """A question, or whole turns such as the results of calls. Pictures that were given apart open the last."""
    turns, images = fill_places(as_messages(prompt), images)
    if turns[-1].role not in ("user", "tool"):
        raise RequestError("a conversation's new turns must end with a user's or a tool's. For others, use model.ask.")
    contents = [[p if isinstance(p, str) else _kept(p) for p in check_content(turn.content)] for turn in turns]
    contents[-1][:0] = map(_kept, images)
    return [replace(turn, content=content) for turn, content in zip(turns, contents, strict=True)]


def _kept(image: Media) -> Media:
    """The pixels as they are now: the file or array may change before the next turn. A video is held open."""
    if isinstance(image, Video):
        return open_video(image)[0]
    if isinstance(image, LowDetail):
        return image
    pixels = read_image(image)
    return pixels if isinstance(image, str | bytes | os.PathLike) else pixels.copy()
