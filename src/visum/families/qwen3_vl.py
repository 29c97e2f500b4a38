"""Qwen3-VL: the picture near its own size, three-axis positions, and DeepStack."""

from typing import ClassVar

from visum.architectures.decoder import Decoder
from visum.architectures.qwen3 import Qwen3VlText
from visum.architectures.qwen3_moe import Qwen3VlMoeText
from visum.architectures.qwen3_vit import Qwen3Merger, Qwen3Vit
from visum.checkpoint.model_files import ModelFiles
from visum.families.base import Family, Vision
from visum.grounding.qwen import QWEN3_VL
from visum.preprocessing.qwen_video import VIDEO_MARKER, Qwen3Video
from visum.preprocessing.smart_resize import SmartResize
from visum.text.call_formats import HERMES, QWEN_XML
from visum.text.qwen_templates import QWEN3_VL_CHAT


class Qwen3Vl(Family):
    name = "Qwen3-VL"
    model_types = ("qwen3_vl", "qwen3_vl_moe")
    projector_type = "qwen3vl_merger"
    decoders: ClassVar[tuple[type[Decoder], ...]] = (Qwen3VlText, Qwen3VlMoeText)
    tensor_names = Qwen3Vit.tensor_names | Qwen3Merger.tensor_names
    end_token = "<|im_end|>"
    other_end_tokens = ("<|endoftext|>",)
    reasoning_markers = "<think>", "</think>"
    call_formats = HERMES, QWEN_XML
    image_marker, image_token = "<|vision_start|><|image_pad|><|vision_end|>", "<|image_pad|>"
    video_class, video_marker = Qwen3Video, VIDEO_MARKER
    template_names = ("chatml",)
    own_template = QWEN3_VL_CHAT
    grounding = QWEN3_VL
    unrecorded = ("the tower's rope base is 10000, and the mergers' GELU is the exact kind",)

    @classmethod
    def read_vision(cls, files: ModelFiles) -> Vision:
        tower = cls.read_tower(files)
        merger = Qwen3Merger.read(files, deepstack=tower.deepstack)
        return tower, merger, SmartResize.for_tower(files, tower.patch, merger.merge)

    @classmethod
    def read_tower(cls, files: ModelFiles) -> Qwen3Vit:
        return Qwen3Vit.read(files)
