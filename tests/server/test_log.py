import logging
import re

import pytest
from server.harness import CHAT, Gate, body, eventually, load, post_and_wait, serving

from visum.server.log import Formatter

SECRET = "my-private-words"


@pytest.fixture(scope="module")
def server():
    with serving(load(), alias="mine") as client:
        client.headers["Authorization"] = f"Bearer {SECRET}"
        yield client


@pytest.fixture
def log(caplog):
    """Waits for so many requests' lines, and gives all lines without their times."""
    caplog.set_level(logging.INFO, "visum.server")

    def lines(requests):
        eventually(lambda: sum("total_ms" in record.getMessage() for record in caplog.records) >= requests)
        text = "\n".join(Formatter().format(r) for r in caplog.records if not r.name.startswith("http"))
        assert SECRET not in text
        return re.sub(r"(?m)^\d{4}-\S+ |(?<=_ms)=\d+", "", text).splitlines()

    return lines


def test_an_answers_line(server, log):
    server.get("/health")
    usage = server.post(f"{CHAT}?key={SECRET}", json=body(SECRET, model=SECRET, cache_prompt=False)).json()["usage"]
    tokens = f"prompt_tokens={usage['prompt_tokens']} cached_tokens=0 completion_tokens={usage['completion_tokens']}"
    assert log(1) == [f"127.0.0.1 POST {CHAT} 200 model=mine {tokens} wait_ms first_token_ms total_ms"]


def test_a_refusal_that_quotes_the_request_and_a_path_that_breaks_lines(server, log):
    assert SECRET in server.chat(logit_bias={SECRET: 1}).text
    log(1)
    server.get("/a%0Ab%20200%1B[0m")
    assert log(2) == [
        f"127.0.0.1 POST {CHAT} 400 model=mine total_ms error=invalid_request_error param=logit_bias",
        r"127.0.0.1 GET /a\nb\x20200\x1b[0m 404 total_ms error=not_found_error",
    ]


@pytest.mark.parametrize(("stream", "status"), [(False, 499), (True, 200)])
def test_a_client_that_leaves(server, log, monkeypatch, stream, status):
    gate = Gate(server.model, monkeypatch)
    with post_and_wait(server, body(stream=stream)) as connection:
        eventually(lambda: gate.steps_allowed < 0)
        assert not stream or connection.recv(12) == b"HTTP/1.1 200"
    assert log(1) == [f"127.0.0.1 POST {CHAT} {status} model=mine wait_ms total_ms disconnected"]
    gate.open.set()


@pytest.mark.parametrize(("stream", "status"), [(False, 500), (True, 200)])
def test_a_fault_shows_where_it_was_and_not_what_it_quotes(server, log, monkeypatch, stream, status):
    def faulty_step(_):
        yield float(SECRET)

    monkeypatch.setattr(server.model._decoder, "step", faulty_step)
    server.chat(stream=stream)
    first, kind, frame, *_, last = log(1)
    assert (first, kind) == ("error: A request failed", "  ValueError") and frame.endswith("in faulty_step")
    assert last == f"error: 127.0.0.1 POST {CHAT} {status} model=mine wait_ms total_ms error=server_error"
