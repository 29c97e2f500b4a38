"""What a family provides. docs/adding-a-model.md walks through one."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar, Self

from visum.architectures.decoder import Decoder
from visum.architectures.projector import Projector
from visum.architectures.recording import Recording, record
from visum.architectures.tower import Tower
from visum.checkpoint.folder import Checkpoint
from visum.checkpoint.model_files import ModelFiles
from visum.checkpoint.pairing import GgufPair
from visum.checkpoint.settings import Settings
from visum.checkpoint.tensor_names import rename
from visum.checkpoint.unread import check_unread_keys
from visum.errors import ModelError
from visum.grounding.box_tokens import BoxTokens
from visum.grounding.convention import Convention
from visum.preprocessing.plan import Preprocessing
from visum.preprocessing.video import VideoSampling
from visum.text.call_formats import CallFormat
from visum.text.checkpoint_tokenizer import from_checkpoint
from visum.text.gguf_tokenizer import SUPPRESS_TOKENS, from_gguf
from visum.text.parts import Part, Text
from visum.text.template import ChatTemplate, read_template
from visum.text.tokenizer import Tokenizer

Vision = tuple[Tower, Projector, Preprocessing]


@dataclass(eq=False)
class Family(ABC):
    """A model's description. A checkpoint and a GGUF pair load into the same one."""

    name: ClassVar[str]
    model_types: ClassVar[tuple[str, ...]]  # in config.json
    projector_type: ClassVar[str]  # in an mmproj file
    decoders: ClassVar[tuple[type[Decoder], ...]]  # the first is the default
    tensor_names: ClassVar[dict[str, str]]  # of the tower and the projector
    inert_keys: ClassVar[str] = ""  # a regular expression for keys that change nothing, beyond its architectures'
    end_token: ClassVar[str]
    other_end_tokens: ClassVar[tuple[str, ...]] = ()  # that count too, in files whose generation settings name none
    reasoning_markers: ClassVar[tuple[str, str] | None] = None  # the texts that open and close its thinking
    call_formats: ClassVar[tuple[CallFormat, ...]] = ()  # of tool calls. The one that its template writes counts
    image_marker: ClassVar[str] = "<image>"  # what its templates write for a picture. A plan's layout replaces it
    image_token: ClassVar[str] = "<image>"  # stands for each image row in `prompt_ids`
    video_class: ClassVar[type[VideoSampling] | None] = None  # if it has its own frames and prompt for video
    video_marker: ClassVar[str | None] = None  # what its templates write for a video, if they know of one
    signature_token: ClassVar[str | None] = None  # tells its text model from others of the same architecture
    own_template: ClassVar[str]  # for files that carry none
    template_names: ClassVar[tuple[str, ...]] = ()  # what llama.cpp's --chat-template calls the family's format
    typed_tokens: ClassVar[tuple[str, ...]] = ()  # control tokens that count in a user's text
    grounding: ClassVar[Convention | None] = None  # how it writes boxes, if it does
    raw_prompt_has_bos: ClassVar[bool] = True  # if the tokenizer adds one at all
    top_p_first: ClassVar[bool] = False  # whether its reference applies top-p before top-k
    unrecorded: ClassVar[tuple[str, ...]] = ()  # what no GGUF file says, and so comes from the family
    licence: ClassVar[tuple[str, str] | None] = None  # its name and a notice, where users must be told

    files: ModelFiles
    decoder: Decoder
    tower: Tower
    projector: Projector
    preprocessing: Preprocessing

    def __post_init__(self) -> None:
        self.quantised_to: str | None = None  # the mix, once `load(quantize=...)` has swapped the decoder's tensors
        if not (0 < self.decoder.eps < 1 and 0 < self.tower.eps < 1):
            raise ModelError(f"{self.origin}: a norm's epsilon must lie between 0 and 1. Correct it.")
        self.unknown_keys = check_unread_keys(
            self.files, "|".join([self.inert_keys, *(p.inert_keys for p in self.parts)])
        )

    @classmethod
    def recognises(cls, source: Checkpoint | GgufPair) -> bool:
        if isinstance(source, Checkpoint):
            return source.config.values.get("model_type") in cls.model_types
        return source.projector_type == cls.projector_type

    @classmethod
    def load(cls, source: Checkpoint | GgufPair) -> Self:
        files = ModelFiles(source)
        architecture = cls._choose_decoder(files)
        if isinstance(source, Checkpoint):
            files.tensors = rename(source.tensors, {**architecture.tensor_names, **cls.tensor_names})
        else:
            files.tensors = {**source.text.tensors, **source.mmproj.tensors}
        family = cls(files, architecture.read(files), *cls.read_vision(files))
        for part in () if files.is_gguf else family.parts:
            part.to_gguf_layout(files.tensors)
        return family

    @classmethod
    @abstractmethod
    def read_vision(cls, files: ModelFiles) -> Vision: ...

    @classmethod
    def _choose_decoder(cls, files: ModelFiles) -> type[Decoder]:
        if isinstance(files.source, GgufPair):
            for decoder in cls.decoders:
                if decoder.architecture == files.source.text.architecture:
                    return decoder
            names = " or ".join(dict.fromkeys(decoder.architecture for decoder in cls.decoders))
            raise ModelError(
                f"{files.origin}: a {cls.name} tower goes with a {names} text model, not with "
                f"{files.source.text.architecture}. Use the two files that were published together."
            )
        text = files.section("text")
        if text is not files.section("top"):
            text.require("model_type", *(kind for decoder in cls.decoders for kind in decoder.model_types))
        return next((d for d in cls.decoders if text.raw("model_type") in d.model_types), cls.decoders[0])

    @property
    def source(self) -> Checkpoint | GgufPair:
        return self.files.source

    @property
    def origin(self) -> str:
        return self.files.origin

    @property
    def parts(self) -> tuple[Decoder, Tower, Projector, Preprocessing]:
        return self.decoder, self.tower, self.projector, self.preprocessing

    @property
    def takes_video(self) -> bool:
        """Whether it was trained on video. Any other gets frames as pictures."""
        return self.video_class is not None

    @cached_property
    def video_sampling(self) -> VideoSampling:
        """Read at the first video, so that settings which cannot be followed keep no one from pictures."""
        if self.video_class is None:
            return VideoSampling(pictures=self.preprocessing)
        return self.video_class.beside(self.preprocessing, self.files)

    def record(self) -> Recording:
        """Every tensor is checked here, and one that nothing uses is an error."""
        return record(self.files, self.tower, self.projector, self.decoder, self.preprocessing)

    def mmproj_metadata(self) -> dict[str, Any]:
        """The keys that llama.cpp needs in a converted mmproj file, beyond those of the tables."""
        return {}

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
            self.files.corrections.append(f"there is no chat template; {self.name}'s own is used")
        return template or self.built_in_template()

    def built_in_template(self) -> ChatTemplate:
        return ChatTemplate(self.own_template, self.name)

    @cached_property
    def generation(self) -> Settings:
        """generation_config.json, which a converted file keeps under `visum.generation.`."""
        if isinstance(self.source, GgufPair):
            metadata = self.source.text.metadata
            suppressed = {"suppress_tokens": metadata.values.get(SUPPRESS_TOKENS)}
            return Settings(suppressed | dict(metadata.under("visum.generation.").values), metadata.origin)
        settings = self.source.settings("generation_config.json")
        if settings.values or (self.source.folder / "generation_config.json").is_file():
            return settings
        # Then transformers finds the same keys in config.json. The end tokens stay the family's.
        homes = self.files.section("text").values, self.source.config.values
        values = {key: value for home in homes for key, value in home.items() if value is not None}
        return Settings(
            {key: value for key, value in values.items() if key != "eos_token_id"}, self.source.config.origin
        )

    @cached_property
    def end_tokens(self) -> frozenset[int]:
        if "eos_token_id" in self.generation:
            return frozenset(self.generation.integers("eos_token_id")) | self.tokenizer.end_ids
        found = (
            self.tokenizer.id_of(text)
            for text in (self.end_token, self.tokenizer.eos_token, *self.other_end_tokens)
            if text
        )
        return frozenset(token for token in found if token is not None) | self.tokenizer.end_ids

    @cached_property
    def placeholder(self) -> int:
        """The id that stands for an image row in `prompt_ids`."""
        token = self.tokenizer.id_of(self.image_token)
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

    def normalise_parts(self, parts: Sequence[Part]) -> Sequence[Part]:
        """A message's parts as the template should get them."""
        return parts

    def video_part(self, template: ChatTemplate) -> dict[str, Any]:
        """A video as the template should get it, which must then write one marker."""
        return {"type": "video" if self.video_marker and self.video_marker in template.source else "image"}

    def flatten(self, parts: Sequence[Part]) -> str:
        """A message as one string, for a template that does not take parts."""
        return "".join(part.text if isinstance(part, Text) else self.image_marker for part in parts)
