"""The steps around a BPE model, in tokenizer.json's own terms."""

import json
from collections.abc import Sequence
from typing import Any, NamedTuple

import tokenizers

from visum.text.detokenizer import SPACE

Step = dict[str, Any]


class Pipeline(NamedTuple):
    normalizer: Step | None
    pre_tokenizer: Step | None
    decoder: Step | None

    @classmethod
    def of(cls, library: tokenizers.Tokenizer) -> "Pipeline":
        return cls(*(stage_of(getattr(library, name)) for name in cls._fields))

    def build(self, ids: dict[str, int], merges: Sequence[Any], **options: Any) -> tokenizers.Tokenizer:
        """These steps around a BPE model, whose merges are all "left right" or all ("left", "right")."""
        if merges and isinstance(merges[0], str):
            halves = " ".join(merges).split(" ")
            if len(halves) != 2 * len(merges):
                raise ValueError("a merge does not have two parts")
            merges = list(zip(halves[::2], halves[1::2], strict=True))
        return self.around(tokenizers.models.BPE(ids, list(merges), **options))

    def around(self, model: tokenizers.models.Model) -> tokenizers.Tokenizer:
        empty = {"type": "BPE", "vocab": {}, "merges": []}
        library: tokenizers.Tokenizer = tokenizers.Tokenizer.from_str(json.dumps({**self._asdict(), "model": empty}))
        library.model = model
        return library

    @property
    def byte_level(self) -> bool:
        return find_step(self.decoder, "ByteLevel") is not None

    @property
    def drops_space(self) -> bool:
        """Whether decoding removes the space that encoding put in front."""
        return find_step(self.decoder, "Strip") is not None

    @property
    def prepend_scheme(self) -> str | None:
        """Metaspace's rule for the space in front: always, first or never."""
        step = find_step(self.pre_tokenizer, "Metaspace")
        return None if step is None else str(step["prepend_scheme"])


def merges_of(pieces: Sequence[str]) -> list[tuple[str, str]]:
    """Every way to make each piece from two others, in the pieces' order."""
    known = set(pieces)
    return [(p[:cut], p[cut:]) for p in pieces for cut in range(1, len(p)) if p[:cut] in known and p[cut:] in known]


def stage_of(component: Any) -> Step | None:
    """One of the library's normalizers, pre-tokenizers, post-processors or decoders, as JSON."""
    return None if component is None else dict(json.loads(component.__getstate__()))


def steps(stage: Step | None) -> list[Step]:
    """A stage's steps in order, with sequences flattened."""
    if stage is None:
        return []
    if stage["type"] != "Sequence":
        return [stage]
    (children,) = (value for key, value in stage.items() if key != "type")
    return [step for child in children for step in steps(child)]


def find_step(stage: Step | None, kind: str) -> Step | None:
    return next((step for step in steps(stage) if step["type"] == kind), None)


def _byte_level(*, use_regex: bool) -> Step:
    return {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True, "use_regex": use_regex}


def _split(pattern: str) -> list[Step]:
    split = {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}
    return [split, _byte_level(use_regex=False)]


_CONTRACTION, _LEAD = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)", r"[^\r\n\p{L}\p{N}]?"
_WORDS = _CONTRACTION + "|" + _LEAD + r"\p{L}+|"
_REST = r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
_GPT2 = [_byte_level(use_regex=True)]
_SINGLE_DIGITS = [{"type": "Digits", "individual_digits": True}, *_GPT2]
_THREE_DIGITS = _split(_WORDS + r"\p{N}{1,3}" + _REST)
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]"
_CASED_WORDS = f"{_LEAD}{_UPPER}*{_LOWER}+{_CONTRACTION}?|{_LEAD}{_UPPER}+{_LOWER}*{_CONTRACTION}?|"
_ANY_UPPER, _ANY_LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_TEKKEN_WORDS = f"{_LEAD}{_ANY_UPPER}*{_ANY_LOWER}+|{_LEAD}{_ANY_UPPER}+{_ANY_LOWER}*|"
_TEKKEN = _split(_TEKKEN_WORDS + r"\p{N}" + _REST.replace(r"[\r\n]*", r"[\r\n/]*"))
_MARKED_WORDS = _CONTRACTION + "|" + _LEAD + r"[\p{L}\p{M}]+|"

# By GGUF's names for them. Where several share a split, `split_name` gives the first.
SPLITS = {
    "gpt-2": _GPT2,
    "granite-docling": _GPT2,
    "smollm": _SINGLE_DIGITS,
    "refact": _SINGLE_DIGITS,
    "lfm2": _THREE_DIGITS,
    "llama-bpe": _THREE_DIGITS,
    "glm4": _THREE_DIGITS,
    "chatglm-bpe": _THREE_DIGITS,
    "qwen2": _split(_WORDS + r"\p{N}" + _REST),
    "qwen35": _split(_MARKED_WORDS + r"\p{N}" + _REST.replace(r"\p{L}", r"\p{L}\p{M}")),
    "kimi-k2": _split(r"[\p{Han}]+|" + _CASED_WORDS + r"\p{N}{1,3}" + _REST),
    "tekken": _TEKKEN,
    "pixtral": _TEKKEN,
}
_THREE_DIGITS_RESPELT = _split(
    r"'(?i:[sdmt]|ll|ve|re)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]|\s+(?!\S)|\s"
)


def split_name(pre_tokenizer: Step | None) -> str | None:
    """GGUF's name for a byte-level pre-tokenizer, if it has one."""
    # Offsets do not affect the ids.
    found = [step | {"trim_offsets": True} if step["type"] == "ByteLevel" else step for step in steps(pre_tokenizer)]
    if found == _THREE_DIGITS_RESPELT:
        found = _THREE_DIGITS
    return next((name for name, split in SPLITS.items() if split == found), None)


def byte_level_pipeline(split: str, *, nfc: bool) -> Pipeline:
    pre_tokenizer = {"type": "Sequence", "pretokenizers": SPLITS[split]}
    return Pipeline({"type": "NFC"} if nfc else None, pre_tokenizer, _byte_level(use_regex=True))


def sentencepiece_pipeline(*, space_prefix: bool, prepend_scheme: str | None) -> Pipeline:
    decoders: list[Step] = [_replace(SPACE, " "), {"type": "ByteFallback"}, {"type": "Fuse"}]
    normalizers = [_replace(" ", SPACE)]
    if space_prefix:
        decoders.append({"type": "Strip", "content": " ", "start": 1, "stop": 0})
        normalizers.insert(0, {"type": "Prepend", "prepend": SPACE})
    decoder = {"type": "Sequence", "decoders": decoders}
    if prepend_scheme is None:
        return Pipeline({"type": "Sequence", "normalizers": normalizers}, None, decoder)
    metaspace = {"type": "Metaspace", "replacement": SPACE, "prepend_scheme": prepend_scheme, "split": False}
    return Pipeline(None, metaspace, decoder)


def _replace(old: str, new: str) -> Step:
    return {"type": "Replace", "pattern": {"String": old}, "content": new}
