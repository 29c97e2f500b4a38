"""Tiny models that are made to reason: a family gets markers and a template, and its tokens follow a script."""

from functools import cache

import tiny

import visum
from visum.engine.sampling import Sampler

TAGS, TRIANGLES = ("<think>", "</think>"), ("◁think▷", "◁/think▷")
CHANNEL = "<|vision_start|>thought\n", "<|vision_end|>"  # control tokens, as Gemma 4's are
HISTORY = (
    "{{ note }}{{ 'Effort: ' ~ reasoning_effort if reasoning_effort }}{{ 'Brief.' if style == 'end' }}"
    "{% for m in messages %}<|im_start|>{{ m.role }}\n"
    "{{ '<think>\\n' ~ m.reasoning_content ~ '\\n</think>\\n\\n' if keep and m.reasoning_content }}"
    "{{ m.content }}<|im_end|>\n{% endfor %}<|im_start|>assistant\n{{ '' }}"
)
NO_SWITCH = HISTORY.replace("{{ 'Effort: ' ~ reasoning_effort if reasoning_effort }}", "")
ALWAYS_OPEN = NO_SWITCH + "{{ '<think>\\n' }}"
OPEN_UNLESS_OFF = HISTORY + "{{ '<think>\\n' }}{{ '\\n</think>\\n\\n' if enable_thinking is false }}"
ASKED_FIRST = "{{ 'Think.' if enable_thinking }}" + HISTORY


@cache
def _loaded(name, template, cache_mb):
    return visum.load(tiny.checkpoint(name), chat_template=template, precision="exact", threads=1, cache_mb=cache_mb)


def thinker(monkeypatch, template=OPEN_UNLESS_OFF, markers=TAGS, name="qwen3-vl", cache_mb=0):
    model = _loaded(name, template, cache_mb)
    monkeypatch.setattr(type(model._family), "reasoning_markers", markers)
    return model


def script(monkeypatch, model, *texts):
    """Every answer is these texts, each tokenised alone, and the end token. A forbidden token ends the script."""
    family, choose = model._family, Sampler.choose
    stretches = family.tokenizer.encode_stretches(["", *texts, family.end_token])
    ids = [token for stretch in stretches for token in stretch]

    def scripted(sampler, prediction, output, allowed=None):
        follows = len(output) < len(ids) and list(output) == ids[: len(output)]
        if follows and (allowed is None or allowed[ids[len(output)]]):
            return ids[len(output)]
        return choose(sampler, prediction, output, allowed)

    monkeypatch.setattr(Sampler, "choose", scripted)
    return ids


def spelt(model, ids):
    return b"".join(map(model._family.tokenizer.token_bytes, ids)).decode()
