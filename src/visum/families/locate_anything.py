"""LocateAnything: MoonViT at the picture's own size, the Eagle MLP and Qwen2.5, answering in boxes and points."""

import re
from collections.abc import Sequence
from functools import cached_property

from visum.architectures.moonvit import MoonVit
from visum.architectures.projector import MERGE_KEY, MlpProjector
from visum.architectures.qwen2 import Qwen2
from visum.checkpoint.model_files import ModelFiles
from visum.families.base import Family, Vision
from visum.grounding.box_tokens import BoxTokens
from visum.grounding.locate_anything import LOCATE_ANYTHING
from visum.preprocessing.native_size import NativeSize
from visum.text.parts import Image, Part, Text
from visum.text.template import ChatTemplate


class LocateAnything(Family):
    name = "LocateAnything"
    model_types = ("locateanything",)
    projector_type = "locateanything"
    decoders = (Qwen2,)
    tensor_names = MoonVit.tensor_names | {"mlp1.0": "mm.input_norm", "mlp1.1": "mm.1", "mlp1.3": "mm.2"}
    inert_keys = "mlp_checkpoint|template"
    image_token = signature_token = "<IMG_CONTEXT>"
    top_p_first = True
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
    grounding = LOCATE_ANYTHING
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

    @classmethod
    def read_vision(cls, files: ModelFiles) -> Vision:
        tower, top, text = MoonVit.read(files), files.section("top"), files.section("text")
        for name, implemented in {
            MERGE_KEY: 2,
            "mlp_connector_layers": 2,
            "use_backbone_lora": 0,
            "use_llm_lora": 0,
        }.items():
            top.require(name, implemented)
        text.require("block_size", 6)
        text.require("causal_attn", False)
        files.section("processor").require("patch_size", tower.patch)
        projector = MlpProjector(merge=2, layers=("mm.1", "mm.2"), activation="gelu", norm_eps=1e-5)
        return tower, projector, NativeSize.read(files, patch=tower.patch)

    @cached_property
    def template(self) -> ChatTemplate:
        return ChatTemplate(self.own_template, self.name)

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

    def normalise_parts(self, parts: Sequence[Part]) -> Sequence[Part]:
        """llama.cpp's users must type "<image 1>" before a picture. Here the template writes it."""
        trimmed = [
            Text(re.sub(r"<image \d+>\Z", "", part.text))
            if isinstance(part, Text) and isinstance(after, Image)
            else part
            for part, after in zip(parts, [*parts[1:], None], strict=False)
        ]
        return [part for part in trimmed if part != Text("")]
