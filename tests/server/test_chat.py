import json
import logging

import pytest
import tiny
from server.harness import CHAT, bits, body, events, expected, load, parts, refusal, serving, uncached

from visum import Message

PICTURE = tiny.picture(200, 120)


@pytest.fixture(scope="module")
def server():
    with serving(load(context=2048)) as client:
        yield client


def test_a_stream_has_llama_servers_frames(server):
    answer = uncached().ask("Hello", max_tokens=6)
    chunks = events(server.chat(stream=True, logprobs=False, stream_options={"include_usage": True}))
    first, *middle, last, totals = chunks
    assert len({chunk["id"] for chunk in chunks}) == 1
    assert first["choices"][0]["delta"] == {"role": "assistant", "content": None}
    assert "".join(chunk["choices"][0]["delta"]["content"] for chunk in middle) == answer.text.removeprefix(" ")
    assert (last["choices"][0]["delta"], last["choices"][0]["finish_reason"]) == ({}, "length")
    assert totals["choices"] == [] and totals["usage"]["total_tokens"] == len(answer.prompt_ids) + 6
    assert totals["timings"]["predicted_n"] == events(server.chat(stream=True))[-1]["timings"]["predicted_n"] == 6


def test_choices_take_consecutive_seeds(server):
    wanted = [expected([PICTURE, "Hi"], temperature=1.5, seed=7 + index) for index in range(3)]
    fields = {"content": parts([PICTURE, "Hi"]), "n": 3, "temperature": 1.5, "seed": 7}
    response = server.chat(**fields)
    assert [bits(response, index) for index in range(3)] == wanted and wanted[0] != wanted[1]
    assert response.json()["usage"]["completion_tokens"] == sum(len(ids) for ids, _ in wanted)
    streamed = [[], [], []]
    for choice in (chunk["choices"][0] for chunk in events(server.chat(**fields, stream=True))):
        streamed[choice["index"]] += [token["id"] for token in (choice["logprobs"] or {"content": []})["content"]]
    assert streamed == [ids for ids, _ in wanted]


def test_a_stop_string_is_left_out(server):
    text = uncached().ask("Hello", max_tokens=6).text.removeprefix(" ")
    choice = server.chat(stop=text[-3:]).json()["choices"][0]
    assert (choice["message"]["content"], choice["finish_reason"]) == (text[: text.index(text[-3:])], "stop")


def test_top_logprobs(server):
    piece = next(uncached().stream("Hello", top_logprobs=3))
    top = server.chat(top_logprobs=3).json()["choices"][0]["logprobs"]["content"][0]["top_logprobs"]
    assert [(t["id"], bytes(t["bytes"]), t["logprob"]) for t in top] == [
        (t.id, t.bytes, t.logprob) for t in piece.alternatives
    ]


def test_roles_adjacent_texts_and_a_continued_answer(server):
    messages = [
        {"role": "developer", "content": "Be brief."},
        {"role": "user", "content": parts(["One", "Two", PICTURE])},
        {"role": "assistant", "content": " Yes.", "tool_calls": None, "refusal": None},
        {"role": "user", "content": "Why?", "name": "ann"},
        {"role": "assistant", "content": "Because"},
    ]
    turns = [("system", "Be brief."), ("user", ["One\nTwo", PICTURE]), ("assistant", "Yes."), ("user", "Why?")]
    assert bits(server.chat(messages=messages)) == expected([Message(*t) for t in (*turns, ("assistant", "Because"))])


def test_markers_control_tokens_and_paths_stay_text(server):
    for text in ("<image><__media__><end_of_utterance>", "examples/receipt.png"):
        response = server.chat(parts([text]))
        assert bits(response) == expected(text)
        assert response.json()["usage"]["prompt_tokens_details"]["image_tokens"] == 0


def test_cached_tokens_and_switching_the_cache_off(server):
    picture = tiny.picture(100, 100, 5)
    first, second, third = (
        server.chat(parts([picture, text]), **fields).json()["usage"]["prompt_tokens_details"]
        for text, fields in [("One", {}), ("Two", {}), ("Two", {"cache_prompt": False})]
    )
    assert third["cached_tokens"] == 0 <= first["cached_tokens"] < first["image_tokens"] <= second["cached_tokens"]


