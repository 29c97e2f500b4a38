"""The flags that several commands share, under llama.cpp's spellings."""

import argparse
import json
import os
import re
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import visum
from visum.cli.pictures import MEDIA_MARKER
from visum.cli.terminal import exit_on_interrupt
from visum.quantising.mixes import ALIASES, MIXES

LONGEST_FILE = 4_000_000  # characters of a prompt, template, schema or grammar
_RANDOM_SEED = 2**32 - 1  # llama.cpp's -1, as its logs print it
_OLD_MARKER = "<__image__>"  # llama-mtmd-cli's, before it took audio too
_ESCAPES = {b"n": b"\n", b"r": b"\r", b"t": b"\t", b"'": b"'", b'"': b'"', b"\\": b"\\"}


def add_source_flags(
    parser: argparse.ArgumentParser, default: str | None = None, *, positional: bool = False, required: bool = True
) -> None:
    """Which model: `arguments.model` and `arguments.mmproj`. With `positional`, the model needs no -m."""
    group = parser.add_argument_group("model")
    source = group.add_mutually_exclusive_group(required=required and default is None)
    names = "a name from `visum models`, a checkpoint folder, a hub name, a GGUF file or ollama:NAME[:TAG]"
    source.add_argument("-m", "--model", help=names)
    hub = "a GGUF pair from the hub"
    source.add_argument("-hf", "-hfr", "--hf-repo", dest="model", type="hf:{}".format, metavar="REPO[:QUANT]", help=hub)
    group.add_argument("-mm", "--mmproj", metavar="FILE", help="the GGUF projector (default: the one beside the model)")
    parser.set_defaults(model=default)
    if positional:
        source.add_argument("model", nargs="?", default=argparse.SUPPRESS, metavar="MODEL", help="the same as -m")


def add_adapter_flags(add: Callable[..., argparse.Action]) -> None:
    """What `adapter_scales` reads."""
    adapter = "merge in a LoRA adapter: a PEFT folder, its hub name or a GGUF file; repeatable"
    add("--lora", action="extend", type=_adapters, metavar="ADAPTER", help=adapter)
    scaled = "the same, with its change multiplied by X"
    add("--lora-scaled", dest="lora", action="extend", type=_scaled_adapters, metavar="ADAPTER:X", help=scaled)


def add_model_flags(
    parser: argparse.ArgumentParser,
    *,
    precision: str = "fast",
    default: str | None = None,
    as_stored: bool = False,
    required: bool = True,
) -> None:
    """Which model, and how it runs. With `as_stored`, no flag changes its weights."""
    add_source_flags(parser, default, required=required)
    if as_stored:
        parser.set_defaults(lora=None, quantize=None)
    else:
        add = parser.add_argument_group("weights").add_argument
        add_adapter_flags(add)
        quantize = "run a checkpoint's text model as q4_k_m, q8_0 and so on; made once and kept"
        add("--quantize", type=str.lower, choices=[*MIXES, *ALIASES], metavar="TYPE", help=quantize)

    add = parser.add_argument_group("how it runs").add_argument
    add("-t", "--threads", type=_automatic_below(1), metavar="N", help="default: the cores that the process may use")
    context = "tokens of prompt and answer together (default: the model's trained length)"
    add("-c", "--ctx-size", dest="context", type=_automatic_below(1), metavar="N", help=context)
    add("--precision", choices=["exact", "fast"], default=precision, help=f"exact is float32 (default: {precision})")
    add("--kv-cache", choices=["int8"], help="halve a long context's memory, at a small cost in accuracy")
    add("--backend", choices=["auto", "cpu", "numpy", "torch"], default="auto", help="default: a GPU if there is one")
    add("-dev", "--device", type=_device, help="for the torch back end: cuda, cuda:1, mps, cpu")
    _add_text_flag(add, ["--chat-template"], ["--chat-template-file"], "TEMPLATE", "a format's name, or Jinja source")


def add_prompt_flags(parser: argparse.ArgumentParser) -> None:
    """What `read_prompt` reads."""
    add = parser.add_argument_group("prompt").add_argument
    _add_text_flag(add, ["-p", "--prompt"], ["-f", "--file"], "TEXT", "the prompt")
    _add_text_flag(add, ["-sys", "--system-prompt"], ["-sysf", "--system-prompt-file"], "TEXT", "the system message")
    escapes = r"expand \n, \r, \t, \', \", \\ and \xNN in the prompt and in --stop (default: on)"
    add("-e", "--escape", action=argparse.BooleanOptionalAction, default=True, help=escapes)


