"""Builds a tokenizer from GGUF metadata, and writes one as GGUF metadata."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np
import tokenizers

from visum.errors import ModelError
from visum.text.detokenizer import SPACE, is_byte_piece
from visum.text.pipeline import (
    SPLITS,
    byte_level_pipeline,
    find_step,
    sentencepiece_pipeline,
    split_name,
    steps,
)
from visum.text.sentencepiece import ScoreTokenizer
from visum.text.tokenizer import Tokenizer, building

_NORMAL, _UNKNOWN, _CONTROL, _USER_DEFINED, _UNUSED, _BYTE = range(1, 7)
_PREFIX = "tokenizer.ggml."
SUPPRESS_TOKENS = _PREFIX + "suppress_tokens"  # llama.cpp's copy of that generation setting

# What a pre-tokenizer's name implies, where the file does not say.
_ADD_BOS = ("lfm2", "llama-bpe", "tekken", "pixtral")
_TAKE_WHOLE_WORDS = (*_ADD_BOS, "glm4", "chatglm-bpe", "kimi-k2")  # a word that the vocabulary has skips the merges
_NFC = ("qwen2", "qwen35")
# Tokenizers that have another's steps and a name of their own in llama.cpp, each with a token that tells it apart.
_NAMED_AFTER_TOKEN = {"granite-docling": "<doctag>", "glm4": "[gMASK]"}
# Control tokens that llama.cpp's parser must see in Gemma 4's answers, and so wants marked as user-defined.
_GEMMA4_VISIBLE = (
    *("<|channel>", "<channel|>", "<|tool_call>", "<tool_call|>"),
    *("<|tool_response>", "<tool_response|>", '<|"|>'),
)
# Gemma's: a cut at spaces, which its normalizer has already replaced.
_IDLE_SPLIT = {"type": "Split", "pattern": {"String": " "}, "behavior": "MergedWithPrevious", "invert": False}

# Settings that change the ids and have no key in llama.cpp, which passes over these.
_PREPEND_SCHEME = "tokenizer.visum.prepend_scheme"
_IGNORE_MERGES = "tokenizer.visum.ignore_merges"


def from_gguf(metadata: Mapping[str, Any], origin: str) -> Tokenizer:
    with building(origin, "Download or convert it again."):
        return _read(metadata, origin)


def _read(metadata: Mapping[str, Any], origin: str) -> Tokenizer:
    model = metadata[_PREFIX + "model"]
    if model not in ("gpt2", "llama", "gemma4"):
        raise ModelError(f"{origin} has a tokenizer of the kind {model!r}. Use a file with gpt2, llama or gemma4.")
    if metadata.get(_PREFIX + "pre") == "gemma4":  # Ollama's files call the kind llama
        model = "gemma4"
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
            ids[piece] = token_id
            control = kind != _USER_DEFINED or (model == "gemma4" and piece in _GEMMA4_VISIBLE)
            added.append(tokenizers.AddedToken(piece, special=control, normalized=False))

    def named(name: str, default: int) -> str | None:
        token_id = metadata.get(f"{_PREFIX}{name}_token_id", default if model == "llama" else None)
        if token_id is not None and not 0 <= token_id < len(pieces):
            raise ValueError(f"the {name} token, {token_id}, is outside the vocabulary")
        return None if token_id is None else str(pieces[token_id])

    merges = () if model == "llama" else metadata[_PREFIX + "merges"]
    if split:
        pipeline = byte_level_pipeline(split, nfc=metadata.get(_PREFIX + "normalizer.nfc", split in _NFC))
        library = pipeline.build(ids, merges, ignore_merges=metadata.get(_IGNORE_MERGES, split in _TAKE_WHOLE_WORDS))
    else:
        prefix = metadata.get(_PREFIX + "add_space_prefix", model == "llama")
        pipeline = sentencepiece_pipeline(space_prefix=prefix, prepend_scheme=metadata.get(_PREPEND_SCHEME))
        unknown = named("unknown", 0)
        library = pipeline.build(ids, merges, byte_fallback=True, unk_token=unknown if unknown in ids else None)
    library.add_tokens(added)

    ends = [metadata.get(f"{_PREFIX}{name}_token_id", -1) for name in ("eot", "eom")]
    ends += list(metadata.get(_PREFIX + "eos_token_ids", ()))  # Ollama's
    special: dict[str, Any] = {
        "bos_token": named("bos", 1),
        "eos_token": named("eos", 2),
        "adds_bos": bool(metadata.get(_PREFIX + "add_bos_token", split is None or split in _ADD_BOS)),
        "end_ids": [int(token_id) for token_id in ends if 0 <= token_id < len(pieces)],
    }
    if model != "llama":
        return Tokenizer(library, **special)
    for token_id in reserved:
        ids.pop(pieces[token_id], None)
    return ScoreTokenizer(library, pieces, ids, _per_token(metadata, "scores", len(pieces)), **special)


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


def to_gguf(tokenizer: Tokenizer, vocabulary_rows: int, end_tokens: Collection[int] = ()) -> dict[str, Any]:
    """The tokenizer's metadata, with one token for each row of the embedding table."""
    if tokenizer.size > vocabulary_rows:
        raise ModelError(
            f"the tokenizer has {tokenizer.size} tokens and the model has rows for {vocabulary_rows}. "
            "Use the tokenizer files that belong to the model."
        )
    model = tokenizer.describe()["model"]
    if model["type"] != "BPE":
        raise _unwritable()
    pieces = [tokenizer.piece_of(token_id) for token_id in range(vocabulary_rows)]
    tokens = [piece or _padding(token_id) for token_id, piece in enumerate(pieces)]
    byte_level = tokenizer.pipeline.byte_level
    metadata = _write_byte_level(tokenizer, model) if byte_level else _write_sentencepiece(tokenizer, model, tokens)
    visible = _GEMMA4_VISIBLE if metadata[_PREFIX + "model"] == "gemma4" else ()

    def kind(token_id: int, piece: str | None) -> int:
        if not piece:
            return _UNUSED
        if piece == model["unk_token"]:
            return _UNKNOWN
        if tokenizer.is_control(token_id):
            return _USER_DEFINED if piece in visible else _CONTROL
        # Gemma 3's runs of spaces are added tokens that only merges reach. llama.cpp would print them as spelt.
        if token_id in tokenizer.added and (byte_level or piece.strip(SPACE)):
            return _USER_DEFINED
        return _BYTE if not byte_level and is_byte_piece(piece) else _NORMAL

    metadata[_PREFIX + "tokens"] = tokens
    metadata[_PREFIX + "token_type"] = [kind(token_id, piece) for token_id, piece in enumerate(pieces)]
    for name, text in ("bos", tokenizer.bos_token), ("eos", tokenizer.eos_token), ("unknown", model["unk_token"]):
        if text is not None and (token_id := tokenizer.id_of(text)) is not None:
            metadata[f"{_PREFIX}{name}_token_id"] = token_id
    others = sorted(set(end_tokens).intersection(range(vocabulary_rows)) - {metadata.get(_PREFIX + "eos_token_id")})
    metadata |= dict(zip((_PREFIX + "eot_token_id", _PREFIX + "eom_token_id"), others[::-1], strict=False))
    return metadata | {_PREFIX + "add_bos_token": tokenizer.adds_bos}


