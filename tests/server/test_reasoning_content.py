import base64

import pytest
import tiny
from api.thinkers import script, thinker
from server.harness import CHAT, bits, body, data_url, events, image, parts, refusal, serving, uncached

from visum import Message

WAV = b"RIFF\x24\0\0\0WAVEfmt " + bytes(32)


def test_reasoning_content_whole_and_streamed(monkeypatch):
    model = thinker(monkeypatch)
    ids = script(monkeypatch, model, "Hm é\n</think>\n\nOk")
    with serving(model) as server:
        whole = server.chat(max_tokens=99)
        deltas = [chunk["choices"][0]["delta"] for chunk in events(server.chat(max_tokens=99, stream=True))]
    assert whole.json()["choices"][0]["message"] == {"role": "assistant", "content": "Ok", "reasoning_content": "Hm é"}
    assert bits(whole)[0] == ids
    assert ["".join(delta.get(key) or "" for delta in deltas) for key in ("reasoning_content", "content")] == [
        "Hm é",
        "Ok",
    ]


def test_a_request_overrides_the_servers_settings(monkeypatch):
    model = thinker(monkeypatch)
    standing = {"note": "N", "reasoning_effort": "low"}
    with serving(model, defaults={"think": True, "template_arguments": standing}) as server:
        for fields, think, arguments in [
            ({}, True, standing),
            ({"think": False}, False, {"note": "N"}),
            ({"reasoning_effort": "none"}, False, {"note": "N"}),
            ({"enable_thinking": False}, False, {"note": "N"}),
            ({"thinking": {"type": "disabled"}}, False, {"note": "N"}),
            ({"reasoning": {"enabled": False}}, False, {"note": "N"}),
            ({"reasoning": {"effort": "high"}}, True, standing | {"reasoning_effort": "high"}),
            ({"reasoning_effort": "high"}, True, standing | {"reasoning_effort": "high"}),
            ({"chat_template_kwargs": {"enable_thinking": False, "note": "M"}}, False, {"note": "M"}),
            ({"chat_template_kwargs": {"style": "end"}}, True, standing | {"style": "end"}),
        ]:
            expected = model.ask("Hello", max_tokens=6, think=think, template_arguments=arguments)
            assert bits(server.chat(**fields)) == bits(expected), fields
        for fields, param in [
            ({"chat_template_kwargs": {"messages": []}}, "chat_template_kwargs"),
            ({"reasoning_effort": "none", "think": True}, "reasoning_effort"),
            ({"reasoning_format": "none"}, "reasoning_format"),
            ({"enable_thinking": False, "think": True}, "enable_thinking"),
            ({"reasoning": {"exclude": True}}, "reasoning.exclude"),
            ({"thinking_budget_tokens": -2}, "thinking_budget_tokens"),
        ]:
            assert refusal(server.chat(**fields))["param"] == param


def test_a_budget_holds_under_each_protocols_name(monkeypatch):
    model = thinker(monkeypatch)
    script(monkeypatch, model, "abcdefgh, " * 9)
    cut, standing = (model.ask("Hello", max_tokens=12, reasoning_budget=budget) for budget in (3, 6))
    assert cut.reasoning and len(cut.reasoning) < len(standing.reasoning) and cut.text
    names = "reasoning_budget", "reasoning_budget_tokens", "thinking_budget_tokens", "thinking_token_budget"
    anthropic = {"thinking": {"type": "enabled", "budget_tokens": 3}}
    with serving(model, defaults={"reasoning_budget": 6}) as server:
        for fields in (*({name: 3} for name in names), {"reasoning": {"max_tokens": 3}}, anthropic):
            assert bits(server.chat(max_tokens=12, **fields)) == bits(cut), fields
        assert bits(server.chat(max_tokens=12, thinking_budget=-1)) == bits(standing)
        blocks = server.post("/v1/messages", json=body(max_tokens=12, **anthropic)).json()["content"]
        assert (blocks[0]["thinking"], blocks[1]["text"].strip()) == (cut.reasoning, cut.text.strip())
        asked = body(options={"num_predict": 12, "thinking_budget": 3}, max_tokens=None, stream=False)
        assert server.post("/api/chat", json=asked).json()["message"]["thinking"] == cut.reasoning


@pytest.mark.parametrize("key", ["reasoning_content", "reasoning"])
def test_reasoning_in_a_history_goes_to_the_template(monkeypatch, key):
    model = thinker(monkeypatch)
    turns = [Message("user", "a"), Message("assistant", "", "why"), Message("user", "c")]
    sent = [{"role": "user", "content": "a"}, {"role": "assistant", "content": None, key: "why"}]
    with serving(model) as server:
        reply = server.chat(messages=[*sent, {"role": "user", "content": "c"}], chat_template_kwargs={"keep": True})
    assert bits(reply) == bits(model.ask(turns, max_tokens=6, template_arguments={"keep": True}))


def test_follow_ups_reuse_a_recurrent_state(monkeypatch):
    model = thinker(monkeypatch, name="lfm2-vl", cache_mb=64)
    script(monkeypatch, model, "Hm</think>Ok")
    messages, shared, block = [], 0, len(model._family.tokenizer.encode_stretches(["<think>\n"])[0])
    with serving(model) as server:
        for content in (parts([tiny.picture(90, 70), "What?"]), "Why?", "How?"):
            messages.append({"role": "user", "content": content})
            reply, fresh = (server.chat(messages=messages, max_tokens=99, cache_prompt=c) for c in (True, False))
            usage = reply.json()["usage"]
            assert (usage["prompt_tokens_details"]["cached_tokens"], bits(reply)) == (shared, bits(fresh))
            messages.append(reply.json()["choices"][0]["message"])
            shared = usage["prompt_tokens"] - block


def test_a_model_that_neither_thinks_nor_hears():
    with serving(uncached()) as server:
        unchanged = {"reasoning_effort": "none", "reasoning_format": "none", "chat_template_kwargs": {"a": 1}}
        unchanged |= {"thinking": False, "reasoning": {"exclude": True}, "thinking_budget_tokens": 0}
        assert bits(reply := server.chat(**unchanged)) == bits(server.chat())
        assert reply.json()["choices"][0]["message"].keys() == {"role", "content"}
        assert bits(server.chat(reasoning_effort="high")) == bits(server.chat(think=True)) == bits(reply)
        for part, words in [
            ({"type": "input_audio", "input_audio": {"data": base64.b64encode(WAV).decode()}}, "input_audio is audio"),
            ({"type": "audio_url", "audio_url": {"url": data_url(WAV)}}, "audio_url is audio"),
            (image(data_url(WAV)), "is audio (WAV)"),
            ({"type": "file", "file": {"file_data": data_url(WAV)}}, "is audio (WAV)"),
        ]:
            error = refusal(server.post(CHAT, json=body([part])))
            assert words in error["message"] and error["param"] == "messages[0].content[0]"
