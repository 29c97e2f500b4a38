"""Small tokenizers of each real kind. Each can spell any text."""

import string

from tokenizers import Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

_WORDS = [
    " the",
    " this",
    " is",
    " in",
    " of",
    " and",
    " what",
    " image",
    " picture",
    " total",
    " text",
    " read",
    " two",
    " one",
    " it",
    " you",
    " are",
    "user",
    "assistant",
    "system",
    "What",
    "Read",
    "ing",
    "er",
    "on",
    "at",
    "en",
    "12",
    "123",
    "80",
    "\n\n",
    "  ",
    ".\n",
]
_SPLIT = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}DIGITS| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+"
    r"|\s+(?!\S)|\s+"
)
TEKKEN = (
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+"
    r"|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*"
    r"|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)


def _bpe(alphabet, words, **options):
    """Every beginning of a word is a piece, and any two pieces that spell a third merge, the earliest piece first."""
    pieces = list(dict.fromkeys(word[:end] for word in words for end in range(2, len(word) + 1)))
    ids = {piece: index for index, piece in enumerate([*alphabet, *pieces])}
    splits = [(piece[:cut], piece[cut:]) for piece in pieces for cut in range(1, len(piece))]
    return Tokenizer(models.BPE(ids, [pair for pair in splits if set(pair) <= ids.keys()], **options))


def _finish(tokenizer, controls, bos):
    tokenizer.add_special_tokens(controls)
    if bos:
        opening = [(bos, tokenizer.token_to_id(bos))]
        tokenizer.post_processor = processors.TemplateProcessing(single=f"{bos} $A", special_tokens=opening)
    return tokenizer


def byte_level(kind, controls, bos=None):
    """`kind` is "digits" (SmolVLM, Granite), "lfm2", "qwen2" or "tekken"."""
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    words = [to_bytes.pre_tokenize_str(word)[0][0] for word in _WORDS]
    tokenizer = _bpe(sorted(pre_tokenizers.ByteLevel.alphabet()), words, ignore_merges=kind == "tekken")
    if kind == "digits":
        steps = [pre_tokenizers.Digits(individual_digits=True), pre_tokenizers.ByteLevel(add_prefix_space=False)]
    else:
        pattern = TEKKEN if kind == "tekken" else _SPLIT.replace("DIGITS", "{1,3}" if kind == "lfm2" else "")
        steps = [pre_tokenizers.Split(Regex(pattern), "isolated"), to_bytes]
    if kind == "qwen2":
        tokenizer.normalizer = normalizers.NFC()
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.Sequence(steps), decoders.ByteLevel()
    return _finish(tokenizer, controls, bos)


def sentencepiece(controls):
    """Llama's kind: `controls` follow the vocabulary, which begins with <unk>, <s> and </s>."""
    own = ["<unk>", "<s>", "</s>"]
    alphabet = [*own, *(f"<0x{byte:02X}>" for byte in range(256)), "▁", *string.printable[:94]]
    words = [word.replace(" ", "▁") for word in _WORDS if "\n" not in word]
    tokenizer = _bpe(alphabet, words, unk_token="<unk>", fuse_unk=True, byte_fallback=True)
    tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    tokenizer.decoder = decoders.Sequence(
        [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    )
    return _finish(tokenizer, own + controls, "<s>")


def unprefixed_sentencepiece(controls):
    """The same, but neither a space nor a BOS is put in front."""
    tokenizer = sentencepiece(controls)
    tokenizer.normalizer, tokenizer.post_processor = normalizers.Replace(" ", "▁"), None
    tokenizer.decoder = decoders.Sequence([decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()])
    return tokenizer
