"""nanoLLaVA: LLaVA's design with a padded picture, a SigLIP tower and Qwen2."""

from collections.abc import Sequence
from typing import Any

from visum.architectures.qwen2 import Qwen2
from visum.architectures.siglip import Siglip
from visum.checkpoint.folder import Checkpoint
from visum.checkpoint.model_files import ModelFiles
from visum.checkpoint.pairing import GgufPair
from visum.families.llava import Llava
from visum.preprocessing.any_resolution import PINPOINTS_KEY
from visum.preprocessing.square import PadToSquare, Square
from visum.text.named_templates import CHATML
from visum.text.parts import Part, Text

_SIGLIP_400M = {"width": 1152, "heads": 16, "layers": 27, "patch": 14, "side": 384}


class NanoLlava(Llava):
    name = "nanoLLaVA"
    model_types = ("llava-qwen2",)
    decoders = (Qwen2,)
    tensor_names = Siglip.tensor_names | {"mm_projector.0": "mm.0", "mm_projector.2": "mm.2"}
    inert_keys = f"{Llava.inert_keys}|mm_(hidden_size|vision_tower|projector_lr)|(un)?(freeze|tune)_.*"
    inert_keys += "|tokenizer_.*|use_mm_proj|language_model"
    end_token = "<|im_end|>"
    template_names = ("chatml",)
    own_template = (
        "{{ '<|im_start|>system\\nAnswer the questions.<|im_end|>' if messages[0].role != 'system' }}"
        + CHATML.replace("<|im_end|>\\n", "<|im_end|>")
    )

    @classmethod
    def recognises(cls, source: Checkpoint | GgufPair) -> bool:
        if isinstance(source, GgufPair):
            tiled_or_clip = (
                f"clip.vision.{PINPOINTS_KEY}" in source.mmproj.metadata or "v.class_embd" in source.mmproj.tensors
            )
            if source.text.architecture != "qwen2" or tiled_or_clip:
                return False
        return super().recognises(source)

    @classmethod
    def _checkpoint_tower(cls, files: ModelFiles) -> Siglip:
        files.section("top").require("mm_projector_type", "mlp2x_gelu")
        files.section("top").require("image_aspect_ratio", "pad")
        tower = Siglip.read(files, _SIGLIP_400M, post_norm=False, mean=(0.5,) * 3, std=(0.5,) * 3)
        return tower.with_features((tower.layers - 1,))  # its code drops the last block

    @classmethod
    def _preprocessing(cls, files: ModelFiles, **square: Any) -> Square:
        """A checkpoint's processor is in its code."""
        return PadToSquare.read(files, **square) if files.is_gguf else PadToSquare(**square, filter="bicubic")

    def flatten(self, parts: Sequence[Part]) -> str:
        return "".join(part.text if isinstance(part, Text) else f"{self.image_marker}\n" for part in parts)
