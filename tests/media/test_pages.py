import io
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from media.samples import HELVETICA, RED, drawn, make_pdf, stream
from PIL import Image, TiffImagePlugin

from visum.errors import ImageError, RequestError
from visum.media import files, pdf
from visum.media.images import read_image
from visum.media.pages import Document, is_paged, parse_pages, read_pages


def make_tiff(*frames):
    out = io.BytesIO()
    with TiffImagePlugin.AppendingTiffWriter(out) as writer:
        for image, options in frames:
            image.save(writer, "TIFF", **options)
            writer.newFrame()
    return out.getvalue()


def check(pages, expected):
    for pixels, reference in zip(pages, expected, strict=True):
        assert pixels.flags.c_contiguous
        np.testing.assert_array_equal(pixels, reference, strict=True)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("1-3,7,10-", [1, 2, 3, 7, 10, 11]),
        (" 5 , 2 – 3,3,2-5", [2, 3, 4, 5]),
        ("10-999999999999999", [10, 11]),
        ("2,50", [2]),
    ],
)
def test_select(text, expected):
    with Document(make_pdf(11)) as document:
        assert list(document.select(parse_pages(text))) == expected


@pytest.mark.parametrize(
    "text", ["", "0", "0-2", "3-1", "1-0", "a", "1,,2", "-2", "1-2-3", "1 2", "1.5", "9" * 5000, 3]
)
def test_malformed_pages(text):
    with pytest.raises(RequestError, match=r"^pages"):
        parse_pages(text)


def test_pdf_pages(tmp_path):
    path = tmp_path / "Scan, März.jpg"
    path.write_bytes(b"\xef\xbb\xbf" + make_pdf(3))
    assert is_paged(path)
    check(list(read_pages(path)), [drawn(n, 2) for n in (1, 2, 3)])
    check(read_pages(path.read_bytes(), pages="2-", dpi=72), [drawn(2), drawn(3)])


def test_text_layer():
    lines = r"BT /F 4 Tf 5 TL 2 20 Td (Caf\351 by the)' (har-)' (bour)' 0 -90 Td (off the page)Tj ET"
    with Document(make_pdf(page=HELVETICA, content=lines)) as document:
        assert document.text_layer(1).strip() == "Café by the\nharbour"
    for data in (make_pdf(), make_tiff((Image.new("1", (3, 2)), {}))):
        with Document(data) as document:
            assert document.text_layer(1) == ""


def test_rotation():
    check(read_pages(make_pdf(page="/Rotate 90"), dpi=72), [np.rot90(drawn(1), -1)])


@pytest.mark.parametrize("kind", ["/Subtype/Stamp", "/Subtype/Widget/FT/Tx/T(total)"])
def test_annotations_and_form_fields(kind):
    extra = [
        f"<</Type/Annot{kind}/F 4/Rect[10 0 20 20]/AP<</N 4 0 R>>>>",
        stream("1 0 0 rg 0 0 10 20 re f", "/Subtype/Form/BBox[0 0 10 20]"),
    ]
    form = "/AcroForm<</Fields[3 0 R]>>" if "Widget" in kind else ""
    expected = drawn(1)
    expected[:, 10:20] = RED
    check(read_pages(make_pdf(page="/Annots[3 0 R]", catalog=form, extra=extra), dpi=72), [expected])


def test_threads_and_reopening(monkeypatch):
    monkeypatch.setattr(pdf, "_PAGES_PER_OPENING", 3)
    with Document(make_pdf(20)) as one, Document(make_pdf(20)) as other, ThreadPoolExecutor(4) as pool:
        pages = pool.map(lambda n: (one, other)[n % 2].render(n, 72), range(1, 21))
        check(pages, [drawn(n) for n in range(1, 21)])
    with pytest.raises(ImageError, match="closed"):
        one.render(1)


def test_bad_pdfs():
    key = "<" + "ab" * 32 + ">"
    encrypted = make_pdf(trailer=f"/Encrypt<</Filter/Standard/V 1/R 2/P -4/O{key}/U{key}>>/ID[<00><00>]")
    cut_update = make_pdf() + b"\n4 0 obj\n<</Length 9000>>stream\n" + b"0 0 m " * 1000
    for data, cause in [
        (encrypted, "encrypted"),
        (make_pdf(0), "damaged"),
        (make_pdf(3)[:300], "damaged"),
        (cut_update, "damaged"),
    ]:
        with pytest.raises(ImageError, match=f"^report .*{cause}"):
            Document(data, "report")
    with Document(make_pdf(2).replace(b"5 0 R]", b"9 0 R]"), "report") as document:
        with pytest.raises(ImageError, match="page 2 of report is damaged"):
            document.render(2)
        check([document.render(1, 72)], [drawn(1)])


def test_limits(monkeypatch):
    with pytest.raises(ImageError, match="28800x28800 pixels at 144 dpi"):
        next(read_pages(make_pdf(page="/MediaBox[0 0 14400 14400]"), dpi=144))
    with pytest.raises(ImageError, match="10,001 pages"):
        read_pages(make_pdf(10_001))
    monkeypatch.setattr(files, "MAX_FILE_BYTES", 100)
    with pytest.raises(ImageError, match="limit of 100 bytes"):
        read_pages(make_pdf())


@pytest.mark.parametrize("dpi", [0, -1, float("nan"), float("inf"), 1e6, "300", True])
def test_bad_dpi(dpi):
    with pytest.raises(RequestError, match=r"^dpi"):
        read_pages(make_pdf(), dpi=dpi)


def test_missing_page():
    with pytest.raises(RequestError, match=r"no page 3.*1 to 2"):
        read_pages(make_pdf(2), pages="3-")


@pytest.mark.parametrize("compression", ["raw", "tiff_lzw"])
def test_tiff_pages(compression):
    image = Image.fromarray(drawn(5))
    options = {"compression": compression}
    data = make_tiff(
        (image.convert("P"), options),
        (image.resize((4, 2)), {"tiffinfo": {254: 1}}),
        (image, {"tiffinfo": {274: 6}, **options}),
        (Image.new("1", (3, 2)), options),
    )
    expected = {1: drawn(5), 2: np.rot90(drawn(5), -1), 3: np.zeros((2, 3, 3), np.uint8)}
    assert is_paged(data)
    check(read_pages(data), expected.values())
    with Document(data) as document:
        order = [2, 2, 1, 3, 2, 1]
        check(map(document.render, order), map(expected.get, order))
    with pytest.raises(ImageError, match=r"3 pages.*read_pages"):
        read_image(data)


def test_plain_pictures_are_one_page():
    image = Image.fromarray(drawn(5))
    png = io.BytesIO()
    image.save(png, "PNG")
    thumbnail = (image.resize((4, 2)), {"tiffinfo": {254: 1}})
    for data in (png.getvalue(), make_tiff((image, {}), thumbnail), make_tiff(thumbnail, (image, {}))):
        assert not is_paged(data)
        with Document(data) as document:
            assert (document.paged, document.page_count) == (False, 1)
            check([document.render(1), document.render(1, 300), read_image(data)], [drawn(5)] * 3)
