"""Mistral Small 3 and Ministral 3: Pixtral's tower, with a token after each row of a picture."""

from typing import Any

import numpy as np

from visum.architectures.llama import Mistral
from visum.architectures.mistral3 import Ministral3
from visum.architectures.pixtral import Pixtral, PixtralProjector
from visum.checkpoint.model_files import ModelFiles
from visum.families.base import Family, Vision
from visum.ops.tensor import Tensor
from visum.preprocessing.longest_side import LongestSide
from visum.text.call_formats import MISTRAL_CALLS, MISTRAL_CALLS_WITH_IDS

_ROW_MARKERS = "[IMG_BREAK]", "[IMG_END]"


class Mistral3(Family):
    name = "Mistral 3"
    model_types = ("mistral3",)
    projector_type = "pixtral"
    decoders = (Mistral, Ministral3)
    tensor_names = Pixtral.tensor_names | PixtralProjector.tensor_names
    end_token = "</s>"
    reasoning_markers = "[THINK]", "[/THINK]"
    call_formats = MISTRAL_CALLS, MISTRAL_CALLS_WITH_IDS
    image_marker = image_token = signature_token = "[IMG]"
    template_names = ("mistral-v7-tekken",)
    own_template = (
        "{{ bos_token }}{% for m in messages %}{% if m.role == 'user' %}[INST]{{ m.content }}[/INST]"
        "{% elif m.role == 'system' %}[SYSTEM_PROMPT]{{ m.content }}[/SYSTEM_PROMPT]"
        "{% else %}{{ m.content + eos_token }}{% endif %}{% endfor %}"
    )
    unrecorded = ("pictures are stretched up to whole tokens, and the projector's GELU is the exact kind",)

    @classmethod
    def read_vision(cls, files: ModelFiles) -> Vision:
        tower, projector = Pixtral.read(files), PixtralProjector.read(files)
        unit = tower.patch * projector.merge
        return tower, projector, LongestSide.read(files, unit=unit, step=unit, row_markers=_ROW_MARKERS)

    def mmproj_metadata(self) -> dict[str, Any]:
        row = self.files.tensors["token_embd.weight"].to_float(np.array([self.token(_ROW_MARKERS[0])], np.int32))
        return {"v.token_embd.img_break": Tensor.from_floats(row[0])}
