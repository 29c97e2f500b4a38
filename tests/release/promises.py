"""The public surface as lines of text, one for each promise, so that an incompatible change takes a line away.

`cd tests && python -m release.promises` adds the new lines to the files in surface/. It never removes one.
"""

import argparse
import contextlib
import dataclasses
import inspect
import io
import json
import shutil
import tempfile
import typing
import warnings
from pathlib import Path
from unittest import mock

import tiny
from PIL import Image

import visum
import visum.batch
from visum.api.grounding import TASKS
from visum.bench import peer
from visum.bench.processes import Timed
from visum.cli import build_parser, llama_flags, main
from visum.families.registry import ENTRY_POINTS

SURFACE = Path(__file__).parent / "surface"
CONSTRUCTED_BY_USERS = ("Message", "Answerer")
PROTOCOLS = ("__call__", "__enter__", "__exit__", "__iter__", "__next__")


def promised(part):
    return set((SURFACE / f"{part}.txt").read_text(encoding="utf-8").splitlines())


def broken(before, now):
    """The promises that no longer hold. One that says what is required also holds if less is required now."""

    def required(line):
        name, _, words = line.partition(" requires ")
        return name, set(words.split(", ")) - {"nothing"}

    needs = dict(required(line) for line in now if " requires " in line)

    def needs_less(name, words):
        return name in needs and needs[name] <= words

    return sorted(line for line in before - now if not (" requires " in line and needs_less(*required(line))))


def load(name):
    with warnings.catch_warnings(action="ignore", category=UserWarning):  # a licence notice
        return visum.load(tiny.checkpoint(name), backend="cpu", threads=1)


def signature_lines(name, function):
    parameters = [each for each in inspect.signature(function).parameters.values() if each.name != "self"]
    required = [each.name for each in parameters if each.default is each.empty and each.kind is not each.VAR_KEYWORD]
    yield f"{name}() requires {', '.join(required) or 'nothing'}"
    for position, each in enumerate(parameters, 1):
        spelt = str(each.replace(annotation=each.empty))
        by_position = each.kind in (each.POSITIONAL_ONLY, each.POSITIONAL_OR_KEYWORD)
        yield f"{name}({spelt})" + (f" is argument {position}" if by_position else "")


def class_lines(name, kind, instance):
    for base in kind.__mro__[1:]:
        if base in (list, Exception) or base.__name__ in visum.__all__:
            yield f"{name} derives from {base.__name__}"
    if kind.__name__ in CONSTRUCTED_BY_USERS:
        yield from signature_lines(name, kind)
    fields = [field.name for field in dataclasses.fields(kind)] if dataclasses.is_dataclass(kind) else []
    yield from (f"{name}.{field}" for field in (*fields, *getattr(instance, "__dict__", ())) if field[0] != "_")
    for member, value in inspect.getmembers(kind):
        if member in PROTOCOLS and inspect.isfunction(value):
            yield f"{name}.{member}"
        elif member[0] != "_" and inspect.isfunction(value):
            yield from signature_lines(f"{name}.{member}", value)
        elif member[0] != "_" and isinstance(value, property):
            yield f"{name}.{member}"


def python():
    model = load("locate-anything")
    stream = model.stream("Hello", max_tokens=0)
    findings = model.locate(tiny.picture(60, 40), "cup", max_tokens=1)
    instances = {type(each): each for each in (model, stream, findings, model.chat(), visum.ContextError(2, 1))}
    stream.close()
    for package in (visum, visum.batch):
        for member in package.__all__:
            name, value = f"{package.__name__}.{member}", getattr(package, member)
            yield name
            if typing.is_typeddict(value):
                yield f"{name} requires {', '.join(sorted(value.__required_keys__)) or 'nothing'}"
                yield from (f"{name}[{key!r}]" for key in value.__annotations__)
            elif inspect.isclass(value):
                yield from class_lines(name, value, instances.get(value))
            else:
                yield from signature_lines(name, value)
    yield from (f"visum.Model.locate(task={task!r}) is accepted" for task in TASKS)
    yield from (f"visum.{name}" for name in vars(visum) if name == "__version__")
    yield f"entry point group {ENTRY_POINTS}"


