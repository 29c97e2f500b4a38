import http.client
import json

import pytest
import tiny
from server.harness import Gate, events, eventually, load, load_is, parts, refusal, serving, uncached

PROMPT = [tiny.picture(90, 70), "What is it?"]
LABELS = ["cat", "cat food", "Dog"]
BODY = {"messages": [{"role": "user", "content": parts(PROMPT)}], "choices": LABELS}
SCHEMA = {
    "type": "object",
    "properties": {"paid": {"type": "boolean", "description": "whether it is stamped"}},
    "required": ["paid"],
    "additionalProperties": False,
}


@pytest.fixture(scope="module")
def server():
    with serving(load(), defaults={"top_k": 1, "max_tokens": 50}) as client:  # defaults that are for chats alone
        yield client


def test_the_probabilities_are_those_of_the_python_call(server):
    wanted, counted = uncached().choose(PROMPT, choices=LABELS), server.metric("visum_tokens_total", kind="prompt")
    first, again, apart = (
        server.post("/v1/choose", json=BODY | more).json() for more in ({}, {"stream": False}, {"cache_prompt": False})
    )
    for found in first, again, apart:
        assert list(found["probabilities"].items()) == list(wanted.probabilities.items())
        assert (found["best"], found["coverage"]) == (wanted.best, wanted.coverage)
    read = len(wanted.prompt_ids)
    details = {"cached_tokens": read - 1, "image_tokens": wanted.image_tokens}
    assert again["usage"] == {"prompt_tokens": read, "prompt_tokens_details": details}
    assert apart["usage"]["prompt_tokens_details"]["cached_tokens"] == 0
    assert server.metric("visum_tokens_total", kind="prompt") == counted + 3 * read


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"choices": ["cat"]}, "choices"),
        ({"choices": ["cat", 2]}, "choices[1]"),
        ({"choices": ["cat", "cat"]}, "choices"),
        ({"temperature": 0.5}, "temperature"),
        ({"response_format": {"type": "json_object"}}, "response_format"),
        ({"think": True}, "think"),
        ({"mirostat": 1}, "mirostat"),
        ({"image_max_tokens": 0}, "image_max_tokens"),
        ({"image": "AAAA"}, "image"),
    ],
)
def test_a_bad_field_is_named(server, fields, param):
    assert refusal(server.post("/v1/choose", json=BODY | fields))["param"] == param


def test_a_client_that_leaves_stops_the_work(server, monkeypatch):
    gate, active = Gate(server.model, monkeypatch), server.model._engine.scheduler.active
    connection = http.client.HTTPConnection("127.0.0.1", server.base_url.port)
    connection.request("POST", "/v1/choose", json.dumps(BODY))
    eventually(lambda: active)
    connection.close()
    eventually(lambda: not active and load_is(server, 0, 0)())
    gate.open.set()


def test_a_chat_with_a_schema_has_confidence_and_can_show_the_schema(server):
    wanted = uncached().ask("Hello", schema=SCHEMA, show_schema=True)
    fields = {"json_schema": SCHEMA, "show_schema": True, "max_tokens": 50}
    whole, streamed = server.chat(**fields).json(), events(server.chat(**fields, stream=True))
    assert whole["usage"]["prompt_tokens"] == len(wanted.prompt_ids)
    assert 0 < wanted.confidence["paid"] < 1
    assert whole["choices"][0]["confidence"] == streamed[-1]["choices"][0]["confidence"] == wanted.confidence
    assert "confidence" not in server.chat().json()["choices"][0]
