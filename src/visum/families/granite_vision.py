"""Granite Vision: LLaVA-1.6's design with a SigLIP tower and a Granite decoder."""

from collections.abc import Sequence

from visum.architectures.granite import Granite
from visum.checkpoint.folder import Checkpoint
from visum.checkpoint.pairing import GgufPair
from visum.families.llava import Llava
from visum.text.parts import Part


class GraniteVision(Llava):
    name = "Granite Vision"
    model_types = ("llava_next",)
    decoders = (Granite,)
    end_token = "<|end_of_text|>"
    template_names = ("granite",)
    own_template = (
        "{% if messages[0].role != 'system' %}<|system|>\nA chat between a curious user and an artificial intelligence "
        "assistant. The assistant gives helpful, detailed, and polite answers to the user's questions.\n{% endif %}"
        "{% for message in messages %}<|{{ message.role }}|>\n{{ message.content }}"
        "{{ '<|end_of_text|>' if message.role == 'assistant' else '\\n' }}{% endfor %}"
        "{{ '<|assistant|>\\n' if add_generation_prompt }}"
    )

    @classmethod
    def recognises(cls, source: Checkpoint | GgufPair) -> bool:
        if isinstance(source, Checkpoint):
            kind = source.config.section("text_config").values.get("model_type")
        else:
            kind = source.text.architecture
        return kind == "granite" and super().recognises(source)

    def flatten(self, parts: Sequence[Part]) -> str:
        return self.pictures_first(parts, "\n")