def parser_lines(name, parser):
    needed = [[action] for action in parser._actions if action.required and action.nargs != "*"]
    needed += [group._group_actions for group in parser._mutually_exclusive_groups if group.required]
    required = [(first.option_strings or [first.dest.upper()])[-1] for first, *_ in needed]
    yield f"{name} requires {', '.join(sorted(required)) or 'nothing'}"
    for action in parser._actions:
        if isinstance(action, argparse._SubParsersAction):
            for command, subparser in action.choices.items():
                yield from parser_lines(f"{name} {command}", subparser)
            continue
        takes = {0: "no value", None: "a value", "?": "an optional value"}.get(action.nargs, "values")
        repeats = ", repeatable" if isinstance(action, argparse._AppendAction) else ""
        default = "" if action.default in (None, False, "", [], argparse.SUPPRESS) else f", default {action.default}"
        spellings = action.option_strings or [action.dest.upper()]
        yield from (f"{name} {spelling}: {takes}{repeats}{default}" for spelling in spellings)
        yield from (f"{name} {spellings[-1]} {choice}" for choice in action.choices or ())


def commands():
    yield from parser_lines("visum", build_parser())
    passed_over = {
        "no value": llama_flags._SWITCHES,
        "a value": llama_flags._WITH_VALUE,
        "an optional value": llama_flags._WITH_OPTIONAL_STATE,
    }
    for takes, flags in passed_over.items():
        yield from (f"llama.cpp's {flag}: {takes}, passed over" for flag in flags.split())


def key_lines(name, value, opaque=(), path=""):
    """Each key's path and JSON type. The keys inside an `opaque` one depend on the model, and are no promise."""
    if path:
        kinds = {dict: "object", list: "array", str: "string", bool: "boolean", int: "number", float: "number"}
        yield f"{name} {path}: {kinds.get(type(value), 'null')}"
    if isinstance(value, dict) and path.rpartition(".")[2] not in opaque:
        for key, inner in value.items():
            yield from key_lines(name, inner, opaque, f"{path}.{key}")
    elif isinstance(value, list):
        for inner in value:
            yield from key_lines(name, inner, opaque, f"{path}[]")


def printed(*words):
    with contextlib.redirect_stdout(io.StringIO()) as output, contextlib.redirect_stderr(io.StringIO()) as errors:
        main([str(word) for word in words])
    assert output.getvalue() or words[0] == "batch", errors.getvalue()
    return json.loads(output.getvalue() or "null")


def shapes_grammar():
    """Makes the tiny LocateAnything answer with a box, a point and a stray word."""
    tokenizer = load("locate-anything")._family.tokenizer
    words = "<ref> cat </ref> <box> <40> <90> <600> <930> </box> <box> <500> <250> </box> stray"
    return "start: " + " ".join(f"<[{tokenizer.id_of(w)}]>" if "<" in w else f'"{w}"' for w in words.split())


def bench_report(pair):
    """With stand-ins for the processes of the race, so that it needs no llama.cpp."""

    def run_timed(command):
        reply = {"timings": {"decode_ms": 1}, "prompt_ids": [1], "output_ids": [1] * 129}
        return Timed(1.0, 1.0, json.dumps([{"avg_ts": 1}] if command[0] == "bench" else reply))

    with mock.patch.multiple(peer, run_timed=run_timed, find_programs=lambda folder: ("cli", "bench")):
        flags = ["--backend", "cpu", "-t", 1, "--rounds", 1, "--image", "a.png", "--llama", "."]
        return printed("bench", "-m", pair[0], *flags, "--json")


def batch_lines(locator):
    from api.thinkers import ALWAYS_OPEN
    from tiny import clips

    Path("empty.png").touch()
    Path("clip.mp4").write_bytes(clips.lossless(2, 1, 32, 32))
    qwen = ["-m", tiny.checkpoint("qwen3-vl"), "-p", "Hello"]
    jobs = {
        "text.jsonl": ["-p", "Hello", "-n", 1, "empty.png"],
        "cut.jsonl": ["-p", "Hello", "-n", 1, "-j", '{"type": "object", "required": ["total"]}'],
        "fields.jsonl": ["-p", "Hello", "-j", '{"const": {"total": 1}}'],
        "boxes.jsonl": ["--task", "ocr", "-n", 22],
        "thoughts.jsonl": [*qwen, "-n", 4, "--ignore-eos", "--chat-template", ALWAYS_OPEN],
        "labels.jsonl": [*qwen, "--choices", "yes,no", "clip.mp4"],
    }
    shutil.copy(SURFACE.parent / "samples/v1/receipt.png", "b.png")
    for output, words in jobs.items():
        printed("batch", *locator, "-o", output, *words, "a.png", "b.png")
        for line in Path(output).read_text(encoding="utf-8").splitlines():
            yield from key_lines("batch line", json.loads(line), ["confidence", "probabilities"])
        record = json.loads(Path(f"{output}.settings.json").read_text(encoding="utf-8"))
        yield from key_lines("batch settings file", record, ["settings"])


