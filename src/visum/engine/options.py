"""The options of one answer."""

import math
import numbers
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal, TypedDict, cast, get_args

from visum.checkpoint.settings import Settings
from visum.engine.parsing import as_schema
from visum.engine.template_arguments import check_arguments
from visum.engine.tools.options import check_tool_options
from visum.errors import RequestError

if TYPE_CHECKING:
    from visum.engine.drafting.drafter import Drafter
    from visum.families.base import Family

DecodeMode = Literal["slow", "fast", "hybrid", "verified"]
MOST_STOP_STRINGS, LONGEST_STOP_STRING = 64, 1024
MOST_DRAFTS = 16
SPEED_OPTIONS = ("cache_prompt", "speculate", "draft")  # they change how soon an answer comes, and not the answer


class DraftSource(ABC):
    """What the `draft` option takes besides texts. It is no part of the public interface."""

    @abstractmethod
    def drafter(self, family: "Family") -> "Drafter":
        """A new one, for one answer."""


class Options(TypedDict, total=False):
    """Keyword options of `Model.ask` and its relatives. None means the default. docs/api.md describes each."""

    max_tokens: int | None
    temperature: float | None
    top_k: int | None
    top_p: float | None
    min_p: float | None
    repeat_penalty: float | None
    repeat_last_n: int | None
    presence_penalty: float | None
    frequency_penalty: float | None
    logit_bias: Mapping[int, float] | None
    seed: int | None
    stop: str | Sequence[str] | None
    include_stop: bool | None
    ignore_eos: bool | None
    top_logprobs: int | None
    image_max_tokens: int | None
    decode: DecodeMode | None
    schema: Mapping[str, Any] | type | None
    show_schema: bool | None
    grammar: str | None
    special: bool | None
    cache_prompt: bool | None
    think: bool | None
    reasoning_budget: int | None
    template_arguments: Mapping[str, Any] | None
    speculate: bool | None
    draft: str | Sequence[str | DraftSource] | None
    tools: Sequence[Mapping[str, Any]] | None
    tool_choice: Literal["auto", "none", "required"] | Mapping[str, Any] | None
    parallel_tool_calls: bool | None


_RANGES: dict[str, tuple[type, float, float]] = {
    "max_tokens": (int, 0, math.inf),
    "temperature": (float, 0, math.inf),
    "top_k": (int, 0, math.inf),
    "top_p": (float, 0, 1),
    "min_p": (float, 0, 1),
    "repeat_penalty": (float, 0.01, 100),
    "repeat_last_n": (int, -1, math.inf),
    "presence_penalty": (float, -100, 100),
    "frequency_penalty": (float, -100, 100),
    "seed": (int, -math.inf, math.inf),
    "top_logprobs": (int, 0, 100),
    "image_max_tokens": (int, 1, math.inf),
    "reasoning_budget": (int, 0, math.inf),
}
_TYPES: dict[str, type] = {"grammar": str, "logit_bias": Mapping, "template_arguments": Mapping}
_TYPES |= dict.fromkeys(("include_stop", "ignore_eos", "special", "cache_prompt", "think", "speculate"), bool)
_TYPES |= dict.fromkeys(("parallel_tool_calls", "show_schema"), bool)
# What other libraries call an argument or option, where the spelling gives no clue.
_ELSEWHERE = {
    "image": "images",
    "video": "videos",
    "response_format": "schema",
    "response_model": "schema",
    "json_schema": "schema",
    "max_completion_tokens": "max_tokens",
    "do_sample": "temperature",
    "enable_thinking": "think",
    "chat_template_kwargs": "template_arguments",
}
# generation_config.json's keys, with the option that each sets and transformers' default.
SAMPLING_KEYS: dict[str, tuple[str, float]] = {
    "temperature": ("temperature", 1.0),
    "top_k": ("top_k", 50),
    "top_p": ("top_p", 1.0),
    "min_p": ("min_p", 0.0),
    "repetition_penalty": ("repeat_penalty", 1.0),
}
OWN_OPTIONS = "visum_options"  # defaults that transformers has no key for, such as an Ollama model's repeat_last_n


def check_number(name: str, value: Any, kind: type, least: float, most: float) -> Any:
    right_type = isinstance(value, numbers.Integral if kind is int else numbers.Real) and not isinstance(value, bool)
    if not (right_type and least <= value <= most and abs(value) < 1e30):
        bounds = f" from {least} to {most}" if most < math.inf else f" of at least {least}" if least > -math.inf else ""
        raise RequestError(f"{name} must be a {'whole ' if kind is int else ''}number{bounds}, not {value!r}.")
    return kind(value)


