"""Which files of a hub repository make up a model. The cache is tried first, with no network call."""

import warnings
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from visum.checkpoint.folder import (
    ADAPTER_CONFIG,
    CONFIG,
    WEIGHTS,
    WEIGHTS_INDEX,
    Checkpoint,
    no_weights,
    refuse_adapter,
)
from visum.checkpoint.gguf_file import GgufFile
from visum.checkpoint.hub_cache import Snapshot, cached_snapshot
from visum.checkpoint.hub_gguf import all_parts, choose_pair, gguf_models, no_pair
from visum.checkpoint.pairing import GgufPair
from visum.errors import ModelError

if TYPE_CHECKING:
    from visum.checkpoint.hub_client import Commit

_SMALL_SUFFIXES = (".json", ".txt", ".jinja", "tiktoken.model")
_TOKENIZER_FILES = ({"tokenizer.json"}, {"vocab.json", "merges.txt"}, {"tiktoken.model"})
_PREPROCESSOR, _PROCESSOR = "preprocessor_config.json", "processor_config.json"
_TEMPLATES = ("chat_template.jinja", "chat_template.json")
_SETTINGS = (_PREPROCESSOR, _PROCESSOR, "generation_config.json", "tokenizer_config.json", *_TEMPLATES)
_TOKEN_LISTS = ("tokenizer.json", "added_tokens.json", "special_tokens_map.json")

GgufPaths = tuple[Path, Path | None]
Check = Callable[[Checkpoint | GgufPair], object]