def add_generation_flags(parser: argparse.ArgumentParser) -> None:
    """What `generation_options` reads."""
    add = parser.add_argument_group("answer").add_argument
    limit = "the most tokens in an answer (default: until it ends, loops or fills the context)"
    add("-n", "--predict", "--n-predict", dest="max_tokens", type=_automatic_below(0), metavar="N", help=limit)
    add("--stop", action="append", metavar="TEXT", help="end before this text; repeatable")
    add("--ignore-eos", action="store_true", default=None, help="never choose the end token")
    add("-sp", "--special", action="store_true", default=None, help="keep all control tokens in the answer's text")
    add("--image-max-tokens", type=_automatic_below(1), metavar="N", help="per picture; fewer are faster")
    modes = "how LocateAnything decodes boxes (default: verified)"
    add("--decode", choices=["slow", "fast", "hybrid", "verified"], help=modes)
    speculate = "check several guessed tokens in each pass; the answer is the same (default: on)"
    add("--speculate", type=_switch, metavar="on|off", help=speculate)
    _add_text_flag(add, ["-j", "--json-schema"], ["-jf", "--json-schema-file"], "SCHEMA", "answer in JSON that fits")
    shown = "also tell the model the schema's fields and descriptions"
    add("--show-schema", action="store_true", default=None, help=shown)
    _add_text_flag(add, ["--grammar"], ["--grammar-file"], "GRAMMAR", "answer within a GBNF or Lark grammar")
    think = "whether the model reasons before it answers (default: as its chat template says)"
    add("--think", "-rea", "--reasoning", type=_switch, metavar="on|off", help=think)
    effort = "none is --think off; any other is on, and goes to the chat template"
    add("--reasoning-effort", metavar="LEVEL", help=effort)
    budget = "the most tokens of reasoning, after which the answer begins (default: -1, no limit)"
    add("--reasoning-budget", type=_automatic_below(0), metavar="N", help=budget)
    add("--chat-template-kwargs", action="append", metavar="JSON", help="an object of the chat template's variables")

    add = parser.add_argument_group("sampling", "Greedy, unless these or the checkpoint say otherwise.").add_argument
    add("--temp", "--temperature", dest="temperature", type=_floor_at_zero(float), metavar="X", help="0 is greedy")
    add("--top-k", type=_floor_at_zero(int), metavar="N", help="keep the N likeliest tokens; 0 keeps all")
    add("--top-p", type=float, metavar="X", help="keep the likeliest tokens that make up this probability")
    add("--min-p", type=float, metavar="X", help="keep the tokens at least X times as likely as the best")
    add("--repeat-penalty", type=float, metavar="X", help="divide the logits of tokens already seen; 1 is off")
    add("--repeat-last-n", type=int, metavar="N", help="how far back the penalties look (default: -1, all the way)")
    add("--presence-penalty", type=float, metavar="X", help="subtract from the logits of tokens in the answer")
    add("--frequency-penalty", type=float, metavar="X", help="the same, once for each occurrence")
    add("-l", "--logit-bias", type=_bias, action="append", metavar="ID+X", help="as in 15+2 or 15-inf; repeatable")
    add("-s", "--seed", type=_automatic_below(0), metavar="N", help="default: a random one")


def load_settings(arguments: argparse.Namespace) -> dict[str, Any]:
    """The keyword arguments of `visum.load`."""
    names = "model", "mmproj", "threads", "context", "precision", "backend", "device"
    settings = {name: getattr(arguments, name) for name in names} | {"chat_template": _text(arguments.chat_template)}
    rare = {"lora": adapter_scales(arguments), "quantize": arguments.quantize, "kv_cache": arguments.kv_cache}
    return settings | {name: value for name, value in rare.items() if value}


def adapter_scales(arguments: argparse.Namespace) -> dict[str, float]:
    """An adapter that is given twice, however its path is spelt, counts twice."""
    scales: dict[str, float] = {}
    spellings: dict[str, str] = {}
    for name, scale in arguments.lora or ():
        first = spellings.setdefault(os.path.realpath(os.path.expanduser(name)), name)  # noqa: PTH111 (never raises)
        scales[first] = scales.get(first, 0) + scale
    return scales


def _adapters(text: str) -> list[tuple[str, float]]:
    """As in llama.cpp, commas part several."""
    return [(name, 1.0) for name in ([text] if os.path.exists(text) else text.split(","))]  # noqa: PTH110 (never raises)


def _scaled_adapters(text: str) -> list[tuple[str, float]]:
    try:
        return [(name, float(scale)) for name, scale in (part.rsplit(":", 1) for part in text.split(","))]
    except ValueError:
        raise argparse.ArgumentTypeError(f"write ADAPTER:SCALE, as in adapter.gguf:0.5, not {text!r}") from None


def load_model(arguments: argparse.Namespace, **settings: Any) -> "visum.Model":
    settings = load_settings(arguments) | {"progress": sys.stderr.isatty()} | settings
    with exit_on_interrupt():
        return visum.load(**settings)


def read_prompt(arguments: argparse.Namespace) -> tuple[str | None, str | None]:
    """The prompt and the system message. As in llama.cpp, only the prompt's escapes are expanded."""
    prompt = _text(arguments.prompt)
    prompt = prompt and prompt.replace(_OLD_MARKER, MEDIA_MARKER)
    return _expand(prompt) if prompt and arguments.escape else prompt, _text(arguments.system_prompt) or None


