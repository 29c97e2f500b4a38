"""Tiny models that have a tool format: their tables grow by its tokens, and a template writes it."""

import atexit
import shutil
import tempfile
from functools import cache
from pathlib import Path

import numpy as np
import tiny
import tokenizers
from tiny.variants import copy, edit_json, edit_tensors, load

from visum import Message, ToolCall
from visum.engine.sampling import Sampler
from visum.text.qwen_templates import QWEN3_VL_CHAT, qwen35_chat


def _show(marker):
    return (
        "{% macro show(c) %}{% if c is string %}{{ c }}{% else %}{% for p in c %}"
        f"{{{{ '{marker}' if p.type == 'image' else p.text }}}}{{% endfor %}}{{% endif %}}"
        "{% endmacro %}{{ bos_token }}"
    )


# Like the published ones, it finds a result's function by id, and writes a turn's text after its results.
_GEMMA = _show("<|image|>") + (
    "{% macro v(x) %}{% if x is string %}<|\"|>{{ x }}<|\"|>{% elif x is mapping %}{{ '{' }}"
    "{% for k, i in x | dictsort %}{{ k }}:{{ v(i) }}{{ ',' if not loop.last }}{% endfor %}}"
    "{% elif x is sequence %}[{% for i in x %}{{ v(i) }}{{ ',' if not loop.last }}{% endfor %}]"
    "{% else %}{{ x | tojson }}{% endif %}{% endmacro %}"
    "{% for t in tools or [] %}declaration:{{ v(t.function) }}{% endfor %}"
    "{% for m in messages if m.role != 'tool' %}"
    "{% if m.role != 'assistant' %}{{ '<turn|>' if not loop.first }}<|turn>{{ m.role }}\n{{ show(m.content) }}<turn|>"
    "{{ '<|turn>model\\n' }}{% else %}"
    "{% for c in m.tool_calls %}<|tool_call>call:{{ c.function.name }}{{ v(c.function.arguments) }}<tool_call|>"
    "{% endfor %}{% for c in m.tool_calls %}{% for r in messages if r.role == 'tool' and r.tool_call_id == c.id %}"
    "<|tool_response>response:{{ c.function.name }}{{ v({'value': show(r.content)}) }}<tool_response|>"
    "{% endfor %}{% endfor %}{{ show(m.content) }}{% endif %}{% endfor %}"
)
_LFM = _show("<image>") + (
    "{{ 'List of tools: ' ~ tools | tojson if tools }}{% for m in messages %}<|im_start|>{{ m.role }}\nCALLS"
    "{{ show(m.content) }}<|im_end|>\n{% endfor %}{{ '<|im_start|>assistant\\n' }}"
)
_LFM_CALLS = (
    "{% if m.tool_calls is defined %}<|tool_call_start|>[{% for c in m.tool_calls %}{{ c.function.name }}("
    "{% for k, x in c.function.arguments.items() %}{{ k }}={{ x | tojson if x is string or x is mapping else x }}"
    "{{ ', ' if not loop.last }}{% endfor %}){{ ', ' if not loop.last }}{% endfor %}]<|tool_call_end|>{% endif %}"
)
# It prints a result whatever it is, and refuses a question directly after one.
_MISTRAL = _show("[IMG]") + (
    "{{ tools | tojson if tools }}{% for m in messages %}"
    "{% if m.role == 'tool' %}[TOOL_RESULTS]{{ m.content | string }}"
    "{% elif m.role == 'assistant' %}{{ show(m.content) }}{% for c in m.tool_calls %}[TOOL_CALLS]{{ c.function.name }}"
    "WITH_ID[ARGS]{{ c.function.arguments | tojson }}{% endfor %}{{ eos_token }}{% else %}"
    "{{ raise_exception('no') if not loop.first and loop.previtem.role == 'tool' }}[INST]{{ show(m.content) }}[/INST]"
    "{% endif %}{% endfor %}"
)
_ID = "[CALL_ID]{{ c.id if c.id | length == 9 else raise_exception('id') }}"
_QWEN_TOKENS = ["<tool_call>", "</tool_call>", "<tool_response>", "</tool_response>"]
_GEMMA_TOKENS = ["<|tool_call>", "<tool_call|>", '<|"|>', "<|tool_response>", "<tool_response|>"]
_LFM_TOKENS = ["<|tool_call_start|>", "<|tool_call_end|>"]
_MISTRAL_TOKENS = ["[TOOL_CALLS]", "[ARGS]", "[CALL_ID]", "[TOOL_RESULTS]"]
CALLERS = {
    "hermes": ("qwen3-vl", _QWEN_TOKENS, QWEN3_VL_CHAT),
    "xml": ("qwen3.5", _QWEN_TOKENS, qwen35_chat(thinks_by_default=False)),
    "gemma": ("gemma-4", _GEMMA_TOKENS, _GEMMA),
    "pythonic": ("lfm2-vl", _LFM_TOKENS, _LFM.replace("CALLS", _LFM_CALLS)),
    "pythonic-in-text": ("lfm2-vl", _LFM_TOKENS, _LFM.replace("CALLS", "")),
    "mistral": ("ministral-3", _MISTRAL_TOKENS, _MISTRAL.replace("WITH_ID", "")),
    "mistral-ids": ("ministral-3", _MISTRAL_TOKENS, _MISTRAL.replace("WITH_ID", _ID)),
}


