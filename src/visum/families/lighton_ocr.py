"""LightOnOCR: Pixtral's tower and Qwen3, with nothing around or between a picture's rows."""

from visum.architectures.pixtral import Pixtral, PixtralProjector
from visum.architectures.qwen3 import Qwen3
from visum.checkpoint.folder import Checkpoint
from visum.checkpoint.model_files import ModelFiles
from visum.checkpoint.pairing import GgufPair
from visum.families.base import Family, Vision
from visum.preprocessing.longest_side import LongestSide


class LightOnOcr(Family):
    name = "LightOnOCR"
    model_types = ("lighton_ocr",)
    projector_type = "lightonocr"
    decoders = (Qwen3,)
    tensor_names = Pixtral.tensor_names | PixtralProjector.tensor_names
    inert_keys = "use_qk_norm"
    end_token = "<|im_end|>"
    other_end_tokens = ("<|endoftext|>",)
    image_marker = image_token = "<|image_pad|>"
    template_names = ("chatml",)
    own_template = (
        "{{ '<|im_start|>system<|im_end|>\\n' if messages[0].role != 'system' }}"
        "{% for m in messages %}{{ '<|im_start|>' + m.role + '\\n' }}"
        "{% for p in m.content %}{{ '<|image_pad|>' if p.type == 'image' else p.text + '\\n' }}{% endfor %}"
        "{{ '<|im_end|>\\n' }}{% endfor %}{{ '<|im_start|>assistant\\n' if add_generation_prompt }}"
    )
    unrecorded = ("pictures are stretched up to whole patches, not whole tokens, and nothing surrounds them",)

    @classmethod
    def recognises(cls, source: Checkpoint | GgufPair) -> bool:
        """Its checkpoints give Mistral 3's model type."""
        if isinstance(source, Checkpoint) and source.config.values.get("model_type") == "mistral3":
            return "lightonocr" in str(source.config.values.get("architectures")).lower()
        return super().recognises(source)

    @classmethod
    def read_vision(cls, files: ModelFiles) -> Vision:
        tower, projector = Pixtral.read(files), PixtralProjector.read(files)
        return tower, projector, LongestSide.read(files, unit=tower.patch * projector.merge, step=tower.patch)
