"""POST /v1/read, and the previews of the page."""

import base64
import io
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import tiny
from documents.scripted import save_pdf
from PIL import Image
from server.harness import Gate, data_url, encoded, events, eventually, load, load_is, refusal, serving, uncached

import visum

KEYS = "page", "width", "height", "markdown", "blocks", "problem", "attempts"
FEW = {"max_tokens": 3, "image_max_tokens": 64}


@pytest.fixture(scope="module")
def server():
    with serving(uncached(), defaults={"grammar": 'start: "for chats"'}) as server:
        yield server


@pytest.fixture(scope="module")
def pdf(tmp_path_factory):
    save_pdf(path := tmp_path_factory.mktemp("read") / "a.pdf", ["One"], [], ["Three"], ["Four"], ["Five"])
    return path.read_bytes()


def file(content, **more):
    return {"file": {"filename": "a.pdf", "file_data": data_url(content), **more}}


def difference(url, pixels):
    drawn = Image.open(io.BytesIO(base64.b64decode(url.removeprefix("data:image/jpeg;base64,")))).convert("L")
    return np.abs(np.asarray(drawn, float) - np.asarray(Image.fromarray(pixels).convert("L"))).mean()


@pytest.mark.filterwarnings("ignore:page . of")
def test_pages_are_those_that_python_reads(server, pdf):
    document = uncached().read(pdf, pages="1-2,4-", dpi=72, **FEW)
    wanted = [{key: page.as_json()[key] for key in KEYS} for page in document.pages]
    assert [(page["page"], page["attempts"]) for page in wanted] == [(1, 3), (2, 0), (4, 3), (5, 3)]
    request = file(pdf, pages="1-2,4-", dpi=72) | FEW
    assert server.post("/v1/read", json=request).json() == {"model": uncached().name, "pages": wanted}
    assert server.metric("visum_tokens_total", kind="completion") == 3 * 3 * 3
    streamed = events(server.post("/v1/read", json=request | {"stream": True, "previews": True}))
    for page, pixels in zip(streamed, visum.read_pages(pdf, pages="1-2,4-", dpi=72), strict=True):
        assert difference(page.pop("image"), pixels) < 0.05
    assert streamed == wanted


def test_a_page_that_cannot_be_drawn_does_not_end_the_others(server, pdf):
    request = file(pdf.replace(b"[0 0 201 250]", b"[0 0 9999999 9]"), pages="1-2", dpi=72)
    first, second = server.post("/v1/read", json=request).json()["pages"]
    assert first["width"] is None and "page 1 of a.pdf would be 9999999x9 pixels" in first["problem"]
    assert (second["width"], second["problem"]) == (202, None)
    assert server.post("/preview", json=request).json() == {"kind": "document", "page_count": 5, "chosen": [1, 2]}


@pytest.mark.parametrize(
    ("change", "param", "cause"),
    [
        ({"pages": "9"}, "file", "a.pdf has no page 9"),
        ({"file_data": data_url(b"words")}, "file", "is not in a format"),
        ({"recipe": "other"}, "recipe", "there is no recipe"),
        ({"recipe": "glm-ocr"}, "model", "needs a second model"),
    ],
)
def test_a_bad_request_is_refused_before_the_stream(server, pdf, change, param, cause):
    request = file(pdf) | change if "recipe" in change else file(pdf, **change)
    error = refusal(server.post("/v1/read", json=request | {"stream": True}))
    assert error["param"] == param and cause in error["message"]


def test_a_document_leaves_a_slot_and_ends_when_its_client_leaves(pdf, monkeypatch):
    model = load()
    Gate(model, monkeypatch)
    with serving(model, parallel=3) as server:
        with server.stream("POST", "/v1/read", json=file(pdf, pages="3-") | FEW | {"stream": True}):
            eventually(load_is(server, running=2, waiting=0))
            eventually(lambda: len(model._engine.scheduler.active) == 2)
        eventually(lambda: not model._engine.scheduler.active and not server.metric("visum_job_threads"))
        assert not server.server.service.tickets


def test_with_one_slot_a_chat_goes_between_two_pages(pdf, monkeypatch):
    model, asked = load(), []
    gate, stream = Gate(model, monkeypatch), model.stream
    monkeypatch.setattr(model, "stream", lambda prompt, **options: asked.append(options) or stream(prompt, **options))
    with serving(model, parallel=1) as server, ThreadPoolExecutor() as pool:
        reading = pool.submit(server.post, "/v1/read", json=file(pdf, pages="3-4") | FEW)
        eventually(lambda: len(asked) == 2)  # the check of the options, and the first page
        chat = pool.submit(server.chat, max_tokens=1)
        eventually(load_is(server, running=1, waiting=1))
        assert server.post("/preview", json=file(pdf)).json()["page_count"] == 5  # it needs no slot
        gate.open.set()
        assert reading.result().status_code == chat.result().status_code == 200
    assert [options["max_tokens"] for options in asked[1:]] == [3, 3, 3, 1, 3, 3, 3]


@pytest.mark.parametrize("kind", ["WEBP", "TIFF", "HEIC"])
def test_a_preview_is_upright(server, kind):
    upright, exif = np.zeros((48, 80, 3), np.uint8), Image.Exif()
    upright[:16, :32], exif[0x0112] = 255, 6
    if kind == "HEIC":
        upright = next(visum.read_pages(content := (Path(__file__).parents[1] / "media/turned.heic").read_bytes()))
    else:
        content = encoded(np.rot90(upright), kind, exif=exif, lossless=True)
    drawn = server.post("/preview", json=file(content)).json()
    assert (drawn["kind"], drawn["height"], drawn["width"]) == ("picture", *upright.shape[:2])
    assert difference(drawn["image"], upright) < 3


def test_a_preview_gives_the_chosen_pages_and_the_whole_size(server, pdf):
    drawn = server.post("/preview", json=file(pdf, pages="5,3-4,9")).json()
    assert [drawn[key] for key in ("kind", "page_count", "chosen", "width")] == ["document", 5, [3, 4, 5], 406]
    wide = server.post("/preview", json=file(encoded(tiny.picture(3200, 20)))).json()
    assert (wide["width"], Image.open(io.BytesIO(base64.b64decode(wide["image"][23:]))).width) == (3200, 1600)
