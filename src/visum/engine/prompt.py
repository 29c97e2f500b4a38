"""A prompt as the decoder reads it: ids, with runs of image rows among them."""

import hashlib
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from visum.engine.caches import ImageCache
from visum.errors import ContextError, ModelError, RequestError
from visum.families.base import Family
from visum.media.images import read_image
from visum.media.video import Video
from visum.ops.backend import HostBackend
from visum.ops.span import AXES, IMAGE_ROW
from visum.ops.tensor import Bytes, Floats, Ints
from visum.preprocessing.plan import ImagePlan, LowDetail, low_detail_plan, plan_within
from visum.text.parts import Part, Text

if TYPE_CHECKING:
    from visum.engine.videos import PlannedVideo


@dataclass(eq=False)
class PromptImage:
    key: bytes  # of the pixels and of what preprocessing does to them
    plan: ImagePlan
    views: list[Bytes]  # emptied once the rows are there
    rows: Floats | None
    in_video: bool = False


@dataclass(frozen=True)
class ImageRun:
    """Consecutive rows of one image."""

    start: int  # in the prompt
    count: int
    image: PromptImage
    first_row: int  # in the image's rows

    @property
    def end(self) -> int:
        return self.start + self.count


@dataclass(frozen=True)
class PreparedPrompt:
    ids: list[int]  # IMAGE_ROW for an image row
    runs: list[ImageRun]

    def keys(self) -> NDArray[np.int64]:
        """The ids, with each image's rows told apart from every other's: what a cached prefix must equal."""
        keys = np.array(self.ids, np.int64)
        for run in self.runs:
            words = np.frombuffer(run.image.key, np.int64) | np.int64(-(2**63))
            words ^= run.image.plan.time or 0  # the same frames at another time have other keys and values
            keys[run.start : run.end] = np.resize(words, run.count)
        return keys

    def run_around(self, length: int) -> ImageRun | None:
        """The run that a cut after this many rows would split."""
        return next((run for run in self.runs if run.start < length < run.end), None)

    def positions(self, start: int, count: int) -> Ints | int:
        """Of some rows of the prompt, or of the answer that follows it, as `Span.positions` takes them."""
        if (table := self._positions) is None:
            return start
        shift = int(table[-1, 0]) - len(self.ids)
        if start >= len(self.ids):
            return start + shift
        after = np.arange(len(self.ids), start + count, dtype=np.int32) + shift
        return np.vstack([table[:-1][start : start + count], np.repeat(after[:, None], AXES, axis=1)])

    @cached_property
    def _positions(self) -> Ints | None:
        """M-RoPE, with one more row for the answer's first token. A picture's token in row i and column j is at
        (p, p + i, p + j), and text goes on from one past the largest of them. A video's later frames may keep p.
        """
        if not (runs := [(run, grid) for run in self.runs if (grid := run.image.plan.grid)]):
            return None
        table, done, free, origin = np.empty((len(self.ids) + 1, AXES), np.int32), 0, 0, 0
        for run, grid in runs:
            table[done : run.start] = np.arange(free, free := free + run.start - done)[:, None]
            time = run.image.plan.time
            origin = free if time is None else origin
            table[run.start : run.end] = np.indices((1, *grid)).reshape(AXES, -1).T + origin + [time or 0, 0, 0]
            done, free = run.end, max(free, int(table[run.end - 1].max()) + 1)
        table[done:] = np.arange(free, free + len(table) - done)[:, None]
        return table

    def shown_ids(self, family: Family) -> list[int]:
        """A result's `prompt_ids`."""
        ids = self.ids.copy()
        for run in self.runs:
            own = family.tokenizer.id_of(token) if (token := run.image.plan.row_token) else None
            ids[run.start : run.end] = [family.placeholder if own is None else own] * run.count
        return ids

    def image_rows(self, start: int, end: int) -> Iterator[Floats]:
        for run in self.runs:
            if run.start < end and start < run.end:
                assert run.image.rows is not None
                own = run.image.rows[run.first_row : run.first_row + run.count]
                yield own[max(start - run.start, 0) : end - run.start]


