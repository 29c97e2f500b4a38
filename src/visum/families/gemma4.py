"""Gemma 4: each picture scaled to fill a budget of tokens. Its audio encoder is left out."""

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from visum.architectures.gemma4 import Gemma4Text
from visum.architectures.gemma4_vit import Gemma4Embedder, Gemma4Projector, Gemma4Vit
from visum.checkpoint.key_table import key
from visum.checkpoint.model_files import ModelFiles
from visum.errors import ModelError
from visum.families.base import Family, Vision
from visum.grounding.gemma import GEMMA4
from visum.media.resample import Filter, Size, resize
from visum.preprocessing.plan import ImagePlan, Preprocessing, filter_key
from visum.text.call_formats import GEMMA4_CALLS
from visum.text.tokenizer import Tokenizer

_MOST_TOKENS, _MOST_PIXELS = 1 << 14, 1 << 28
_TEMPLATE = (
    "{{ bos_token }}{% set system = messages[0].content if messages[0].role == 'system' else [] %}"
    "{% if system or enable_thinking %}{{ '<|turn>system\\n' + ('<|think|>\\n' if enable_thinking else '') }}"
    "{% for p in system %}{{ p.text | trim + ' ' }}{% endfor %}{{ '<turn|>\\n' }}{% endif %}"
    "{% for m in messages[1 if system else 0 :] %}"
    "{{ '<|turn>' + ('model' if m.role == 'assistant' else m.role) + '\\n' }}"
    "{% for p in m.content %}{{ '<|image|>' if p.type == 'image' else p.text | trim }}{% endfor %}{{ '<turn|>\\n' }}"
    "{% endfor %}{{ '<|turn>model\\n' if add_generation_prompt }}"
)
_EMPTY_THOUGHT = "{{ '<|channel>thought\\n<channel|>' if add_generation_prompt and not enable_thinking }}"


@dataclass(frozen=True, kw_only=True)
class FillBudget(Preprocessing):
    only = {"do_resize": (True,)}
    inert_keys = "patch_size|model_patch_size|pooling_kernel_size"

    unit: int  # the side of one token, in pixels
    budget: int = key("max_soft_tokens", "visum.vision.max_soft_tokens", 280)
    filter: Filter = filter_key("bicubic")

    def __post_init__(self) -> None:
        if self.budget > _MOST_TOKENS or self.budget * self.unit**2 > _MOST_PIXELS:
            pictures = f"pictures of {self.budget} tokens, each {self.unit} pixels wide"
            raise ModelError(f"the model's settings ask for {pictures}. Check the files.")

    @property
    def small_budget(self) -> int:
        return 70  # the least that the reference's processor takes

    def plans(self, size: Size, budget: int | None) -> Iterator[ImagePlan]:
        yield self._plan(size, self.budget)
        if budget:
            yield self._plan(size, budget)

    def edge_sizes(self) -> list[Size]:
        return [(16 * self.unit, 16 * self.unit), (2000, 5)]  # near no resize; one row of tokens

    def _plan(self, size: Size, budget: int) -> ImagePlan:
        scale = math.sqrt(budget * self.unit**2 / math.prod(size))
        columns, rows = (math.floor(scale * side / self.unit) for side in size)
        if not (rows and columns):
            length = min(max(size) // min(size), budget)
            columns, rows = (length, 1) if size[0] >= size[1] else (1, length)
        view, layout = (columns * self.unit, rows * self.unit), ("<|image>", rows * columns, "<image|>")
        return ImagePlan(layout, (view,), lambda pixels, host: [resize(pixels, view, self.filter, host)])

    def is_inert(self, tensor_name: str) -> bool:
        return re.match(r"(model\.)?(audio_tower|embed_audio)\.|(mm\.)?a\.", tensor_name) is not None


class Gemma4(Family):
    name = "Gemma 4"
    model_types = ("gemma4",)
    projector_type = "gemma4v"
    decoders = (Gemma4Text,)
    tensor_names = Gemma4Vit.tensor_names | Gemma4Projector.tensor_names
    inert_keys = "audio_config|vision_soft_tokens_per_image"
    end_token = "<turn|>"
    other_end_tokens = ("<eos>", "<|tool_response>")
    reasoning_markers = "<|channel>thought\n", "<channel|>"
    call_formats = (GEMMA4_CALLS,)
    image_marker = image_token = "<|image|>"
    unrecorded = (
        "each picture is scaled to fill 280 tokens, and blocks of 3x3 patches are averaged",
        "a picture's rows see each other in local layers, unless the model has per-layer inputs",
    )
    grounding = GEMMA4

    @classmethod
    def read_vision(cls, files: ModelFiles) -> Vision:
        tower = Gemma4Vit.read(files)
        projector = Gemma4Projector.read(files, eps=tower.eps)
        return tower, projector, FillBudget.read(files, unit=tower.patch * projector.merge)

    @property
    def own_template(self) -> str:  # type: ignore[override]
        """The larger models, which have no per-layer inputs, are kept from thinking by an empty thought."""
        assert isinstance(self.decoder, Gemma4Text)
        return _TEMPLATE if self.decoder.per_layer_size else _TEMPLATE + _EMPTY_THOUGHT

    def mmproj_metadata(self) -> dict[str, Any]:
        return {"clip.vision.projector_type": self.projector_type}

    @cached_property
    def tokenizer(self) -> Tokenizer:
        """Its files leave the BOS to the template, and a raw prompt needs one too."""
        tokenizer = super().tokenizer
        tokenizer.adds_bos = tokenizer.bos_token is not None
        return tokenizer


class Gemma4Unified(Gemma4):
    name = "Gemma 4 Unified"
    model_types = ("gemma4_unified",)
    projector_type = "gemma4uv"
    tensor_names = Gemma4Embedder.tensor_names | Gemma4Projector.tensor_names
    inert_keys = rf"{Gemma4.inert_keys}|projector\.scale_factor"

    @classmethod
    def read_vision(cls, files: ModelFiles) -> Vision:
        tower = Gemma4Embedder.read(files)
        return (
            tower,
            Gemma4Projector(merge=1, standardised=False, eps=tower.eps),
            FillBudget.read(files, unit=tower.patch),
        )

    def mmproj_metadata(self) -> dict[str, Any]:
        return super().mmproj_metadata() | {"clip.vision.projector.scale_factor": 3}  # llama.cpp's patches are smaller
