"""No request holds up other clients, and work for a client that has left is dropped."""

import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest
import tiny
from PIL import Image
from server.harness import (
    Gate,
    bits,
    body,
    data_url,
    encoded,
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

PICTURE = tiny.picture(60, 40)
TIFF = encoded(tiny.picture(100, 100), "TIFF", save_all=True, append_images=[Image.new("RGB", (100, 100))] * 2)
THREE_PAGES = [{"type": "file", "file": {"file_data": data_url(TIFF)}}]


class SlowPages:
    """A document's page takes until `done` is set, and nothing interrupts it."""

    def __init__(self, monkeypatch):
        self.done, self.begun, render = threading.Event(), [], Document.render

        def slowly(document, page, dpi):
            if document.paged:
                self.begun.append(page)
                self.done.wait(120)
            return render(document, page, dpi)

        monkeypatch.setattr(Document, "render", slowly)


@pytest.mark.parametrize("stream", [True, False])
def test_a_client_that_does_not_read_keeps_no_place_and_is_cut_off(stream, monkeypatch):
    with serving(uncached(), parallel=1, queue=0) as server:
        server.server._socket.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 4096)
        with post_and_wait(server, body(stream=stream, max_tokens=60, ignore_eos=True, top_logprobs=100)):
            eventually(lambda: server.metric("visum_tokens_total", kind="completion") and load_is(server, 0, 0)())
            assert bits(server.chat(headers={"Connection": "close"})) == expected("Hello")
            eventually(lambda: server.metric("visum_requests_sending") == stream)
            monkeypatch.setattr(limits, "STALL_SECONDS", 0.2)
            eventually(lambda: not (server.server.server_state.connections or server.server.service.tickets))
            assert server.metric("visum_stalled_connections_total") == 1


def test_a_client_that_waits_for_its_answer_is_not_cut_off_but_a_silent_one_is(monkeypatch):
    model = load()
    gate = Gate(model, monkeypatch)
    with serving(model) as server, ThreadPoolExecutor() as pool:
        response = pool.submit(server.chat)
        eventually(load_is(server, 1, 0))
        monkeypatch.setattr(limits, "STALL_SECONDS", 0.2)
        with socket.create_connection(("127.0.0.1", server.base_url.port), timeout=60) as silent:
            assert silent.recv(1) == b""
        with post_and_wait(server, {}, length=100) as uploading:
            assert uploading.recv(12) == b"HTTP/1.1 408"
        monkeypatch.undo()
        gate.open.set()
        assert bits(response.result()) == expected("Hello")


def test_slow_uploads_take_no_place():
    with serving(uncached(), parallel=1, queue=0) as server, ExitStack() as uploads:
        for _ in range(3):
            uploads.enter_context(post_and_wait(server, {}, length=100))
        assert bits(server.chat()) == expected("Hello")
        eventually(lambda: server.metric("visum_requests_receiving") == 3)


def test_small_values_count_as_the_memory_that_they_take(monkeypatch):
    monkeypatch.setattr(limits, "ALL_BODIES", 100_000)
    with serving(uncached()) as server:
        refusal(server.chat(metadata=[{}] * 1000), 429)


def test_costly_pictures_hold_up_no_other_and_end_when_their_clients_leave(monkeypatch):
    pages = SlowPages(monkeypatch)
    with serving(uncached(), parallel=3) as server:
        with post_and_wait(server, body(THREE_PAGES)), post_and_wait(server, body(THREE_PAGES)):
            eventually(lambda: len(pages.begun) == 2)
            assert bits(server.chat(parts([PICTURE]))) == expected([PICTURE])
        eventually(lambda: load_is(server, 0, 0)() and server.metric("visum_job_threads") == 2)
        pages.done.set()
        eventually(lambda: not server.metric("visum_job_threads"))
        assert pages.begun == [1, 1]


def test_abandoned_work_frees_its_slot_but_cannot_pile_up(monkeypatch):
    pages = SlowPages(monkeypatch)
    with serving(uncached(), parallel=1) as server, ThreadPoolExecutor() as pool:
        for count in (1, 2):
            assert bits(server.chat()) == expected("Hello")
            with post_and_wait(server, body(THREE_PAGES)):
                eventually(lambda count=count: len(pages.begun) == count)
            eventually(load_is(server, 0, 0))
        response = pool.submit(server.chat)
        eventually(load_is(server, 0, 1))
        assert server.metric("visum_job_threads") == 2
        pages.done.set()
        assert bits(response.result()) == expected("Hello")


def test_large_requests_share_the_pixel_limit_and_small_ones_pass_them(monkeypatch):
    monkeypatch.setattr(limits, "FEW_PIXELS", 5000)
    monkeypatch.setattr(limits, "MOST_PIXELS", 31_000)
    pages = SlowPages(monkeypatch)
    with serving(uncached()) as server, ThreadPoolExecutor() as pool:
        assert "megapixels" in refusal(server.chat(THREE_PAGES * 2))["message"] and not pages.begun
        large = [pool.submit(server.chat, THREE_PAGES) for _ in range(2)]
        eventually(lambda: load_is(server, 2, 0)() and pages.begun)
        assert bits(server.chat(parts([PICTURE]))) == expected([PICTURE])
        assert pages.begun == [1]
        pages.done.set()
        assert bits(large[0].result()) == bits(large[1].result())


def test_a_requests_pages_have_one_deadline(monkeypatch):
    monkeypatch.setattr(limits, "DECODE_SECONDS", 0)
    with serving(uncached()) as server:
        assert "past 0 s of decoding" in refusal(server.chat(THREE_PAGES))["message"]


def test_many_choices_leave_a_slot_for_others(monkeypatch):
    model = load(parallel=3)
    gate = Gate(model, monkeypatch)
    with serving(model, parallel=3) as server, ThreadPoolExecutor() as pool:
        many = pool.submit(server.chat, n=3, temperature=1.0, seed=1)
        eventually(lambda: model._engine.scheduler.active)
        other = pool.submit(server.chat, "Hi there, you")
        eventually(load_is(server, 2, 0))
        eventually(lambda: len({request.prompt_length for request in list(model._engine.scheduler.active)}) == 2)
        gate.open.set()
        assert bits(other.result()) == expected("Hi there, you")
        assert bits(many.result(), 2) == expected("Hello", temperature=1.0, seed=3)
