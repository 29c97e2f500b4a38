"""Small pictures and PDFs, made on the spot."""

import io
import struct
import zlib

import numpy as np
from PIL import Image

RED = (255, 0, 0)
HELVETICA = "/Resources<</Font<</F<</Type/Font/Subtype/Type1/BaseFont/Helvetica/Encoding/WinAnsiEncoding>>>>>>"


def noise(*shape, dtype=np.uint8):
    return np.random.default_rng(0).integers(0, np.iinfo(dtype).max, shape, dtype, endpoint=True)


def encode(image, file_format, **options):
    out = io.BytesIO()
    (Image.fromarray(image) if isinstance(image, np.ndarray) else image).save(out, file_format, **options)
    return out.getvalue()


def pillow(data):
    return np.asarray(Image.open(io.BytesIO(data)).convert("RGB"))


def stream(content, entries=""):
    content = content.decode("latin-1") if isinstance(content, bytes) else content
    return f"<<{entries}/Length {len(content)}>>stream\n{content}\nendstream"


def make_pdf(count=1, page="", catalog="", trailer="", extra=(), content=None):
    """Pages of 40x20 points; page n has a red bar n points wide at its left. Extra objects count from 3."""
    first = 3 + len(extra)
    kids = " ".join(f"{first + 2 * n} 0 R" for n in range(count))
    objects = [
        f"<</Type/Catalog/Pages 2 0 R{catalog}>>",
        f"<</Type/Pages/Count {count}/Kids[{kids}]/MediaBox[0 0 40 20]>>",
    ]
    objects += extra
    for n in range(count):
        objects.append(f"<</Type/Page/Parent 2 0 R/Contents {first + 2 * n + 1} 0 R{page}>>")
        objects.append(stream(f"1 0 0 rg 0 0 {n + 1} 20 re f" if content is None else content))
    text, index = "%PDF-1.7\n", "0000000000 65535 f \n"
    for number, body in enumerate(objects, 1):
        index += f"{len(text):010} 00000 n \n"
        text += f"{number} 0 obj\n{body}\nendobj\n"
    size = len(objects) + 1
    text += f"xref\n0 {size}\n{index}trailer<</Size {size}/Root 1 0 R{trailer}>>\nstartxref\n{len(text)}\n%%EOF"
    return text.encode("latin-1")


def drawn(page, scale=1):
    pixels = np.full((20 * scale, 40 * scale, 3), 255, np.uint8)
    pixels[:, : page * scale] = RED
    return pixels


def nested_forms(depth):
    """A page that draws 10 ** depth squares."""
    uses = "/Resources<</XObject<</X {} 0 R>>>>"
    form = "/Subtype/Form/BBox[0 0 40 20]"
    extra = [stream("/X Do " * 10, form + uses.format(4 + level)) for level in range(depth)]
    return make_pdf(page=uses.format(3), content="/X Do", extra=[*extra, stream("0 0 1 1 re f", form)])


def raw_tiff(samples, tags, planar=False):
    """A plain or deflated TIFF of [height, width, channels] samples, with any tags."""
    height, width, channels = samples.shape
    order, start = (">", b"MM\0*") if samples.dtype.byteorder == ">" else ("<", b"II*\0")
    strips = [plane.tobytes() for plane in (samples.transpose(2, 0, 1) if planar else [samples])]
    strips = list(map(zlib.compress, strips)) if tags.get(259) == [8] else strips
    tags = {256: [width], 257: [height], 258: [samples.itemsize * 8] * channels, 259: [1], 277: [channels]} | tags
    tags |= {273: [8 + n * len(strips[0]) for n in range(len(strips))], 279: list(map(len, strips)), 284: [1 + planar]}
    tags[339] = ["uif".index(samples.dtype.kind) + 1] * channels
    body, entries = b"".join(strips), b""
    for tag, values in sorted(tags.items()):
        packed = struct.pack(f"{order}{len(values)}H", *values).ljust(4, b"\0")
        entries += struct.pack(order + "HHI", tag, 3, len(values))
        entries += packed if len(packed) == 4 else struct.pack(order + "I", 8 + len(body))
        body += packed
    return (
        start
        + struct.pack(order + "I", 8 + len(body))
        + body
        + struct.pack(order + "H", len(tags))
        + entries
        + bytes(4)
    )