def json_keys():
    pair = tiny.gguf_pair("lfm2-vl")
    locator = ["-m", tiny.checkpoint("locate-anything"), "--backend", "cpu", "--precision", "exact", "-t", 1]
    opaque = ["tower", "projector", "decoder", "preprocessing", "vision", "text", "assumed", "ops"]
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        Image.fromarray(tiny.picture(60, 40)).save("a.png")
        asking = ["--image", "a.png", "--json"]
        reports = [
            ("run", printed("run", "-m", pair[0], "--backend", "cpu", "-p", "Hello", "-n", 2, *asking)),
            ("locate", printed("locate", *locator, "cat", "--grammar", shapes_grammar(), *asking)),
            ("info", printed("info", "-m", pair[0], "--backend", "cpu", "--json")),
            ("info", printed("info", *locator[:4], "--json")),
            ("verify", printed("verify", *locator, *asking)),
            ("verify", printed("verify", *locator, "--chat-template", "vicuna", *asking)),
            ("bench", bench_report(pair)),
        ]
        for command, report in reports:
            yield from key_lines(f"{command} --json", report, opaque)
        yield from batch_lines(locator)


def field_lines(name, schema, document, path=""):
    """The fields of an OpenAPI schema by their paths, since the names of its components are no promise."""
    if "$ref" in schema:
        schema = document["components"]["schemas"][schema["$ref"].rpartition("/")[2]]
    for choice in (*schema.get("anyOf", ()), *schema.get("oneOf", ())):
        yield from field_lines(name, choice, document, path)
    if "items" in schema:
        yield from field_lines(name, schema["items"], document, f"{path}[]")
    for field, inner in schema.get("properties", {}).items():
        yield f"{name} {path}.{field}"
        yield from field_lines(name, inner, document, f"{path}.{field}")
    if name.endswith("takes") and not path:
        yield f"{name.removesuffix('takes')}requires {', '.join(schema.get('required', ())) or 'nothing'}"


def server():
    from server.harness import CHAT, serving

    from visum.server.app import create_app

    with serving(load("smolvlm")) as client:
        for route in create_app(client.server.service).routes:
            yield from (f"{method} {route.path}" for method in getattr(route, "methods", ()))
        document = client.get("/openapi.json").json()
        for path, methods in document["paths"].items():
            if post := methods.get("post"):
                bodies = {
                    "takes": post["requestBody"],
                    "gives": post["responses"]["200"],
                    "fails with": post["responses"]["4XX"],
                }
                for verb, body in bodies.items():
                    yield from field_lines(
                        f"POST {path} {verb}", body["content"]["application/json"]["schema"], document
                    )
        for path in ("/health", "/props", "/v1/models"):
            yield from key_lines(f"GET {path} gives", client.get(path).json())
        events = client.chat(stream=True, stream_options={"include_usage": True}, logprobs=False).text.splitlines()
        for event in events:
            if event.startswith("data: {"):
                yield from key_lines(f"POST {CHAT} streams", json.loads(event.removeprefix("data: ")))
        for line in client.get("/metrics").text.splitlines():
            if line.startswith("# TYPE visum") and "_created " not in line:
                yield f"GET /metrics gives {line.removeprefix('# TYPE ')}"


PARTS = {"python": python, "commands": commands, "json": json_keys, "server": server}

if __name__ == "__main__":
    for part, lines in PARTS.items():
        text = "".join(f"{line}\n" for line in sorted(promised(part) | set(lines())))
        (SURFACE / f"{part}.txt").write_text(text, encoding="utf-8")
