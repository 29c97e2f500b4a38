"""PaddleOCR-VL: SigLIP at the picture's own size, with RoPE too, and ERNIE 4.5 with three-axis positions."""

from dataclasses import dataclass
from functools import cached_property

from visum.architectures.decoder import context_key, head_size_key, kv_heads_key
from visum.architectures.llama import Llama
from visum.architectures.projector import MergerProjector
from visum.architectures.rope_keys import rope_key
from visum.architectures.siglip import Siglip
from visum.checkpoint.model_files import ModelFiles
from visum.families.base import Family, Vision
from visum.layers.encoder_graph import EncoderGraph
from visum.layers.graph import Node
from visum.layers.rope import GridRope, Rope
from visum.media.resample import Size
from visum.preprocessing.smart_resize import SmartResize, area_key

_MARKERS = "<|IMAGE_START|>", "<|IMAGE_END|>"


@dataclass(frozen=True, kw_only=True)
class PaddleText(Llama):
    architecture = "paddleocr"
    model_types = ("paddleocr_vl_text", "paddleocr_vl")
    only = {"hidden_act": ("silu",), "use_bias": (False,), "use_3d_rope": (True,), "rope_is_neox_style": (True,)}
    inert_keys = f"{Llama.inert_keys}|compression_ratio|ignored_index|use_flash_attention|weight_share_add_bias"

    kv_heads: int = kv_heads_key(2)
    head_size: int = head_size_key(128)
    context: int = context_key(131072)
    rope: Rope = rope_key(5e5, sections=(16, 24, 24))


@dataclass(frozen=True, kw_only=True)
class PaddleVit(Siglip):
    inert_keys = "temporal_patch_size|tokens_per_second"  # patches have one frame, whatever the tower's settings say

    @property
    def rope(self) -> GridRope:
        return GridRope(self.head_size, 1e4, "halves", "row")

    def embed(self, graph: EncoderGraph) -> Node:
        return self.embed_patches(graph) + graph.resized_positions(self.grid_table(graph, *self.table), "bilinear")

    def is_inert(self, tensor_name: str) -> bool:
        return "packing_position_embedding" in tensor_name or super().is_inert(tensor_name)


@dataclass(frozen=True, kw_only=True)
class PaddleResize(SmartResize):
    only = {"do_resize": (True,), "temporal_patch_size": (1,)}

    markers: tuple[str, str] = _MARKERS
    min_pixels: int = area_key("min_pixels", "shortest_edge", 384**2)
    max_pixels: int = area_key("max_pixels", "longest_edge", 1536**2)

    def enlarged(self, size: Size) -> Size:
        (width, height), unit = size, self.unit
        if height < unit:
            width, height = round(width * unit / height), unit
        return (unit, round(height * unit / width)) if width < unit else (width, height)


class PaddleOcrVl(Family):
    name = "PaddleOCR-VL"
    model_types = ("paddleocr_vl",)
    projector_type = "paddleocr"
    decoders = (PaddleText,)
    tensor_names = Siglip.tensor_names | {
        "mlp_AR.pre_norm": "mm.input_norm",
        "mlp_AR.linear_1": "mm.1",
        "mlp_AR.linear_2": "mm.2",
    }
    end_token = "</s>"
    image_marker, image_token = "<|IMAGE_PLACEHOLDER|>".join(_MARKERS), "<|IMAGE_PLACEHOLDER|>"
    own_template = (  # a turn's pictures go before all its text
        "<|begin_of_sentence|>{% for m in messages %}"
        "{{ {'user': 'User: ', 'assistant': 'Assistant:\\n'}.get(m.role, '') }}"
        "{% for p in m.content if p.type == 'image' %}" + image_marker + "{% endfor %}"
        "{% for p in m.content if p.type == 'text' %}{{ p.text }}{% endfor %}"
        "{{ '</s>' if m.role == 'assistant' else '\\n' }}{% endfor %}{{ 'Assistant:\\n' if add_generation_prompt }}"
    )
    unrecorded = ("the position table is resized without antialiasing, and the projector's GELU is the exact kind",)

    @classmethod
    def read_vision(cls, files: ModelFiles) -> Vision:
        tower = PaddleVit.read(files, {"width": 1152, "layers": 27, "heads": 16, "patch": 14, "side": 384})
        merger = MergerProjector.read(files)
        return tower, merger, PaddleResize.for_tower(files, tower.patch, merger.merge)

    @cached_property
    def answer_tokens(self) -> frozenset[str]:
        """A table's cells, and the corners that spotting writes, which GGUF files mark as control tokens."""
        cells = (f"<{name}>" for name in ("fcel", "ecel", "lcel", "ucel", "xcel", "nl"))
        return frozenset((*cells, *(f"<|LOC_{name}|>" for name in (*range(1001), "BEGIN", "END", "SEP"))))
