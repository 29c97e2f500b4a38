"""Ends streamed text at a stop string."""

from collections.abc import Sequence


class StopScanner:
    """Ends as soon as the text holds a stop string, before the one that starts earliest. Empty ones are ignored."""

    def __init__(self, stops: Sequence[str], *, include: bool = False) -> None:
        """With `include`, the text ends after the stop string."""
        self._include = include
        self._stops = [stop for stop in stops if stop]
        self._held = ""
        self.stopped = False
        self.found: str | None = None  # the stop string

    def push(self, text: str) -> str:
        """The text that is now safe to show."""
        if self.stopped:
            return ""
        text = self._held + text
        found = [(start, start + len(stop)) for stop in self._stops if (start := text.find(stop)) >= 0]
        if found:
            self.stopped, self._held = True, ""
            start, end = min(found)
            self.found = text[start:end]
            return text[: end if self._include else start]
        safe = min((unfinished_start(text, stop) for stop in self._stops), default=len(text))
        self._held = text[safe:]
        return text[:safe]

    def flush(self) -> str:
        """The text held back, once no more will come."""
        text, self._held = self._held, ""
        return text


def unfinished_start(text: str, stop: str) -> int:
    """Where the longest end of the text that could grow into `stop` starts."""
    start = text.find(stop[0], max(0, len(text) - len(stop) + 1))
    while start >= 0 and not stop.startswith(text[start:]):
        start = text.find(stop[0], start + 1)
    return len(text) if start < 0 else start
