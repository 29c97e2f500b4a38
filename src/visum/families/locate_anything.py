"""LocateAnything: MoonViT at the picture's own size, the Eagle MLP and Qwen2.5, answering in boxes and points."""

import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import numpy as np

from visum.checkpoint.folder import Checkpoint
from visum.checkpoint.pairing import GgufPair
from visum.errors import ImageError
from visum.families import pictures
from visum.families.base import BoxTokens, Family, Part
from visum.families.decoders import checkpoint_decoder, gguf_decoder
from visum.families.names import LLAMA_NAMES, rename
from visum.families.pictures import ImagePlan
from visum.families.towers import checkpoint_tower, gguf_tower
from visum.layers.tower import ProjectorConfig, TowerConfig
from visum.media.resample import Size, resize_with_pillow
from visum.ops.backend import HostBackend
from visum.ops.tensor import Bytes, Tensor
from visum.text.template import ChatTemplate

_BLOCK_NAMES = {"norm0": "ln1", "norm1": "ln2", "wqkv": "attn_qkv", "wo": "attn_out"}
_BLOCK_NAMES |= {"mlp.fc0": "ffn_up", "mlp.fc1": "ffn_down"}
_NAMES = {
    **LLAMA_NAMES,
    **{f"encoder.blocks.N.{name}": f"v.blk.N.{gguf}" for name, gguf in _BLOCK_NAMES.items()},
    "patch_embed.proj": "v.patch_embd",
    "patch_embed.pos_emb": "v.position_embd",
    "encoder.final_layernorm": "v.post_ln",
    "mlp1.0": "mm.input_norm",
    "mlp1.1": "mm.1",
    "mlp1.3": "mm.2",
}
_VISION_DEFAULTS = {"hidden_size": 1152, "num_attention_heads": 16, "patch_size": 14, "num_hidden_layers": 27}
_MOONVIT: dict[str, Any] = {"post_norm": True, "interpolation": "bicubic", "rope_theta": 1e4, "merge": 2}
_PROJECTOR = ProjectorConfig(("mm.1", "mm.2"), norm_eps=1e-5)
_LONGEST_SIDE = 511  # in patches: the reference's table of rotations ends there


