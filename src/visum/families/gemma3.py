"""Gemma 3: SigLIP on the picture stretched to a square, averaged down to 256 rows."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from visum.architectures.decoder import add_one
from visum.architectures.gemma3 import Gemma3Text
from visum.architectures.projector import MERGE_KEY, Projector
from visum.architectures.siglip import Siglip
from visum.checkpoint.model_files import ModelFiles
from visum.errors import ModelError
from visum.families.base import Family, Vision
from visum.layers.blocks import matmul, rms_norm
from visum.layers.encoder_graph import EncoderGraph
from visum.layers.graph import Node
from visum.ops.tensor import Tensor
from visum.preprocessing.square import Stretch


@dataclass(frozen=True, kw_only=True)
class PoolingProjector(Projector):
    unquantised = r"mm\.input_projection\.weight"  # llama.cpp transposes it

    eps: float

    def forward(self, graph: EncoderGraph, states: Sequence[Node], width: int) -> Node:
        x = rms_norm(graph.merge(states[0], self.merge, mean=True), "mm.soft_emb_norm", self.eps)
        return matmul(x, graph.weight("mm.input_projection.weight", x.width, width).transposed())

    def to_gguf_layout(self, tensors: dict[str, Tensor]) -> None:
        tensors |= {name: add_one(tensors[name]) for name in tensors.keys() & {"mm.soft_emb_norm.weight"}}


class Gemma3(Family):
    name = "Gemma 3"
    model_types = ("gemma3",)
    projector_type = "gemma3"
    decoders = (Gemma3Text,)
    tensor_names = Siglip.tensor_names | {
        "multi_modal_projector.mm_soft_emb_norm": "mm.soft_emb_norm",
        "multi_modal_projector.mm_input_projection_weight": "mm.input_projection.weight",
    }
    inert_keys = "pan_and_scan_.*"
    end_token = "<end_of_turn>"
    other_end_tokens = ("<eos>",)
    image_marker, image_token = "<start_of_image>", "<image_soft_token>"
    template_names = ("gemma",)
    own_template = (
        "{{ bos_token }}{% for m in messages if m.role != 'system' %}"
        "{{ '<start_of_turn>' + ('model' if m.role == 'assistant' else 'user') + '\\n' }}"
        "{{ messages[0].content | map(attribute='text') | join + '\\n\\n' "
        "if loop.first and messages[0].role == 'system' }}"
        "{% for p in m.content %}{{ '<start_of_image>' if p.type == 'image' else p.text | trim }}{% endfor %}"
        "{{ '<end_of_turn>\\n' }}{% endfor %}{{ '<start_of_turn>model\\n' if add_generation_prompt }}"
    )
    unrecorded = ("pictures are stretched to a square, with two line breaks on each side",)

    @classmethod
    def read_vision(cls, files: ModelFiles) -> Vision:
        tower, top = Siglip.read(files), files.section("top")
        cells = tower.table[0]
        merge = (
            top.integer(MERGE_KEY, 4) if files.is_gguf else cells // math.isqrt(top.integer("mm_tokens_per_image", 256))
        )
        if not merge or cells % merge:
            raise ModelError(
                f"{files.origin}: {cells} patches a side cannot be pooled as the settings say. Correct them."
            )
        markers = "\n\n<start_of_image>", "<end_of_image>\n\n"
        stretch = Stretch.read(files, side=tower.side, cells=cells // merge, markers=markers)
        return tower, PoolingProjector(merge=merge, eps=tower.eps), stretch
