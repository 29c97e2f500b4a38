"""How far a job is: a bar on a terminal, a line now and then in a log, and a summary."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import TYPE_CHECKING, Self

from visum.batch.job import Line

if TYPE_CHECKING:
    from rich.progress import Progress

_ERRORS_SHOWN = 10
_SECONDS_BETWEEN_LOG_LINES = 60


def _named_error(line: Line) -> str:
    if "start" in line:
        return f"{line['file']}, from {line['start']} to {line['end']} s: {line['error']}"
    if line["file"] in line["error"]:
        return str(line["error"])
    page = f", page {line['page']}" if (line["page"] or 1) > 1 else ""
    return f"{line['file']}{page}: {line['error']}"


class Tally:
    def __init__(
        self,
        total: int,
        note: Callable[[str], None],
        clock: Callable[[], float] = time.monotonic,
        *,
        unit: str = "",
        errors_shown: int = _ERRORS_SHOWN,
    ) -> None:
        self._total, self._note, self._clock = total, note, clock
        self._errors_shown = errors_shown
        self._all = f"{total:,} {unit}".strip()
        self._started = self._logged = clock()
        self._bar: Progress | None = None
        self.finished = self.failed = self.cut_short = self.malformed = 0

    def __enter__(self) -> Self:
        if sys.stderr.isatty():
            from rich.console import Console
            from rich.progress import BarColumn, Progress

            console = Console(stderr=True)
            self._bar = Progress(
                BarColumn(),
                "{task.description}",
                console=console,
                transient=True,
                refresh_per_second=2,
                redirect_stdout=False,
            )
            self._bar.add_task(f"0 of {self._all}", total=self._total)
            self._show(self._bar)
        return self

    def __exit__(self, *_: object) -> None:
        if self._bar:
            self._bar.stop()

    @contextmanager
    def hidden(self) -> Iterator[None]:
        """For printing to standard output, which may be the same terminal."""
        if self._bar:
            self._bar.stop()
        yield
        if self._bar:
            self._show(self._bar)

    @staticmethod
    def _show(bar: "Progress") -> None:
        bar.start()
        bar.console.show_cursor()  # Ctrl-C leaves at once, with no chance to restore it

    def count(self, line: Line) -> None:
        self.finished += 1
        self.cut_short += line.get("finish_reason") in ("length", "loop")
        self.malformed += bool(line.get("skipped"))
        self.failed += bool("error" in line or line.get("problem"))
        if "error" in line and self.failed <= self._errors_shown:
            self._note(_named_error(line))
        if self._bar:
            self._bar.update(self._bar.task_ids[0], completed=self.finished, description=self._status())
        elif self._clock() - self._logged >= _SECONDS_BETWEEN_LOG_LINES:
            self._logged = self._clock()
            self._note(self._status())

    def summary(self, done_before: int, passed_over: int) -> str:
        parts = [f"{self.finished - self.failed:,} answered", f"{self.failed:,} failed"]
        others = {
            "done before": done_before,
            "cut short (see finish_reason)": self.cut_short,
            "partly malformed (see skipped)": self.malformed,
            "skipped as not pictures": passed_over,
        }
        parts += [f"{count:,} {what}" for what, count in others.items() if count]
        retry = " The same command retries the failures." if self.failed else ""
        return f"{', '.join(parts)}, in {timedelta(seconds=round(self._clock() - self._started))}.{retry}"

    def _status(self) -> str:
        seconds_each = max(self._clock() - self._started, 1e-3) / self.finished
        left = timedelta(seconds=round(seconds_each * (self._total - self.finished)))
        counts = f"{self.finished:,} of {self._all}, {self.failed:,} failed"
        return f"{counts}, {60 / seconds_each:,.1f} a minute, {left} left"
