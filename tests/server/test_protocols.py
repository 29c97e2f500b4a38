"""What goes over the wire in each protocol: pictures wherever clients put them, errors, and Ollama's habits."""

import base64
import json
import math
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
import tiny
from documents.scripted import save_pdf
from server.harness import (
    CHAT,
    Gate,
    bits,
    data_url,
    encoded,
    eventually,
    expected,
    image,
    load,
    load_is,
    parts,
    refusal,
    serving,
    uncached,
)

import visum
from visum import Message
from visum.server import settings as limits
from visum.server.offers import offer_loaded
from visum.server.protocols.ollama_request import OllamaChatRequest
from visum.server.settings import Settings

PICTURE = tiny.picture(90, 70)
BASE64 = base64.b64encode(encoded(PICTURE)).decode()
URL = data_url(encoded(PICTURE))
HI = [{"role": "user", "content": "Hi"}]
MESSAGES, RESPONSES, OLLAMA, GENERATE = "/v1/messages", "/v1/responses", "/api/chat", "/api/generate"
BODIES = {
    CHAT: {"messages": HI},
    "/v1/completions": {"prompt": "Hi"},
    RESPONSES: {"input": "Hi"},
    MESSAGES: {"messages": HI},
    OLLAMA: {"messages": HI},
    GENERATE: {"prompt": "Hi"},
}


@pytest.fixture(scope="module")
def server():
    with serving(load(), defaults={"max_tokens": 6}) as client:
        yield client


def user(content, **more):
    return {"messages": [{"role": "user", "content": content, **more}]}


def message_of(response, status=400):
    """Of an error, which must be in its route's shape."""
    assert response.status_code == status, response.text
    body, path = response.json(), response.url.path
    if path.startswith("/api/"):
        assert body.keys() == {"error"} and isinstance(body["error"], str)
        return body["error"]
    if path.startswith(MESSAGES):
        kinds = {400: "invalid_request", 401: "authentication", 404: "not_found", 429: "rate_limit", 503: "overloaded"}
        kind = "request_too_large" if status == 413 else f"{kinds[status]}_error"
        assert body == {"type": "error", "error": {"type": kind, "message": body["error"]["message"]}}
        return body["error"]["message"]
    return refusal(response, status)["message"]


@pytest.mark.parametrize(
    ("fields", "prompt"),
    [
        (user("Read.", images=[BASE64]), [PICTURE, "Read."]),
        (user([image(URL), "Read."]), [PICTURE, "Read."]),
        (user(image(URL)), [PICTURE]),
        (
            {"messages": [*HI, {"role": "assistant", "content": None}, *HI]},
            [Message("user", "Hi"), Message("assistant", ""), Message("user", "Hi")],
        ),
        (
            {"messages": [*HI, {"role": "assistant", "content": "It says"}]}
            | {"continue_final_message": True, "add_generation_prompt": False},
            [Message("user", "Hi"), Message("assistant", "It says")],
        ),
        (
            {"messages": [*HI, {"role": "tool", "content": [image(URL)], "tool_call_id": "c1"}]},
            [Message("user", "Hi"), Message("tool", [PICTURE], tool_call_id="c1")],
        ),
        (user("Hi", id="m1", images=[], files=None) | {"metadata": {"file": "a.png"}}, "Hi"),
    ],
)
def test_ordinary_requests(server, fields, prompt):
    assert bits(server.chat(**fields)) == expected(prompt)


@pytest.mark.parametrize(
    ("path", "fields", "place"),
    [
        *((path, {"images": [BASE64]}, "images") for path in BODIES if path != GENERATE),
        *((path, {"extra": {"x": [URL]}}, "extra") for path in BODIES),
        ("/v1/completions", {"image_data": [{"data": "AAAA", "id": 1}]}, "image_data"),
        ("/v1/completions", {"multi_modal_data": {"image": "a.png"}}, "multi_modal_data"),
        (CHAT, user("Hi", image="a.png"), "messages[0].image"),
        (CHAT, user("Hi", experimental_attachments=[{"url": "a.png"}]), "messages[0].experimental_attachments"),
        (
            CHAT,
            user([{"type": "text", "text": "Hi", "image_url": {"url": "a.png"}}]),
            "messages[0].content[0].image_url",
        ),
        (CHAT, user([image(URL) | {"second": BASE64}]), "messages[0].content[0].second"),
        (CHAT, user([{"image_url": URL}]), "messages[0].content[0]"),
        (CHAT, user(["Hi", URL]), "messages[0].content[1]"),
        (CHAT, user([{"type": "input_image", "image_url": URL}]), "messages[0].content[0]"),
        (CHAT, {"messages": [{"role": "system", "images": [BASE64]}, *HI]}, "messages[0].images[0]"),
        (CHAT, {"messages": [*HI, {"role": "assistant", "content": parts([PICTURE])}]}, "messages[1].content[0]"),
        (MESSAGES, user("Hi", images=[BASE64]), "messages[0].images"),
        (MESSAGES, user([image(URL)]), "messages[0].content[0]"),
        (MESSAGES, {"system": [{"type": "image", "source": {"type": "base64", "data": BASE64}}]}, "system[0]"),
        (
            MESSAGES,
            user([{"type": "image", "source": {"type": "file", "file_id": "f"}}]),
            "messages[0].content[0].source",
        ),
        (RESPONSES, {"input": [{"type": "image_generation_call", "result": BASE64}]}, "input[0]"),
        (
            RESPONSES,
            {"input": user([{"type": "input_image", "file_id": "f"}])["messages"]},
            "input[0].content[0].file_id",
        ),
        (OLLAMA, {"options": {"images": [BASE64]}}, "images"),
        (OLLAMA, {"messages": [], "prompt": "Hi"}, "prompt"),
        (GENERATE, {"prompt": "", **user("Hi", images=[BASE64])}, "messages"),
        (GENERATE, {"prompt": "", "images": ["no picture"]}, "image 1 (images[0])"),
    ],
)
def test_a_picture_is_never_dropped(server, path, fields, place):
    assert message_of(server.post(path, json=BODIES[path] | fields)).startswith((f"{place}:", f"{place} is "))


