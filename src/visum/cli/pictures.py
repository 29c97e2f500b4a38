"""The pictures that a command line names, and their places in its prompt."""

import argparse
import os
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import TYPE_CHECKING, TypeAlias

import visum
from visum.cli.videos import VideoName, video_settings

if TYPE_CHECKING:
    from visum.media.pixels import Pixels

Files: TypeAlias = "list[list[Pixels | visum.Video]]"
Parts: TypeAlias = "list[str | Pixels | visum.Video]"

MEDIA_MARKER, RAW_MARKER = "<__media__>", "<image>"  # llama-mtmd-cli's and llama-llava-cli's
_MOST_COMMAS = 32  # in one file's name


def add_picture_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("pictures").add_argument
    add("--image", action="append", default=[], metavar="FILE", help="a picture or PDF; repeat it, or list with commas")
    add("--pages", metavar="RANGES", help="of each PDF or multi-page TIFF, as in 1-3,7,10- (default: all)")
    add("--dpi", type=float, metavar="N", help="the resolution of PDF pages (default: 144)")


def file_names(values: Iterable[str]) -> Iterator[str]:
    """Comma lists are split, except within the name of a file that exists. A VideoName gives VideoNames."""
    for value in values:
        names, items = [], value.split(",")
        while items:
            count = next(
                (n for n in range(min(len(items), _MOST_COMMAS + 1), 0, -1) if _exists(",".join(items[:n]))), 1
            )
            name, items = ",".join(items[:count]), items[count:]
            if name.strip():
                names.append(name if _exists(name) else name.strip().strip('"'))
        # If none exists, the message should name what was typed.
        yield from map(type(value), map(os.path.expanduser, names if any(map(_exists, names)) else [value]))


def _exists(name: str) -> bool:
    return os.path.exists(os.path.expanduser(name))  # noqa: PTH110, PTH111 (pathlib's can raise)


def read_files(names: Iterable[str], arguments: argparse.Namespace) -> Files:
    """Each file's pictures: a document's chosen pages, or just one. A video is opened and checked."""
    from visum.engine.messages import MOST_IMAGES
    from visum.media.pages import DEFAULT_DPI, Document, check_dpi, parse_pages
    from visum.media.video import open_video

    ranges = None if arguments.pages is None else parse_pages(arguments.pages)
    dpi = DEFAULT_DPI if arguments.dpi is None else arguments.dpi
    check_dpi(dpi)
    files: Files = []
    room = MOST_IMAGES
    for name in names:
        if not name:
            raise visum.ImageError(f"{'--video' if isinstance(name, VideoName) else '--image'} is empty. Name a file.")
        if isinstance(name, VideoName):
            files.append([open_video(visum.Video(str(name), **video_settings(arguments)))[0]])
            continue
        with Document(name) as document:
            pages = list(islice(document.select(ranges if document.paged else None), room + 1))
            if (room := room - len(pages)) < 0:
                raise visum.RequestError(
                    f"{name} brings the pictures past the limit of {MOST_IMAGES}. Use --pages, or `visum batch`."
                )
            files.append([document.render(page, dpi) for page in pages])
    return files


def place_pictures(prompt: str, files: Files, raw: bool) -> list[Parts]:
    """The prompts to answer: one, or with a single `<image>` one for each picture. A marker takes a file or a page."""
    first, *following = (prompt.replace(RAW_MARKER, MEDIA_MARKER) if raw else prompt).split(MEDIA_MARKER)
    llava_style = raw and RAW_MARKER in prompt
    pictures = [picture for file in files for picture in file]
    if not (prompt or pictures):
        raise visum.RequestError("the prompt is empty. Give some text with -p, or a picture with --image.")
    if not following:
        return [[*pictures, prompt]]
    if len(following) == 1 and llava_style and pictures:
        return [[first, picture, *following] for picture in pictures]
    if len(following) == len(pictures):
        files = [[picture] for picture in pictures]
    if len(following) != len(files):
        marker = RAW_MARKER if llava_style else MEDIA_MARKER
        flags = "--image and --video" if any(isinstance(part, visum.Video) for part in pictures) else "--image"
        raise visum.RequestError(
            f"the prompt has {len(following)} {marker} for {len(files)} {flags}. Write one for each, or none."
        )
    parts: Parts = [first]
    for file, text in zip(files, following, strict=True):
        parts += [*file, text]
    return [parts]
