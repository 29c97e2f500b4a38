"""SmolVLM (Idefics3): SigLIP on square tiles, a pixel shuffle and Llama."""

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from datetime import timedelta
from functools import cached_property
from typing import Any

import numpy as np

from visum.architectures.llama import Llama, Mistral
from visum.architectures.projector import MERGE_KEY, MlpProjector
from visum.architectures.siglip import Siglip
from visum.checkpoint.folder import Checkpoint
from visum.checkpoint.key_table import Reading, key
from visum.checkpoint.model_files import ModelFiles
from visum.checkpoint.settings import Settings
from visum.errors import ModelError
from visum.families.base import Family, Vision
from visum.media.resample import Filter, Size, resize
from visum.ops.backend import HostBackend
from visum.ops.tensor import Bytes
from visum.preprocessing.plan import ImagePlan, Preprocessing, cut_tiles, filter_key, plan_within
from visum.preprocessing.video import FrameGroup, Stretch, VideoSampling, enclosed, with_text
from visum.text.number_words import in_words
from visum.text.parts import Text
from visum.text.template import ChatTemplate

_FENCE = "<fake_token_around_image>"
_NOT_DOCTAGS = re.compile(r"<\|.*|<(image|global-img|fake_token_around_image|end_of_utterance|row_\d+_col_\d+)>")
_LONGEST_SIDE = 4096  # the reference's own cap


@dataclass(frozen=True, kw_only=True)
class Tiling(Preprocessing):
    only = {"do_resize": (True,)}

    tile_tokens: int
    tile: int = key(lambda r: r.settings.section("max_image_size").integer("longest_edge", 364), "image_size")
    long_side: int = key(
        lambda r: r.settings.section("size").integer("longest_edge", 1456),
        "preproc_image_size",
        gguf_default=lambda read: 4 * read.tile,
    )
    split: bool = key("do_image_splitting", "visum.vision.split", True)
    filter: Filter = filter_key("lanczos")

    def __post_init__(self) -> None:
        if self.long_side > 16 * _LONGEST_SIDE:
            raise ModelError(f"the model's settings scale pictures to {self.long_side} pixels a side. Check the files.")

    def edge_sizes(self) -> list[Size]:
        long, tile = self.long_side, self.tile  # no resize; a second row of tiles; an odd short side; a reduction
        return [(long, tile), (long, tile + 1), (tile - 1, long), (2 * long + 1, tile + 3)]

    @property
    def small_budget(self) -> int:
        return self.tile_tokens  # the global view alone

    def plans(self, size: Size, budget: int | None) -> Iterator[ImagePlan]:
        yield self._plan(size, self.long_side)
        for tiles in range(math.ceil(min(self.long_side, _LONGEST_SIDE) / self.tile) - 1, 0, -1):
            yield self._plan(size, tiles * self.tile)

    def _plan(self, size: Size, long_side: int) -> ImagePlan:
        width, height = _with_long_side(size, long_side)
        scaled = (width, height + height % 2) if size[0] >= size[1] else (width + width % 2, height)
        if max(scaled) > _LONGEST_SIDE:
            scaled = _with_long_side(_at_least_one(scaled), _LONGEST_SIDE)
        first = _at_least_one(scaled)
        tile = (self.tile, self.tile)
        stretched = _at_least_one(_with_long_side(first, math.ceil(max(first) / self.tile) * self.tile))
        columns, rows = (math.ceil(side / self.tile) if self.split else 1 for side in stretched)
        tiled = columns * rows > 1

        def cut(pixels: Bytes, backend: HostBackend) -> list[Bytes]:
            pixels = resize(pixels, first, self.filter, backend)
            pixels = resize(pixels, (columns * self.tile, rows * self.tile), self.filter, backend)
            if not tiled:
                return [pixels]
            return [*cut_tiles(pixels, self.tile), resize(pixels, tile, self.filter, backend)]

        layout: list[str | int] = []
        for row in range(1, rows + 1) if tiled else ():
            for column in range(1, columns + 1):
                layout += [f"{_FENCE}<row_{row}_col_{column}>", self.tile_tokens]
            layout.append("\n\n" if row == rows else "\n")
        layout += [f"{_FENCE}<global-img>", self.tile_tokens, _FENCE]
        return ImagePlan(tuple(layout), (tile,) * (columns * rows + tiled), cut)


def _with_long_side(size: Size, long_side: int) -> Size:
    """The short side is truncated, in the reference's order of operations."""
    ratio = size[0] / size[1]
    return (long_side, int(long_side / ratio)) if size[0] >= size[1] else (int(long_side * ratio), long_side)


def _at_least_one(size: Size) -> Size:
    return max(size[0], 1), max(size[1], 1)


def _sampling_key(name: str, later_name: str, default: float) -> Any:
    """transformers 5 also saves these outside `video_sampling`, where one has another name."""

    def in_checkpoint(reading: Reading) -> float:
        sampling, read = (
            reading.settings.section("video_sampling"),
            Settings.integer if name != "fps" else Settings.number,
        )
        return read(sampling, name) if name in sampling else read(reading.settings, later_name, default)

    return key(in_checkpoint, f"visum.video.{name}", default)


