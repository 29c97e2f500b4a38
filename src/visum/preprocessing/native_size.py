"""MoonViT's preprocessing: the picture at its own size within a limit of patches, brought up to whole tokens."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from visum.checkpoint.key_table import Reading, key
from visum.errors import ImageError
from visum.media.resample import Size, resize_with_pillow
from visum.ops.backend import HostBackend
from visum.ops.tensor import Bytes
from visum.preprocessing.plan import ImagePlan, Preprocessing

_LONGEST_SIDE = 511  # in patches: the reference's table of rotations ends there


def _gguf_patch_limit(reading: Reading) -> int:
    area = int(reading.so_far.patch**2)
    return int(reading.settings.integer("image_max_pixels", reading.default * area, minimum=area)) // area


def _pixel_limits(settings: "NativeSize") -> dict[str, Any]:
    return {"image_min_pixels": (2 * settings.patch) ** 2, "image_max_pixels": settings.patch_limit * settings.patch**2}


@dataclass(frozen=True, kw_only=True)
class NativeSize(Preprocessing):
    only = {"merge_kernel_size": ([2, 2],)}
    inert_keys = "image_min_pixels"

    patch: int
    markers: tuple[str, str] = ("<img>", "</img>")
    padded: bool = False  # with black, at the right and the bottom; otherwise it is stretched
    usual_limit: int = field(default=25600, repr=False, compare=False)
    patch_limit: int = key("in_token_limit", _gguf_patch_limit, lambda read: read.usual_limit, write=_pixel_limits)

    def edge_sizes(self) -> list[Size]:
        unit, table = 2 * self.patch, 64 * self.patch  # whole tokens; rounded up; the position table kept; enlarged
        return [(8 * unit, 6 * unit), (8 * unit + 1, 6 * unit - 1), (table, 2 * unit), (table + 1, 2 * unit)]

    def plans(self, size: Size, budget: int | None) -> Iterator[ImagePlan]:
        limit = self.patch_limit
        if budget is None or math.prod(self.sizes(size, limit)[1]) <= budget * (2 * self.patch) ** 2:
            yield self._plan(size, limit)
            return
        # Sides are rounded up, so the limit comes down until the tokens fit.
        limit = min(limit, 4 * budget)
        while limit:
            if max(self.sizes(size, limit)[1]) <= _LONGEST_SIDE * self.patch:
                yield self._plan(size, limit)
            limit = limit * 99 // 100
        # A strip thinner than a patch counts as no patches, so no limit scales it: it becomes one line of tokens.
        long_side = 2 * self.patch * min(budget, _LONGEST_SIDE // 2)
        yield self._plan((long_side, 1) if size[0] > size[1] else (1, long_side), self.patch_limit)

    def sizes(self, size: Size, limit: int) -> tuple[Size, Size]:
        """The picture scaled into the limit of patches, and then brought up to whole tokens."""
        width, height = size
        patches, unit = (width // self.patch) * (height // self.patch), 2 * self.patch
        if patches > limit:
            scale = math.sqrt(limit / patches)
            width, height = max(1, int(width * scale)), max(1, int(height * scale))
        return (width, height), (math.ceil(width / unit) * unit, math.ceil(height / unit) * unit)

    def _plan(self, size: Size, limit: int) -> ImagePlan:
        scaled, view = self.sizes(size, limit)
        if max(view) > _LONGEST_SIDE * self.patch:
            longest = (_LONGEST_SIDE - 1) * self.patch
            raise ImageError(
                f"a {size[0]}x{size[1]} picture is too long for this model, which takes up to {longest} pixels "
                "a side. Crop it or scale it down."
            )

        def cut(pixels: Bytes, backend: HostBackend) -> list[Bytes]:
            pixels = resize_with_pillow(pixels, scaled, "bicubic")
            if self.padded:
                return [np.pad(pixels, ((0, view[1] - scaled[1]), (0, view[0] - scaled[0]), (0, 0)))]
            return [resize_with_pillow(pixels, view, "bicubic")]

        return ImagePlan((self.markers[0], math.prod(view) // (2 * self.patch) ** 2, self.markers[1]), (view,), cut)
