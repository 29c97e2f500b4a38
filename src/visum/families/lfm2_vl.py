"""LFM2-VL and LFM2.5-VL: SigLIP2 NaFlex at the picture's own shape, and a decoder with short convolutions."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, Self

from visum.checkpoint.folder import Checkpoint
from visum.checkpoint.pairing import GgufPair
from visum.checkpoint.settings import Settings
from visum.errors import ModelError
from visum.families import pictures
from visum.families.base import Family
from visum.families.decoders import checkpoint_decoder, gguf_decoder
from visum.families.names import LLAMA_NAMES, SIGLIP_NAMES, rename
from visum.families.pictures import ImagePlan
from visum.families.templates import CHATML
from visum.families.towers import checkpoint_activation, checkpoint_tower, gguf_activation, gguf_tower
from visum.layers.tower import ProjectorConfig, TowerConfig
from visum.media.resample import Filter, Size, resize
from visum.ops.backend import HostBackend
from visum.ops.tensor import Bytes, Tensor

_BLOCK_NAMES = {
    "operator_norm": "attn_norm",
    "ffn_norm": "ffn_norm",
    "self_attn.out_proj": "attn_output",
    **{f"self_attn.{part}_layernorm": f"attn_{part}_norm" for part in "qk"},
    **{f"conv.{part}": f"shortconv.{part}" for part in ("in_proj", "conv", "out_proj")},
    **{f"feed_forward.w{number}": f"ffn_{part}" for number, part in enumerate(("gate", "down", "up"), 1)},
}
_NAMES = {
    **SIGLIP_NAMES,
    **LLAMA_NAMES,
    **{f"layers.N.{name}": f"blk.N.{gguf}" for name, gguf in _BLOCK_NAMES.items()},
    "embedding_norm": "output_norm",  # the final norm, despite its name
    "multi_modal_projector.layer_norm": "mm.input_norm",
    "multi_modal_projector.linear_1": "mm.1",
    "multi_modal_projector.linear_2": "mm.2",
}
_VISION_DEFAULTS = {"hidden_size": 768, "num_attention_heads": 12, "patch_size": 16, "num_hidden_layers": 12}
_NAFLEX: dict[str, Any] = {"post_norm": True, "interpolation": "bilinear", "antialias": True}
_SETTINGS: dict[str, tuple[str, str, Any]] = {  # field: the processor's key, GGUF's, and the default
    "min_tokens": ("min_image_tokens", "visum.vision.min_image_tokens", 64),
    "max_tokens": ("max_image_tokens", "visum.vision.max_image_tokens", 256),
    "min_tiles": ("min_tiles", "clip.vision.preproc_min_tiles", 2),
    "max_tiles": ("max_tiles", "clip.vision.preproc_max_tiles", 10),
    "tile": ("tile_size", "clip.vision.preproc_tile_size", 512),
    "tolerance": ("max_pixels_tolerance", "clip.vision.preproc_max_pixels_tolerance", 2.0),
    "thumbnail": ("use_thumbnail", "visum.vision.use_thumbnail", True),
}
_MOST_TOKENS = 1 << 16
_MARKERS_KEY = "visum.vision.use_image_special_tokens"


@dataclass(frozen=True, kw_only=True)
class SmartResize:
    unit: int  # the side of one token, in pixels
    min_tokens: int
    max_tokens: int
    min_tiles: int
    max_tiles: int  # 1: never tile
    tile: int
    tolerance: float
    thumbnail: bool
    markers: bool
    filter: Filter

    def __post_init__(self) -> None:
        if self.tile % self.unit or not self.min_tiles <= self.max_tiles <= 100:
            tiles = f"{self.min_tiles} to {self.max_tiles} tiles of {self.tile} pixels"
            raise ModelError(f"the model's settings ask for {tiles}, which LFM2-VL cannot use. Check the files.")
        if max(self.min_tokens, self.max_tokens, (self.tile // self.unit) ** 2) > _MOST_TOKENS:
            raise ModelError(f"the model's settings ask for views of over {_MOST_TOKENS} tokens. Check the files.")

    def plans(self, size: Size, budget: int | None) -> Iterator[ImagePlan]:
        whole = self.smart_size(size)
        area = math.prod(max(self.unit // 2, self.unit * round(side / self.unit)) for side in size)
        if area > self.max_tokens * self.unit**2 * self.tolerance:
            for most in range(self.max_tiles, max(self.min_tiles, 2) - 1, -1):
                yield self._plan(whole, self._grid(size, most))
        yield self._plan(whole)
        if budget is not None:
            smaller = replace(self, min_tokens=1, max_tokens=budget).smart_size(size, shrink=True)
            yield self._plan((min(smaller[0], budget * self.unit), min(smaller[1], budget * self.unit)))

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
            tiles = pictures.cut_tiles(resize(pixels, canvas, self.filter, backend), self.tile) if tiled else []
            return tiles if len(tiles) == len(views) else [*tiles, resize(pixels, whole, self.filter, backend)]

        layout: list[str | int] = ["<|image_start|>"]
        for name, (width, height) in views.items():
            layout += [name, width * height // self.unit**2]
        layout.append("<|image_end|>")
        return ImagePlan(tuple(x for x in layout if self.markers or isinstance(x, int)), tuple(views.values()), cut)


def _read_settings(settings: Settings, *, gguf: bool) -> dict[str, Any]:
    readers: dict[type, Any] = {int: settings.integer, float: settings.number, bool: settings.flag}
    return {field: readers[type(default)](keys[gguf], default) for field, (*keys, default) in _SETTINGS.items()}


def _as_in_gguf(tensors: dict[str, Tensor], tower: TowerConfig) -> dict[str, Tensor]:
    """Convolution kernels lose their middle axis, and the patch matrix goes from (y, x, channel) to (channel, y, x)."""
    for name, tensor in tensors.items():
        if name.endswith("shortconv.conv.weight") and tensor.shape[1:-1] == (1,):
            tensors[name] = tensor.reshape(tensor.shape[0], tensor.shape[-1])
        elif name == "v.patch_embd.weight" and tensor.shape == (tower.width, 3 * tower.patch**2):
            data = tensor.data.reshape(tower.width, tower.patch**2, 3, -1).swapaxes(1, 2).reshape(-1)
            tensors[name] = Tensor(tensor.type, (tower.width, 3, tower.patch, tower.patch), data)
    return tensors


class Lfm2Vl(Family):
    name = "LFM2-VL"
    model_types = ("lfm2_vl", "lfm2-vl")
    projector_type = "lfm2"
    architectures = ("lfm2",)
    end_token = "<|im_end|>"
    template_names = ("chatml",)
    own_template = "{{ bos_token }}" + CHATML
    raw_prompt_has_bos = False
    unrecorded = (
        "pictures are stretched to the nearest whole tokens, and go before the text",
        "the position table is resized bilinearly, with antialiasing",
        "the projector's norm, if it has one, has epsilon 1e-5",
    )
    preprocessing: SmartResize

    @classmethod
    def from_checkpoint(cls, checkpoint: Checkpoint) -> Self:
        config, processor = checkpoint.config, pictures.processor_settings(checkpoint)
        vision = config.section("vision_config")
        fields = checkpoint_tower(vision, _VISION_DEFAULTS) | pictures.normalisation(processor) | _NAFLEX
        config.require("vision_feature_layer", -1, -2)
        fields["features"] = (fields["features"][0] - (config.values.get("vision_feature_layer") == -2),)
        side = math.isqrt(vision.integer("num_patches", 256))
        tower = TowerConfig(**fields, table=(side, side), merge=config.integer("downsample_factor", 2))
        processor.require("encoder_patch_size", tower.patch)
        processor.require("downsample_factor", tower.merge)
        projector = ProjectorConfig(
            ("mm.1", "mm.2"),
            checkpoint_activation(config, "projector_hidden_act", "gelu"),
            1e-5 if config.flag("projector_use_layernorm", True) else None,
            config.flag("projector_bias", True),
        )
        settings = _read_settings(processor, gguf=False)
        if not processor.flag("do_image_splitting", True):
            settings |= {"min_tiles": 1, "max_tiles": 1}
        preprocessing = SmartResize(
            unit=tower.patch * tower.merge,
            markers=checkpoint.settings("processor_config.json").flag("use_image_special_tokens", True),
            filter=pictures.checkpoint_filter(processor, "bilinear"),
            **settings,
        )
        tensors = _as_in_gguf(rename(checkpoint.tensors, _NAMES), tower)
        decoder = checkpoint_decoder(config, config.section("text_config"), tensors, "lfm2")
        return cls(checkpoint, tensors, decoder, tower, projector, preprocessing)

    @classmethod
    def from_gguf(cls, pair: GgufPair) -> Self:
        metadata = pair.mmproj.metadata
        corrections: list[str] = []
        decoder, text_tensors = gguf_decoder(pair.text)
        fields, tensors = gguf_tower(pair.mmproj, corrections)
        merge = metadata.integer("clip.vision.projector.scale_factor", 2)
        tower = TowerConfig(
            **fields, **_NAFLEX, activation=gguf_activation(metadata, "vision", "gelu_tanh"), merge=merge
        )
        has_norm = "mm.input_norm.weight" in tensors
        activation = gguf_activation(metadata, "projector", "gelu")
        projector = ProjectorConfig(("mm.1", "mm.2"), activation, 1e-5 if has_norm else None, "mm.1.bias" in tensors)
        # Older files do not name the filter. Only LFM2.5's two smaller models use bilinear.
        bicubic = has_norm or pair.text.metadata.values.get("lfm2.vocab_size") == 128000
        preprocessing = SmartResize(
            unit=tower.patch * merge,
            markers=metadata.flag(_MARKERS_KEY, True),
            filter=pictures.gguf_filter(metadata, "bicubic" if bicubic else "bilinear"),
            **_read_settings(metadata, gguf=True),
        )
        return cls(pair, text_tensors | tensors, decoder, tower, projector, preprocessing, corrections)

    def mmproj_metadata(self) -> dict[str, Any]:
        settings = {key: getattr(self.preprocessing, field) for field, (_, key, _) in _SETTINGS.items()}
        return settings | {_MARKERS_KEY: self.preprocessing.markers, pictures.RESIZE_KEY: self.preprocessing.filter}