def prepare(
    family: Family,
    parts: Sequence[Part],
    *,
    add_bos: bool,
    budget: int | None,
    context: int,
    vocabulary: int,
    host: HostBackend,
    cache: ImageCache,
) -> PreparedPrompt:
    """Read and resize the pictures and frames one at a time, and lay out the prompt. Nothing is encoded yet."""
    pieces = _read_pictures(family, parts, budget, context, host, cache)
    videos = _plan_videos(family, pieces, budget, context)
    frames = [
        [PromptImage(key := video.key(group), group.plan, [], cache.get(key), in_video=True) for group in video.groups]
        for video in videos
    ]
    texts = [""]  # before, between and after the runs of image rows
    counts: list[tuple[int, PromptImage, int]] = []
    supply = iter(frames)
    for piece in pieces:
        if isinstance(piece, str):
            texts[-1] += piece
            continue
        for image in next(supply) if isinstance(piece, Video) else [piece]:
            first_row = 0
            for entry in image.plan.layout:
                if isinstance(entry, str):
                    texts[-1] += entry
                else:
                    counts.append((entry, image, first_row))
                    texts.append("")
                    first_row += entry

    tokenizer = family.tokenizer
    ids, *rest = tokenizer.encode_stretches(texts, limit=context)
    if add_bos and tokenizer.bos_token and ids[:1] != [bos := family.token(tokenizer.bos_token)]:
        ids.insert(0, bos)
    runs = []
    for (count, image, first_row), following_ids in zip(counts, rest, strict=True):
        runs.append(ImageRun(len(ids), count, image, first_row))
        ids += [IMAGE_ROW] * count + following_ids
    if len(ids) >= context:
        raise ContextError(len(ids), context)
    if not ids:
        raise RequestError("the prompt is empty. Give some text or a picture.")
    if max(ids) >= vocabulary:
        raise ModelError(
            f"{family.origin}: the tokenizer has token {max(ids)}, which the model lacks. Check the files."
        )
    for video, images in zip(videos, frames, strict=True):
        unseen = {image: group for image, group in zip(images, video.groups, strict=True) if image.rows is None}
        for image, views in zip(unseen, video.views(list(unseen.values()), host), strict=True):
            image.views = views
    return PreparedPrompt(ids, runs)


def _read_pictures(
    family: Family, parts: Sequence[Part], budget: int | None, context: int, host: HostBackend, cache: ImageCache
) -> list[str | PromptImage | Video]:
    pieces: list[str | PromptImage | Video] = []
    images: dict[bytes, PromptImage] = {}
    number = tokens = 0
    for part in parts:
        if isinstance(part, Text) or isinstance(part.source, Video):
            pieces.append(part.text if isinstance(part, Text) else part.source)
            continue
        source, number = part.source, number + 1
        source, plan_for = (source.source, low_detail_plan) if isinstance(source, LowDetail) else (source, plan_within)
        pixels = read_image(source, None if isinstance(source, str | os.PathLike) else f"image {number}")
        plan = plan_for(family.preprocessing, (pixels.shape[1], pixels.shape[0]), budget)
        digest = hashlib.sha256(repr((pixels.shape, plan.layout, plan.views)).encode())
        digest.update(pixels.data)
        key = digest.digest()
        tokens += plan.tokens
        if key not in images:
            rows = cache.get(key)
            images[key] = PromptImage(
                key, plan, plan.cut(pixels, host) if tokens < context and rows is None else [], rows
            )
        pieces.append(images[key])
    return pieces


def _plan_videos(
    family: Family, pieces: Sequence[str | PromptImage | Video], budget: int | None, context: int
) -> "list[PlannedVideo]":
    if not (videos := [piece for piece in pieces if isinstance(piece, Video)]):
        return []
    from visum.engine.videos import plan_videos

    layout: list[str | int] = [piece for piece in pieces if isinstance(piece, str)]
    layout += [entry for piece in pieces if isinstance(piece, PromptImage) for entry in piece.plan.layout]
    texts = family.tokenizer.encode_stretches([entry for entry in layout if isinstance(entry, str)], limit=context)
    taken = sum(map(len, texts)) + sum(entry for entry in layout if isinstance(entry, int))
    return plan_videos(family, videos, budget, context, taken)