@pytest.mark.parametrize(
    ("path", "fields", "words"),
    [
        (
            CHAT,
            {"prediction": {"type": "content", "content": 3}},
            "content: it must be a string or a list of parts, not 3",
        ),
        (CHAT, {"prediction": "text"}, "prediction: it must be a JSON object"),
        (CHAT, {"messages": [{"role": "user", "text": "Hi"}]}, "it has 'text', and no content"),
        (CHAT, user("Hi", function_call={"name": "f", "arguments": "{"}), "arguments: they are not valid JSON"),
        (CHAT, user("Hi", function_call={"name": "f"}), "a user message cannot call tools"),
        (CHAT, {"novel": list(range(20_000))}, "novel: it is unknown, and has over 10,000 values"),
        ("/v1/completions", {"prompt": [1, 2]}, "does not take token ids"),
        ("/v1/completions", {"suffix": "end"}, "cannot fill in the middle"),
        ("/v1/completions", {"echo": True, "logprobs": 1}, "no log-probabilities for a prompt"),
        (RESPONSES, {"conversation": "c"}, "conversation: visum stores no responses"),
        (RESPONSES, {"input": [{"type": "item_reference", "id": "m"}]}, "input[0]: visum stores no responses"),
        (RESPONSES, {"background": True}, "Use stream"),
        (RESPONSES, {"tools": [{"type": "web_search"}]}, "runs no tools of its own"),
        (MESSAGES, {"tools": [{"type": "bash_20250124", "name": "bash"}]}, "tools[0].type: only Anthropic's"),
        (
            MESSAGES,
            user([{"type": "tool_use", "id": "a", "name": "f", "input": {}}]),
            "content[0]: tool_use is not for",
        ),
        (MESSAGES, {"temperature": -1}, "temperature must be"),
        (OLLAMA, {"options": {"mirostat": 2}}, "does not take mirostat"),
        (OLLAMA, {"response_format": {"type": "json_object"}}, "does not take response_format"),
        (OLLAMA, {"think": "false"}, "think: Input should be a valid boolean"),
        (OLLAMA, {"keep_alive": "soon"}, "keep_alive: it must be a number of seconds"),
        (OLLAMA, {"format": "xml"}, 'format: it must be "json" or a JSON schema'),
        (GENERATE, {"context": [1, 2]}, "Use /api/chat"),
        (GENERATE, {"template": "{{ .Prompt }}"}, "set raw"),
        (GENERATE, {"raw": True, "prompt": "[img-1]", "images": [BASE64]}, "one that was not sent"),
    ],
)
def test_what_cannot_be_honoured_is_named(server, path, fields, words):
    assert words in message_of(server.post(path, json=BODIES[path] | fields))


def test_the_guards_errors_are_in_each_protocols_shape(monkeypatch):
    def statuses(status, path_end="", **request):
        for path, body in BODIES.items():
            message_of(server.post(path + path_end, json=body, **request), status)

    model, loaded = load(), threading.Event()
    with serving(model, loaded=loaded, api_keys=("key",), parallel=1, queue=0) as server, ThreadPoolExecutor() as pool:
        statuses(401)
        server.headers["X-Api-Key"] = "key"
        statuses(503)
        loaded.set()
        eventually(lambda: server.get("/health").status_code == 200)
        statuses(404, "x/y")
        with monkeypatch.context() as small:
            small.setattr(limits, "LARGEST_BODY", 5)
            statuses(413)
        gate, running = Gate(model, monkeypatch), pool.submit(server.chat)
        eventually(load_is(server, 1, 0))
        statuses(429)
        gate.open.set()
        assert running.result().status_code == 200


