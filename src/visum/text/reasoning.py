"""Separates a model's reasoning from its answer in streamed text."""

from enum import Enum, auto

from visum.text.stops import unfinished_start


class Stage(Enum):
    UNDECIDED = auto()  # the text may yet begin with the opening marker
    OPENED = auto()  # and nothing but white space has followed
    REASONING = auto()
    CLOSED = auto()  # and nothing but line breaks has followed
    ANSWER = auto()


class ReasoningSplitter:
    """Reasoning comes once, before the answer, so a marker that the answer quotes stays in it.

    The markers are left out, with the white space around the reasoning and the line breaks before the answer.
    """

    def __init__(self, opening: str, closing: str, stage: Stage) -> None:
        self._opening, self._closing = opening.rstrip(), closing
        self.stage = stage
        self._held = ""

    @property
    def is_open(self) -> bool:
        return self.stage in (Stage.OPENED, Stage.REASONING)

    def push(self, text: str) -> tuple[str, str]:
        """The reasoning and the answer that are now safe to show."""
        text, self._held, reasoning = self._held + text, "", ""
        if self.stage is Stage.UNDECIDED:
            if text.lstrip().startswith(self._opening):
                text, self.stage = text.lstrip().removeprefix(self._opening), Stage.OPENED
            elif self._opening.startswith(text.lstrip()):
                text, self._held = "", text
            else:
                self.stage = Stage.ANSWER
        if self.stage is Stage.OPENED and (text := text.lstrip()):
            self.stage = Stage.REASONING
        if self.stage is Stage.REASONING:
            thought, closed, text = text.partition(self._closing)
            if closed:
                reasoning, self.stage = thought.rstrip(), Stage.CLOSED
            else:
                reasoning = thought[: unfinished_start(thought, self._closing)].rstrip()
                self._held = thought[len(reasoning) :]
        if self.stage is Stage.CLOSED and (text := text.lstrip("\n")):
            self.stage = Stage.ANSWER
        return reasoning, text

    def finish(self, text: str) -> tuple[str, str]:
        """As `push`, for the last text: nothing is held back."""
        reasoning, answer = self.push(text)
        held, self._held = self._held, ""
        return (reasoning + held.rstrip(), answer) if self.is_open else (reasoning, answer + held)
