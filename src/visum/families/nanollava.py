"""nanoLLaVA: LLaVA's design with a padded picture, a SigLIP tower and Qwen2."""

from collections.abc import Mapping, Sequence
from typing import Any, Self

from visum.checkpoint.folder import Checkpoint
from visum.checkpoint.pairing import GgufPair
from visum.checkpoint.settings import Settings
from visum.families.base import IMAGE_MARKER, Part
from visum.families.decoders import checkpoint_decoder
from visum.families.llava import PINPOINTS_KEY, Llava
from visum.families.llava_pictures import PadToSquare, Square
from visum.families.names import LLAMA_NAMES, SIGLIP_NAMES, rename
from visum.families.templates import CHATML
from visum.families.towers import checkpoint_tower
from visum.layers.tower import ProjectorConfig, TowerConfig
from visum.ops.tensor import Tensor

_NAMES = SIGLIP_NAMES | LLAMA_NAMES | {"mm_projector.0": "mm.0", "mm_projector.2": "mm.2"}
_SIGLIP_400M = {"hidden_size": 1152, "num_attention_heads": 16, "num_hidden_layers": 27, "patch_size": 14}


class NanoLlava(Llava):
    name = "nanoLLaVA"
    model_types = ("llava-qwen2",)
    architectures = ("qwen2",)
    end_token = "<|im_end|>"
    template_names = ("chatml",)
    own_template = (
        "{{ '<|im_start|>system\\nAnswer the questions.<|im_end|>' if messages[0].role != 'system' }}"
        + CHATML.replace("<|im_end|>\\n", "<|im_end|>")
    )

    @classmethod
    def recognises(cls, source: Checkpoint | GgufPair) -> bool:
        if isinstance(source, GgufPair):
            tiled_or_clip = PINPOINTS_KEY in source.mmproj.metadata or "v.class_embd" in source.mmproj.tensors
            if source.text.architecture != "qwen2" or tiled_or_clip:
                return False
        return super().recognises(source)

    @classmethod
    def from_checkpoint(cls, checkpoint: Checkpoint) -> Self:
        config, tensors = checkpoint.config, rename(checkpoint.tensors, _NAMES)
        config.require("mm_projector_type", "mlp2x_gelu")
        config.require("image_aspect_ratio", "pad")
        vision = config.section("vision_config")
        fields = checkpoint_tower(vision, _SIGLIP_400M)
        fields["features"] = (fields["features"][0] - 1,)  # its code drops the last block
        side = vision.integer("image_size", 384)
        cells = side // fields["patch"]
        tower = TowerConfig(**fields, table=(cells, cells))
        preprocessing = PadToSquare(side=side, cells=cells, filter="bicubic")
        decoder = checkpoint_decoder(config, config, tensors, "qwen2")
        return cls(checkpoint, tensors, decoder, tower, ProjectorConfig(("mm.0", "mm.2")), preprocessing)

    @classmethod
    def _gguf_preprocessing(cls, metadata: Settings, tensors: Mapping[str, Tensor], square: dict[str, Any]) -> Square:
        return PadToSquare(**square)

    def flatten(self, parts: Sequence[Part]) -> str:
        return "".join(f"{IMAGE_MARKER}\n" if part is None else part for part in parts)
