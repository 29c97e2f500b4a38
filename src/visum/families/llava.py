"""LLaVA-1.5 and 1.6: a fixed-size tower, chosen hidden states and a small MLP."""

from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, Self

import numpy as np

from visum.checkpoint.folder import Checkpoint
from visum.checkpoint.pairing import GgufPair
from visum.checkpoint.settings import Settings
from visum.errors import ModelError
from visum.families import pictures
from visum.families.base import IMAGE_MARKER, Family, Part, Programs
from visum.families.decoders import checkpoint_decoder, gguf_decoder
from visum.families.llava_pictures import AnyResolution, CentreCrop, Square
from visum.families.names import LLAMA_NAMES, SIGLIP_NAMES, rename
from visum.families.templates import VICUNA
from visum.families.towers import checkpoint_activation, checkpoint_tower, gguf_activation, gguf_tower
from visum.layers.tower import ProjectorConfig, TowerConfig
from visum.layers.weights import Weights
from visum.ops.program import Activation
from visum.ops.tensor import Tensor

_NEWLINE = "v.image_newline"
_NAMES = {**SIGLIP_NAMES, **LLAMA_NAMES, "image_newline": _NEWLINE}
_NAMES |= {"multi_modal_projector.linear_1": "mm.0", "multi_modal_projector.linear_2": "mm.2"}
_SIZES = ("hidden_size", "num_attention_heads", "num_hidden_layers", "patch_size", "image_size")
_CLIP: dict[str, Any] = dict(zip(_SIZES, (768, 12, 12, 32, 224), strict=True))
_CLIP |= {"layer_norm_eps": 1e-5, "hidden_act": "quick_gelu"}
_SIGLIP = dict(zip(_SIZES, (768, 12, 12, 16, 224), strict=True))
_CLIP_MEAN_AND_STD = (0.48145466, 0.4578275, 0.40821073), (0.26862954, 0.26130258, 0.27577711)
PINPOINTS_KEY = "clip.vision.image_grid_pinpoints"


def _hidden_states(settings: Settings, key: str, blocks: int, default: int) -> tuple[int, ...]:
    states = tuple(blocks + 1 + index if index < 0 else index for index in settings.integers(key, (default,)))
    if not any(states) or not all(0 <= state <= blocks for state in states):
        raise ModelError(f"{settings.origin}: {key} names a layer that the {blocks}-block tower lacks. Correct it.")
    return states


def _any_resolution(pinpoints: Any, tensors: Mapping[str, Tensor], origin: str, **square: Any) -> AnyResolution:
    """`pinpoints` holds heights and widths in turn, flat or in pairs."""
    sides = Settings({"pinpoints": np.array(pinpoints, object).ravel().tolist()}, origin).integers("pinpoints")
    if not sides or len(sides) % 2 or any(not 0 < side < 1 << 14 or side % square["side"] for side in sides):
        raise ModelError(f"{origin}: image_grid_pinpoints must be pairs of multiples of {square['side']}. Correct it.")
    weights = Weights(tensors, origin)
    newline = weights.get(_NEWLINE, weights.get("mm.2.weight", None, None).shape[0]).to_float().copy()
    return AnyResolution(**square, canvases=tuple(zip(sides[1::2], sides[::2], strict=True)), newline=newline)


