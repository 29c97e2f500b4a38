"""The other forms in which Qwen's and Kimi's files come, and the templates for files that have none."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import tiny
from families.test_published import load_quietly
from tiny.variants import Pair, assert_matches, copy, edit_tensors, family, load

from visum import Message
from visum.engine.messages import render
from visum.errors import ModelError, RequestError
from visum.ops.tensor import Tensor
from visum.text.parts import Text

QKV = {"attn_qkv": ("attn_q", "attn_k", "attn_v")}
GATE_UP = {"ffn_gate_up_exps": ("ffn_gate_exps", "ffn_up_exps")}
DELTA = {"attn_qkv_gate": ("attn_qkv", "attn_gate"), "ssm_beta_alpha": ("ssm_beta", "ssm_alpha")}


def stack(tensors, stacked, parts):
    firsts = [name for name in tensors if f".{parts[0]}." in name]
    assert firsts
    for first in firsts:
        values = [tensors.pop(first.replace(parts[0], part)).to_float() for part in parts]
        tensors[first.replace(parts[0], stacked)] = Tensor.from_floats(np.concatenate(values, int(values[0].ndim == 3)))


@pytest.mark.parametrize(
    ("name", "stacks"),
    [("qwen2-vl", QKV), ("qwen3-vl-moe", QKV | GATE_UP), ("qwen3.5", DELTA), ("qwen3.5-moe", DELTA | QKV | GATE_UP)],
)
def test_tensors_that_llama_cpps_converter_stacks(name, stacks, tmp_path):
    pair = Pair(name, tmp_path)
    for entry in stacks.items():
        stack(pair.text.tensors, *entry)
    assert_matches(load_quietly(*pair.save()), [tiny.case(name, "tall")])


def test_an_earlier_qwen35_file_with_a_draft_layer(tmp_path):
    """It gives the kinds of layer by their interval, and the shared expert's gate as a vector."""
    pair = Pair("qwen3.5-moe", tmp_path)
    pair.text.drop("qwen35moe.attention.recurrent_layers")
    pair.text.keys |= {"qwen35moe.block_count": 3, "qwen35moe.nextn_predict_layers": 1}
    tensors = pair.text.tensors
    tensors |= {name: t.reshape(t.shape[1]) for name, t in tensors.items() if "ffn_gate_inp_shexp" in name}
    tensors |= {name.replace("blk.1.", "blk.2."): t for name, t in tensors.items() if name.startswith("blk.1.")}
    tensors["blk.2.nextn.enorm.weight"] = tensors["output_norm.weight"]
    assert_matches(load_quietly(*pair.save()), [tiny.case("qwen3.5-moe", "tall")])


def test_a_qwen35_checkpoint_with_single_experts_and_a_draft_layer(tmp_path):
    folder = copy("qwen3.5-moe", tmp_path)
    with edit_tensors(folder) as tensors:
        for experts in [name.removesuffix("down_proj") for name in tensors if name.endswith("experts.down_proj")]:
            stacks = *np.split(tensors.pop(f"{experts}gate_up_proj"), 2, axis=1), tensors.pop(f"{experts}down_proj")
            for part, matrices in zip(("gate", "up", "down"), stacks, strict=True):
                tensors |= {f"{experts}{n}.{part}_proj.weight": matrix.copy() for n, matrix in enumerate(matrices)}
        tensors["mtp.layers.0.input_layernorm.weight"] = tensors["mtp.norm.weight"] = np.ones(64, np.float32)
    assert_matches(load_quietly(folder), [tiny.case("qwen3.5-moe", "tall")])


@pytest.mark.parametrize(
    ("name", "other"), [("qwen2.5-vl", "<|endoftext|>"), ("qwen3.5", "<|endoftext|>"), ("kimi-vl", "[EOS]")]
)
def test_a_published_gguf_file_stops_at_both_end_tokens(name, other, tmp_path):
    described = family(*Pair(name, tmp_path).save())
    assert described.end_tokens == {described.token("<|im_end|>"), described.token(other)}


