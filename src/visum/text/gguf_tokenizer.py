"""Builds a tokenizer from GGUF metadata, and writes one as GGUF metadata."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from visum.errors import ModelError
from visum.text.pipeline import (
    SPLITS,
    Pipeline,
    byte_level_pipeline,
    find_step,
    sentencepiece_pipeline,
    split_name,
    steps,
)
from visum.text.spelling import is_byte_piece
from visum.text.tokenizer import AddedToken, Tokenizer
from visum.text.vocabulary import MergeVocabulary, ScoreVocabulary, Vocabulary, collector_paused

_NORMAL, _UNKNOWN, _CONTROL, _USER_DEFINED, _UNUSED, _BYTE = range(1, 7)
_PREFIX = "tokenizer.ggml."

# For these llama.cpp adds BOS by default, and takes a word whole when the vocabulary has it.
_LLAMA3_SPLITS = ("lfm2", "llama-bpe")

# Settings that change the ids and have no key in llama.cpp, which passes over these.
_PREPEND_SCHEME = "tokenizer.visum.prepend_scheme"
_IGNORE_MERGES = "tokenizer.visum.ignore_merges"


@collector_paused()
def from_gguf(metadata: Mapping[str, Any], origin: str) -> Tokenizer:
    try:
        return _read(metadata, origin)
    except (LookupError, OverflowError, TypeError, ValueError) as error:
        cause = f"{error} is missing" if isinstance(error, KeyError) else error
        raise ModelError(f"the tokenizer in {origin} is damaged ({cause}). Download or convert it again.") from error


def _read(metadata: Mapping[str, Any], origin: str) -> Tokenizer:
    model = metadata[_PREFIX + "model"]
    if model not in ("gpt2", "llama"):
        raise ModelError(f"{origin} has a tokenizer of the kind {model!r}. Use a file whose kind is gpt2 or llama.")
    split = _read_split(metadata, origin) if model == "gpt2" else None
    pieces = list(metadata[_PREFIX + "tokens"])
    types = np.array(_per_token(metadata, "token_type", len(pieces)), np.int32)
    ids = dict(zip(pieces, range(len(pieces)), strict=True))
    reserved: list[int] = np.flatnonzero(types != _NORMAL).tolist()
    added = []
    for token_id in reserved:
        piece, kind = pieces[token_id], int(types[token_id])
        if kind == _UNUSED or piece == _padding(token_id):  # old converters mark padding as user-defined
            ids.pop(piece, None)
        elif kind != _BYTE:
            added.append(AddedToken(token_id, piece, control=kind != _USER_DEFINED))

    def named(name: str, default: int | None) -> int | None:
        token_id = metadata.get(f"{_PREFIX}{name}_token_id", default)
        if token_id is not None and not 0 <= token_id < len(pieces):
            raise ValueError(f"the {name} token, {token_id}, is outside the vocabulary")
        return None if token_id is None else int(token_id)

    vocabulary: Vocabulary
    if split:
        pipeline = byte_level_pipeline(split, nfc=metadata.get(_PREFIX + "normalizer.nfc", split == "qwen2"))
        whole = metadata.get(_IGNORE_MERGES, split in _LLAMA3_SPLITS)
        vocabulary = MergeVocabulary(pipeline, ids, list(metadata[_PREFIX + "merges"]), ignore_merges=whole)
        bos, eos = named("bos", None), named("eos", None)
    else:
        prefix = metadata.get(_PREFIX + "add_space_prefix", True)
        pipeline = sentencepiece_pipeline(space_prefix=prefix, prepend_scheme=metadata.get(_PREPEND_SCHEME))
        scores = list(map(float, _per_token(metadata, "scores", len(pieces))))
        vocabulary = ScoreVocabulary(pipeline, pieces, ids, scores, frozenset(reserved), named("unknown", 0) or 0)
        bos, eos = named("bos", 1), named("eos", 2)
    return Tokenizer(
        vocabulary,
        added,
        bos_token=None if bos is None else pieces[bos],
        eos_token=None if eos is None else pieces[eos],
        adds_bos=bool(metadata.get(_PREFIX + "add_bos_token", split is None or split in _LLAMA3_SPLITS)),
    )


def _read_split(metadata: Mapping[str, Any], origin: str) -> str:
    split = metadata.get(_PREFIX + "pre", "qwen2" if metadata.get("general.architecture") == "qwen2" else None)
    if split not in SPLITS:
        problem = "does not name its pre-tokenizer" if split is None else f"has the unknown pre-tokenizer {split!r}"
        raise ModelError(
            f"{origin} {problem} ({_PREFIX}pre); visum knows {', '.join(SPLITS)}. "
            "Load the model's checkpoint instead, or convert it again."
        )
    return str(split)


def _per_token(metadata: Mapping[str, Any], name: str, count: int) -> Sequence[Any]:
    values: Sequence[Any] = metadata[_PREFIX + name]
    if len(values) != count:
        raise ValueError(f"{_PREFIX}{name} has {len(values)} entries for {count} tokens")
    return values


def _padding(token_id: int) -> str:
    return f"[PAD{token_id}]"


def to_gguf(tokenizer: Tokenizer, vocabulary_rows: int) -> dict[str, Any]:
    """The tokenizer's metadata, with one token for each row of the embedding table."""
    if tokenizer.size > vocabulary_rows:
        raise ModelError(
            f"the tokenizer has {tokenizer.size} tokens and the model has rows for {vocabulary_rows}. "
            "Use the tokenizer files that belong to the model."
        )
    pipeline = tokenizer.vocabulary.pipeline
    model = tokenizer.vocabulary.describe()
    pieces = [tokenizer.piece_of(token_id) for token_id in range(vocabulary_rows)]
    tokens = [piece or _padding(token_id) for token_id, piece in enumerate(pieces)]

    def kind(token_id: int, piece: str | None) -> int:
        if not piece:
            return _UNUSED
        if piece == model["unk_token"]:
            return _UNKNOWN
        if token_id in tokenizer.added:
            return _CONTROL if tokenizer.is_control(token_id) else _USER_DEFINED
        return _BYTE if not byte_level and is_byte_piece(piece) else _NORMAL

    if byte_level := pipeline.byte_level:
        metadata = _write_byte_level(pipeline, model)
    else:
        metadata = _write_sentencepiece(pipeline) | {_PREFIX + "scores": _scores(tokenizer.vocabulary, model, tokens)}
    metadata[_PREFIX + "tokens"] = tokens
    metadata[_PREFIX + "token_type"] = [kind(token_id, piece) for token_id, piece in enumerate(pieces)]
    for name, text in ("bos", tokenizer.bos_token), ("eos", tokenizer.eos_token), ("unknown", model["unk_token"]):
        if text is not None and (token_id := tokenizer.id_of(text)) is not None:
            metadata[f"{_PREFIX}{name}_token_id"] = token_id
    metadata[_PREFIX + "add_bos_token"] = tokenizer.adds_bos
    return metadata


