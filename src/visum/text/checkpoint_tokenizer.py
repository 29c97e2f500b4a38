"""Builds a tokenizer from a checkpoint's files."""

from pathlib import Path
from typing import Any

from visum.errors import ModelError
from visum.text.files import read_object, read_text
from visum.text.pipeline import Pipeline, byte_level_pipeline, find_step
from visum.text.tokenizer import AddedToken, Tokenizer
from visum.text.vocabulary import MergeVocabulary, Vocabulary, collector_paused

_BPE_OPTIONS = ("unk_token", "fuse_unk", "byte_fallback", "ignore_merges")


@collector_paused()
def from_checkpoint(folder: Path) -> Tokenizer:
    config = read_object(folder / "special_tokens_map.json") | read_object(folder / "tokenizer_config.json")
    try:
        if (folder / "tokenizer.json").exists():
            return _from_tokenizer_json(folder / "tokenizer.json", config)
        if (folder / "vocab.json").exists() and (folder / "merges.txt").exists():
            return _from_vocab_and_merges(folder, config)
    except (AttributeError, LookupError, TypeError, ValueError) as error:
        cause = f"{error} is missing" if isinstance(error, KeyError) else error
        raise ModelError(f"the tokenizer files in {folder} are damaged ({cause}). Download them again.") from error
    raise ModelError(f"{folder} has no tokenizer.json, nor vocab.json with merges.txt. Download the tokenizer files.")


def _from_tokenizer_json(path: Path, config: dict[str, Any]) -> Tokenizer:
    file = read_object(path)
    model = file["model"]
    pipeline = Pipeline(*map(file.get, Pipeline._fields))
    plain_bpe = model.get("type", "BPE") == "BPE" and not (
        model.get("continuing_subword_prefix") or model.get("end_of_word_suffix")
    )
    if not plain_bpe or not (pipeline.byte_level or find_step(pipeline.decoder, "ByteFallback")):
        raise ModelError(
            f"{path} holds a kind of {model.get('type', 'BPE')} tokenizer that visum does not read. "
            "Use a model with byte-level BPE, or SentencePiece BPE with byte fallback."
        )
    options = {name: model[name] for name in _BPE_OPTIONS if model.get(name)}
    vocabulary = MergeVocabulary(pipeline, model["vocab"], model["merges"], **options)
    added = [_added_token(entry["id"], entry) for entry in file.get("added_tokens", [])]

    # With a tokenizer.json, transformers goes by its post-processor and not by `add_bos_token`.
    template = find_step(file.get("post_processor"), "TemplateProcessing")
    opening = template["single"][0].get("SpecialToken") if template else None
    if opening:
        config = config | {"bos_token": opening["id"]}
    return _finish(vocabulary, added, config, adds_bos=bool(opening))


def _from_vocab_and_merges(folder: Path, config: dict[str, Any]) -> Tokenizer:
    # These files do not say how text is split; only the class does.
    kind = config.get("tokenizer_class")
    if kind not in ("Qwen2Tokenizer", "Qwen2TokenizerFast"):
        raise ModelError(
            f"{folder} has no tokenizer.json, and tokenizer_config.json names the class {kind}, not Qwen2Tokenizer. "
            "Save the tokenizer with transformers, which writes a tokenizer.json."
        )
    merges = read_text(folder / "merges.txt").strip("\n").split("\n")
    if merges[0].startswith("#version"):
        del merges[0]
    vocabulary = MergeVocabulary(byte_level_pipeline("qwen2", nfc=True), read_object(folder / "vocab.json"), merges)
    added = [_added_token(i, {"content": text}) for text, i in read_object(folder / "added_tokens.json").items()]
    return _finish(vocabulary, added, config, adds_bos=bool(config.get("add_bos_token")))


def _finish(vocabulary: Vocabulary, added: list[AddedToken], config: dict[str, Any], *, adds_bos: bool) -> Tokenizer:
    """Applies what tokenizer_config.json says about added and special tokens."""
    added = added + [_added_token(int(i), entry) for i, entry in config.get("added_tokens_decoder", {}).items()]
    by_text = {token.text: token for token in added}
    for text in _special_texts(config):
        if text in by_text:
            by_text[text] = by_text[text]._replace(control=True)
        elif (token_id := vocabulary.id_of(text)) is not None:
            by_text[text] = AddedToken(token_id, text, control=True)
    bos, eos = _text_of(config.get("bos_token")), _text_of(config.get("eos_token"))
    return Tokenizer(vocabulary, by_text.values(), bos_token=bos, eos_token=eos, adds_bos=adds_bos)


def _added_token(token_id: int, entry: dict[str, Any]) -> AddedToken:
    text = entry["content"]
    if not isinstance(token_id, int) or token_id < 0:
        raise ValueError(f"the id of {text!r} is {token_id!r}")
    # Checkpoints often fail to mark <|...|> as special. GGUF files do mark it, and the two must agree.
    control = bool(entry.get("special")) or (text.startswith("<|") and text.endswith("|>"))
    return AddedToken(token_id, text, control, bool(entry.get("lstrip")), bool(entry.get("rstrip")))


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