@dataclass(frozen=True)
class NativeSize:
    patch: int
    patch_limit: int

    def plans(self, size: Size, budget: int | None) -> Iterator[ImagePlan]:
        limit = self.patch_limit
        if budget is None or math.prod(self.sizes(size, limit)[1]) <= budget * (2 * self.patch) ** 2:
            yield self._plan(size, limit)
            return
        # Sides are rounded up, so the limit comes down until the tokens fit.
        limit = min(limit, 4 * budget)
        while limit:
            if max(self.sizes(size, limit)[1]) <= _LONGEST_SIDE * self.patch:
                yield self._plan(size, limit)
            limit = limit * 99 // 100
        # A strip thinner than a patch counts as no patches, so no limit scales it: it becomes one line of tokens.
        long_side = 2 * self.patch * min(budget, _LONGEST_SIDE // 2)
        yield self._plan((long_side, 1) if size[0] > size[1] else (1, long_side), self.patch_limit)

    def sizes(self, size: Size, limit: int) -> tuple[Size, Size]:
        """The picture scaled into the limit of patches, and then stretched up to whole tokens."""
        width, height = size
        patches, unit = (width // self.patch) * (height // self.patch), 2 * self.patch
        if patches > limit:
            scale = math.sqrt(limit / patches)
            width, height = max(1, int(width * scale)), max(1, int(height * scale))
        return (width, height), (math.ceil(width / unit) * unit, math.ceil(height / unit) * unit)

    def _plan(self, size: Size, limit: int) -> ImagePlan:
        scaled, view = self.sizes(size, limit)
        if max(view) > _LONGEST_SIDE * self.patch:
            longest = (_LONGEST_SIDE - 1) * self.patch
            raise ImageError(
                f"a {size[0]}x{size[1]} picture is too long for LocateAnything, which takes up to {longest} pixels "
                "a side. Crop it or scale it down."
            )

        def cut(pixels: Bytes, backend: HostBackend) -> list[Bytes]:
            return [resize_with_pillow(resize_with_pillow(pixels, scaled, "bicubic"), view, "bicubic")]

        return ImagePlan(("<img>", math.prod(view) // (2 * self.patch) ** 2, "</img>"), (view,), cut)


def _columns_then_rows(tensors: dict[str, Tensor], tower: TowerConfig) -> dict[str, Tensor]:
    """A checkpoint's Q and K heads alternate column pairs with row pairs. GGUF's have all the column pairs first."""
    for name, tensor in tensors.items():
        if ".attn_qkv." in name and tensor.shape[:1] == (3 * tower.width,):
            rows = np.arange(3 * tower.width, dtype=np.int32)
            turned = rows[: 2 * tower.width]
            turned[:] = turned.reshape(2 * tower.heads, -1, 2, 2).swapaxes(1, 2).flatten()
            tensors[name] = tensor.take_rows(rows)
    return tensors


class LocateAnything(Family):
    name = "LocateAnything"
    model_types = ("locateanything",)
    projector_type = "locateanything"
    architectures = ("qwen2",)
    end_token = "<|im_end|>"
    template_names = ("chatml",)
    # The layout that the model was trained on. The files' templates differ by a line break, or are Qwen's.
    own_template = (
        "{% set seen = namespace(images=0) %}"
        "{{ '<|im_start|>system\\nYou are a helpful assistant.\\n<|im_end|>\\n' if messages[0].role != 'system' }}"
        "{% for message in messages %}{{ '<|im_start|>' + message.role + '\\n' }}"
        "{% for part in ([{'text': message.content}] if message.content is string else message.content) %}"
        "{% if part.type == 'image' %}{% set seen.images = seen.images + 1 %}<image {{ seen.images }}><image>"
        "{% else %}{{ part.text }}{% endif %}{% endfor %}{{ '<|im_end|>\\n' }}{% endfor %}"
        "{{ '<|im_start|>assistant\\n' if add_generation_prompt }}"
    )
    typed_tokens = ("</c>",)
    licence = (
        "NVIDIA License",
        "LocateAnything's weights are under the NVIDIA License: non-commercial use only (research and evaluation). "
        "Copies and converted files must carry that licence.",
    )
    unrecorded = (
        "pictures are stretched up to whole tokens with Pillow's bicubic filter",
        "the tower's rope base is 10000; its GELU is the tanh kind, and the projector's the exact kind",
        "a window of parallel box decoding has 6 slots",
        "the prompt's layout, with a line break after the system sentence",
    )
    preprocessing: NativeSize

    @classmethod
    def from_checkpoint(cls, checkpoint: Checkpoint) -> Self:
        config, processor = checkpoint.config, pictures.processor_settings(checkpoint)
        vision, text = config.section("vision_config"), config.section("text_config")
        vision.require("model_type", "moonvit")
        for settings in (vision, processor):
            settings.require("merge_kernel_size", [2, 2])
        for key in ("use_backbone_lora", "use_llm_lora"):
            config.require(key, 0)
        vision.require("hidden_act", "gelu_pytorch_tanh")
        text.require("block_size", 6)
        text.require("causal_attn", False)
        fields = checkpoint_tower(vision, _VISION_DEFAULTS | {"layer_norm_eps": 1e-5}) | _MOONVIT
        table = vision.integer("init_pos_emb_height", 64), vision.integer("init_pos_emb_width", 64)
        tower = TowerConfig(**fields, **pictures.normalisation(processor), table=table)
        processor.require("patch_size", tower.patch)
        preprocessing = NativeSize(tower.patch, processor.integer("in_token_limit", 25600))
        tensors = _columns_then_rows(rename(checkpoint.tensors, _NAMES), tower)
        decoder = checkpoint_decoder(config, text, tensors, "qwen2")
        return cls(checkpoint, tensors, decoder, tower, _PROJECTOR, preprocessing)

    @classmethod
    def from_gguf(cls, pair: GgufPair) -> Self:
        metadata = pair.mmproj.metadata
        corrections: list[str] = []
        metadata.require("clip.vision.projector.scale_factor", 2)
        decoder, text_tensors = gguf_decoder(pair.text)
        fields, tensors = gguf_tower(pair.mmproj, corrections)
        tower = TowerConfig(**fields, **_MOONVIT)
        pixels = metadata.integer("clip.vision.image_max_pixels", 25600 * tower.patch**2, minimum=tower.patch**2)
        preprocessing = NativeSize(tower.patch, pixels // tower.patch**2)
        return cls(pair, text_tensors | tensors, decoder, tower, _PROJECTOR, preprocessing, corrections)

    def mmproj_metadata(self) -> dict[str, Any]:
        return {
            "vision.pos_emb_height": self.tower.table[0],
            "vision.pos_emb_width": self.tower.table[1],
            "clip.vision.image_min_pixels": (2 * self.tower.patch) ** 2,
            "clip.vision.image_max_pixels": self.preprocessing.patch_limit * self.tower.patch**2,
        }

    @cached_property
    def template(self) -> ChatTemplate:
        return ChatTemplate(self.own_template, self.name)

    @cached_property
    def placeholder(self) -> int:
        return self.token("<IMG_CONTEXT>")

    @cached_property
    def answer_tokens(self) -> frozenset[str]:
        # With its <null>s hidden, a malformed box could read as a point.
        return frozenset(f"<{name}>" for name in ("box", "/box", "ref", "/ref", "/c", "null", *range(1001)))

    @cached_property
    def box_tokens(self) -> BoxTokens:
        names = "<text_mask>", "<null>", self.end_token, "None", "<box>", "</box>", "<ref>", "</ref>"
        mask, null, end, none, box_start, box_end, label_start, label_end = map(self.token, names)
        coordinates = range(self.token("<0>"), self.token("<1000>") + 1)
        return BoxTokens(mask, null, end, none, box_start, box_end, label_start, label_end, coordinates)

    def tidy(self, parts: Sequence[Part]) -> Sequence[Part]:
        """llama.cpp's users must type "<image 1>" before a picture. Here the template writes it."""
        following = [*parts[1:], ""]
        tidied = [
            re.sub(r"<image \d+>\Z", "", part) if part and after is None else part
            for part, after in zip(parts, following, strict=False)
        ]
        return [part for part in tidied if part != ""]