def _write_byte_level(pipeline: Pipeline, model: dict[str, Any]) -> dict[str, Any]:
    split = split_name(pipeline.pre_tokenizer)
    normalizers = [step["type"] for step in steps(pipeline.normalizer)]
    if split is None or normalizers not in ([], ["NFC"]):
        raise _unwritable()
    metadata: dict[str, Any] = {
        _PREFIX + "model": "gpt2",
        _PREFIX + "pre": split,
        _PREFIX + "merges": list(map(" ".join, model["merges"])),
    }
    if normalizers or split == "qwen2":
        metadata[_PREFIX + "normalizer.nfc"] = bool(normalizers)
    if model["ignore_merges"] != (split in _LLAMA3_SPLITS):
        metadata[_IGNORE_MERGES] = model["ignore_merges"]
    return metadata


def _write_sentencepiece(pipeline: Pipeline) -> dict[str, Any]:
    scheme = pipeline.prepend_scheme
    prefix = scheme in ("first", "always") or find_step(pipeline.normalizer, "Prepend") is not None
    written = sentencepiece_pipeline(space_prefix=prefix, prepend_scheme=scheme)
    if list(map(steps, written)) != list(map(steps, pipeline)):
        raise _unwritable()
    metadata = {_PREFIX + "model": "llama", _PREFIX + "pre": "default", _PREFIX + "add_space_prefix": prefix}
    return metadata | ({_PREPEND_SCHEME: scheme} if scheme else {})


def _scores(vocabulary: Vocabulary, model: dict[str, Any], tokens: list[str]) -> list[float]:
    """The earlier the first merge that makes a piece, the higher its score."""
    if isinstance(vocabulary, ScoreVocabulary):
        return [*vocabulary.scores, *[0.0] * len(tokens)][: len(tokens)]
    ranks: dict[str, int] = {}
    for left, right in model["merges"]:
        ranks.setdefault(left + right, len(ranks))
    return [float(-ranks.get(token, len(ranks))) for token in tokens]


def _unwritable() -> ModelError:
    return ModelError(
        "the model's tokenizer splits or normalises text in a way that visum cannot name in a GGUF file. "
        "Run the checkpoint without converting it."
    )
