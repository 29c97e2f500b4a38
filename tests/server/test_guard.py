import json
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import tiny
from server.harness import (
    CHAT,
    Gate,
    bits,
    body,
    eventually,
    expected,
    load,
    load_is,
    parts,
    post_and_wait,
    refusal,
    serving,
    uncached,
)

from visum.media.pages import Document
from visum.server import settings as limits


@pytest.fixture(scope="module")
def server():
    with serving(uncached(), origins=("https://app.test",)) as client:
        yield client


def test_only_this_machines_names_are_served(server):
    for host in ("localhost", "LOCALHOST:1", "127.0.0.1:80", "[::1]:8080", "[::1]", "app.test"):
        assert server.get("/health", headers={"Host": host}).status_code == 200
    for host in ("other.test", "localhost.other.test", "127.0.0.1.other.test:80", ""):
        refusal(server.get("/", headers={"Host": host}), 403)


@pytest.mark.parametrize(
    "headers",
    [
        {"Origin": "http://other.test"},
        {"Origin": "null"},
        {"Origin": "http://127.0.0.1"},
        {"Sec-Fetch-Site": "same-site"},
    ],
)
def test_another_origin_cannot_make_the_server_work(server, headers):
    before = server.metric("visum_first_token_seconds_count")
    response = server.chat(headers=headers | {"Content-Type": "text/plain"})
    refusal(response, 403)
    assert "access-control-allow-origin" not in response.headers
    assert server.metric("visum_first_token_seconds_count") == before


def test_the_own_and_the_listed_origins_can(server):
    assert bits(server.chat(headers={"Origin": server.url})) == expected("Hello")
    asking = {"Origin": "https://app.test", "Access-Control-Request-Method": "POST"}
    for response in (server.options(CHAT, headers=asking), server.chat(headers=asking)):
        assert (response.status_code, response.headers["access-control-allow-origin"]) == (200, "https://app.test")


def test_api_keys():
    with serving(uncached(), api_keys=("one", "zwölf")) as server:
        for headers in ({"Authorization": "bearer one"}, {"X-Api-Key": "zwölf".encode()}):
            assert bits(server.chat(headers=headers)) == expected("Hello")
        for headers in ({}, {"Authorization": "Bearer on"}, {"Authorization": "one"}, {"X-Api-Key": ""}):
            assert refusal(server.chat(headers=headers), 401)["type"] == "authentication_error"
        paths = "/", "/health", "/static/page.js", "/props", "/metrics", "/v1/models", "/static/%2e%2e/app.py"
        assert [server.get(path).status_code for path in paths] == [200, 200, 200, 401, 401, 401, 404]


def test_health_is_503_while_loading():
    with serving(uncached(), loaded=(loaded := threading.Event())) as server:
        assert refusal(server.get("/health"), 503) == refusal(server.chat(), 503)
        loaded.set()
        eventually(lambda: server.get("/health").json() == {"status": "ok"})


def test_limits_on_a_body(server, monkeypatch):
    with post_and_wait(server, {}, length=limits.LARGEST_BODY + 1) as connection:
        assert connection.recv(12) == b"HTTP/1.1 413"
    refusal(server.post(CHAT, content=b"[" + b"{}," * 600_000 + b"1]"), 413)
    monkeypatch.setattr(limits, "LARGEST_BODY", 1000)
    refusal(server.post(CHAT, content=iter([b" " * 600] * 2)), 413)
    monkeypatch.setattr(limits, "UPLOAD_SECONDS", 0.05)
    with post_and_wait(server, {}, length=100) as connection:
        assert connection.recv(12) == b"HTTP/1.1 408"


def test_the_queue_is_bounded_and_holds_no_decoded_picture(monkeypatch):
    model, picture, renders, render = load(), tiny.picture(100, 100), [], Document.render
    gate = Gate(model, monkeypatch)
    monkeypatch.setattr(Document, "render", lambda *arguments: renders.append(1) or render(*arguments))
    with serving(model, parallel=1, queue=2) as server, ThreadPoolExecutor(3) as pool:
        responses = [pool.submit(server.chat, parts([picture])) for _ in range(2)]
        eventually(load_is(server, 1, 1))
        with monkeypatch.context() as patch:
            patch.setattr(limits, "ALL_BODIES", 2 * len(json.dumps(body(parts([picture])))) + 10_000)
            assert "pictures fill the queue" in refusal(server.chat(parts([picture])), 429)["message"]
        responses.append(pool.submit(server.chat, parts([picture])))
        eventually(load_is(server, 1, 2))
        assert server.chat().headers["retry-after"] == "1" and refusal(server.chat(), 429)
        assert len(renders) <= 1
        gate.open.set()
        assert [bits(response.result()) for response in responses] == [expected([picture])] * 3


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_leaves_frees_its_slot_or_its_place_in_the_queue(stream, monkeypatch):
    model = load()
    gate = Gate(model, monkeypatch)
    with serving(model, parallel=1, queue=1) as server:
        with post_and_wait(server, body(stream=stream)):
            eventually(lambda: model._engine.scheduler.active)
            with post_and_wait(server, body(stream=stream)):
                eventually(load_is(server, 1, 1))
            eventually(load_is(server, 1, 0))
        eventually(load_is(server, 0, 0))
        eventually(lambda: server.metric("visum_responses_total", route=CHAT, status="499") == 2 - stream)
        assert not model._engine.scheduler.active
        gate.open.set()
        assert bits(server.chat()) == expected("Hello")


def test_a_silent_stream_is_kept_alive(monkeypatch):
    model = load()
    Gate(model, monkeypatch)
    monkeypatch.setattr(limits, "KEEP_ALIVE_SECONDS", 0.01)
    with serving(model) as server, server.stream("POST", CHAT, json=body(stream=True)) as response:
        assert ":" in response.iter_lines()


@pytest.mark.parametrize("in_time", [True, False])
def test_stopping_lets_answers_finish_within_the_bound(in_time, monkeypatch):
    model = load()
    gate = Gate(model, monkeypatch)
    with serving(model, shutdown_seconds=120 if in_time else 0.2) as server, ThreadPoolExecutor() as pool:
        whole, streamed = pool.submit(server.chat), pool.submit(server.chat, stream=True)
        eventually(lambda: len(model._engine.scheduler.active) == 2)
        server.server.should_exit = True
        eventually(lambda: not server.server.servers[0].is_serving())
        if in_time:
            gate.open.set()
            assert bits(whole.result()) == expected("Hello") and streamed.result().text.endswith("[DONE]\n\n")
        else:
            assert refusal(whole.result(), 503)["message"] in streamed.result().text
