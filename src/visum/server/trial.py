"""Compiling a client's schema or grammar in a child process first.

Some within the size limits take llguidance minutes, or overflow its stack, and a thread can survive neither.
"""

import faulthandler
import json
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import lru_cache
from typing import TYPE_CHECKING

from visum.engine.constraints import compile_grammar
from visum.errors import RequestError

if TYPE_CHECKING:
    from visum.engine.options import Options

_STACK_BYTES = 4 << 20  # less than the server's threads have


def try_constraint(options: "Options", seconds: float) -> None:
    if constraint := {name: value for name, value in options.items() if name in ("schema", "grammar")}:
        _try(json.dumps(constraint), seconds)


@lru_cache(maxsize=64)  # of those that passed
def _try(constraint: str, seconds: float) -> None:
    command = [sys.executable, "-P", "-m", __name__, str(seconds)]
    try:
        child = subprocess.run(command, input=constraint.encode(), capture_output=True, timeout=seconds, check=False)
    except subprocess.TimeoutExpired:
        raise RequestError(f"the schema or grammar takes over {seconds:g} s to compile. Simplify it.") from None
    if child.returncode:
        raise RequestError("the schema or grammar is too intricate to compile. Simplify it.")
    if child.stdout:
        raise RequestError(json.loads(child.stdout))


if __name__ == "__main__":
    # The server may exit first. This watchdog is a native thread, and needs no GIL.
    faulthandler.dump_traceback_later(float(sys.argv[1]) + 1, exit=True)
    threading.stack_size(_STACK_BYTES)
    try:
        ThreadPoolExecutor().submit(compile_grammar, json.load(sys.stdin)).result()
    except RequestError as error:
        json.dump(str(error), sys.stdout)
