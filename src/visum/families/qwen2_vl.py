"""Qwen2-VL and Qwen2.5-VL, and their fine-tunes such as olmOCR, Nanonets-OCR and UI-TARS."""

from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar

from visum.architectures.projector import MergerProjector
from visum.architectures.qwen2 import Qwen2
from visum.architectures.qwen2_vit import Qwen2Vit, Qwen25Vit
from visum.architectures.rope_keys import rope_key
from visum.checkpoint.model_files import ModelFiles
from visum.families.base import Family, Vision
from visum.grounding.convention import Convention
from visum.grounding.qwen import QWEN2_5_VL, QWEN2_VL
from visum.layers.rope import Rope
from visum.preprocessing.qwen_video import VIDEO_MARKER, Qwen2Video, Qwen25Video
from visum.preprocessing.smart_resize import SmartResize, area_key
from visum.text.call_formats import HERMES
from visum.text.qwen_templates import QWEN2_VL_CHAT


@dataclass(frozen=True, kw_only=True)
class Qwen2VlText(Qwen2):
    architecture = "qwen2vl"
    model_types = ("qwen2_vl_text", "qwen2_5_vl_text", "qwen2_vl", "qwen2_5_vl")

    rope: Rope = rope_key(1e6, sections=(16, 24, 24))


@dataclass(frozen=True, kw_only=True)
class Qwen2Resize(SmartResize):
    min_pixels: int = area_key("min_pixels", "shortest_edge", 3136)
    max_pixels: int = area_key("max_pixels", "longest_edge", 1003520, gguf_default=12845056)  # as published


class Qwen2Vl(Family):
    name = "Qwen2-VL"
    model_types = ("qwen2_vl",)
    projector_type = "qwen2vl_merger"
    decoders = (Qwen2VlText,)
    tensor_names = Qwen2Vit.tensor_names | {"merger.ln_q": "v.post_ln", "merger.mlp.0": "mm.0", "merger.mlp.2": "mm.2"}
    end_token = "<|im_end|>"
    other_end_tokens = ("<|endoftext|>",)
    image_marker, image_token = "<|vision_start|><|image_pad|><|vision_end|>", "<|image_pad|>"
    video_class, video_marker = Qwen2Video, VIDEO_MARKER
    template_names = ("chatml",)
    own_template = QWEN2_VL_CHAT
    call_formats = (HERMES,)  # in fine-tunes: the published templates have no tools
    unrecorded = ("the tower's rope base is 10000, and the merger's GELU is the exact kind",)
    tower_class: ClassVar[type[Qwen2Vit]] = Qwen2Vit
    grounding: ClassVar[Convention | None] = QWEN2_VL

    @classmethod
    def read_vision(cls, files: ModelFiles) -> Vision:
        tower = cls.tower_class.read(files)
        merger = MergerProjector.read(
            files, norm="v.post_ln", eps=1e-6, centred=cls.tower_class is Qwen2Vit, layers=("mm.0", "mm.2")
        )
        return tower, merger, Qwen2Resize.for_tower(files, tower.patch, merger.merge)

    @cached_property
    def answer_tokens(self) -> frozenset[str]:
        return frozenset(f"<|{name}_{side}|>" for name in ("object_ref", "box", "quad") for side in ("start", "end"))


class Qwen25Vl(Qwen2Vl):
    name = "Qwen2.5-VL"
    model_types = ("qwen2_5_vl",)
    projector_type = "qwen2.5vl_merger"
    tower_class = Qwen25Vit
    video_class = Qwen25Video
    grounding = QWEN2_5_VL
