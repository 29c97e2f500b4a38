"""Compiling a client's schema, grammar or tools in a child process first.

Some within the size limits take llguidance minutes, or overflow its stack, and a thread can survive neither.
"""

import faulthandler
import json
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import lru_cache
from typing import TYPE_CHECKING, Any

from llguidance import LLMatcher

from visum.engine.constraints import compile_grammar
from visum.engine.tools.grammar import call_grammar
from visum.engine.tools.options import callable_functions, must_call
from visum.errors import RequestError
from visum.text.call_formats import PLAIN

if TYPE_CHECKING:
    from visum.engine.options import Options

_STACK_BYTES = 4 << 20  # less than the server's threads have


def try_constraint(options: "Options", seconds: float) -> None:
    if constraint := {name: value for name, value in options.items() if name in ("schema", "grammar")}:
        _try(json.dumps(constraint), "the schema or grammar", seconds)


def try_tools(options: "Options", calls_tools: bool, seconds: float) -> None:
    """Only where a call can be written: by a model that `calls_tools`, or by one that must."""
    if (functions := callable_functions(options)) and (calls_tools or must_call(options)):
        _try(json.dumps({"functions": functions}), "the tools' schema", seconds)


@lru_cache(maxsize=64)  # of those that passed
def _try(constraint: str, what: str, seconds: float) -> None:
    command = [sys.executable, "-P", "-m", __name__, str(seconds)]
    try:
        child = subprocess.run(command, input=constraint.encode(), capture_output=True, timeout=seconds, check=False)
    except subprocess.TimeoutExpired:
        raise RequestError(f"{what} takes over {seconds:g} s to compile. Simplify it.") from None
    if child.returncode:
        raise RequestError(f"{what} is too intricate to compile. Simplify it.")
    if child.stdout:
        raise RequestError(json.loads(child.stdout))


def _compile(constraint: Any) -> None:
    if "functions" in constraint:  # the formats differ little in their cost, and what fails in time is only loosened
        LLMatcher.validate_grammar(call_grammar(PLAIN, {}, constraint["functions"], parallel=False))
    else:
        compile_grammar(constraint)


if __name__ == "__main__":
    # The server may exit first. This watchdog is a native thread, and needs no GIL.
    faulthandler.dump_traceback_later(float(sys.argv[1]) + 1, exit=True)
    threading.stack_size(_STACK_BYTES)
    try:
        ThreadPoolExecutor().submit(_compile, json.load(sys.stdin)).result()
    except RequestError as error:
        json.dump(str(error), sys.stdout)
