import base64
import struct
import zlib
from urllib.parse import quote

import pytest
import tiny
from PIL import Image
from server.harness import bits, data_url, encoded, expected, image, load, parts, refusal, serving, uncached

import visum
from visum.server import settings as limits

PICTURE = tiny.picture(200, 120)
PNG = encoded(PICTURE)
PDF = encoded(PICTURE, "PDF", save_all=True, append_images=[Image.fromarray(tiny.picture(150, 100, 1))])


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    root = tmp_path_factory.mktemp("files")
    (root / "media").mkdir()
    (root / "media-private").mkdir()
    for name in ("media/März 1.png", "media-private/a.png"):
        (root / name).write_bytes(PNG)
    (root / "media/link.png").symlink_to(root / "media-private/a.png")
    return root / "media"


@pytest.fixture(scope="module")
def server(folder):
    with serving(load(), media_path=folder) as client:
        yield client


def document(content=PDF, **fields):
    return {"type": "file", "file": {"file_data": data_url(content), "filename": "scan.pdf"} | fields}


def claiming_size(width, height):
    header = b"IHDR" + struct.pack(">II", width, height) + PNG[24:29]
    return PNG[:12] + header + struct.pack(">I", zlib.crc32(header)) + PNG[33:]


def test_every_way_to_name_a_picture(server, folder):
    urls = [
        base64.b64encode(PNG).decode(),
        base64.urlsafe_b64encode(PNG).decode().rstrip("="),
        "DATA:image/jpeg;charset=utf-8;BASE64," + base64.encodebytes(PNG).decode().replace("\n", "\r\n"),
        quote(data_url(PNG), safe=":;,"),
        "file://März 1.png",
        (folder / "März 1.png").as_uri(),
    ]
    for part in (*map(image, urls), {"type": "image_url", "image_url": urls[0]}, document(PNG)):
        assert bits(server.chat([part])) == expected([PICTURE])


def test_no_file_outside_the_media_path_is_read(server, folder):
    outside = folder.parent / "media-private/a.png"
    paths = ["../media-private/a.png", "%2e%2e/media-private/a.png", str(outside), "link.png", "none.png", "", "%00"]
    assert len({refusal(server.chat([image(f"file://{path}")]))["message"] for path in paths}) == 1
    refusal(server.chat([image(str(folder / "März 1.png"))]))
    with serving(uncached()) as closed:
        assert "--media-path" in refusal(closed.chat([image((folder / "März 1.png").as_uri())]))["message"]


@pytest.mark.parametrize(
    ("url", "cause"),
    [
        (data_url(PNG[:2000]), "truncated"),
        (data_url(b""), "empty"),
        (data_url(b"<html>"), "web page"),
        (data_url(claiming_size(20_000, 20_000)), "250 megapixels"),
        (data_url(PDF), "`file` part"),
        ("data:image/png;base64,@@@@", "base64"),
        ("data:image/png,abc", "base64"),
    ],
    ids=range(7),
)
def test_a_bad_picture_is_named(server, url, cause):
    error = refusal(server.chat([*parts([PICTURE, "and"]), image(url)], stream=True))
    assert error["param"] == "messages[0].content[2]"
    assert error["message"].startswith("image 2 (messages[0].content[2]) ") and cause in error["message"]


def test_a_pdf_is_its_pages(server):
    assert bits(server.chat([document(), *parts(["Read."])])) == expected([*visum.read_pages(PDF), "Read."])
    chosen = list(visum.read_pages(PDF, pages="2", dpi=72))
    assert bits(server.chat([document(pages="2", dpi=72)])) == expected(chosen)


@pytest.mark.parametrize(
    ("part", "cause"),
    [
        (document(PDF[:900]), "scan.pdf (messages[0].content[0]) is a truncated or damaged PDF"),
        (document(pages="3"), "has no page 3"),
        (document(pages="x"), "not a page number"),
        (document(dpi=0), "dpi is 0"),
    ],
)
def test_a_bad_document_is_named(server, part, cause):
    assert cause in refusal(server.chat([part]))["message"]


def test_limits_on_pictures_pages_and_pixels(server, monkeypatch):
    assert "limit of 64 pictures" in refusal(server.chat([image("")] * 65))["message"]
    monkeypatch.setattr(limits, "MOST_PICTURES", 2)
    assert refusal(server.chat([*parts([PICTURE]), document()]))["param"] == "messages[0].content[1]"
    monkeypatch.setattr(limits, "MOST_PIXELS", 40_000)
    assert "past 0.04 megapixels" in refusal(server.chat(parts([PICTURE, PICTURE])))["message"]