def check_options(options: Mapping[str, Any]) -> Options:
    """The options that are set, each valid, with `stop` and `draft` as tuples. Needs no model."""
    if unknown := options.keys() - Options.__annotations__.keys():
        raise _unknown_option(min(unknown))
    given = {name: value for name, value in options.items() if value is not None}
    for name in given.keys() & _RANGES.keys():
        given[name] = check_number(name, given[name], *_RANGES[name])
    for name in given.keys() & _TYPES.keys():
        if not isinstance(given[name], _TYPES[name]):
            raise RequestError(f"{name} must be a {_TYPES[name].__name__.lower()}, not {type(given[name]).__name__}.")
    if given.get("decode", "slow") not in get_args(DecodeMode):
        raise RequestError(f"decode must be one of {', '.join(get_args(DecodeMode))}, not {given['decode']!r}.")
    if "schema" in given and "grammar" in given:
        raise RequestError("a schema and a grammar cannot both constrain one answer. Give one of them.")
    if given.get("ignore_eos") and given.keys() & {"schema", "grammar"}:
        raise RequestError("a constrained answer must be able to end. Leave out ignore_eos.")
    if "schema" in given:
        given["schema"] = as_schema(given["schema"])
    if "logit_bias" in given:
        given["logit_bias"] = dict(map(_check_bias, given["logit_bias"].items()))
    if "stop" in given:
        given["stop"] = _check_stops(given["stop"])
    if "draft" in given:
        given["draft"] = _check_drafts(given["draft"])
    if arguments := check_arguments(given.pop("template_arguments", {})):
        given |= _with_think_apart(arguments, given.get("think"))
    return cast(Options, check_tool_options(given))


def _unknown_option(name: str) -> RequestError:
    from difflib import get_close_matches

    names = list(Options.__annotations__)
    meant = _ELSEWHERE.get(name) or next(iter(get_close_matches(name, names, 1, 0.75)), None)
    remedy = f"Did you mean {meant}?" if meant else f"The options are {', '.join(names)}."
    return RequestError(f"there is no option {name!r}. {remedy}")


def _with_think_apart(arguments: dict[str, Any], think: bool | None) -> dict[str, Any]:
    """The template's `enable_thinking` is the option `think` under another name."""
    enabled = arguments.pop("enable_thinking", None)
    if not isinstance(enabled, bool | None):
        raise RequestError(f"enable_thinking must be true or false, not {enabled!r}.")
    if {enabled, think} == {True, False}:
        raise RequestError("think and the template argument enable_thinking disagree. Give one of them.")
    return ({} if enabled is None else {"think": enabled}) | ({"template_arguments": arguments} if arguments else {})


def with_effort(options: Options, effort: str | None) -> Options:
    """OpenAI's `reasoning_effort`. "none" turns thinking off. Any other level turns it on, and goes to the template."""
    if effort in (None, "", "default"):
        return options
    think = effort != "none"
    if options.get("think", think) != think:
        raise RequestError(f"the reasoning effort is {effort!r}, and thinking is {'off' if think else 'on'}. Give one.")
    arguments = {**({"reasoning_effort": effort} if think else {}), **(options.get("template_arguments") or {})}
    return check_options({**options, "think": think, "template_arguments": arguments})


def _check_bias(entry: tuple[Any, Any]) -> tuple[int, float]:
    token, bias = entry
    banned = isinstance(bias, float) and bias == -math.inf
    return (
        check_number("a token in logit_bias", token, int, 0, math.inf),
        -math.inf if banned else check_number("a logit bias", bias, float, -10_000, 10_000),
    )


def _check_stops(stop: Any) -> tuple[str, ...]:
    stops = tuple(stop) if isinstance(stop, list | tuple) else (stop,)
    if len(stops) > MOST_STOP_STRINGS or not all(
        isinstance(s, str) and 0 < len(s) <= LONGEST_STOP_STRING for s in stops
    ):
        raise RequestError(f"stop takes up to {MOST_STOP_STRINGS} strings of 1 to {LONGEST_STOP_STRING} characters.")
    return stops


def _check_drafts(draft: Any) -> tuple[str | DraftSource, ...]:
    drafts = tuple(draft) if isinstance(draft, list | tuple) else (draft,)
    if (
        not all(isinstance(d, str | DraftSource) for d in drafts)
        or sum(isinstance(d, str) for d in drafts) > MOST_DRAFTS
    ):
        raise RequestError(f"draft takes a string, or a list of up to {MOST_DRAFTS} strings.")
    return drafts


def speculates(options: Options) -> bool:
    """By default it does, unless a `decode` mode is named that has a number of passes of its own."""
    return bool(options.get("speculate", options.get("decode") in (None, "verified")))


def with_draft(options: Options, source: DraftSource | None) -> Options:
    """Checked options, with one more thing to draft from."""
    return options | {"draft": (*(options.get("draft") or ()), source)} if source else options


def with_sampling_defaults(options: Options, generation: Settings) -> Options:
    """Greedy, unless the user sets a sampling option or the checkpoint sets `do_sample`.

    As in transformers, the checkpoint's repetition penalty and stop strings hold for a greedy answer too.
    """
    defaults: dict[str, Any] = dict(generation.section(OWN_OPTIONS).values)
    defaults["repeat_penalty"] = generation.number("repetition_penalty", None)
    defaults["stop"] = generation.values.get("stop_strings") or None
    if generation.flag("do_sample", False) and options.get("temperature") != 0:
        defaults |= {option: generation.number(key, usual) for key, (option, usual) in SAMPLING_KEYS.items()}
        defaults["top_k"] = int(defaults["top_k"])
    elif options.get("top_k") or options.get("min_p") or options.get("top_p", 1) != 1:
        defaults["temperature"] = 1.0
    return check_options(defaults) | options