def own_prompt(described, messages, **arguments):
    parts = render(described, described.built_in_template(), messages, [], None, False, None, arguments)
    text = "".join(part.text if isinstance(part, Text) else "@" for part in parts)
    return text.replace("<|im_start|>", "[").replace("<|im_end|>\n", "]")


PICTURE = Path("picture.png")
TALK = [
    Message("user", [PICTURE, " What? "]),
    Message("assistant", "A cat.", "Whiskers."),
    Message("user", ["Or ", PICTURE]),
]


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        (
            "qwen2-vl",
            "[system\nYou are a helpful assistant.][user\n@ What? ][assistant\nA cat.][user\nOr @][assistant\n",
        ),
        ("qwen3-vl", "[user\n@ What? ][assistant\nA cat.][user\nOr @][assistant\n"),
        ("qwen3.5", "[user\n@ What?][assistant\nA cat.][user\nOr @][assistant\n<think>\n"),
    ],
)
def test_the_built_in_templates(name, expected):
    described = family(tiny.checkpoint(name))
    assert own_prompt(described, TALK) == expected
    assert own_prompt(described, TALK, add_vision_id=True) == expected.replace("@", "Picture {}: @").format(1, 2)
    turns = expected[expected.index("[user") :]
    assert own_prompt(described, [Message("system", "Be brief."), *TALK]) == f"[system\nBe brief.]{turns}"


@pytest.mark.parametrize(("width", "layers", "thinks"), [(1024, 24, False), (2048, 24, False), (2560, 32, True)])
def test_only_the_larger_qwen35_think_by_default(width, layers, thinks):
    described, question = family(tiny.checkpoint("qwen3.5")), [Message("user", "Hi")]
    described.decoder = replace(described.decoder, width=width, layers=layers)
    on, off = (f"[user\nHi][assistant\n<think>\n{end}" for end in ("", "\n</think>\n\n"))
    assert own_prompt(described, question) == (on if thinks else off)
    assert [own_prompt(described, question, enable_thinking=think) for think in (True, False)] == [on, off]


def test_qwen35_keeps_only_the_reasoning_after_the_last_question():
    described = family(tiny.checkpoint("qwen3.5"))
    inline = [TALK[0], Message("assistant", "<think>\nWhiskers.\n</think>\n\nA cat."), TALK[2]]
    assert own_prompt(described, inline) == own_prompt(described, TALK)
    assert own_prompt(described, TALK[:2]) == "[user\n@ What?][assistant\n<think>\nWhiskers.\n</think>\n\nA cat."


def test_qwen35_takes_a_late_system_message_as_the_users_and_none_with_a_picture():
    described = family(tiny.checkpoint("qwen3.5"))
    late = [*TALK[:2], Message("user", "Why?"), Message("system", "Late.")]
    assert own_prompt(described, late) == own_prompt(described, [*TALK[:2], Message("user", "Why?\nLate.")])
    with pytest.raises((ModelError, RequestError), match="cannot hold a picture"):
        own_prompt(described, [Message("system", [PICTURE]), *TALK])


@pytest.mark.parametrize("think", [None, False])
def test_a_follow_up_reuses_the_delta_nets_state_though_the_reasoning_is_dropped(think, tmp_path):
    pair = Pair("qwen3.5", tmp_path)
    pair.text.drop("tokenizer.chat_template")
    model = load(*pair.save(), cache_mb=0)
    chat, options = model.chat(), {"max_tokens": 4, "think": think}
    first = chat.ask("What is it?", tiny.picture(90, 70), **options)
    assert (bool(first.reasoning), bool(first.text)) == (think is None, think is False)
    second = chat.ask("And then?", **options)
    opening = model._family.token("<think>")
    assert second.cached_tokens == first.prompt_ids.index(opening)
    assert second.prompt_ids.count(opening) == 1
    assert second.logprobs == model.ask(chat.messages[:-1], **options).logprobs
