"""From a request's fields to the engine's options."""

import math
import re
from collections.abc import Mapping
from itertools import starmap
from typing import Any, cast

from visum.engine.constraints import constraint_source
from visum.engine.options import Options, check_options, with_effort
from visum.server.errors import Refusal, blaming
from visum.server.requests import Generation

_RANDOM_SEEDS = (-1, 2**32 - 1)  # llama-server's
_CONSTRAINTS = ("schema", "grammar")
_PLAIN_OPTIONS = [name for name in Options.__annotations__ if name in Generation.model_fields]


def read_options(request: Generation, defaults: Options, further: Mapping[str, Options] = {}) -> Options:
    """The request's options over the server's. The server's `-n` is a limit as well as a default.

    `further` has those of one protocol, by the field that an error blames.
    """
    given: dict[str, Any] = {name: getattr(request, name) for name in _PLAIN_OPTIONS}
    limits = request.max_tokens, request.max_completion_tokens, request.n_predict, defaults.get("max_tokens")
    given["max_tokens"] = _smallest(*limits)
    given["reasoning_budget"] = _smallest(
        request.reasoning_budget,
        request.reasoning_budget_tokens,
        request.thinking_budget_tokens,
        request.thinking_token_budget,
        request.thinking_budget,
        request.thinking.budget_tokens if request.thinking else None,
        request.reasoning.max_tokens if request.reasoning else None,
    )
    given["top_k"] = request.top_k and max(request.top_k, 0)
    given["stop"] = request.stop and [stop for stop in request.stop if stop]
    given["logit_bias"] = None if request.logit_bias is None else dict(starmap(_bias, request.logit_bias.items()))
    options: dict[str, Any] = dict(defaults)
    for name, value in given.items():
        with blaming(name):
            options |= check_options({name: value})
    if (penalty := request.repetition_penalty) is not None:
        if request.repeat_penalty not in (None, penalty):
            raise Refusal(400, "repetition_penalty and repeat_penalty disagree. Give one.", "repetition_penalty")
        with blaming("repetition_penalty"):
            options |= check_options({"repeat_penalty": penalty})
    options |= _thinking(request, defaults)
    if request.seed in _RANDOM_SEEDS:
        del options["seed"]
    if fields := _constraint_fields(further):
        if len(fields) > 1:
            raise Refusal(400, f"{fields[0]} and {fields[1]} cannot both constrain one answer. Give one.", fields[0])
        with blaming(fields[0]):
            constraint_source(check_options(further[fields[0]]))
        options |= dict.fromkeys(_CONSTRAINTS)
    for field, more in further.items():
        if own := {name: value for name, value in more.items() if value is not None}:
            with blaming(field):
                options = dict(check_options(options | own))
    with blaming(None):
        return check_options(options)


def constraint_field(further: Mapping[str, Options]) -> str | None:
    return next(iter(_constraint_fields(further)), None)


def for_choice(options: Options, index: int) -> Options:
    seed = options.get("seed")
    return options if seed is None else cast(Options, {**options, "seed": seed + index})


def _smallest(*limits: int | None) -> int | None:
    return min((limit for limit in limits if limit is not None and limit >= 0), default=None)


def _think(request: Generation) -> bool | None:
    """Under any of its names."""
    switches = {"think": request.think, "enable_thinking": request.enable_thinking}
    if request.thinking:
        switches["thinking"] = request.thinking.enabled
    if reasoning := request.reasoning:  # there, a budget alone turns it on
        switches["reasoning"] = True if reasoning.enabled is None and reasoning.max_tokens else reasoning.enabled
    names = {on: name for name, on in switches.items() if on is not None}
    if len(names) > 1:
        raise Refusal(400, f"{names[True]} turns thinking on, and {names[False]} off. Give one.", names[False])
    return next(iter(names), None)


def _thinking(request: Generation, defaults: Options) -> Options:
    """A request's template arguments join the server's. Turning thinking off also drops the server's effort."""
    with blaming("chat_template_kwargs"):
        own = check_options({"think": _think(request), "template_arguments": request.chat_template_kwargs})
    with blaming("reasoning.effort"):
        own = with_effort(own, request.reasoning.effort if request.reasoning else None)
    with blaming("reasoning_effort"):
        own = with_effort(own, request.reasoning_effort)
    standing = dict(defaults.get("template_arguments") or {})
    if own.get("think") is False:
        standing.pop("reasoning_effort", None)
    own["template_arguments"] = {**standing, **(own.get("template_arguments") or {})}
    return own


def _constraint_fields(further: Mapping[str, Options]) -> list[str]:
    return [field for field, more in further.items() if any(more.get(name) is not None for name in _CONSTRAINTS)]


def _bias(token: str, bias: Any) -> tuple[int, float]:
    """llama-server's `false` bans a token."""
    if not re.fullmatch("[0-9]{1,9}", token) or not (bias is False or type(bias) in (int, float)):
        raise Refusal(400, f"logit_bias must map token ids to numbers, not {token!r} to {bias!r}.", "logit_bias")
    return int(token), -math.inf if bias is False else bias