@cache
def caller(name):
    """Any other name is a tiny model as it is."""
    if name not in CALLERS:
        return load(tiny.checkpoint(name))
    base, tokens, template = CALLERS[name]
    atexit.register(shutil.rmtree, parent := Path(tempfile.mkdtemp(prefix="visum-caller-")), ignore_errors=True)
    path = str((folder := copy(base, parent)) / "tokenizer.json")
    library = tokenizers.Tokenizer.from_file(path)
    library.add_tokens([tokenizers.AddedToken(t, special=tokens is not _QWEN_TOKENS, normalized=False) for t in tokens])
    library.save(path)
    with edit_json(folder / "config.json") as config, edit_tensors(folder) as tensors:
        text = config["text_config"]
        rows = text["vocab_size"]
        text |= {key: rows + 32 for key in text if key.startswith("vocab_size")}
        tensors |= {
            key: np.vstack([table, -table[:32]]) for key, table in tensors.items() if table.shape[:1] == (rows,)
        }
    return load(folder, chat_template=template)


def encode(model, *texts, spelt_out=False):
    """Each text alone. With `spelt_out`, every byte that is no part of an added token is a token."""
    tokenizer = model._family.tokenizer
    ids = [token for text in texts for token in tokenizer.encode_continuation(text)]
    if not spelt_out:
        return ids
    singles = {tokenizer.token_bytes(token): token for token in range(tokenizer.size)}
    spell = lambda token: [singles[bytes([byte])] for byte in tokenizer.token_bytes(token)]  # noqa: E731
    return [single for token in ids for single in ([token] if token in tokenizer.added else spell(token))]


def wish(monkeypatch, ids):
    """The model writes these for as long as it may."""

    def scripted(sampler, prediction, output, allowed=None):
        if (
            len(output) < len(ids)
            and list(output) == ids[: len(output)]
            and (allowed is None or allowed[ids[len(output)]])
        ):
            return ids[len(output)]
        return _CHOOSE(sampler, prediction, output, allowed)

    monkeypatch.setattr(Sampler, "choose", scripted)


_CHOOSE = Sampler.choose


def spelt(model, ids):
    return b"".join(map(model._family.tokenizer.token_bytes, ids)).decode()


def function(name, properties, required=(), **more):
    schema = {"type": "object", "properties": properties, "required": list(required), **more}
    return {"type": "function", "function": {"name": name, "description": f"The {name} ☂ <now>", "parameters": schema}}