@dataclass(frozen=True)
class HubModel:
    repo: str
    revision: str
    quant: str | None
    gguf_only: bool
    projector: Path | None  # the user's own, in place of the repository's

    def cached(self) -> Checkpoint | GgufPaths | None:
        """The model, if the cache is known to have all of it."""
        snapshot = cached_snapshot(self.repo, self.revision)
        if not snapshot or snapshot.listed is None:
            return None
        model = self._usable(snapshot)
        if isinstance(model, Checkpoint):
            refuse_adapter(self.repo, snapshot.listed)
            return None if model.uncached else model
        return model

    def offline(self) -> Checkpoint | GgufPaths:
        """The model as it loads when the hub cannot be reached."""
        failure = ModelError(f"{self.repo} has not been downloaded.")
        if not (snapshot := cached_snapshot(self.repo, self.revision)):
            raise failure
        return self.cached() or self._without_hub(snapshot, failure)

    def download(
        self, progress: bool, check: Check | None, refresh: bool, weights: bool = True
    ) -> Checkpoint | GgufPaths | GgufPair:
        """Without `weights`, a preview: the small files, and the headers of the others."""
        from visum.checkpoint.hub_client import Commit, UnreachableError

        try:
            commit = Commit(self.repo, self.revision, progress)
        except UnreachableError as error:
            if refresh or not (snapshot := cached_snapshot(self.repo, self.revision)):
                raise
            return self._without_hub(snapshot, error)
        if not weights:
            return self._preview(commit, self._choose(commit))
        model = self._fetch(commit, check)
        commit.adopt()
        cached_snapshot(self.repo, self.revision)  # so that the next start is already a quick one
        return model

    def _fetch(self, commit: "Commit", check: Check | None) -> Checkpoint | GgufPaths:
        chosen = self._choose(commit)
        whole = isinstance(chosen, Checkpoint) and all(path.is_file() for path in chosen.weight_paths())
        if check and not whole:
            check(self._preview(commit, chosen))
        if isinstance(chosen, Checkpoint):
            return self._checkpoint(commit.download(chosen.weight_files()))
        return _paths(commit.download(all_parts(chosen)), chosen)

    def _choose(self, commit: "Commit") -> Checkpoint | list[str]:
        """A checkpoint with only its small files, or the names of a GGUF pair."""
        files = sorted(commit.files)
        if self._is_checkpoint(files):
            refuse_adapter(self.repo, files)
            if WEIGHTS not in files and WEIGHTS_INDEX not in files:
                raise no_weights(self.repo, files)
            # The small files come first: they name the shards, and may rule the model out.
            checkpoint = self._checkpoint(commit.download(_small_files(files)))
            if absent := set(checkpoint.weight_files()) - set(files):
                raise ModelError(f"{self.repo}: its index lists {min(absent)}, which it lacks. Use another revision.")
            return checkpoint
        pair = choose_pair(files, self.quant, self.projector is None)
        if pair is None:
            raise no_pair(self.repo, files, self.quant)
        if absent := set(all_parts(pair)) - set(files):
            raise ModelError(f"{self.repo}: the part {min(absent)} of a split model is missing. Choose another QUANT.")
        return pair

    def _preview(self, commit: "Commit", chosen: Checkpoint | list[str]) -> Checkpoint | GgufPair:
        from visum.checkpoint.preview import CheckpointPreview, GgufPreview

        if isinstance(chosen, Checkpoint):
            return CheckpointPreview(chosen.folder, chosen.name, commit)
        projector = GgufFile(self.projector) if self.projector else GgufPreview(commit, chosen[1])
        return GgufPair(GgufPreview(commit, chosen[0]), projector)

    def _usable(self, snapshot: Snapshot) -> Checkpoint | GgufPaths | None:
        """The model, if the snapshot has its weights and its vocabulary."""
        present = set(snapshot.present())
        files = snapshot.listed or sorted(present)
        if not self._is_checkpoint(files):
            pair = choose_pair(files, self.quant, self.projector is None)
            return _paths(snapshot.folder, pair) if pair and present.issuperset(all_parts(pair)) else None
        if CONFIG not in present or not any(names <= present for names in _TOKENIZER_FILES):
            return None
        checkpoint = self._checkpoint(snapshot.folder)
        checkpoint.uncached = frozenset(_small_files(files)) - present
        return checkpoint if present.issuperset(checkpoint.weight_files()) else None

    def _without_hub(self, snapshot: Snapshot, failure: ModelError) -> Checkpoint | GgufPaths:
        """Another program may have cached less than would be fetched here, and yet enough."""
        from visum.checkpoint.hub_client import known_absent

        files, model = snapshot.listed or snapshot.present(), self._usable(snapshot)
        if model is None:
            if self.gguf_only and CONFIG in files and not gguf_models(files):
                raise no_pair(self.repo, files, self.quant) from None
            raise ModelError(f"{failure} The cache has only a part of the model.") from failure
        if not isinstance(model, Checkpoint):
            return model
        refuse_adapter(self.repo, files)
        if lacking := [name for name in (*_SETTINGS, *_TOKEN_LISTS) if name in model.uncached]:
            raise ModelError(f"{failure} The cache lacks {', '.join(lacking)}.") from failure
        if snapshot.listed is None:
            templated = any(name in files for name in _TEMPLATES)
            settled = {*files, *(_TEMPLATES if templated else ())}
            if "image_processor" in model.settings(_PROCESSOR):  # transformers 5 keeps it there
                settled.add(_PREPROCESSOR)
            unsure = [n for n in _SETTINGS if n not in settled and not known_absent(self.repo, self.revision, n)]
            if _PREPROCESSOR in unsure:
                raise ModelError(
                    f"{failure} The cache lacks {_PREPROCESSOR}; if the model has none, use -m {snapshot.folder}"
                ) from failure
            if unsure:
                warnings.warn(
                    f"{self.repo}: the cache has no {', '.join(unsure)}, and the hub cannot be asked whether the "
                    "model has. If it has, answers may differ: run once with a connection.",
                    stacklevel=2,
                )
        return model

    def _is_checkpoint(self, files: list[str]) -> bool:
        has_weights = WEIGHTS in files or WEIGHTS_INDEX in files
        has_config = CONFIG in files or ADAPTER_CONFIG in files
        return not self.gguf_only and has_config and (has_weights or not gguf_models(files))

    def _checkpoint(self, folder: Path) -> Checkpoint:
        return Checkpoint(folder, self.repo.split("/")[1])


def _small_files(files: list[str]) -> list[str]:
    unused = WEIGHTS_INDEX if WEIGHTS in files else None
    return [name for name in files if "/" not in name and name.endswith(_SMALL_SUFFIXES) and name != unused]


def _paths(folder: Path, pair: list[str]) -> GgufPaths:
    return folder / pair[0], folder / pair[1] if len(pair) > 1 else None
