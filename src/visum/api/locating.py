"""The picture to locate in: a plain one, or a page of a PDF or TIFF."""

import math

import numpy as np
from PIL import Image

from visum.engine.options import check_number
from visum.errors import RequestError
from visum.media.images import ImageSource, read_image
from visum.media.pages import DEFAULT_DPI, Document
from visum.media.pixels import Pixels


def read_page(image: ImageSource, page: int | None, dpi: float | None) -> Pixels:
    """A picture is a document of one page. With more, leaving `page` out would silently pass over the others."""
    page = None if page is None else check_number("page", page, int, 1, math.inf)
    if isinstance(image, np.ndarray | Image.Image):
        if page not in (None, 1):
            raise RequestError(f"a picture in memory has no page {page}. Give the document's path or bytes.")
        return read_image(image)
    with Document(image) as document:
        if page is None and document.page_count > 1:
            raise RequestError(f"{document.name} has {document.page_count} pages. Choose one with page=, from 1.")
        return document.render(page or 1, DEFAULT_DPI if dpi is None else dpi)
