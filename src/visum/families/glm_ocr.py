"""GLM-OCR."""

from dataclasses import dataclass

from visum.architectures.glm4 import Glm4Text, GlmProjector, GlmVit
from visum.checkpoint.model_files import ModelFiles
from visum.families.base import Family, Vision
from visum.media.resample import Size
from visum.preprocessing.smart_resize import SmartResize, area_key

_MARKERS = "<|begin_of_image|>", "<|end_of_image|>"


@dataclass(frozen=True, kw_only=True)
class GlmResize(SmartResize):
    """A checkpoint's limits count both of a patch's frames."""

    markers: tuple[str, str] = _MARKERS
    min_pixels: int = area_key("min_pixels", "shortest_edge", 12544, frames=2, gguf_default=6272)
    max_pixels: int = area_key("max_pixels", "longest_edge", 11760000, frames=2, gguf_default=4816896)

    def enlarged(self, size: Size) -> Size:
        scale = max(self.unit / min(size), 1)
        return int(size[0] * scale), int(size[1] * scale)


class GlmOcr(Family):
    name = "GLM-OCR"
    model_types = ("glm_ocr",)
    projector_type = "glm4v"
    decoders = (Glm4Text,)
    tensor_names = GlmVit.tensor_names | GlmProjector.tensor_names
    end_token = "<|endoftext|>"
    other_end_tokens = ("<|user|>",)  # without it, the answer repeats for ever
    image_marker, image_token = "<|image|>".join(_MARKERS), "<|image|>"
    own_template = (
        "[gMASK]<sop>{% for m in messages %}{{ '<|' + m.role + '|>\\n' }}"
        "{{ '<think></think>\\n' + m.content | trim if m.role == 'assistant' else m.content }}{% endfor %}"
        "{{ '<|assistant|>\\n' if add_generation_prompt }}"
    )
    unrecorded = ("a picture has from 6272 to 4816896 pixels, and the projector's GELU is the exact kind",)

    @classmethod
    def read_vision(cls, files: ModelFiles) -> Vision:
        tower, projector = GlmVit.read(files), GlmProjector.read(files)
        return tower, projector, GlmResize.for_tower(files, tower.patch, projector.merge)