@pytest.mark.parametrize(
    ("fields", "options"),
    [
        ({"user": "a", "store": True, "novel": [1], "tools": [], "tool_choice": "auto", "typical_p": 1.0}, {}),
        ({"seed": -1, "top_k": -1, "stop": "", "grammar": "", "response_format": {"type": "text"}, "n": None}, {}),
        ({"max_tokens": -1, "n_predict": 3}, {"max_tokens": 3}),
        ({"bad_words": [], "allowed_token_ids": None, "length_penalty": 2, "add_generation_prompt": True}, {}),
        ({"tools": [{"type": "function"}], "tool_choice": "none", "continue_final_message": False}, {}),
        ({"repetition_penalty": 3}, {"repeat_penalty": 3}),
        ({"content": ["Hello"], "verbosity": "low", "parallel_tool_calls": False}, {}),
        ({"max_tokens": 0}, {"max_tokens": 0}),
        ({"logit_bias": {"70": 100}}, {"logit_bias": {70: 100}}),
        ({"logit_bias": [[70, 100], [71, False]]}, {"logit_bias": {70: 100}}),
        ({"response_format": {"type": "json_object"}}, {"schema": {"type": "object"}}),
        ({"response_format": {"type": "json_object", "schema": {"const": 1}}}, {"schema": {"const": 1}}),
        ({"grammar": 'root ::= "a"+'}, {"grammar": 'root ::= "a"+'}),
    ],
)
def test_fields_mean_what_they_do_in_llama_server(server, fields, options):
    assert bits(server.chat(**fields)) == expected("Hello", **options)


def test_the_image_budget_and_counting_tokens(server):
    request = body(parts([PICTURE, "Hi"]), image_max_tokens=100)
    answer = uncached().ask([PICTURE, "Hi"], image_max_tokens=100, max_tokens=6)
    assert bits(server.post("/chat/completions", json=request)) == bits(answer) != expected([PICTURE, "Hi"])
    assert server.post(f"{CHAT}/input_tokens", json=request).json()["input_tokens"] == len(answer.prompt_ids)


def test_the_servers_flags_are_defaults_and_its_token_limit_holds():
    with serving(uncached(), defaults={"max_tokens": 4, "temperature": 2.0, "seed": 1}) as server:
        assert bits(server.chat()) == expected("Hello", max_tokens=4, temperature=2, seed=1)
        assert bits(server.chat(temperature=0, max_tokens=2)) == expected("Hello", max_tokens=2)


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"tools": [{"type": "function"}]}, "tools"),
        ({"modalities": ["text", "audio"]}, "modalities"),
        ({"mirostat": 2}, "mirostat"),
        ({"bad_words": ["cat"]}, "bad_words"),
        ({"allowed_token_ids": [70]}, "allowed_token_ids"),
        ({"truncate_prompt_tokens": 3}, "truncate_prompt_tokens"),
        ({"no_repeat_ngram_size": 3}, "no_repeat_ngram_size"),
        ({"options": {"temperature": 1}}, "options"),
        ({"continue_final_message": True}, "continue_final_message"),
        ({"add_generation_prompt": False}, "add_generation_prompt"),
        ({"messages": [{"role": "user", "content": "Read.", "images": ["AAAA"]}]}, "messages[0].images[0]"),
        ({"repetition_penalty": 0}, "repetition_penalty"),
        ({"repetition_penalty": 1.1, "repeat_penalty": 1.2}, "repetition_penalty"),
        ({"tools": [{"type": "web_search"}]}, "tools"),
        ({"tool_choice": "required"}, "tool_choice"),
        ({"tools": [{"name": "a"}], "tool_choice": {"type": "function", "function": {"name": "b"}}}, "tool_choice"),
        ({"content": 3}, "messages[0].content"),
        ({"temperature": -1}, "temperature"),
        ({"temperature": "1"}, "temperature"),
        ({"max_tokens": True}, "max_tokens"),
        ({"n": 5}, "n"),
        ({"stop": [1]}, "stop[0]"),
        ({"logprobs": False, "top_logprobs": 2}, "top_logprobs"),
        ({"logit_bias": {"cat": 1}}, "logit_bias"),
        ({"response_format": {"type": "xml"}}, "response_format.type"),
        ({"response_format": {"type": "json_object", "schema": {"type": "thing"}}}, "response_format"),
        ({"response_format": {"type": "json_object"}, "grammar": "start: /a/"}, "response_format"),
        ({"json_schema": {"const": "x" * 300_000}}, "json_schema"),
        ({"messages": []}, "messages"),
        ({"messages": [{"role": "narrator", "content": "1"}]}, "messages[0].role"),
        (
            {"messages": [{"role": "assistant", "content": None, "tool_calls": [{}]}]},
            "messages[0].tool_calls[0].function",
        ),
        ({"messages": [{"role": "system", "content": parts([PICTURE])}]}, "messages[0].content[0]"),
        ({"content": [*parts(["Hi"]), {"type": "input_audio", "input_audio": {}}]}, "messages[0].content[1]"),
        ({"content": [{"type": "image_url", "image_url": {}}]}, "messages[0].content[0].image_url.url"),
        ({"content": [{"type": "file", "file": {"file_id": "f"}}]}, "messages[0].content[0].file"),
    ],
)
def test_a_bad_field_is_named(server, fields, param):
    error = refusal(server.chat(**fields))
    assert (error["param"], error["type"]) == (param, "invalid_request_error")


