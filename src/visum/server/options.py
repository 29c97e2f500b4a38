"""From a request's fields to the engine's options."""

import math
import re
from itertools import starmap
from typing import Any, cast

from visum.engine.constraints import constraint_source
from visum.engine.options import Options, check_options, with_effort
from visum.server.errors import Refusal, blaming
from visum.server.requests import ChatRequest, Generation

_RANDOM_SEEDS = (-1, 2**32 - 1)  # llama-server's
_PLAIN_OPTIONS = [name for name in Options.__annotations__ if name in Generation.model_fields]


def read_options(request: Generation, defaults: Options) -> Options:
    """The request's options over the server's. The server's `-n` is a limit as well as a default."""
    given: dict[str, Any] = {name: getattr(request, name) for name in _PLAIN_OPTIONS}
    limits = request.max_tokens, request.max_completion_tokens, request.n_predict, defaults.get("max_tokens")
    given["max_tokens"] = min((limit for limit in limits if limit is not None and limit >= 0), default=None)
    given["top_k"] = request.top_k and max(request.top_k, 0)
    given["stop"] = request.stop and [stop for stop in request.stop if stop]
    given["logit_bias"] = None if request.logit_bias is None else dict(starmap(_bias, request.logit_bias.items()))
    if isinstance(request, ChatRequest):
        given["top_logprobs"], given["include_stop"] = request.top_logprobs, request.include_stop_str_in_output
        given["special"] = None if request.skip_special_tokens is None else not request.skip_special_tokens
        given["draft"] = request.prediction and "".join(part.text for part in request.prediction.content)
    options: dict[str, Any] = dict(defaults)
    for name, value in given.items():
        with blaming(name):
            options |= check_options({name: value})
    options |= _thinking(request, defaults)
    if request.seed in _RANDOM_SEEDS:
        del options["seed"]
    if isinstance(request, ChatRequest) and (constraints := _constraints(request)):
        (field, constraint), *others = constraints.items()
        if others:
            raise Refusal(400, f"{field} and {others[0][0]} cannot both constrain one answer. Give one.", field)
        with blaming(field):
            constraint_source(constraint)
        options |= {"schema": None, "grammar": None, **constraint}
    with blaming(None):
        return check_options(options)


def constraint_field(request: ChatRequest) -> str | None:
    return next(iter(_constraints(request)), None)


def for_choice(options: Options, index: int) -> Options:
    seed = options.get("seed")
    return options if seed is None else cast(Options, {**options, "seed": seed + index})


def _thinking(request: Generation, defaults: Options) -> Options:
    """A request's template arguments join the server's. Turning thinking off also drops the server's effort."""
    with blaming("chat_template_kwargs"):
        own = check_options({"think": request.think, "template_arguments": request.chat_template_kwargs})
    with blaming("reasoning_effort"):
        own = with_effort(own, request.reasoning_effort)
    standing = dict(defaults.get("template_arguments") or {})
    if own.get("think") is False:
        standing.pop("reasoning_effort", None)
    own["template_arguments"] = {**standing, **(own.get("template_arguments") or {})}
    return own


def _constraints(request: ChatRequest) -> dict[str, Options]:
    found: dict[str, Options] = {}
    if (form := request.response_format) and form.type != "text":
        schema = form.json_schema.schema_ if form.json_schema else form.schema_
        found["response_format"] = {"schema": schema or {"type": "object"}}
    if request.json_schema is not None:
        found["json_schema"] = {"schema": request.json_schema}
    if request.grammar:
        found["grammar"] = {"grammar": request.grammar}
    return found


def _bias(token: str, bias: Any) -> tuple[int, float]:
    """llama-server's `false` bans a token."""
    if not re.fullmatch("[0-9]{1,9}", token) or not (bias is False or type(bias) in (int, float)):
        raise Refusal(400, f"logit_bias must map token ids to numbers, not {token!r} to {bias!r}.", "logit_bias")
    return int(token), -math.inf if bias is False else bias