def _frame_side(reading: Reading) -> int:
    """`size` wins over `video_size`, so the published models' frames are first scaled as their pictures are."""
    size = reading.settings.section("video_sampling").section("video_size")
    return (reading.settings.section("size") if "size" in reading.settings else size).integer("longest_edge", 1456)


@dataclass(frozen=True, kw_only=True)
class SmolVideo(VideoSampling):
    """A frame is one view, after its time."""

    pictures: Tiling
    fps: float = _sampling_key("fps", "fps", 1.0)
    max_frames: int = _sampling_key("max_frames", "num_frames", 64)
    long_side: int = key(_frame_side, "visum.video.long_side", lambda read: read.pictures.long_side)

    def plan(self, stretch: Stretch, budget: int | None) -> list[FrameGroup]:
        picture = plan_within(replace(self.pictures, long_side=self.long_side, split=False), stretch.size, budget)
        total, rate = len(stretch.frames), float(stretch.rate)
        first, last = 0, total - 1
        if stretch.seconds - 2 > self.max_frames * self.fps:  # a long clip loses a second at each end
            first, last = int(rate), min(int(total - rate), last)
        if first >= last:
            first, last = 0, total - 1
        count = max(min(round(self.fps * stretch.seconds), self.max_frames), 1)
        groups = []
        for frame in (
            stretch.frames[index] for index in sorted(set(np.linspace(first, last, count, dtype=int).tolist()))
        ):
            minutes, seconds = divmod(int(stretch.time_of(frame)), 60)
            groups.append(FrameGroup((frame,), with_text(picture, f"\nFrame from {minutes:02}:{seconds:02}:")))
        series = f"series of {in_words(len(groups))} frames from a {timedelta(seconds=int(stretch.clip_seconds))}"
        return enclosed(groups, f"You are provided the following {series} [H:MM:SS] video.\n", "\n\n")


class SmolVlm(Family):
    name = "SmolVLM"
    model_types = ("idefics3", "smolvlm")
    projector_type = "idefics3"
    decoders = (Llama, Mistral)
    tensor_names = Siglip.tensor_names | {"connector.modality_projection.proj": "mm.model.fc"}
    inert_keys = "perceiver_config|pixel_shuffle_factor|size|max_image_size|use_base_siglip|video_sampling"
    signature_token = _FENCE
    end_token = "<end_of_utterance>"
    template_names = ("smolvlm",)
    own_template = (
        "<|im_start|>{% for message in messages %}{{ message.role.capitalize() }}:"
        "{% if message.content is string %} {{ message.content }}{% else %}"
        "{{ ' ' if message.content[0].type != 'image' }}"
        "{% for part in message.content %}{{ '<image>' if part.type == 'image' else part.text }}{% endfor %}{% endif %}"
        "<end_of_utterance>\n{% endfor %}{{ 'Assistant:' if add_generation_prompt }}"
    )
    video_class = SmolVideo
    unrecorded = ("pictures are stretched to whole tiles, and a global view follows the tiles",)

    @classmethod
    def read_vision(cls, files: ModelFiles) -> Vision:
        tower, top = Siglip.read(files, {"width": 1152, "heads": 16, "patch": 32}), files.section("top")
        side, merge = tower.table[0], top.integer(MERGE_KEY) if files.is_gguf else top.integer("scale_factor", 2)
        tiling = Tiling.read(files, tile_tokens=(side // merge) ** 2)
        if tiling.tile // tower.patch != side or side % merge:
            raise ModelError(
                f"tiles of {tiling.tile} pixels do not fit this tower's {side}x{side} positions. Check the files."
            )
        return tower, MlpProjector(merge=merge, layers=("mm.model.fc",), activation="gelu", biased=False), tiling

    @property
    def takes_video(self) -> bool:
        """SmolVLM2 does. In a GGUF pair from another converter, only its name tells it from the first SmolVLM."""
        if isinstance(self.source, Checkpoint):
            return self.source.config.values.get("model_type") == "smolvlm"
        stated = {**self.source.text.metadata.values, **self.source.mmproj.metadata.values}
        names = (str(stated.get(f"general.{name}")) for name in ("name", "basename", "base_model.0.name"))
        return "visum.video.fps" in stated or any("smolvlm2" in name.lower() for name in names)

    def video_part(self, template: ChatTemplate) -> dict[str, Any]:
        """The reference's template for video treats one as it does text."""
        return Text(self.image_marker).for_template()

    @cached_property
    def answer_tokens(self) -> frozenset[str]:
        """granite-docling and SmolDocling answer in DocTags, most of which are control tokens."""
        controls = {token.text for token in self.tokenizer.added.values() if token.control}
        if self.tokenizer.id_of("<doctag>") is None:
            return frozenset()
        return frozenset(text for text in controls if not _NOT_DOCTAGS.fullmatch(text))