@pytest.mark.parametrize(
    ("path", "sign"), [(RESPONSES, ":"), (MESSAGES, 'data: {"type":"ping"}'), (OLLAMA, '"content":""},"done":false}')]
)
def test_a_silent_stream_is_kept_alive(server, path, sign, monkeypatch):
    monkeypatch.setattr(limits, "KEEP_ALIVE_SECONDS", 0.01)
    gate = Gate(server.model, monkeypatch)
    with server.stream("POST", path, json=BODIES[path] | {"stream": True}) as response:
        signs = (line for line in response.iter_lines() if line.endswith(sign))
        assert next(signs) and next(signs)
        gate.open.set()
        list(signs)


def test_documents_become_pages_or_text(server, tmp_path):
    save_pdf(tmp_path / "a.pdf", ["One"], ["Two"])
    pdf, pages = base64.b64encode((tmp_path / "a.pdf").read_bytes()).decode(), visum.read_pages(tmp_path / "a.pdf")
    wanted = uncached().ask(["Minutes", *pages, "Notes\nSum up."], max_tokens=6, image_max_tokens=16)
    blocks = [
        {"type": "document", "title": "Minutes", "source": {"type": "base64", "data": pdf}},
        {"type": "document", "source": {"type": "text", "data": "Notes"}},
        "Sum up.",
    ]
    reply = server.post(MESSAGES, json=user(blocks) | {"image_max_tokens": 16}).json()
    content = ["Minutes", {"type": "input_file", "file_data": pdf}, "Notes", "Sum up."]
    response = server.post(RESPONSES, json={"input": user(content)["messages"], "image_max_tokens": 16}).json()
    assert reply["content"][0]["text"] == response["output"][0]["content"][0]["text"] == wanted.text.removeprefix(" ")
    assert response["usage"]["input_tokens"] == len(wanted.prompt_ids)


def test_in_a_raw_prompt_control_tokens_count_and_markers_do_not(server):
    def count(prompt):
        return server.post("/v1/completions", json={"prompt": prompt}).json()["usage"]["prompt_tokens"]

    as_text = len(uncached().ask("<image>", max_tokens=0).prompt_ids) - len(
        uncached().ask("<", max_tokens=0).prompt_ids
    )
    assert (count("<end_of_utterance>"), count("<image>")) == (count("<"), count("<") + as_text)
    other = tiny.picture(60, 60, 3)
    sent = {"prompt": "A[img-0]B", "images": [BASE64, data_url(encoded(other))], "raw": True, "stream": False}
    wanted = uncached().ask([other, "A", PICTURE, "B"], raw=True, max_tokens=6)
    assert server.post(GENERATE, json=sent).json()["response"] == wanted.text


def test_ollama_as_curl_calls_it(server):
    options = {"temperature": 1.5, "seed": 3, "top_k": 40.0, "num_predict": -1, "mirostat": 0, "num_gpu": 99}
    form = {"Content-Type": "application/x-www-form-urlencoded"}
    response = server.post(GENERATE, content=json.dumps({"prompt": "Hi", "options": options}), headers=form)
    assert response.headers["content-type"] == "application/x-ndjson"
    wanted = uncached().ask("Hi", max_tokens=6, temperature=1.5, seed=3, top_k=40).text.removeprefix(" ")
    assert "".join(json.loads(line)["response"] for line in response.text.splitlines()) == wanted
    assert [server.head(path).status_code for path in ("/", "/api/tags", "/api/version")] == [200] * 3
    assert tuple(map(int, server.get("/api/version").json()["version"].split("."))) >= (0, 12)


def test_ollamas_empty_requests_load_and_unload(monkeypatch):
    offer = replace(offer_loaded(uncached(), Settings()), load=load)
    monkeypatch.setattr(
        "visum.server.running.Server.serve_model",
        lambda self, _, ready: self.serve_models(lambda: [replace(offer, name=name) for name in ("a", "b:7b")], ready),
    )
    with serving(None) as server:

        def names(route):
            return [model["name"] for model in server.get(route).json()["models"]]

        assert (names("/api/tags"), names("/api/ps")) == (["a:latest", "b:7b"], [])
        reply = server.post(GENERATE, json={"model": "a:latest", "keep_alive": -1}).json()
        assert (reply["model"], reply["response"], reply["done_reason"]) == ("a:latest", "", "load")
        assert names("/api/ps") == ["a:latest"]
        assert (
            server.post(OLLAMA, json={"model": "a", "messages": [], "keep_alive": 0}).json()["done_reason"] == "unload"
        )
        eventually(lambda: not names("/api/ps"))
        for path, body in (*BODIES.items(), ("/api/show", {})):
            assert "This server has a, b:7b" in message_of(server.post(path, json=body | {"model": "b"}), 404)


@pytest.mark.parametrize(
    ("given", "seconds"),
    [(None, None), (0, 0), ("0s", 0), (2.5, 2.5), ("300", 300), ("1h30m", 5400), ("500ms", 0.5), ("-1.0s", math.inf)],
)
def test_keep_alive_is_read_as_ollama_reads_it(given, seconds):
    assert OllamaChatRequest.model_validate({"keep_alive": given}).keep_seconds == seconds