def _write_byte_level(tokenizer: Tokenizer, model: dict[str, Any]) -> dict[str, Any]:
    split = split_name(tokenizer.pipeline.pre_tokenizer)
    normalizers = [step["type"] for step in steps(tokenizer.pipeline.normalizer)]
    if split is None or normalizers not in ([], ["NFC"]):
        raise _unwritable()
    for name, token in _NAMED_AFTER_TOKEN.items():
        if SPLITS[name] == SPLITS[split] and tokenizer.id_of(token) is not None:
            split = name
    metadata: dict[str, Any] = {
        _PREFIX + "model": "gpt2",
        _PREFIX + "pre": split,
        _PREFIX + "merges": list(map(" ".join, model["merges"])),
    }
    if normalizers or split in _NFC:
        metadata[_PREFIX + "normalizer.nfc"] = bool(normalizers)
    if model["ignore_merges"] != (split in _TAKE_WHOLE_WORDS):
        metadata[_IGNORE_MERGES] = model["ignore_merges"]
    return metadata


def _write_sentencepiece(tokenizer: Tokenizer, model: dict[str, Any], tokens: list[str]) -> dict[str, Any]:
    pipeline = tokenizer.pipeline
    if pipeline.pre_tokenizer == _IDLE_SPLIT:
        pipeline = pipeline._replace(pre_tokenizer=None)
    scheme = pipeline.prepend_scheme
    prefix = scheme in ("first", "always") or find_step(pipeline.normalizer, "Prepend") is not None
    written = sentencepiece_pipeline(space_prefix=prefix, prepend_scheme=scheme)
    if list(map(steps, written)) != list(map(steps, pipeline)):
        raise _unwritable()
    metadata = {_PREFIX + "add_space_prefix": prefix} | ({_PREPEND_SCHEME: scheme} if scheme else {})
    if tokenizer.id_of("<|turn>") is not None:  # no scores give the order of Gemma 4's merges
        return metadata | {_PREFIX + "model": "gemma4", _PREFIX + "merges": list(map(" ".join, model["merges"]))}
    # The earlier the first merge that makes a piece, the higher its score.
    ranks: dict[str, int] = {}
    for left, right in model["merges"]:
        ranks.setdefault(left + right, len(ranks))
    scores = [float(-ranks.get(token, len(ranks))) for token in tokens]
    return metadata | {_PREFIX + "model": "llama", _PREFIX + "pre": "default", _PREFIX + "scores": scores}


def _unwritable() -> ModelError:
    return ModelError(
        "the model's tokenizer splits or normalises text in a way that visum cannot name in a GGUF file. "
        "Run the checkpoint without converting it."
    )
