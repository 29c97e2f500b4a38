"""PDFs that PDFium alone would draw wrongly, or leave blank without a word."""

import pickle
import zlib

import numpy as np
import pytest
from media.samples import HELVETICA, RED, drawn, encode, make_pdf, noise, stream
from PIL import Image

from visum.errors import ImageError
from visum.media import pdf
from visum.media.pages import DEFAULT_DPI, Document, read_pages

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def page(data, dpi=72):
    (pixels,) = read_pages(data, dpi=dpi)
    return pixels


@pytest.mark.parametrize("catalog", ["", "/AcroForm<</Fields[]>>"])
@pytest.mark.parametrize("turns", [0, 1])
def test_a_page_split_off_a_form_shows_its_fields(catalog, turns):
    bar = stream("1 0 0 rg 0 0 10 20 re f", "/Subtype/Form/BBox[0 0 10 20]")
    widget = "<</Type/Annot/Subtype/Widget/Parent 4 0 R/F {}/Rect[{}]/AP<</N 5 0 R>>>>"
    extra = [widget.format(4, "10 0 20 20"), "<</FT/Tx/T(total)/Kids[3 0 R]>>", bar, widget.format(2, "30 0 40 20")]
    expected = drawn(1)
    expected[:, 10:20] = RED  # the second field is hidden
    with Document(make_pdf(page=f"/Annots[3 0 R 6 0 R]/Rotate {90 * turns}", catalog=catalog, extra=extra)) as document:
        for _ in range(2):
            np.testing.assert_array_equal(document.render(1, 72), np.rot90(expected, -turns))


def test_a_split_field_with_no_appearance_shows_its_value():
    field = "<</Type/Annot/Subtype/Widget/FT/Tx/T(total)/V(48.20)/DA(0 g /Helv 12 Tf)/F 4/Rect[2 0 40 20]>>"
    whole, split = (
        page(make_pdf(page="/Annots[3 0 R]", catalog=form, extra=[field], content=""))
        for form in ("/AcroForm<</Fields[3 0 R]>>", "")
    )
    assert (whole < 128).sum() > 50
    np.testing.assert_array_equal(split, whole)


@pytest.mark.parametrize("tail", [bytes(18_000), b"\n<html>Thanks for your visit</html>" * 40_000], ids=["NUL", "HTML"])
def test_bytes_after_the_end(tail):
    np.testing.assert_array_equal(page(make_pdf() + tail), drawn(1))
    with pytest.raises(ImageError, match="truncated"):
        page(make_pdf() + b"\n4 0 obj\n<</Length 9000>>stream\n" + tail)


@pytest.mark.parametrize("unit", ["3", "3.0", "3 0 R"])
def test_user_unit(unit):
    data = make_pdf(2, extra=["3"]).replace(b"/Type/Page/", f"/UserUnit {unit}/Type/Page/".encode(), 1)
    first, second = read_pages(data, dpi=72)
    np.testing.assert_array_equal(first, drawn(1, 3))
    np.testing.assert_array_equal(second, drawn(2))


def test_user_unit_in_a_compressed_object():
    packed = zlib.compress(b"3 0 <</Type/Page/Parent 2 0 R/UserUnit 2/Contents 4 0 R>>")
    objects = {
        1: "<</Type/Catalog/Pages 2 0 R>>",
        2: "<</Type/Pages/Count 1/Kids[3 0 R]/MediaBox[0 0 40 20]>>",
        4: stream("1 0 0 rg 0 0 1 20 re f"),
        5: stream(packed, "/Type/ObjStm/N 1/First 4/Filter/FlateDecode"),
    }
    text, rows = "%PDF-1.7\n", {0: bytes(4), 3: b"\2\0\5\0"}
    for number, body in objects.items():
        rows[number] = b"\1" + len(text).to_bytes(2) + b"\0"
        text += f"{number} 0 obj\n{body}\nendobj\n"
    index = stream(b"".join(rows[n] for n in range(6)), "/Type/XRef/Size 6/W[1 2 1]/Root 1 0 R")
    text += f"6 0 obj\n{index}\nendobj\nstartxref\n{len(text)}\n%%EOF"
    assert "UserUnit" not in text
    np.testing.assert_array_equal(page(text.encode("latin-1")), drawn(1, 2))


