"""Several turns with one model."""

import math
import os
from collections.abc import Callable
from typing import TYPE_CHECKING, Unpack

from visum.api.handle import Progress
from visum.api.stream import Stream
from visum.engine.caches import Caches
from visum.engine.messages import Content, Images, Message, as_list, check_content
from visum.engine.options import Options
from visum.engine.results import Answer
from visum.media.images import ImageSource, read_image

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
        as_message: Callable[[str, str], Message],
        defer: Callable[[Callable[[], Stream], Progress | None], "AsyncStream"],
    ) -> None:
        self._start, self._system, self._as_message, self._defer = start, system, as_message, defer
        self.clear()

    def ask(
        self,
        prompt: Content,
        images: Images = (),
        *,
        progress: Progress | None = None,
        **options: Unpack[Options],
    ) -> Answer:
        return self.stream(prompt, images, progress=progress, **options).result()

    def stream(
        self,
        prompt: Content,
        images: Images = (),
        *,
        progress: Progress | None = None,
        **options: Unpack[Options],
    ) -> Stream:
        parts = [part if isinstance(part, str) else _kept(part) for part in check_content(prompt)]
        turn = Message("user", [*map(_kept, as_list(images)), *parts])
        messages = self.messages  # not the list that a later `clear` begins

        def remember(text: str, reasoning: str) -> None:
            messages.extend([turn, self._as_message(text, reasoning)])

        return self._start([*messages, turn], (), self._system, False, progress, options, self._caches, remember)

    async def ask_async(
        self,
        prompt: Content,
        images: Images = (),
        *,
        progress: Progress | None = None,
        **options: Unpack[Options],
    ) -> Answer:
        return await self.stream_async(prompt, images, progress=progress, **options).result()

    def stream_async(
        self,
        prompt: Content,
        images: Images = (),
        *,
        progress: Progress | None = None,
        **options: Unpack[Options],
    ) -> "AsyncStream":
        return self._defer(lambda: self.stream(prompt, images, **options), progress)

    def clear(self) -> None:
        """Forget every turn. The system message stays."""
        self.messages: list[Message] = []
        self._caches = Caches(math.inf, most_prefixes=1)  # even a stopped turn's state holds all the earlier turns


def _kept(image: ImageSource) -> ImageSource:
    """The pixels as they are now: the file or array may change before the next turn."""
    pixels = read_image(image)
    return pixels if isinstance(image, str | bytes | os.PathLike) else pixels.copy()
