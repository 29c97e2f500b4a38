"""LLaVA-1.5 and 1.6: a fixed-size tower, chosen hidden states and a small MLP."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, ClassVar

from visum.architectures.decoder import Decoder
from visum.architectures.llama import Llama, Mistral
from visum.architectures.projector import MlpProjector
from visum.architectures.qwen2 import Qwen2
from visum.architectures.siglip import Clip, Siglip
from visum.architectures.tower import CLIP_MEAN, CLIP_STD
from visum.checkpoint.folder import Checkpoint
from visum.checkpoint.model_files import ModelFiles
from visum.checkpoint.pairing import GgufPair
from visum.checkpoint.settings import Settings
from visum.errors import ModelError
from visum.families.base import Family, Vision
from visum.preprocessing.any_resolution import NEWLINE, PINPOINTS_KEY, AnyResolution
from visum.preprocessing.square import CentreCrop, Square
from visum.text.named_templates import VICUNA
from visum.text.parts import Part, Text


def _hidden_states(settings: Settings, key: str, blocks: int, default: int) -> tuple[int, ...]:
    states = tuple(blocks + 1 + index if index < 0 else index for index in settings.integers(key, (default,)))
    if not any(states) or not all(0 <= state <= blocks for state in states):
        raise ModelError(f"{settings.origin}: {key} names a layer that the {blocks}-block tower lacks. Correct it.")
    return states


class Llava(Family):
    name = "LLaVA"
    model_types: ClassVar[tuple[str, ...]] = ("llava", "llava_next")
    projector_type = "mlp"
    decoders: ClassVar[tuple[type[Decoder], ...]] = (Llama, Mistral, Qwen2)
    tensor_names = Siglip.tensor_names | {"image_newline": NEWLINE}
    tensor_names |= {"multi_modal_projector.linear_1": "mm.0", "multi_modal_projector.linear_2": "mm.2"}
    inert_keys = "image_grid_pinpoints|aspect_ratio_setting|image_(crop|split)_resolution|image_aspect_ratio"
    inert_keys += "|mm_(projector|patch_merge)_type"  # the second matters only with tiles, and is then read
    end_token = "</s>"
    template_names: ClassVar[tuple[str, ...]] = ("vicuna",)
    own_template = VICUNA
    unrecorded = (
        "the family, which follows from the text architecture, the class token and the grid pinpoints",
        "whether pictures are cropped or padded, and the padding's colour",
        "where pictures go in the prompt",
    )
    tower: Siglip

    @classmethod
    def recognises(cls, source: Checkpoint | GgufPair) -> bool:
        if isinstance(source, GgufPair) and source.projector_type is None:
            return {"mm.0.weight", "mm.2.weight"} <= source.mmproj.tensors.keys()
        return super().recognises(source)

    @classmethod
    def read_vision(cls, files: ModelFiles) -> Vision:
        tower = cls._gguf_tower(files) if files.is_gguf else cls._checkpoint_tower(files)
        biased = (
            "mm.0.bias" in files.tensors
            if files.is_gguf
            else files.section("top").flag("multimodal_projector_bias", True)
        )
        return (
            tower,
            MlpProjector.read(files, biased=biased),
            cls._preprocessing(files, side=tower.side, cells=tower.table[0]),
        )

    @classmethod
    def _checkpoint_tower(cls, files: ModelFiles) -> Siglip:
        config, vision = files.section("top"), files.section("vision")
        vision.require("model_type", "clip_vision_model", "siglip_vision_model")
        clip = vision.string("model_type", "clip_vision_model") == "clip_vision_model"
        if config.string("vision_feature_select_strategy", "default") != ("default" if clip else "full"):
            raise ModelError(
                f"{config.origin}: vision_feature_select_strategy must be 'default' for a CLIP tower and 'full' for "
                "SigLIP, so that the decoder gets exactly the patches. Correct it."
            )
        tower = (Clip if clip else Siglip).read(files, {"mean": CLIP_MEAN, "std": CLIP_STD}, post_norm=False)
        return tower.with_features(_hidden_states(config, "vision_feature_layer", tower.layers, -2))

    @classmethod
    def _gguf_tower(cls, files: ModelFiles) -> Siglip:
        assert isinstance(files.source, GgufPair)
        path, metadata, clip = files.source.mmproj.path, files.root("vision"), "v.class_embd" in files.tensors
        if "mm.3.weight" in files.tensors:
            raise ModelError(
                f"{path}: projectors with norms (mlp_norm, mm.3) are unsupported. Use a model whose projector is a "
                "plain mlp."
            )
        if files.source.projector_type is None:
            files.corrections.append("the file names no projector type; its tensors are those of mlp")
        tower = (Clip if clip else Siglip).read(files, post_norm=False)
        # llama.cpp's converter sets use_gelu only for the erf kind, so it is false for SigLIP's tanh too.
        if clip and metadata.flag("clip.use_gelu", False) and "visum.vision.activation" not in metadata:
            tower = replace(tower, activation="gelu")
        blocks = tower.layers
        if (
            files.source.text.architecture == "qwen2"
            and not clip
            and "v.post_ln.weight" in files.tensors
            and tower.side == 378
        ):
            files.corrections.append(
                f"the file says 378 pixels and {blocks} blocks; nanoLLaVA runs 384 and {blocks - 2}"
            )
            files.corrections.append("the file has a final tower norm, which nanoLLaVA does not apply")
            tower, blocks = replace(tower, side=384), blocks - 2
        if tower.side // tower.patch != tower.table[0]:
            raise ModelError(f"{path}: image_size {tower.side} does not fit the position table. Convert it again.")
        return tower.with_features(_hidden_states(files.section("vision"), "feature_layer", blocks, blocks))

    @classmethod
    def _preprocessing(cls, files: ModelFiles, **square: Any) -> Square:
        top = files.section("top")
        tiled = PINPOINTS_KEY in top if files.is_gguf else top.string("model_type") == "llava_next"
        return (AnyResolution if tiled else CentreCrop).read(files, **square)

    def mmproj_metadata(self) -> dict[str, Any]:
        return {"clip.has_llava_projector": True, "clip.vision.feature_layer": list(self.tower.features)}

    def flatten(self, parts: Sequence[Part]) -> str:
        return self.pictures_first(parts, " ")

    def pictures_first(self, parts: Sequence[Part], separator: str) -> str:
        texts = [part.text for part in parts if isinstance(part, Text)]
        return f"{self.image_marker}\n" * (len(parts) - len(texts)) + separator.join(filter(None, texts))
