"""Builds a tokenizer from a checkpoint's files."""

import base64
from pathlib import Path
from typing import Any

import tokenizers

from visum.errors import ModelError
from visum.text.detokenizer import byte_level_piece
from visum.text.files import read_object, read_text
from visum.text.pipeline import Pipeline, byte_level_pipeline, find_step, merges_of, stage_of
from visum.text.tokenizer import Tokenizer, building

Entries = dict[int, dict[str, Any]]  # added tokens by id, as tokenizer_config.json lists them
_FLAGS = ("special", "normalized", "single_word", "lstrip", "rstrip")
_TIKTOKEN_SPECIALS = 256


def from_checkpoint(folder: Path) -> Tokenizer:
    config = read_object(folder / "special_tokens_map.json") | read_object(folder / "tokenizer_config.json")
    with building(str(folder), "Download its files again."):
        listed = {int(token_id): entry for token_id, entry in config.get("added_tokens_decoder", {}).items()}
        bos, adds_bos = _text_of(config.get("bos_token")), bool(config.get("add_bos_token"))
        if (folder / "tokenizer.json").exists():
            library = _from_tokenizer_json(folder / "tokenizer.json")
            # With a tokenizer.json, transformers goes by its post-processor and not by `add_bos_token`.
            template = find_step(stage_of(library.post_processor), "TemplateProcessing")
            opening = template["single"][0].get("SpecialToken") if template else None
            bos, adds_bos = opening["id"] if opening else bos, bool(opening)
        elif (folder / "vocab.json").exists() and (folder / "merges.txt").exists():
            older = read_object(folder / "added_tokens.json")
            listed = {token_id: {"content": text} for text, token_id in older.items()} | listed
            library = _from_vocab_and_merges(folder, config, listed)
        elif (folder / "tiktoken.model").exists():
            library, listed = _from_tiktoken(folder, config, listed)
        else:
            raise ModelError(
                f"{folder} has no tokenizer.json, nor vocab.json with merges.txt, nor tiktoken.model. "
                "Download the tokenizer files."
            )
        library = _with_tokens(library, listed, _special_texts(config))
        return Tokenizer(library, bos_token=bos, eos_token=_text_of(config.get("eos_token")), adds_bos=adds_bos)


def _from_tokenizer_json(path: Path) -> tokenizers.Tokenizer:
    library: tokenizers.Tokenizer = tokenizers.Tokenizer.from_str(read_text(path))
    pipeline, model = Pipeline.of(library), library.model
    marks_words = any(getattr(model, name, None) for name in ("continuing_subword_prefix", "end_of_word_suffix"))
    if marks_words or not (pipeline.byte_level or find_step(pipeline.decoder, "ByteFallback")):
        raise ModelError(
            f"{path} holds a kind of {type(model).__name__} tokenizer that visum cannot decode. "
            "Use a model with byte-level BPE, or SentencePiece with byte fallback."
        )
    return library


def _from_vocab_and_merges(folder: Path, config: dict[str, Any], listed: Entries) -> tokenizers.Tokenizer:
    _check_class(folder, config, "Qwen2Tokenizer", "Qwen3_5Tokenizer")
    merges = read_text(folder / "merges.txt").strip("\n").split("\n")
    if merges[0].startswith("#version"):
        del merges[0]
    # Qwen3.5's files name Qwen2's class, and transformers overrides that by the model's type.
    newer = str(read_object(folder / "config.json").get("model_type")).startswith("qwen3_5")
    ids = read_object(folder / "vocab.json") | {entry["content"]: token_id for token_id, entry in listed.items()}
    return byte_level_pipeline("qwen35" if newer else "qwen2", nfc=True).build(ids, merges)


def _from_tiktoken(folder: Path, config: dict[str, Any], listed: Entries) -> tuple[tokenizers.Tokenizer, Entries]:
    """Kimi's: each line has a token's bytes in base64 and its rank, and special tokens follow the last rank."""
    _check_class(folder, config, "TikTokenTokenizer")
    words = read_text(folder / "tiktoken.model").split()
    pieces = (byte_level_piece(base64.b64decode(word, validate=True)) for word in words[::2])
    ids = dict(zip(pieces, map(int, words[1::2]), strict=True))
    merges = merges_of(sorted(ids, key=ids.__getitem__))
    specials = range(len(ids), len(ids) + _TIKTOKEN_SPECIALS)
    listed = {i: listed.get(i, {"content": f"<|reserved_token_{i}|>"}) for i in specials}
    ids |= {entry["content"]: token_id for token_id, entry in listed.items()}
    return byte_level_pipeline("kimi-k2", nfc=False).build(ids, merges, ignore_merges=True), listed


def _check_class(folder: Path, config: dict[str, Any], *classes: str) -> None:
    """Without a tokenizer.json, only the class says how text is split."""
    if str(kind := config.get("tokenizer_class")).removesuffix("Fast") not in classes:
        raise ModelError(
            f"{folder} has no tokenizer.json, and tokenizer_config.json names the class {kind}, not {classes[0]}. "
            "Save the tokenizer with transformers, which writes a tokenizer.json."
        )


def _with_tokens(library: tokenizers.Tokenizer, listed: Entries, special_texts: list[str]) -> tokenizers.Tokenizer:
    """Applies what tokenizer_config.json says about added and special tokens."""
    held = {
        token.content: {flag: getattr(token, flag) for flag in _FLAGS}
        for _, token in sorted(library.get_added_tokens_decoder().items())
    }
    wanted = held | {
        entry["content"]: {flag: bool(entry.get(flag)) for flag in _FLAGS} for _, entry in sorted(listed.items())
    }
    for text in special_texts:
        if text in wanted or library.token_to_id(text) is not None:
            wanted[text] = wanted.get(text, {}) | {"special": True}
    byte_level = Pipeline.of(library).byte_level
    for text, flags in wanted.items():
        # Checkpoints often fail to mark <|...|> as special. GGUF files do mark it, and the two must agree.
        if flags["special"] or (text.startswith("<|") and text.endswith("|>")):
            wanted[text] = flags | {"special": True, "normalized": False}
        elif byte_level and text.startswith("<") and text.endswith(">"):  # a guard must hold in <tool_call> too
            wanted[text] = flags | {"normalized": False}
    if wanted == held:
        return library
    # Before version 0.23, a token that is added again is still matched with its old flags too.
    fresh = Pipeline.of(library).around(library.model)
    fresh.add_tokens([tokenizers.AddedToken(text, **flags) for text, flags in wanted.items()])
    return fresh


def _special_texts(config: dict[str, Any]) -> list[str]:
    entries = [value for key, value in config.items() if key.endswith("_token") and isinstance(value, str | dict)]
    for key in ("additional_special_tokens", "extra_special_tokens"):
        group = config.get(key) or []
        entries += group.values() if isinstance(group, dict) else group
    return [text for text in map(_text_of, entries) if text]


def _text_of(entry: Any) -> str | None:
    text = entry["content"] if isinstance(entry, dict) else entry
    if text is not None and not isinstance(text, str):
        raise TypeError(f"the special token {text!r} is not text")
    return text