class Llava(Family):
    name = "LLaVA"
    model_types: ClassVar[tuple[str, ...]] = ("llava", "llava_next")
    projector_type = "mlp"
    architectures: ClassVar[tuple[str, ...]] = ("llama", "qwen2")
    end_token = "</s>"
    template_names: ClassVar[tuple[str, ...]] = ("vicuna",)
    own_template = VICUNA
    unrecorded = (
        "the family, which follows from the text architecture, the class token and the grid pinpoints",
        "whether pictures are cropped or padded, and the padding's colour",
        "where pictures go in the prompt",
    )
    preprocessing: Square

    @classmethod
    def recognises(cls, source: Checkpoint | GgufPair) -> bool:
        if isinstance(source, GgufPair) and "clip.projector_type" not in source.mmproj.metadata:
            return {"mm.0.weight", "mm.2.weight"} <= source.mmproj.tensors.keys()
        return super().recognises(source)

    @classmethod
    def from_checkpoint(cls, checkpoint: Checkpoint) -> Self:
        config, processor = checkpoint.config, pictures.processor_settings(checkpoint)
        vision, tensors = config.section("vision_config"), rename(checkpoint.tensors, _NAMES)
        vision.require("model_type", "clip_vision_model", "siglip_vision_model")
        clip = vision.string("model_type", "clip_vision_model") == "clip_vision_model"
        if config.string("vision_feature_select_strategy", "default") != ("default" if clip else "full"):
            raise ModelError(
                f"{config.origin}: vision_feature_select_strategy must be 'default' for a CLIP tower and 'full' for "
                "SigLIP, so that the decoder gets exactly the patches. Correct it."
            )
        defaults = _CLIP if clip else _SIGLIP
        fields = checkpoint_tower(vision, defaults) | pictures.normalisation(processor, *_CLIP_MEAN_AND_STD)
        fields["features"] = _hidden_states(config, "vision_feature_layer", fields["features"][0], -2)
        side = vision.integer("image_size", defaults["image_size"])
        cells = side // fields["patch"]
        tower = TowerConfig(**fields, table=(cells, cells), class_token=clip, pre_norm=clip)

        square: dict[str, Any] = {
            "side": side,
            "cells": cells,
            "filter": pictures.checkpoint_filter(processor, "bicubic"),
        }
        processor.require("do_resize", True)
        processor.require("crop_size", side, {"height": side, "width": side})
        preprocessing: Square
        if config.string("model_type") == "llava_next":
            processor.require("size", side, {"shortest_edge": side}, {"height": side, "width": side})
            config.require("use_image_newline_parameter", True)
            pinpoints = processor.values.get("image_grid_pinpoints") or config.values.get("image_grid_pinpoints")
            preprocessing = _any_resolution(pinpoints, tensors, processor.origin, **square)
        else:
            processor.require("size", side, {"shortest_edge": side})
            processor.require("do_center_crop", True)
            processor.require("do_pad", False)
            preprocessing = CentreCrop(**square)
        activation = checkpoint_activation(config, "projector_hidden_act", "gelu")
        projector = ProjectorConfig(("mm.0", "mm.2"), activation, biased=config.flag("multimodal_projector_bias", True))
        decoder = checkpoint_decoder(config, config.section("text_config"), tensors)
        return cls(checkpoint, tensors, decoder, tower, projector, preprocessing)

    @classmethod
    def from_gguf(cls, pair: GgufPair) -> Self:
        metadata = pair.mmproj.metadata
        corrections: list[str] = []
        if "mm.3.weight" in pair.mmproj.tensors:
            raise ModelError(
                f"{pair.mmproj.path}: projectors with norms (mlp_norm, mm.3) are unsupported. Use a model whose "
                "projector is a plain mlp."
            )
        if "clip.projector_type" not in metadata:
            corrections.append("the file names no projector type; its tensors are those of mlp")
        decoder, text_tensors = gguf_decoder(pair.text)
        fields, tensors = gguf_tower(pair.mmproj, corrections)
        clip, (blocks,) = "v.class_embd" in tensors, fields["features"]
        side = metadata.integer("clip.vision.image_size")
        if decoder.architecture == "qwen2" and not clip and "v.post_ln.weight" in tensors and side == 378:
            corrections.append(f"the file says 378 pixels and {blocks} blocks; nanoLLaVA runs 384 and {blocks - 2}")
            corrections.append("the file has a final tower norm, which nanoLLaVA does not apply")
            side, blocks = 384, blocks - 2
        if side // fields["patch"] != fields["table"][0]:
            raise ModelError(
                f"{pair.mmproj.path}: image_size {side} does not fit the position table. Convert it again."
            )
        fields["features"] = _hidden_states(metadata, "clip.vision.feature_layer", blocks, blocks)
        # llama.cpp's converter sets use_gelu only for the erf kind, so it is false for SigLIP's tanh too.
        usual: Activation = (
            "gelu_tanh" if not clip else "gelu" if metadata.flag("clip.use_gelu", False) else "quick_gelu"
        )
        activation = gguf_activation(metadata, "vision", usual)
        tower = TowerConfig(**fields, activation=activation, class_token=clip, pre_norm=clip)

        square = {"side": side, "cells": tower.table[0], "filter": pictures.gguf_filter(metadata, "bicubic")}
        if "model.image_newline" in tensors:
            tensors[_NEWLINE] = tensors["model.image_newline"]
        preprocessing = cls._gguf_preprocessing(metadata, tensors, square)
        activation = gguf_activation(metadata, "projector", "gelu")
        projector = ProjectorConfig(("mm.0", "mm.2"), activation, biased="mm.0.bias" in tensors)
        return cls(pair, text_tensors | tensors, decoder, tower, projector, preprocessing, corrections)

    @classmethod
    def _gguf_preprocessing(cls, metadata: Settings, tensors: Mapping[str, Tensor], square: dict[str, Any]) -> Square:
        if PINPOINTS_KEY not in metadata:
            return CentreCrop(**square)
        metadata.require("clip.vision.mm_patch_merge_type", "spatial_unpad")
        return _any_resolution(metadata.values[PINPOINTS_KEY], tensors, metadata.origin, **square)

    def record(self) -> Programs:
        programs = super().record()
        if isinstance(self.preprocessing, AnyResolution):
            programs.weights.get(_NEWLINE, self.decoder.width)
        return programs

    def mmproj_metadata(self) -> dict[str, Any]:
        metadata: dict[str, Any] = {
            "clip.has_llava_projector": True,
            "clip.vision.image_size": self.preprocessing.side,
            "clip.vision.feature_layer": list(self.tower.features),
            pictures.RESIZE_KEY: self.preprocessing.filter,
        }
        if isinstance(self.preprocessing, AnyResolution):
            metadata[PINPOINTS_KEY] = [side for canvas in self.preprocessing.canvases for side in canvas[::-1]]
            metadata["clip.vision.mm_patch_merge_type"] = "spatial_unpad"
        return metadata

    def flatten(self, parts: Sequence[Part]) -> str:
        """All pictures first, wherever they were placed."""
        return f"{IMAGE_MARKER}\n" * parts.count(None) + " ".join(filter(None, parts))