def test_a_huge_page_is_fitted_unless_the_dpi_was_chosen(monkeypatch):
    with Document(make_pdf(page="/MediaBox[0 0 14400 7200]")) as document:
        assert document.size(1) == document.size(1, pickle.loads(pickle.dumps(DEFAULT_DPI))) == (10_000, 5000)
        assert document.size(1, 72) == (14_400, 7200)
        with pytest.raises(ImageError, match="28800x14400 pixels at 144 dpi"):
            document.size(1, 144)
    monkeypatch.setattr(pdf, "FITTED_PIXELS", 800)
    np.testing.assert_array_equal(next(read_pages(make_pdf())), drawn(1))


def test_xfa(capfd, caplog):
    form = {"catalog": "/AcroForm<</Fields[]/XFA 3 0 R>>", "extra": [stream("<xdp/>")]}
    np.testing.assert_array_equal(page(make_pdf(**form)), drawn(1))  # a static form has real pages
    form["catalog"] += "/NeedsRendering true"
    with pytest.raises(ImageError, match="dynamic XFA"):
        read_pages(make_pdf(**form))
    assert capfd.readouterr().err == caplog.text == ""


def with_unknown_font(content):
    system = "/CIDSystemInfo<</Registry(Adobe)/Ordering(GB1)/Supplement 2>>"
    descriptor = "/FontDescriptor<</FontName/Lost-Song/Flags 6/FontBBox[0 -200 1000 900]>>"
    descendant = f"<</Type/Font/Subtype/CIDFontType0/BaseFont/Lost-Song{system}{descriptor}>>"
    font = f"/C<</Type/Font/Subtype/Type0/BaseFont/Lost-Song/Encoding/UniGB-UCS2-H/DescendantFonts[{descendant}]>>"
    return make_pdf(page=HELVETICA.replace("/F<<", font + "/F<<"), content=f"BT 1 5 Td {content} ET")


def test_text_without_a_font_is_never_lost_in_silence():
    chinese, latin = "/C 8 Tf <54088ba1>Tj", r"/F 2 Tf (Cr\350me br\373l\351e, f\374r Stra\337e)Tj"
    only_latin = page(with_unknown_font(latin))
    np.testing.assert_array_equal(page(with_unknown_font(f"{latin} 3 Tr {chinese}")), only_latin)  # as in OCR layers
    try:
        assert page(with_unknown_font(chinese)).min() < 200  # this machine has a Chinese font
    except ImageError as error:
        assert "font 'Lost-Song'" in str(error)
        scan = "ET 40 0 0 20 0 0 cm BI /W 1 /H 1 /CS /G /BPC 8 ID A EI BT"
        with pytest.warns(UserWarning, match="Lost-Song"):
            assert (page(with_unknown_font(f"{chinese} {scan}")) == ord("A")).all()
        with pytest.warns(UserWarning, match="page 1 .* font 'Lost-Song'"):
            np.testing.assert_array_equal(page(with_unknown_font(f"{latin} {chinese}")), only_latin)


def with_picture(data, entries, content="40 0 0 20 0 0 cm /I Do"):
    picture = stream(data, "/Subtype/Image/Width 40/Height 20" + entries)
    form = stream("/I Do", "/Subtype/Form/BBox[0 0 1 1]/Resources<</XObject<</I 3 0 R>>>>")
    return make_pdf(page="/Resources<</XObject<</I 3 0 R/N 4 0 R>>>>", extra=[picture, form], content=content)