def named(name):
    return {"type": "function", "function": {"name": name}}


def bare(calls):
    return [(call.name, call.arguments) for call in calls]


_PROPERTIES = {"city": {"type": "string"}, "days": {"type": "integer", "minimum": 1}, "metric": {"type": "boolean"}}
_PROPERTIES |= {"code": {"type": "string"}, "tags": {"type": "array", "items": {"type": "string"}}}
_PROPERTIES |= {"near": {"anyOf": [{"$ref": "#/$defs/Point"}, {"type": "null"}]}}
_POINT = {"type": "object", "properties": {"x": {"type": "number"}, "y": {"type": "number"}}, "required": ["x"]}
TOOLS = [function("weather", _PROPERTIES, ["city"], **{"$defs": {"Point": _POINT}}), function("weather_now", {})]

# The keys are in another order than the schema's.
ARGUMENTS = {
    "days": 2,
    "city": 'Tromsø "}}", 北',
    "code": "12",
    "metric": True,
    "near": {"x": -1.5},
    "tags": ["a", "b"],
}
CALLS = [("weather", ARGUMENTS), ("weather_now", {})]
_JSON = (
    '{"days": 2, "city": "Tromsø \\"}}\\", 北", "code": "12", "metric": true, "near": {"x": -1.5}, "tags": ["a", "b"]}'
)
_PYTHON = (
    '<|tool_call_start|>[weather(days=2, city="Tromsø \\"}}\\", 北", code="12", metric=True, near={"x": -1.5}, '
    "tags=['a', 'b']), weather_now()]<|tool_call_end|>"
)
# As the published templates write these calls, and the token with which the model then stops.
WRITTEN = {
    "hermes": (
        f'<tool_call>\n{{"name": "weather", "arguments": {_JSON}}}\n</tool_call>\n'
        '<tool_call>\n{"name": "weather_now", "arguments": {}}\n</tool_call><|im_end|>'
    ),
    "xml": (
        '<tool_call>\n<function=weather>\n<parameter=days>\n2\n</parameter>\n<parameter=city>\nTromsø "}}", 北\n'
        "</parameter>\n<parameter=code>\n12\n</parameter>\n<parameter=metric>\nTrue\n</parameter>\n<parameter=near>\n"
        '{"x": -1.5}\n</parameter>\n<parameter=tags>\n["a", "b"]\n</parameter>\n</function>\n</tool_call>\n'
        "<tool_call>\n<function=weather_now>\n</function>\n</tool_call><|im_end|>"
    ),
    "gemma": (
        '<|tool_call>call:weather{city:<|"|>Tromsø "}}", 北<|"|>,code:<|"|>12<|"|>,days:2,metric:true,near:{x:-1.5},'
        'tags:[<|"|>a<|"|>,<|"|>b<|"|>]}<tool_call|><|tool_call>call:weather_now{}<tool_call|><|tool_response>'
    ),
    "pythonic": f"{_PYTHON}<|im_end|>",
    "pythonic-in-text": f"{_PYTHON}<|im_end|>".replace("'", '"'),
    "mistral": f"[TOOL_CALLS]weather[ARGS]{_JSON}[TOOL_CALLS]weather_now[ARGS]{{}}</s>",
    "mistral-ids": (
        f"[TOOL_CALLS]weather[CALL_ID]a1B2c3D4e[ARGS]{_JSON}[TOOL_CALLS]weather_now[CALL_ID]000000002[ARGS]{{}}</s>"
    ),
}


def history(result="rain"):
    calls = [ToolCall(name, arguments, f"id{index}") for index, (name, arguments) in enumerate(CALLS)]
    return [
        Message("system", "Be brief."),
        Message("user", "Weather?"),
        Message("assistant", "Let me look.", "A forecast is needed.", calls),
        Message("tool", result, tool_call_id="id0"),
        Message("tool", '{"sky": "grå"}', tool_call_id="id1"),
    ]
