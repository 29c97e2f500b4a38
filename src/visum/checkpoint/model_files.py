"""A checkpoint or a GGUF pair behind one face: settings by section, and tensors."""

from typing import Literal

from visum.checkpoint.folder import Checkpoint
from visum.checkpoint.pairing import GgufPair
from visum.checkpoint.settings import Settings
from visum.ops.tensor import Tensor

# In GGUF, "text" is the text file's keys under its architecture's name, and the others are all under "clip.vision.".
Section = Literal["top", "text", "vision", "processor", "video"]


class ModelFiles:
    def __init__(self, source: Checkpoint | GgufPair) -> None:
        self.source = source
        self.is_gguf = isinstance(source, GgufPair)
        self.corrections: list[str] = []  # what the files got wrong or left out, for `visum info`
        self.tensors: dict[str, Tensor] = {}  # under their GGUF names, once the family has been chosen
        self._sections: dict[Section, Settings] = {}

    @property
    def origin(self) -> str:
        if isinstance(self.source, Checkpoint):
            return str(self.source.folder)
        return f"{self.source.text.path} with {self.source.mmproj.path}"

    def root(self, section: Section) -> Settings:
        """The whole file that holds a section."""
        if isinstance(self.source, Checkpoint):
            return self.section(section) if section in ("processor", "video") else self.source.config
        return (self.source.text if section == "text" else self.source.mmproj).metadata

    def gguf_prefix(self, section: Section) -> str:
        assert isinstance(self.source, GgufPair)
        return f"{self.source.text.architecture}." if section == "text" else "clip.vision."

    def section(self, section: Section) -> Settings:
        if section not in self._sections:
            self._sections[section] = self._open(section)
        return self._sections[section]

    def _open(self, section: Section) -> Settings:
        if isinstance(self.source, GgufPair):
            return self.root(section).under(self.gguf_prefix(section))
        config = self.source.config
        if section == "processor":  # it has two homes. config.json's copies of its keys are stale
            processor = self.source.settings("processor_config.json")
            nested = "image_processor" in processor
            return processor.section("image_processor") if nested else self.source.settings("preprocessor_config.json")
        if section == "video":  # the first of three homes, as in transformers
            if "video_processor" in (processor := self.source.settings("processor_config.json")):
                return processor.section("video_processor")
            own = self.source.settings("video_preprocessor_config.json")
            home = own if own.values else self.source.settings("preprocessor_config.json")
            return Settings(home.values, home.origin)
        if section == "top" or (section == "text" and "text_config" not in config):
            return config
        return config.section(f"{section}_config")
