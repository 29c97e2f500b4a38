"""The two halves of one of Ollama's files, while a layout edits them."""

import copy
import re
from collections.abc import Mapping
from typing import Any

from visum.checkpoint.gguf_file import GgufFile
from visum.checkpoint.settings import Settings
from visum.errors import ModelError
from visum.ops.tensor import Tensor

CLIP_PIXELS = {"image_mean": [0.48145466, 0.4578275, 0.40821073], "image_std": [0.26862954, 0.26130258, 0.27577711]}
HALF_PIXELS = {"image_mean": [0.5] * 3, "image_std": [0.5] * 3}
# Ollama numbers a patch's frames from 0.
FRAME_NAMES = {r"patch_embd_0\.weight": "patch_embd.weight", r"patch_embd_1\.weight": "patch_embd.weight.1"}
_ENCODER_PREFIXES = ("v.", "mm.", "a.")


class Keys(dict[str, Any]):
    """Keys without their prefix. One that no layout touches stays, for loading to read or to report."""

    def __init__(self, values: Mapping[str, Any], prefix: str, origin: str) -> None:
        own = {key.removeprefix(prefix): value for key, value in values.items() if key.startswith(prefix)}
        # Ollama writes Go's zero value for a setting that the checkpoint lacks.
        super().__init__({key: value for key, value in own.items() if value or isinstance(value, bool)})
        self._prefix, self._origin = prefix, origin

    def rename(self, names: Mapping[str, str]) -> None:
        """Where both are present, the new name's value stands."""
        for old in names.keys() & self.keys():
            self.setdefault(names[old], self.pop(old))

    def drop(self, pattern: str) -> None:
        for key in list(filter(re.compile(pattern).fullmatch, self)):
            del self[key]

    def assume(self, defaults: Mapping[str, Any]) -> None:
        self.update({**defaults, **self})

    def expect(self, values: Mapping[str, Any]) -> None:
        """Remove keys that llama.cpp's files lack, since only this value is implemented."""
        for key, value in values.items():
            if (found := self.pop(key, value)) != value:
                raise ModelError(
                    f"{self._origin}: {self._prefix}{key} = {str(found)[:80]} is unsupported. "
                    f"Use a model in which it is {value}."
                )


class Draft:
    def __init__(self, file: GgufFile, projector: GgufFile | None) -> None:
        self._file, self._projector, self.architecture = file, projector or file, file.architecture
        values, origin, prefix = file.metadata.values, file.metadata.origin, f"{file.architecture}."
        self.text, self.vision = Keys(values, prefix, origin), Keys(values, f"{prefix}vision.", origin)
        self.text.drop(r"(vision|audio)\..*|source_(quantization|fp8_tensors)")
        self.general = {key: value for key, value in values.items() if not key.startswith(prefix)}  # and the tokenizer
        self.clip = {key: self.general.pop(key) for key in values if key.startswith(("clip.", "visum.vision."))}
        self.tensors = dict(file.tensors)
        if projector:
            values = projector.metadata.values
            self.vision = Keys(values, "clip.vision.", projector.metadata.origin)
            self.clip = {key: value for key, value in values.items() if not key.startswith("clip.vision.")}
            self.tensors |= projector.tensors

    def rename(self, names: Mapping[str, str], within: str | tuple[str, ...] = _ENCODER_PREFIXES) -> None:
        """Replace regular expressions, each a whole run of a name's parts, in the tensors that start so."""
        patterns = [(re.compile(rf"(?<![^.]){old}(?![^.])"), new) for old, new in names.items()]
        for name in [name for name in self.tensors if name.startswith(within)]:
            renamed = name
            for pattern, new in patterns:
                renamed = pattern.sub(new, renamed)
            if renamed not in self.tensors:  # or else both stay, and loading reports one as unused
                self.tensors[renamed] = self.tensors.pop(name)

    def matching(self, pattern: str) -> list[str]:
        return list(filter(re.compile(pattern).fullmatch, self.tensors))

    def name_pre_tokenizer(self, name: str) -> None:
        """Ollama names one by a checksum of its pattern, and writes "default" for any that it does not know."""
        if self.general.get("tokenizer.ggml.pre") in (None, "", "default"):
            self.general["tokenizer.ggml.pre"] = name

    def finish(self) -> tuple[GgufFile, GgufFile]:
        self.vision.assume({"projection_dim": self.text["embedding_length"]})
        text = self.general | {f"{self.architecture}.{key}": value for key, value in self.text.items()}
        vision = self.clip | {f"clip.vision.{key}": value for key, value in self.vision.items()}
        encoder = {name: tensor for name, tensor in self.tensors.items() if name.startswith(_ENCODER_PREFIXES)}
        decoder = {name: tensor for name, tensor in self.tensors.items() if name not in encoder}
        return _edited(self._file, self.architecture, text, decoder), _edited(self._projector, "clip", vision, encoder)


def _edited(file: GgufFile, architecture: str, metadata: dict[str, Any], tensors: dict[str, Tensor]) -> GgufFile:
    edited = copy.copy(file)
    edited.architecture, edited.tensors = architecture, tensors
    edited.metadata = Settings(metadata | {"general.architecture": architecture}, file.metadata.origin)
    return edited
