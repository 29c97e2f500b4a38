"""LFM2-VL and LFM2.5-VL: SigLIP2 NaFlex at the picture's own shape, and a decoder with short convolutions."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from visum.architectures.lfm2 import Lfm2
from visum.architectures.projector import MERGE_KEY, MlpProjector
from visum.architectures.siglip import NaFlex
from visum.checkpoint.folder import Checkpoint
from visum.checkpoint.key_table import Reading, key
from visum.checkpoint.model_files import ModelFiles
from visum.errors import ImageError, ModelError
from visum.families.base import Family, Vision
from visum.media.resample import Filter, Size, resize
from visum.ops.backend import HostBackend
from visum.ops.tensor import Bytes
from visum.preprocessing.plan import ImagePlan, Preprocessing, cut_tiles, filter_key
from visum.text.call_formats import PYTHONIC
from visum.text.named_templates import CHATML

_MOST_TOKENS = 1 << 16
_THINNEST = 2000  # past 256 to 1, the reference's view outgrows its token limit, by the ratio's square root


def _uses_markers(reading: Reading) -> bool:
    assert isinstance(reading.files.source, Checkpoint)
    return reading.files.source.settings("processor_config.json").flag("use_image_special_tokens", True)


@dataclass(frozen=True, kw_only=True)
class TilesAndThumbnail(Preprocessing):
    inert_keys = "do_resize|size|max_num_patches|patch_size"

    unit: int  # the side of one token, in pixels
    min_tokens: int = key("min_image_tokens", "visum.vision.min_image_tokens", 64)
    max_tokens: int = key("max_image_tokens", "visum.vision.max_image_tokens", 256)
    min_tiles: int = key("min_tiles", "preproc_min_tiles", 2)
    max_tiles: int = key("max_tiles", "preproc_max_tiles", 10)  # 1: never tile
    tile: int = key("tile_size", "preproc_tile_size", 512)
    tolerance: float = key("max_pixels_tolerance", "preproc_max_pixels_tolerance", 2.0)
    thumbnail: bool = key("use_thumbnail", "visum.vision.use_thumbnail", True)
    markers: bool = key(_uses_markers, "visum.vision.use_image_special_tokens", True)
    filter: Filter = filter_key("bilinear")

    def __post_init__(self) -> None:
        if self.tile % self.unit or not self.min_tiles <= self.max_tiles <= 100:
            tiles = f"{self.min_tiles} to {self.max_tiles} tiles of {self.tile} pixels"
            raise ModelError(f"the model's settings ask for {tiles}, which LFM2-VL cannot use. Check the files.")
        if max(self.min_tokens, self.max_tokens, (self.tile // self.unit) ** 2) > _MOST_TOKENS:
            raise ModelError(f"the model's settings ask for views of over {_MOST_TOKENS} tokens. Check the files.")

    @property
    def small_budget(self) -> int:
        return self.max_tokens  # one view, and no tiles

    def plans(self, size: Size, budget: int | None) -> Iterator[ImagePlan]:
        if max(size) > _THINNEST * min(size):
            raise ImageError(f"a {size[0]}x{size[1]} picture is too thin for this model. Crop it to {_THINNEST} to 1.")
        whole = self.smart_size(size)
        area = math.prod(max(self.unit // 2, self.unit * round(side / self.unit)) for side in size)
        if area > self.max_tokens * self.unit**2 * self.tolerance:
            for most in range(self.max_tiles, max(self.min_tiles, 2) - 1, -1):
                yield self._plan(whole, self._grid(size, most))
        yield self._plan(whole)
        if budget is not None:
            smaller = replace(self, min_tokens=1, max_tokens=budget).smart_size(size, shrink=True)
            yield self._plan((min(smaller[0], budget * self.unit), min(smaller[1], budget * self.unit)))

    def edge_sizes(self) -> list[Size]:
        unit, least, most = self.unit, math.isqrt(self.min_tokens), math.isqrt(self.max_tokens)
        untiled, half, even = math.isqrt(int(self.max_tokens * self.tolerance)), unit // 2, least + least % 2
        return [
            (even * unit + half, (even + 1) * unit + half),  # one half goes down to even, and one up
            (least * unit - half - 1, least * unit),  # the two token limits
            (most * unit + half + 1, most * unit),
            *((untiled * unit + half + step,) * 2 for step in (-1, 1)),  # on each side of tiling
            (most * unit, 7 * unit),  # the position table is reduced
        ]

    def smart_size(self, size: Size, *, shrink: bool = False) -> Size:
        """Whole tokens: the nearest (Python's round takes halves to even), unless that leaves the token limits."""
        unit, area = self.unit, size[0] * size[1]
        columns, rows = (max(1, round(side / unit)) for side in size)
        if shrink or columns * rows > self.max_tokens:
            excess = math.sqrt(area / (self.max_tokens * unit**2))
            columns, rows = (max(1, math.floor(side / excess / unit)) for side in size)
        elif columns * rows < self.min_tokens:
            lack = math.sqrt(self.min_tokens * unit**2 / area)
            columns, rows = (math.ceil(side * lack / unit) for side in size)
        return columns * unit, rows * unit

    def _grid(self, size: Size, most: int) -> tuple[int, int]:
        """The columns and rows of tiles that are closest to the picture's shape."""
        best, best_gap = (1, 1), math.inf
        for count in range(self.min_tiles, most + 1):
            for columns in (columns for columns in range(1, count + 1) if count % columns == 0):
                gap = abs(size[0] / size[1] - columns / (count // columns))
                if gap < best_gap or (gap == best_gap and size[0] * size[1] > 0.5 * self.tile**2 * count):
                    best, best_gap = (columns, count // columns), gap
        return best

    def _plan(self, whole: Size, grid: tuple[int, int] = (1, 1)) -> ImagePlan:
        columns, rows = grid
        tiled = columns * rows > 1
        names = [f"<|img_row_{r + 1}_col_{c + 1}|>" for r in range(rows) for c in range(columns)] if tiled else []
        views = dict.fromkeys(names, (self.tile, self.tile))
        if self.thumbnail or not tiled:
            views["<|img_thumbnail|>" if tiled else ""] = whole

        def cut(pixels: Bytes, backend: HostBackend) -> list[Bytes]:
            canvas = (columns * self.tile, rows * self.tile)
            tiles = cut_tiles(resize(pixels, canvas, self.filter, backend), self.tile) if tiled else []
            return tiles if len(tiles) == len(views) else [*tiles, resize(pixels, whole, self.filter, backend)]

        layout: list[str | int] = ["<|image_start|>"]
        for name, (width, height) in views.items():
            layout += [name, width * height // self.unit**2]
        layout.append("<|image_end|>")
        return ImagePlan(tuple(x for x in layout if self.markers or isinstance(x, int)), tuple(views.values()), cut)


@dataclass(frozen=True, kw_only=True)
class Lfm2Projector(MlpProjector):
    def is_inert(self, tensor_name: str) -> bool:
        """LFM2.5's exports can carry the norm that their settings turn off."""
        return tensor_name.startswith("mm.input_norm.")


class Lfm2Vl(Family):
    name = "LFM2-VL"
    model_types = ("lfm2_vl", "lfm2-vl")
    projector_type = "lfm2"
    decoders = (Lfm2,)
    tensor_names = NaFlex.tensor_names | {"multi_modal_projector.layer_norm": "mm.input_norm"}
    tensor_names |= {f"multi_modal_projector.linear_{number}": f"mm.{number}" for number in (1, 2)}
    # config.json's copies of the processor's keys.
    inert_keys = "do_image_splitting|encoder_patch_size|m(in|ax)_(image_tokens|tiles|pixels_tolerance)|tile_size"
    inert_keys += "|use_(thumbnail|image_special_tokens)"
    end_token = "<|im_end|>"
    template_names = ("chatml",)
    own_template = "{{ bos_token }}" + CHATML
    call_formats = (PYTHONIC,)
    raw_prompt_has_bos = False
    unrecorded = (
        "pictures are stretched to the nearest whole tokens, and go before the text",
        "the position table is resized bilinearly, with antialiasing",
        "the projector's norm, if it has one, has epsilon 1e-5",
    )

    @classmethod
    def read_vision(cls, files: ModelFiles) -> Vision:
        tower, top, processor = NaFlex.read(files), files.section("top"), files.section("processor")
        known: dict[str, Any] = {}
        if files.is_gguf:
            merge = top.integer(MERGE_KEY, 2)
            normed, biased = "mm.input_norm.weight" in files.tensors, "mm.1.bias" in files.tensors
            # Older files do not name the filter. Only LFM2.5's two smaller models use bilinear.
            if "image_resize_algo" not in top and (normed or files.section("text").raw("vocab_size") == 128000):
                known["filter"] = "bicubic"
                top.assume("image_resize_algo", "bicubic")
        else:
            merge = top.integer("downsample_factor", 2)
            normed, biased = top.flag("projector_use_layernorm", True), top.flag("projector_bias", True)
            top.require("vision_feature_layer", -1, -2)
            tower = tower.with_features((tower.layers - (top.raw("vision_feature_layer") == -2),))
            processor.require("encoder_patch_size", tower.patch)
            processor.require("downsample_factor", merge)
            if not processor.flag("do_image_splitting", True):
                known |= {"min_tiles": 1, "max_tiles": 1}
        projector = Lfm2Projector.read(
            files, merge=merge, layers=("mm.1", "mm.2"), norm_eps=1e-5 if normed else None, biased=biased
        )
        return tower, projector, TilesAndThumbnail.read(files, unit=tower.patch * merge, **known)
