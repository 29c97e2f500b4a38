"""Which files of a hub repository make up a model. The cache is tried first, with no network call."""

import re
from dataclasses import dataclass
from pathlib import Path

from visum.checkpoint.folder import CONFIG, WEIGHTS, WEIGHTS_INDEX, Checkpoint, no_weights
from visum.checkpoint.gguf_file import part_names
from visum.checkpoint.hub_cache import Snapshot, cached_snapshot
from visum.errors import ModelError

HUB_NAME = re.compile(r"(\w[\w.-]*/\w[\w.-]*)(?::([\w.-]+))?", re.ASCII)

_SMALL_SUFFIXES = (".json", ".txt", ".jinja")
_TOKENIZER_FILES = ({"tokenizer.json"}, {"vocab.json", "merges.txt"})
_DEFAULT_QUANTS = ("Q4_K_M", "Q8_0")  # llama.cpp's order; after them it takes the first file
_NOT_A_TEXT_MODEL = re.compile(r"mmproj|imatrix|(mtp|dflash|eagle3|dspark)-", re.IGNORECASE)
_BITS = re.compile(r"(?<![a-z0-9])(?:[it]?q|b?f|fp)(\d+)", re.IGNORECASE)

GgufPaths = tuple[Path, Path | None]


@dataclass(frozen=True)
class HubModel:
    repo: str
    quant: str | None
    gguf_only: bool
    need_projector: bool

    def cached(self) -> Checkpoint | GgufPaths | None:
        snapshot = cached_snapshot(self.repo)
        return self._whole(snapshot, snapshot.listed) if snapshot else None

    def download(self, progress: bool) -> Checkpoint | GgufPaths:
        from visum.checkpoint import hub_client

        try:
            files = hub_client.list_files(self.repo)
        except hub_client.UnreachableError:
            # Another program may have cached less than would be fetched here, and yet enough.
            snapshot = cached_snapshot(self.repo)
            if snapshot and (model := self._whole(snapshot, snapshot.present)):
                return model
            if snapshot and self.gguf_only and CONFIG in snapshot.present and not _gguf_models(snapshot.listed):
                raise self._no_pair(snapshot.listed) from None
            raise
        if self._is_checkpoint(files):
            if WEIGHTS not in files and WEIGHTS_INDEX not in files:
                raise no_weights(self.repo, files)
            # The small files come first: they name the shards, and may rule the model out.
            checkpoint = self._checkpoint(hub_client.download(self.repo, _small_files(files), progress))
            return self._checkpoint(hub_client.download(self.repo, checkpoint.weight_files(), progress))
        pair = self._choose_pair(files)
        if pair is None:
            raise self._no_pair(files)
        return _paths(hub_client.download(self.repo, _all_parts(pair), progress), pair)

    def _whole(self, snapshot: Snapshot, files: list[str]) -> Checkpoint | GgufPaths | None:
        """The model that a repository of `files` stands for, if the snapshot has all of it."""
        present = set(snapshot.present)
        if not self._is_checkpoint(files):
            pair = self._choose_pair(files)
            return _paths(snapshot.folder, pair) if pair and present.issuperset(_all_parts(pair)) else None
        if not present.issuperset(_small_files(files)) or not any(names <= present for names in _TOKENIZER_FILES):
            return None
        checkpoint = self._checkpoint(snapshot.folder)
        return checkpoint if present.issuperset(checkpoint.weight_files()) else None

    def _is_checkpoint(self, files: list[str]) -> bool:
        has_weights = WEIGHTS in files or WEIGHTS_INDEX in files
        return not self.gguf_only and CONFIG in files and (has_weights or not _gguf_models(files))

    def _checkpoint(self, folder: Path) -> Checkpoint:
        return Checkpoint(folder, self.repo.split("/")[1])

    def _choose_pair(self, files: list[str]) -> list[str] | None:
        models = _text_models(files)
        quants = [self.quant] if self.quant else _DEFAULT_QUANTS
        matches = [name for quant in quants for name in models if _has_quant(name, quant)]
        text = next(iter(matches if self.quant else matches + models), None)
        if text is None or not self.need_projector:
            return [text] if text else None
        folder = text.rpartition("/")[0]
        projectors = [name for name in _gguf_models(files) if "mmproj" in name.lower()]
        if not projectors:
            return None
        # As in llama.cpp: the model's own folder first, then the width in bits that is nearest to the model's.
        return [
            text,
            min(projectors, key=lambda name: (name.rpartition("/")[0] != folder, abs(_bits(name) - _bits(text)))),
        ]

    def _no_pair(self, files: list[str]) -> ModelError:
        models = _text_models(files)
        if not models and CONFIG in files:
            return ModelError(
                f"{self.repo}: this is a checkpoint, with no GGUF model. Use -m {self.repo}, with no --mmproj."
            )
        if not models:
            return ModelError(f"{self.repo}: the repository has no {CONFIG} and no GGUF model. Check the name.")
        if self.quant and not any(_has_quant(name, self.quant) for name in models):
            return ModelError(f"{self.repo}: there is no {self.quant} file. Choose from {', '.join(models)}.")
        return ModelError(f"{self.repo}: the repository has no mmproj file. Give the projector with --mmproj.")


def _small_files(files: list[str]) -> list[str]:
    unused = WEIGHTS_INDEX if WEIGHTS in files else None
    return [name for name in files if "/" not in name and name.endswith(_SMALL_SUFFIXES) and name != unused]


def _gguf_models(files: list[str]) -> list[str]:
    """A split model stands once, as its first part."""
    return sorted({part_names(name)[0] for name in files if name.lower().endswith(".gguf")})


def _text_models(files: list[str]) -> list[str]:
    return [name for name in _gguf_models(files) if not _NOT_A_TEXT_MODEL.search(name.rpartition("/")[2])]


def _has_quant(name: str, quant: str) -> bool:
    """F16 is not BF16, and Q4_K is not Q4_K_M."""
    return re.search(rf"(?<![a-z0-9]){re.escape(quant)}[.-]", name, re.IGNORECASE) is not None


def _bits(name: str) -> int:
    found = _BITS.findall(name)
    return int(found[-1]) if found else 16


def _all_parts(pair: list[str]) -> list[str]:
    return [part for name in pair for part in part_names(name)]


def _paths(folder: Path, pair: list[str]) -> GgufPaths:
    return folder / pair[0], folder / pair[1] if len(pair) > 1 else None
