"""Qwen3.5 and its successors of the same type: Qwen3-VL's tower without DeepStack, and a decoder with delta nets."""

from visum.architectures.qwen3_vit import Qwen3Vit
from visum.architectures.qwen35 import Qwen35MoeText, Qwen35Text
from visum.checkpoint.folder import Checkpoint
from visum.checkpoint.model_files import ModelFiles
from visum.checkpoint.pairing import GgufPair
from visum.families.qwen3_vl import Qwen3Vl
from visum.text.qwen_templates import qwen35_chat
from visum.text.template import ChatTemplate

_NOT_THINKING = {(1024, 24), (2048, 24)}  # the width and depth of 0.8B and 2B, which think only when asked to


class Qwen35(Qwen3Vl):
    name = "Qwen3.5"
    model_types = ("qwen3_5", "qwen3_5_moe")
    decoders = (Qwen35Text, Qwen35MoeText)
    own_template = qwen35_chat(thinks_by_default=True)

    @classmethod
    def recognises(cls, source: Checkpoint | GgufPair) -> bool:
        ours = isinstance(source, Checkpoint) or any(source.text.architecture == d.architecture for d in cls.decoders)
        return ours and super().recognises(source)

    @classmethod
    def read_tower(cls, files: ModelFiles) -> Qwen3Vit:
        return Qwen3Vit.read(files, {"deepstack": ()})

    def built_in_template(self) -> ChatTemplate:
        if (self.decoder.width, self.decoder.layers) in _NOT_THINKING:
            return ChatTemplate(qwen35_chat(thinks_by_default=False), self.name)
        return super().built_in_template()
