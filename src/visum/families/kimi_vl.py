"""Kimi-VL: MoonViT on the picture padded to whole tokens, and Moonlight's latent attention and experts."""

from dataclasses import dataclass
from functools import cached_property

from visum.architectures.deepseek2 import Deepseek2
from visum.architectures.moonvit import MoonVit
from visum.architectures.projector import MergerProjector
from visum.architectures.tower import POSITION_TABLE, split_qkv
from visum.checkpoint.model_files import ModelFiles
from visum.families.base import Family, Vision
from visum.grounding.kimi import KIMI_VL
from visum.layers.rope import GridRope
from visum.ops.tensor import Tensor
from visum.preprocessing.native_size import NativeSize

_MARKERS = "<|media_start|>image<|media_content|>", "<|media_end|>"


@dataclass(frozen=True, kw_only=True)
class KimiVit(MoonVit):
    """Its GGUF files keep the checkpoint's order of Q and K, in which column and row pairs alternate."""

    @property
    def rope(self) -> GridRope:
        return GridRope(self.head_size, 1e4, "adjacent", "column", alternating=True)

    def to_gguf_layout(self, tensors: dict[str, Tensor]) -> None:
        split_qkv(tensors)
        if (table := tensors.get(POSITION_TABLE)) and len(table.shape) == 3 and table.shape[0] == table.shape[1]:
            tensors[POSITION_TABLE] = table.reshape(table.shape[0] ** 2, table.shape[2])


class KimiVl(Family):
    name = "Kimi-VL"
    model_types = ("kimi_vl",)
    projector_type = "kimivl"
    decoders = (Deepseek2,)
    tensor_names = MoonVit.tensor_names | {"multi_modal_projector.pre_norm": "mm.input_norm"}
    tensor_names |= {f"multi_modal_projector.linear_{number}": f"mm.{number}" for number in (1, 2)}
    inert_keys = "num_pooled_tokens"
    end_token = "<|im_end|>"
    reasoning_markers = "\u25c1think\u25b7", "\u25c1/think\u25b7"
    image_marker, image_token = "<|media_pad|>".join(_MARKERS), "<|media_pad|>"
    own_template = (
        "{{ '<|im_system|>system<|im_middle|>You are a helpful assistant<|im_end|>' if messages[0].role != 'system' }}"
        "{% for m in messages %}<|im_{{ m.role }}|>{{ m.role }}<|im_middle|>{{ m.content }}<|im_end|>{% endfor %}"
        "{{ '<|im_assistant|>assistant<|im_middle|>' if add_generation_prompt }}"
    )
    unrecorded = (
        "pictures are padded with black to whole tokens, within 4096 patches, or 16384 if the file's name has 2506",
        "the latent's epsilon is 1e-6, and the projector's GELU is the exact kind",
    )
    grounding = KIMI_VL

    @classmethod
    def read_vision(cls, files: ModelFiles) -> Vision:
        tower, processor = KimiVit.read(files), files.section("processor")
        processor.require("patch_size", tower.patch)
        if not (files.is_gguf or processor.flag("pad_input", False)):
            processor.require("pad_input", True)
            processor.flag("pad_input")  # without it, the reference crops
        names = (files.root("vision").values.get(f"general.{key}") for key in ("name", "version"))
        limit = 16384 if any("2506" in str(name) for name in names) else 4096
        size = NativeSize.read(files, patch=tower.patch, usual_limit=limit, markers=_MARKERS, padded=True)
        return tower, MergerProjector.read(files), size

    @cached_property
    def end_tokens(self) -> frozenset[int]:
        """The files name only [EOS], and a turn ends with <|im_end|>."""
        return super().end_tokens | {self.token(self.end_token)}
