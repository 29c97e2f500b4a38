"""Writing to the standard streams, and leaving on Ctrl-C."""

import io
import os
import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager

INTERRUPTED = 130

_CONTROLS = {code: f"\\x{code:02x}" for code in (*range(0x20), *range(0x7F, 0xA0)) if chr(code) not in "\n\t"}
_CONTROLS[ord("\r")] = ""


def harmless(text: str) -> str:
    """The text with its control characters spelt out, so that a terminal shows them and does not obey them."""
    return text.translate(_CONTROLS)


def note(message: str) -> None:
    """One message on standard error."""
    print(f"visum: {harmless(message)}", file=sys.stderr, flush=True)


def prepare_stdout() -> None:
    """A character that the stream's encoding lacks is written as an escape. ASCII means that no locale is set."""
    if isinstance(sys.stdout, io.TextIOWrapper) and sys.stdout.encoding.lower() != "utf-8":
        sys.stdout.reconfigure(encoding="utf-8" if sys.stdout.encoding == "ascii" else None, errors="backslashreplace")


@contextmanager
def exit_on_interrupt() -> Iterator[None]:
    """For work with nothing to undo. A KeyboardInterrupt would wait for a download's threads to finish."""
    usual = signal.getsignal(signal.SIGINT)
    if usual is not signal.default_int_handler or threading.current_thread() is not threading.main_thread():
        yield
        return
    signal.signal(signal.SIGINT, lambda *_: os._exit(INTERRUPTED))
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, usual)
