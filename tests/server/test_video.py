"""The `video_url` part."""

import base64
import os
import signal

import pytest
import tiny
from server.harness import bits, encoded, eventually, load, refusal, serving
from tiny.clips import lossless

import visum
from visum.media.worker import Worker
from visum.server import settings as limits

CLIP = lossless(30, 10, 64, 48)


@pytest.fixture(scope="module")
def client(tmp_path_factory):
    (folder := tmp_path_factory.mktemp("media")).joinpath("clip.mp4").write_bytes(CLIP)
    with serving(load("qwen3-vl"), media_path=folder) as client:
        yield client


def question(content, **settings):
    url = content if isinstance(content, str) else "data:video/mp4;base64," + base64.b64encode(content).decode()
    return [{"type": "video_url", "video_url": {"url": url} | settings}, {"type": "text", "text": "What moves?"}]


@pytest.mark.parametrize("settings", [{}, {"fps": 5, "max_frames": 6, "start": 0.5, "end": 2.5}])
def test_it_answers_as_python_does(client, settings):
    wanted = bits(load("qwen3-vl").ask("What moves?", videos=visum.Video(CLIP, **settings), max_tokens=6))
    assert bits(client.chat(question(CLIP, **settings))) == wanted
    assert bits(client.chat(question("file://clip.mp4", **settings))) == wanted


@pytest.mark.parametrize(
    ("content", "settings", "cause"),
    [
        (CLIP[:-300], {}, "damaged"),
        (CLIP[:9000] + bytes(90_000) + CLIP[99_000:], {}, "damaged"),
        (b"#EXTM3U\nclip.mp4\n", {}, "playlist"),
        ("http://127.0.0.1/clip.mp4", {}, "--media-urls"),
        ("file://../clip.mp4", {}, "not a readable file"),
        (CLIP, {"fps": 0}, "fps"),
        (CLIP, {"start": 9}, "lasts 3 s"),
        (CLIP, {"num_frames": 2}, "max_frames"),
        (encoded(tiny.picture(8, 8)), {}, "image_url"),
    ],
    ids=range(9),
)
def test_a_bad_one_is_the_requests_fault(client, content, settings, cause):
    error = refusal(client.chat(question(content, **settings)))
    assert cause in error["message"]
    assert "messages[0].content[0]" in error["message"] + error["param"]


@pytest.mark.parametrize("key", ["fps", "max_pixels"])
def test_a_setting_beside_video_url_is_not_passed_over(client, key):
    assert refusal(client.chat([question(CLIP)[0] | {key: 2}]))["param"] == f"messages[0].content[0].{key}"


def test_the_properties_say_that_the_model_takes_it(client):
    assert client.get("/props").json()["takes_video"] is True


def test_a_video_as_a_picture_names_the_right_part(client):
    url = question(CLIP)[0]["video_url"]["url"]
    assert "video_url" in refusal(client.chat([{"type": "image_url", "image_url": url}]))["message"]


@pytest.mark.skipif(os.name == "nt", reason="signals")
def test_a_stalled_decoder_is_ended_at_the_time_limit(client, monkeypatch):
    stalled, call = [], Worker.call

    def stall(worker, request, file):
        if request["method"] == "frame":
            stalled.append(worker)
            os.kill(worker._process.pid, signal.SIGSTOP)
        return call(worker, request, file)

    monkeypatch.setattr(Worker, "call", stall)
    monkeypatch.setattr(limits, "DECODE_SECONDS", 0.3)
    assert "0.3 s of decoding" in refusal(client.chat(question(lossless(4, 10, 64, 48))))["message"]
    eventually(lambda: not any(worker.alive for worker in stalled))