RGB, BITS = "/ColorSpace/DeviceRGB/BitsPerComponent 8", "/ColorSpace/DeviceGray/BitsPerComponent 1"
FAX = BITS + "/Filter/CCITTFaxDecode/DecodeParms<</K -1/Columns 40>>"
PHOTO = noise(20, 40, 3)
JPEG, JPEG_2000, FLATE = encode(PHOTO, "JPEG"), encode(PHOTO, "JPEG2000"), zlib.compress(PHOTO.tobytes())
JUNK = noise(900).tobytes()
BROKEN = {
    "JPEG": (JUNK, RGB + "/Filter/DCTDecode"),
    "cut JPEG": (JPEG[:800], RGB + "/Filter/DCTDecode"),
    "JPEG 2000": (JUNK, RGB + "/Filter/JPXDecode"),
    "JPEG 2000 header": (JPEG_2000[:200], RGB + "/Filter/JPXDecode"),
    "JBIG2": (JUNK, BITS + "/Filter/JBIG2Decode"),
    "Flate": (JUNK, RGB + "/Filter/FlateDecode"),
    "cut Flate": (FLATE[:900], RGB + "/Filter/FlateDecode"),
    "LZW": (JUNK, RGB + "/Filter/LZWDecode"),
    "cut raw": (JUNK, RGB),
    "fax": (bytes(900), FAX),
    "empty": (b"", RGB + "/Filter/DCTDecode"),
    "unknown filter": (JUNK, RGB + "/Filter/NewDecode"),
    "unknown colours": (PHOTO.tobytes(), "/ColorSpace/New/BitsPerComponent 8"),
}


@pytest.mark.parametrize("kind", BROKEN)
def test_a_scan_that_does_not_decode(kind):
    with pytest.raises(ImageError, match=r"page 1 .* picture that does not decode"):
        page(with_picture(*BROKEN[kind]))


def test_a_lost_picture_counts_by_its_area():
    bar = "1 0 0 rg 0 0 1 20 re f "
    with pytest.raises(ImageError, match="does not decode"):
        page(with_picture(*BROKEN["JPEG"], bar + "30 0 0 20 0 0 cm /N Do"))
    with pytest.warns(UserWarning, match="does not decode"):
        pixels = page(with_picture(*BROKEN["JPEG"], bar + "5 0 0 5 9 9 cm /N Do"))
    np.testing.assert_array_equal(pixels, drawn(1))


@pytest.mark.parametrize(
    ("data", "entries"),
    [
        (PHOTO.tobytes(), RGB),
        (FLATE, RGB + "/Filter/FlateDecode"),
        (FLATE[:-4], RGB + "/Filter/FlateDecode"),
        (FLATE.hex() + ">", RGB + "/Filter[/ASCIIHexDecode/FlateDecode]"),
        (JPEG_2000, "/Filter/JPXDecode"),
    ],
    ids=["raw", "Flate", "no checksum", "two filters", "JPEG 2000"],
)
def test_good_pictures(data, entries):
    np.testing.assert_array_equal(page(with_picture(data, entries)), PHOTO)


def test_good_pictures_of_other_kinds():
    jpeg = RGB + "/Filter/DCTDecode"
    # PDFium writes the end marker over the last two bytes, which blurs the last block.
    np.testing.assert_array_equal(page(with_picture(JPEG[:-2], jpeg))[:8], page(with_picture(JPEG, jpeg))[:8])
    assert not page(with_picture(bytes(100), "/ImageMask true")).any()
    assert not page(with_picture(bytes(400), "/ColorSpace/DeviceGray/BitsPerComponent 4")).any()
    predicted = "/ColorSpace/DeviceGray/BitsPerComponent 2/Filter/FlateDecode/DecodeParms<</Predictor 15/Columns 40"
    assert not page(with_picture(zlib.compress(bytes(220)), predicted + "/BitsPerComponent 2>>")).any()
    for bits in (PHOTO[:, :, 0] > 127, np.ones((20, 40), bool)):  # Pillow saves these as faxes
        np.testing.assert_array_equal(page(encode(Image.fromarray(bits), "PDF"))[:, :, 0], bits * 255)