def generation_options(arguments: argparse.Namespace) -> "visum.Options":
    """The options that the user set, checked."""
    from visum.engine.options import Options, check_options, with_effort

    given = {name: getattr(arguments, name, None) for name in Options.__annotations__}
    given["grammar"] = _text(given["grammar"])
    if (schema := getattr(arguments, "json_schema", None)) is not None:
        given["schema"] = _schema(schema)
    if given["stop"] and getattr(arguments, "escape", True):
        given["stop"] = [_expand(stop) for stop in given["stop"]]
    if given["logit_bias"]:
        given["logit_bias"] = dict(given["logit_bias"])
    if given["seed"] == _RANDOM_SEED:
        given["seed"] = None
    typed = getattr(arguments, "chat_template_kwargs", None) or ()
    given["template_arguments"] = {name: value for text in typed for name, value in _variables(text).items()}
    options = with_effort(check_options(given), getattr(arguments, "reasoning_effort", None))
    if options.keys() & {"schema", "grammar"}:
        from visum.engine.constraints import compile_grammar

        compile_grammar(options)
    return options


def _add_text_flag(
    add: Callable[..., argparse.Action], flags: list[str], file_flags: list[str], metavar: str, summary: str
) -> None:
    """A text that is typed, or is in a file: a str or a Path under one name, so that the last flag wins."""
    name = add(*flags, metavar=metavar, help=summary).dest
    add(*file_flags, dest=name, type=Path, metavar="FILE", help="the same, from a file")


def _text(given: str | Path | None) -> str | None:
    if not isinstance(given, Path):
        return given and _decoded(given.encode(errors="surrogateescape"))
    try:
        with given.open(encoding="utf-8-sig") as file:
            text = file.read(LONGEST_FILE + 1)
    except OSError as error:
        raise visum.RequestError(f"{given} cannot be read ({error.strerror}). Check the path.") from None
    except UnicodeDecodeError:
        raise visum.RequestError(f"{given} is not UTF-8 text. Save it as UTF-8.") from None
    if len(text) > LONGEST_FILE:
        raise visum.RequestError(f"{given} is longer than the limit of {LONGEST_FILE:,} characters. Shorten it.")
    if not text.strip():
        raise visum.RequestError(f"{given} is empty. Check the file.")
    return text.removesuffix("\n")


def _decoded(typed: bytes) -> str:
    try:
        return typed.decode()
    except UnicodeDecodeError as error:
        near = typed[max(error.start - 20, 0) : error.end + 20].decode(errors="backslashreplace")
        raise visum.RequestError(f'"{near}" is not UTF-8. Check the terminal\'s encoding and any \\x escape.') from None


def _expand(text: str) -> str:
    """An escape that llama.cpp does not know stays as typed."""

    def meaning(escape: re.Match[bytes]) -> bytes:
        return _ESCAPES.get(escape[1]) or bytes([int(escape[1][1:], 16)])

    return _decoded(re.sub(rb"""\\([nrt'"\\]|x[0-9a-fA-F]{2})""", meaning, text.encode(errors="surrogateescape")))


def _schema(given: str | Path) -> Any:
    name, hint = (given, "") if isinstance(given, Path) else ("--json-schema", ", or name a file with -jf")
    try:
        schema = json.loads(_text(given) or "")
    except (ValueError, RecursionError) as error:
        raise visum.RequestError(f"{name} is not valid JSON ({error}). Correct it{hint}.") from None
    if not isinstance(schema, dict):
        raise visum.RequestError(f'{name} is not a JSON object. Write a schema, such as {{"type": "object"}}.')
    return schema


def _variables(text: str) -> dict[str, Any]:
    example = """Write it as '{"add_vision_id": true}'."""
    try:
        variables = json.loads(_text(text) or "")
    except (ValueError, RecursionError) as error:
        raise visum.RequestError(f"--chat-template-kwargs is not valid JSON ({error}). {example}") from None
    if not isinstance(variables, dict):
        raise visum.RequestError(f"--chat-template-kwargs is not a JSON object. {example}")
    return variables


def _switch(text: str) -> bool | None:
    """With llama.cpp's other words for the same."""
    for words, state in ("on enabled true 1", True), ("off disabled false 0", False), ("auto -1", None):
        if text.lower() in words.split():
            return state
    raise argparse.ArgumentTypeError(f"{text!r} is not on, off or auto")


def _automatic_below(least: int) -> Callable[[str], int | None]:
    def integer(text: str) -> int | None:
        return int(text) if int(text) >= least else None

    return integer


def _floor_at_zero(kind: Callable[[str], float]) -> Callable[[str], float]:
    def number(text: str) -> float:
        return max(kind(text), kind("0"))

    return number


def _device(name: str) -> str:
    """llama.cpp says none, MTL0 and CUDA0 where PyTorch says cpu, mps and cuda:0."""
    return {"none": "cpu", "Metal": "mps", "MTL0": "mps"}.get(name) or re.sub(r"^CUDA(\d+)$", r"cuda:\1", name)


def _bias(text: str) -> tuple[int, float]:
    match = re.fullmatch(r"([0-9]+)(-inf|[+-][0-9]*\.?[0-9]+)", text)
    if not match:
        raise argparse.ArgumentTypeError(f"{text!r} is not a token's id and a signed number, such as 15+2 or 15-inf")
    return int(match[1]), float(match[2])
