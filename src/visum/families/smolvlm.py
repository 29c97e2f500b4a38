"""SmolVLM (Idefics3): SigLIP on square tiles, a pixel shuffle and Llama."""

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

from visum.checkpoint.folder import Checkpoint
from visum.checkpoint.pairing import GgufPair
from visum.errors import ModelError
from visum.families import pictures
from visum.families.base import Family
from visum.families.decoders import checkpoint_decoder, gguf_decoder
from visum.families.names import LLAMA_NAMES, SIGLIP_NAMES, rename
from visum.families.pictures import ImagePlan
from visum.families.towers import checkpoint_tower, gguf_activation, gguf_tower
from visum.layers.tower import ProjectorConfig, TowerConfig
from visum.media.resample import Filter, Size, resize
from visum.ops.backend import HostBackend
from visum.ops.tensor import Bytes

_NAMES = SIGLIP_NAMES | LLAMA_NAMES | {"connector.modality_projection.proj": "mm.model.fc"}
_VISION_DEFAULTS = {"hidden_size": 1152, "num_attention_heads": 16, "patch_size": 32, "num_hidden_layers": 12}
_PROJECTOR = ProjectorConfig(("mm.model.fc",), biased=False)
_FENCE = "<fake_token_around_image>"
_NOT_DOCTAGS = re.compile(r"<\|.*|<(image|global-img|fake_token_around_image|end_of_utterance|row_\d+_col_\d+)>")
_LONGEST_SIDE = 4096  # the reference's own cap


@dataclass(frozen=True)
class Tiling:
    long_side: int
    tile: int
    tile_tokens: int
    split: bool
    filter: Filter

    @classmethod
    def of(cls, tower: TowerConfig, long_side: int, tile: int, split: bool, name: Filter) -> Self:
        side = tower.table[0]
        if tile // tower.patch != side or side % tower.merge:
            raise ModelError(
                f"tiles of {tile} pixels do not fit this tower's {side}x{side} positions. Check the files."
            )
        if long_side > 16 * _LONGEST_SIDE:
            raise ModelError(f"the model's settings scale pictures to {long_side} pixels a side. Check the files.")
        return cls(long_side, tile, (side // tower.merge) ** 2, split, name)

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
            return [*pictures.cut_tiles(pixels, self.tile), resize(pixels, tile, self.filter, backend)]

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


class SmolVlm(Family):
    name = "SmolVLM"
    model_types = ("idefics3", "smolvlm")
    projector_type = "idefics3"
    architectures = ("llama",)
    end_token = "<end_of_utterance>"
    template_names = ("smolvlm",)
    own_template = (
        "<|im_start|>{% for message in messages %}{{ message.role.capitalize() }}:"
        "{{ ' ' if not message.content.startswith('<image>') }}{{ message.content + '<end_of_utterance>\\n' }}"
        "{% endfor %}{{ 'Assistant:' if add_generation_prompt }}"
    )
    unrecorded = ("pictures are stretched to whole tiles, and a global view follows the tiles",)
    preprocessing: Tiling

    @classmethod
    def from_checkpoint(cls, checkpoint: Checkpoint) -> Self:
        config, processor = checkpoint.config, pictures.processor_settings(checkpoint)
        vision, tensors = config.section("vision_config"), rename(checkpoint.tensors, _NAMES)
        processor.require("do_resize", True)
        fields = checkpoint_tower(vision, _VISION_DEFAULTS) | pictures.normalisation(processor)
        side = vision.integer("image_size", 224) // fields["patch"]
        tower = TowerConfig(**fields, table=(side, side), post_norm=True, merge=config.integer("scale_factor", 2))
        tiling = Tiling.of(
            tower,
            processor.section("size").integer("longest_edge", 1456),
            processor.section("max_image_size").integer("longest_edge", 364),
            processor.flag("do_image_splitting", True),
            pictures.checkpoint_filter(processor, "lanczos"),
        )
        decoder = checkpoint_decoder(config, config.section("text_config"), tensors)
        return cls(checkpoint, tensors, decoder, tower, _PROJECTOR, tiling)

    @classmethod
    def from_gguf(cls, pair: GgufPair) -> Self:
        metadata = pair.mmproj.metadata
        corrections: list[str] = []
        decoder, text_tensors = gguf_decoder(pair.text)
        fields, tensors = gguf_tower(pair.mmproj, corrections)
        activation = gguf_activation(metadata, "vision", "gelu_tanh")
        merge = metadata.integer("clip.vision.projector.scale_factor")
        tower = TowerConfig(**fields, activation=activation, post_norm=True, merge=merge)
        tile = metadata.integer("clip.vision.image_size")
        tiling = Tiling.of(
            tower,
            metadata.integer("clip.vision.preproc_image_size", 4 * tile),
            tile,
            metadata.flag("visum.vision.split", True),
            pictures.gguf_filter(metadata, "lanczos"),
        )
        return cls(pair, text_tensors | tensors, decoder, tower, _PROJECTOR, tiling, corrections)

    @cached_property
    def answer_tokens(self) -> frozenset[str]:
        """granite-docling and SmolDocling answer in DocTags, most of which are control tokens."""
        controls = {token.text for token in self.tokenizer.added.values() if token.control}
        if self.tokenizer.id_of("<doctag>") is None:
            return frozenset()
        return frozenset(text for text in controls if not _NOT_DOCTAGS.fullmatch(text))

    def mmproj_metadata(self) -> dict[str, Any]:
        return {
            "clip.vision.image_size": self.preprocessing.tile,
            "clip.vision.preproc_image_size": self.preprocessing.long_side,
            "visum.vision.split": self.preprocessing.split,
            pictures.RESIZE_KEY: self.preprocessing.filter,
        }
