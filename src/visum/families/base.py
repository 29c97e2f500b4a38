"""What a family provides. docs/adding-a-model.md walks through one."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, ClassVar, Self

from visum.checkpoint.folder import Checkpoint
from visum.checkpoint.pairing import GgufPair
from visum.checkpoint.settings import Settings
from visum.errors import ModelError
from visum.families.pictures import Preprocessing
from visum.layers.tower import ProjectorConfig, TowerConfig, record_encoder, record_positions
from visum.layers.transformer import DecoderConfig, record_decoder
from visum.layers.weights import Weights
from visum.ops.program import Program
from visum.ops.tensor import Tensor
from visum.text.checkpoint_tokenizer import from_checkpoint
from visum.text.gguf_tokenizer import from_gguf
from visum.text.template import ChatTemplate, read_template
from visum.text.tokenizer import Tokenizer

IMAGE_MARKER = "<image>"  # where a rendered prompt has a picture
Part = str | None  # of a message: text, or None for a picture


@dataclass(frozen=True)
class BoxTokens:
    """The vocabulary of Parallel Box Decoding."""

    mask: int
    null: int
    end: int
    none: int
    box_start: int
    box_end: int
    label_start: int
    label_end: int
    coordinates: range


@dataclass(frozen=True)
class Programs:
    positions: Program | None
    encoder: Program
    decoder: Program
    weights: Weights  # its `used` holds exactly the tensors that the model needs


@dataclass(eq=False)
class Family(ABC):
    """A model's description. A checkpoint and a GGUF pair load into the same one."""

    name: ClassVar[str]
    model_types: ClassVar[tuple[str, ...]]  # in config.json
    projector_type: ClassVar[str]  # in an mmproj file
    architectures: ClassVar[tuple[str, ...]]  # of the decoder
    end_token: ClassVar[str]
    own_template: ClassVar[str]  # for files that carry none
    template_names: ClassVar[tuple[str, ...]] = ()  # what llama.cpp's --chat-template calls the family's format
    typed_tokens: ClassVar[tuple[str, ...]] = ()  # control tokens that count in a user's text
    raw_prompt_has_bos: ClassVar[bool] = True  # if the tokenizer adds one at all
    unrecorded: ClassVar[tuple[str, ...]] = ()  # what no GGUF file says, and so comes from the family
    licence: ClassVar[tuple[str, str] | None] = None  # its name and a notice, where users must be told

    source: Checkpoint | GgufPair
    tensors: Mapping[str, Tensor] = field(repr=False)  # under their GGUF names, with decoder Q and K unpermuted
    decoder: DecoderConfig
    tower: TowerConfig
    projector: ProjectorConfig
    preprocessing: Preprocessing
    corrections: list[str] = field(default_factory=list)  # what the files got wrong or left out, for `visum info`

    def __post_init__(self) -> None:
        if self.decoder.architecture not in self.architectures:
            raise ModelError(
                f"{self.origin}: a {self.name} tower goes with a {' or '.join(self.architectures)} text model, not "
                f"with {self.decoder.architecture}. Use the two files that were published together."
            )
        if not (0 < self.decoder.eps < 1 and 0 < self.tower.eps < 1):
            raise ModelError(f"{self.origin}: a norm's epsilon must lie between 0 and 1. Correct it.")

    @classmethod
    @abstractmethod
    def from_checkpoint(cls, checkpoint: Checkpoint) -> Self: ...

    @classmethod
    @abstractmethod
    def from_gguf(cls, pair: GgufPair) -> Self: ...

    @abstractmethod
    def mmproj_metadata(self) -> dict[str, Any]:
        """The keys that a converted mmproj file needs beyond those of the tower."""

    @classmethod
    def recognises(cls, source: Checkpoint | GgufPair) -> bool:
        if isinstance(source, Checkpoint):
            return source.config.values.get("model_type") in cls.model_types
        return source.mmproj.metadata.values.get("clip.projector_type") == cls.projector_type

    @property
    def origin(self) -> str:
        if isinstance(self.source, Checkpoint):
            return str(self.source.folder)
        return f"{self.source.text.path} with {self.source.mmproj.path}"

    def record(self) -> Programs:
        """Every tensor is checked here; none is read."""
        weights = Weights(self.tensors, self.origin)
        encoder = record_encoder(self.tower, self.projector, weights, self.decoder.width)
        return Programs(record_positions(self.tower, weights), encoder, record_decoder(self.decoder, weights), weights)

    @cached_property
    def tokenizer(self) -> Tokenizer:
        if isinstance(self.source, Checkpoint):
            return from_checkpoint(self.source.folder)
        return from_gguf(self.source.text.metadata.values, str(self.source.text.path))

    @cached_property
    def template(self) -> ChatTemplate:
        if isinstance(self.source, Checkpoint):
            template = read_template(self.source.folder)
        elif text := self.source.text.metadata.values.get("tokenizer.chat_template"):
            template = ChatTemplate(str(text), str(self.source.text.path))
        else:
            template = None
        if template is None:
            self.corrections.append(f"there is no chat template; {self.name}'s own is used")
        return template or ChatTemplate(self.own_template, self.name)

    @cached_property
    def generation(self) -> Settings:
        """generation_config.json, which a converted file keeps under `visum.generation.`."""
        if isinstance(self.source, Checkpoint):
            return self.source.settings("generation_config.json")
        metadata, prefix = self.source.text.metadata, "visum.generation."
        own = {key.removeprefix(prefix): metadata.values[key] for key in metadata.values if key.startswith(prefix)}
        return Settings(own, metadata.origin)

    @cached_property
    def end_tokens(self) -> frozenset[int]:
        if "eos_token_id" in self.generation:
            return frozenset(self.generation.integers("eos_token_id"))
        found = (self.tokenizer.id_of(text) for text in (self.end_token, self.tokenizer.eos_token) if text)
        return frozenset(token for token in found if token is not None)

    @cached_property
    def placeholder(self) -> int:
        """The id that stands for an image row in `prompt_ids`."""
        token = self.tokenizer.id_of(IMAGE_MARKER)
        return self.tokenizer.size if token is None else token

    @cached_property
    def answer_tokens(self) -> frozenset[str]:
        """The control tokens that carry meaning, and so show in an answer's text."""
        return frozenset()

    @cached_property
    def box_tokens(self) -> BoxTokens | None:
        return None

    def token(self, text: str) -> int:
        token = self.tokenizer.id_of(text)
        if token is None:
            raise ModelError(f"{self.origin}: the tokenizer lacks {text}, which {self.name} needs. Check the files.")
        return token

    def tidy(self, parts: Sequence[Part]) -> Sequence[Part]:
        """A message's parts as the template should get them."""
        return parts

    def flatten(self, parts: Sequence[Part]) -> str:
        """A message as one string, for a template that does not take parts."""
        return "".join(IMAGE_MARKER if part is None else part for part in parts)
