"""A bar for the work before the first token."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from rich.progress import Progress

_LABELS = {"wait": "Starting", "encode": "Encoding pictures", "prefill": "Reading the prompt"}
_QUIET_SECONDS = 0.3  # shorter work shows no bar, and does not wait for Rich's import
_LONG_SECONDS = 20


class StageBar:
    """A `Progress` callback. Nothing is left on the screen after `close`, except the advice on a long wait."""

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock = clock
        self._bar: Progress | None = None
        self._stage = ""
        self._started = self._stage_started = self._latest = clock()
        self._has_pictures = self._advised = False

    def __call__(self, stage: str, share: float) -> None:
        now = self._clock()
        if stage != self._stage:
            self._stage, self._stage_started = stage, self._latest
        self._latest = now
        self._has_pictures |= stage == "encode"
        if now - self._started < _QUIET_SECONDS:
            return
        bar = self._bar = self._bar or _start_bar()
        spent = now - self._stage_started
        left = spent * (1 - share) / share if share else None
        estimate = "" if left is None else f"about {_duration(left)} left"
        bar.update(bar.task_ids[0], description=_LABELS.get(stage, stage), completed=share, estimate=estimate)
        if left and left > _LONG_SECONDS and spent > 1 and self._has_pictures and not self._advised:
            self._advised = True
            bar.console.out(
                f"visum: about {_duration(left)} to go. A lower --image-max-tokens trades detail for speed."
            )

    def close(self) -> None:
        if self._bar:
            self._bar.stop()


@contextmanager
def stage_progress() -> Iterator[StageBar | None]:
    """A `Progress` callback if standard error is a terminal. Print nothing to standard output inside the block."""
    if not sys.stderr.isatty():
        yield None
        return
    bar = StageBar()
    try:
        yield bar
    finally:
        bar.close()


def _start_bar() -> "Progress":
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TaskProgressColumn

    columns = "{task.description}", BarColumn(), TaskProgressColumn(), "{task.fields[estimate]}"
    console = Console(stderr=True, highlight=False)
    bar = Progress(*columns, console=console, transient=True, refresh_per_second=5, redirect_stdout=False)
    bar.add_task("", total=1, estimate="")
    bar.start()
    return bar


def _duration(seconds: float) -> str:
    return f"{max(seconds, 1):.0f} s" if seconds < 100 else f"{seconds / 60:.0f} min"