def test_an_unknown_field_is_named_in_the_log_once(server, monkeypatch):
    logged = []
    monkeypatch.setattr(logging.getLogger("uvicorn.error"), "warning", lambda _, name: logged.append(name))
    for _ in range(2):
        assert bits(server.chat(temprature=2, user="ann")) == expected("Hello")
    assert logged == ["temprature"]


def test_a_schema_that_would_hang_the_compiler_is_given_up(server, monkeypatch):
    monkeypatch.setattr("visum.server.settings.COMPILE_SECONDS", 0.5)
    error = refusal(server.chat(json_schema={"type": "object", "required": [f"p{n}" for n in range(20_000)]}))
    assert error["message"].endswith("Simplify it.")


def test_a_prompt_that_does_not_fit(server):
    error = refusal(server.chat("word " * 2100, stream=True))
    assert (error["type"], error["n_ctx"]) == ("exceed_context_size_error", 2048) and error["n_prompt_tokens"] > 2048


@pytest.mark.parametrize("content", [b"", b"{", b"[]", b"null", b"\xff", b"[" * 9999, b'{"a": "\\ud800"}', b"NaN"])
def test_a_body_that_is_not_a_request(server, content):
    refusal(server.post(CHAT, content=content))


def test_a_body_from_curl_or_notepad(server):
    content, headers = json.dumps(body(), indent=1).replace("\n", "\r\n"), {"Content-Type": "text/plain"}
    assert bits(server.post(CHAT, content=content.encode("utf-8-sig"), headers=headers)) == expected("Hello")


def test_a_fault_in_a_stream_is_its_last_event(server, monkeypatch):
    monkeypatch.setattr(server.model._decoder, "step", lambda feeds: (1 / 0 for _ in feeds))
    last = server.chat(stream=True).text.split("\n\n")[-2]
    assert json.loads(last.removeprefix("data: "))["error"] == refusal(server.chat(), 500)


def test_a_client_of_another_protocol_is_told_what_to_use(server):
    assert "POST to /v1/chat/completions" in refusal(server.post("/v1beta/generate", json={}), 404)["message"]
    body = {"messages": [{"role": "user", "content": "Hi"}], "max_new_tokens": 5}
    assert refusal(server.post(CHAT, json=body))["message"].endswith("Use max_tokens.")


def test_status_routes(server):
    before = server.metric("visum_tokens_total", kind="completion")
    server.chat()
    assert f'visum_tokens_total{{kind="completion"}} {before + 6.0}' in server.get("/metrics").text
    props = server.get("/props").json()
    assert props["modalities"]["vision"] and props["default_generation_settings"] == {"n_ctx": 2048}
    assert refusal(server.get("/nowhere"), 404)["type"] == "not_found_error"
    assert server.get(CHAT).headers["allow"] == "POST"
    assert "gives no boxes" in refusal(server.post("/v1/locate", json={"image": ""}))["message"]
