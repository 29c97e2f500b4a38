"""Jinja as transformers sets it up, with limits on the work that a template can ask for."""

import json
from contextvars import ContextVar
from datetime import datetime
from typing import Any, NoReturn

from jinja2 import Template, nodes
from jinja2.exceptions import SecurityError
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.runtime import Context
from jinja2.sandbox import ImmutableSandboxedEnvironment, safe_range

from visum.errors import RequestError

_MAX_LENGTH = 1 << 26  # characters of any string that a template builds or writes
_MAX_INTEGER_BITS = 1 << 12
_MAX_STEPS = 500_000  # calls and range items in one render

_steps: ContextVar[int] = ContextVar("steps", default=0)


def compile_template(source: str) -> Template:
    return _ENVIRONMENT.from_string(source)


def render_template(template: Template, variables: dict[str, Any]) -> str:
    _steps.set(0)
    parts, length = [], 0
    for part in template.generate(variables):
        length += len(part)
        _check_length(length)
        parts.append(part)
    return "".join(parts)


def _check_length(length: int) -> None:
    if length > _MAX_LENGTH:
        raise SecurityError(f"it builds a value longer than {_MAX_LENGTH}")


def _spend(steps: int) -> None:
    _steps.set(_steps.get() + steps)
    if _steps.get() > _MAX_STEPS:
        raise SecurityError(f"it takes more than {_MAX_STEPS} steps")


class _Sandbox(ImmutableSandboxedEnvironment):
    intercepted_binops = frozenset({"+", "*", "**"})

    def call(self, context: Context, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        _spend(1)
        return super().call(context, function, *args, **kwargs)

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        if isinstance(left, int) and isinstance(right, int):
            bits = left.bit_length() * right if operator == "**" else left.bit_length() + right.bit_length()
            if bits > _MAX_INTEGER_BITS:
                raise SecurityError(f"it computes a number of more than {_MAX_INTEGER_BITS} bits")
        for sequence, other in (left, right), (right, left):
            if isinstance(sequence, str | list | tuple):
                if operator == "*" and isinstance(other, int):
                    _spend(len(sequence) * max(other, 0))
                elif operator == "+" and isinstance(other, str | list | tuple):
                    _check_length(len(sequence) + len(other))
        return super().call_binop(context, operator, left, right)


class _Generation(Extension):
    """{% generation %} marks the assistant's text for training, and changes nothing in a prompt."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> nodes.Node:
        next(parser.stream)
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True))


def _range(*arguments: int) -> range:
    values = safe_range(*arguments)
    _spend(len(values))
    return values


def _raise_exception(message: str) -> NoReturn:
    raise RequestError(f"the model's chat template refuses this conversation: {message}")


def _to_json(value: Any, ensure_ascii: bool = False, indent: int | None = None, **options: Any) -> str:
    """Jinja's own filter escapes HTML."""
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, **options)


def _strftime_now(pattern: str) -> str:
    return datetime.now().strftime(pattern)


_ENVIRONMENT = _Sandbox(trim_blocks=True, lstrip_blocks=True, extensions=[_Generation, loopcontrols])
_ENVIRONMENT.filters["tojson"] = _to_json
_ENVIRONMENT.globals.update(range=_range, raise_exception=_raise_exception, strftime_now=_strftime_now)
del _ENVIRONMENT.globals["lipsum"]  # it writes any amount of text in one call
