"""A real server on a free loopback port, in this process."""

import base64
import io
import json
import socket
import threading
import time
import warnings
from contextlib import contextmanager
from functools import cache

import pytest
import tiny
from PIL import Image

import visum

for package in ("fastapi", "uvicorn", "prometheus_client", "httpx"):
    pytest.importorskip(package, reason="needs the serve extra")

import httpx  # noqa: E402

from visum.server.running import Server  # noqa: E402
from visum.server.settings import Settings  # noqa: E402

CHAT = "/v1/chat/completions"


def load(name="smolvlm", **settings):
    with warnings.catch_warnings(action="ignore", category=UserWarning):  # a licence notice
        return visum.load(tiny.checkpoint(name), backend="cpu", precision="exact", threads=1, **settings)


@cache
def uncached(name="smolvlm"):
    return load(name, cache_mb=0)


def writing_boxes():
    """Server defaults that make the tiny LocateAnything answer with two boxes and a point."""
    tokenizer = uncached("locate-anything")._family.tokenizer
    answer = "<ref> cat </ref> <box> <40> <90> <600> <930> </box> <box> <650> <120> <1000> <700> </box>"
    words = f"{answer} <ref> dog </ref> <box> <500> <250> </box>".split()
    return {"grammar": "start: " + " ".join(f"<[{tokenizer.id_of(w)}]>" if "<" in w else f'"{w}"' for w in words)}


class Client(httpx.Client):
    def __init__(self, server):
        super().__init__(base_url=server.url, timeout=120, trust_env=False)
        self.server, self.url = server, server.url

    def chat(self, content="Hello", headers=None, **fields):
        return self.post(CHAT, json=body(content, **fields), headers=headers)

    def metric(self, name, **labels):
        return self.server.service.metrics.registry.get_sample_value(name, labels) or 0


@contextmanager
def serving(model, *, loaded=None, **settings):
    """With `loaded`, an Event, the model takes until that is set to load."""
    server, ready = Server(Settings(port=0, **settings)), threading.Event()
    with _running(server, server.serve_model, lambda: (not loaded or loaded.wait()) and model, ready.set) as client:
        assert loaded or ready.wait(120)
        client.model = model
        yield client


@contextmanager
def serving_all(offers, **settings):
    server, ready = Server(Settings(port=0, **settings)), threading.Event()
    with _running(server, server.serve_models, lambda: offers, ready.set) as client:
        assert ready.wait(120)
        yield client


@contextmanager
def _running(server, serve, *arguments):
    (thread := threading.Thread(target=serve, args=arguments)).start()
    try:
        with Client(server) as client:
            yield client
    finally:
        server.should_exit = server.force_exit = True
        thread.join(120)


class Gate:
    """Holds the model's work between two slices until it is opened."""

    def __init__(self, model, monkeypatch):
        self.open, step = threading.Event(), model._decoder.step
        self.steps_allowed = 0

        def gated(feeds):
            self.steps_allowed -= 1
            while self.steps_allowed < 0 and not self.open.wait(0.005):
                yield 0.0
            return (yield from step(feeds))

        monkeypatch.setattr(model._decoder, "step", gated)


def eventually(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)


def post_and_wait(server, request, length=None):
    """A connection that has sent its request, and reads nothing."""
    content = json.dumps(request).encode()
    connection = socket.socket()
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
    connection.connect(("127.0.0.1", server.base_url.port))
    head = f"POST {CHAT} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {length or len(content)}\r\n\r\n"
    connection.sendall(head.encode() + content)
    return connection


def load_is(server, running, waiting):
    return lambda: [server.metric(f"visum_requests_{kind}") for kind in ("running", "waiting")] == [running, waiting]


def events(response):
    assert response.headers["content-type"].startswith("text/event-stream")
    *chunks, done, nothing = response.text.split("\n\n")
    assert (done, nothing) == ("data: [DONE]", "")
    return [json.loads(chunk.removeprefix("data: ")) for chunk in chunks]


def encoded(pixels, kind="PNG", **settings):
    Image.fromarray(pixels).save(file := io.BytesIO(), kind, **settings)
    return file.getvalue()


def data_url(content):
    return "data:image/png;base64," + base64.b64encode(content).decode()


def image(url):
    return {"type": "image_url", "image_url": {"url": url}}


def parts(prompt):
    return [{"type": "text", "text": p} if isinstance(p, str) else image(data_url(encoded(p))) for p in prompt]


def body(content="Hello", **fields):
    return {"messages": [{"role": "user", "content": content}], "max_tokens": 6, "logprobs": True} | fields


def bits(source, choice=0):
    """The ids and log-probabilities of an Answer or a response."""
    if isinstance(source, visum.Answer):
        return source.output_ids, source.logprobs
    assert source.status_code == 200, source.text
    tokens = source.json()["choices"][choice]["logprobs"]["content"]
    return [token["id"] for token in tokens], [token["logprob"] for token in tokens]


def expected(prompt, name="smolvlm", **options):
    return bits(uncached(name).ask(prompt, **{"max_tokens": 6} | options))


def refusal(response, status=400):
    assert response.status_code == status, response.text
    error = response.json()["error"]
    assert error["code"] == status and {"message", "type", "param"} <= error.keys()
    return error
