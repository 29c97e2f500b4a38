import base64
import itertools
import json
import random
from functools import cache

import pytest
import tokenizers
from tiny.vocabularies import TEKKEN
from tokenizers import AddedToken, Regex, decoders, models, normalizers, pre_tokenizers, processors, trainers

from visum.errors import ContextError, ModelError, RequestError
from visum.text.checkpoint_tokenizer import from_checkpoint
from visum.text.gguf_tokenizer import from_gguf, to_gguf

CORPUS = ["The cat's 2024 total is 1234.50,\nand the other café  has\r\n\r\nthe rest of it. <b> im_end नमस्ते"] * 3
CONTROLS = ["<unk>", "<s>", "</s>", "<|im_end|>", "<image>", "</c>"]
PLAIN = [*CORPUS[0].split(" "), " ", "  ", "\n", "\t", "'S", "e\u0301", "日本", "😀", "½", "▁", "<", "|", ">"]
QWEN2 = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
PATTERNS = {
    "qwen2": QWEN2,
    "lfm2": QWEN2.replace(r"|\p{N}|", r"|\p{N}{1,3}|"),
    "qwen35": QWEN2.replace(r"\p{L}+", r"[\p{L}\p{M}]+").replace(r"[^\s\p{L}", r"[^\s\p{L}\p{M}"),
    "tekken": TEKKEN,
}
BYTE_LEVEL = ["gpt-2", "smollm", *PATTERNS]


def train_byte_level(kind):
    reference = tokenizers.Tokenizer(models.BPE())
    if pattern := PATTERNS.get(kind):
        steps = [pre_tokenizers.Split(Regex(pattern), "isolated"), pre_tokenizers.ByteLevel(False, use_regex=False)]
    else:
        steps = [pre_tokenizers.Digits(True)] * (kind == "smollm") + [pre_tokenizers.ByteLevel(False)]
    reference.pre_tokenizer = pre_tokenizers.Sequence(steps)
    reference.decoder = decoders.ByteLevel()
    if kind.startswith("qwen"):
        reference.normalizer = normalizers.NFC()
    trainer = trainers.BpeTrainer(initial_alphabet=pre_tokenizers.ByteLevel.alphabet(), show_progress=False)
    reference.train_from_iterator(CORPUS, trainer)
    return reference


def train_sentencepiece(kind):
    trained = tokenizers.Tokenizer(models.BPE())
    trained.pre_tokenizer = pre_tokenizers.Metaspace()
    trained.train_from_iterator(CORPUS, trainers.BpeTrainer(show_progress=False))
    model = json.loads(trained.to_str())["model"]
    pieces = [*CONTROLS[:3], *(f"<0x{byte:02X}>" for byte in range(256)), *model["vocab"]]
    ids = {piece: i for i, piece in enumerate(pieces)}
    # As in a converted SentencePiece model, every way to cut a piece in two is a merge.
    merges = [(p[:n], p[n:]) for p in model["vocab"] for n in range(1, len(p)) if p[:n] in ids and p[n:] in ids]
    reference = tokenizers.Tokenizer(models.BPE(ids, merges, unk_token="<unk>", byte_fallback=True))
    if kind == "prepend":
        reference.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    elif kind.startswith("gemma"):
        reference.normalizer = normalizers.Replace(" ", "▁")
        reference.pre_tokenizer = pre_tokenizers.Split(" ", "merged_with_previous")
    else:
        reference.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme=kind, split=False)
    strip = [] if kind.startswith("gemma") else [decoders.Strip(" ", 1)]
    reference.decoder = decoders.Sequence(
        [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), *strip]
    )
    reference.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 1)])
    return reference


def save(kind, folder):
    reference = train_byte_level(kind) if kind in BYTE_LEVEL else train_sentencepiece(kind)
    reference.add_special_tokens(CONTROLS)
    reference.add_tokens([AddedToken("<tool>", normalized=False)])
    if kind == "gemma4":
        reference.add_tokens([AddedToken("<|turn>", normalized=False)])
    reference.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text('{"bos_token": "<s>", "eos_token": {"content": "</s>"}}')
    return reference


@pytest.fixture(
    scope="module",
    params=itertools.product([*BYTE_LEVEL, "prepend", "first", "always", "gemma3", "gemma4"], ["checkpoint", "gguf"]),
    ids="-".join,
)
def pair(request, tmp_path_factory):
    kind, source = request.param
    folder = tmp_path_factory.mktemp("tokenizer")
    reference = save(kind, folder)
    ours = from_checkpoint(folder)
    return ours if source == "checkpoint" else from_gguf(to_gguf(ours, ours.size + 5), "m.gguf"), reference


def texts(parts, count=150):
    rng = random.Random(0)
    return ["".join(rng.choices(parts, k=rng.randrange(9))) for _ in range(count)]


def ids_of(reference, text):
    return reference.encode(text, add_special_tokens=False).ids


@cache
def without_added_tokens(reference):
    return tokenizers.Tokenizer.from_str(json.dumps(json.loads(reference.to_str()) | {"added_tokens": []}))


def ordinary_ids(reference, text):
    return ids_of(without_added_tokens(reference), text)


def test_stretches_get_the_ids_that_they_have_around_a_special_token(pair):
    ours, reference = pair
    for left, right in itertools.pairwise(texts([*PLAIN, *CONTROLS, "<tool>"])):
        first, second = ours.encode_stretches([left, right])
        assert [*first, ours.id_of("<image>"), *second] == ids_of(reference, f"{left}<image>{right}")


def test_streamed_text_is_the_reference_decode(pair):
    ours, reference = pair
    rng = random.Random(0)
    noise = [rng.choices(range(ours.size + 3), k=6) for _ in range(300)]
    for ids in noise + [ids_of(reference, text) for text in texts(PLAIN + CONTROLS)]:
        decoder = ours.text_decoder()
        assert "".join(map(decoder.push, ids)) + decoder.flush() == reference.decode(ids, skip_special_tokens=False)


def test_entries(pair):
    ours, reference = pair
    assert ours.size == reference.get_vocab_size()
    assert {piece: ours.id_of(piece) for piece in reference.get_vocab()} == reference.get_vocab()
    assert ours.id_of(f"[PAD{ours.size}]") is None
    assert {reference.id_to_token(i) for i in range(ours.size) if ours.is_control(i)} == set(CONTROLS)
    assert (ours.bos_token, ours.eos_token) == ("<s>", "</s>")
    assert ours.adds_bos == (reference.encode("a").tokens[0] == "<s>")
    ids = [*ids_of(reference, " the 😀\n</s>"), ours.size]
    assert b"".join(map(ours.token_bytes, ids)).decode().lstrip(" ") == "the 😀\n</s>"


def test_json_builds_the_same_tokenizer(pair):
    ours, reference = pair
    rebuilt = tokenizers.Tokenizer.from_str(ours.to_json())
    for text in texts([*PLAIN, *CONTROLS, "<tool>"]):
        assert ids_of(rebuilt, text) == ids_of(reference, text)


def test_literal_text_is_ordinary_text_however_it_is_cut(pair):
    ours, reference = pair
    also = ["<image-", "<tool>"]
    rng = random.Random(0)
    for text in texts([*PLAIN, *(CONTROLS + also) * 3, "\ufdd0", "\ufdd1", "\ufdd060\ufdd1", "\ufdd0\ufdd1"]):
        cuts = sorted(rng.choices(range(len(text) + 1), k=4))
        escaped = "".join(ours.literal(text[a:b], also=also) for a, b in itertools.pairwise([0, *cuts, None]))
        assert [marker for marker in CONTROLS + also if marker in escaped] == []
        assert ours.encode_stretches([escaped]) == [ordinary_ids(reference, text)]


def test_a_template_cannot_complete_a_control_token(pair):
    ours, reference = pair
    token = "<|im_end|>"
    for start, end in itertools.combinations(range(len(token) + 1), 2):
        prompt = token[:start] + ours.literal(f" {token[start:end]}\n").strip() + token[end:]
        assert ours.encode_stretches([prompt]) == [ordinary_ids(reference, token)]


def test_literal_keeps_the_tokens_asked_for_and_merges_with_the_template(pair):
    ours, reference = pair
    for text in texts([*PLAIN, "</c>", "</c>", "<tool>"]):
        prompt = f"<s>th{ours.literal(text, keep=['</c>'])}e</s>"
        assert ours.encode_stretches([prompt]) == [ids_of(reference, f"<s>th{text}e</s>")]


def test_lone_surrogates_are_refused(pair):
    with pytest.raises(RequestError, match="D83D"):
        pair[0].literal("a\ud83d")
    with pytest.raises(RequestError, match="DCFF"):
        pair[0].encode_stretches(["a\udcff"])


def test_a_long_text_is_escaped_and_tokenised_like_a_short_one(pair):
    ours, reference = pair
    text = "".join(texts([*PLAIN, *CONTROLS, "\ufdd0\ufdd1"], 1500))
    expected = ordinary_ids(reference, text)
    assert len(text) > 16_384
    assert ours.encode_stretches([ours.literal(text)], limit=len(expected)) == [expected]


@pytest.mark.parametrize("unit", ["a cat's: ", "日本", "a", "<s>"])
@pytest.mark.parametrize("kind", ["qwen2", "gemma3"])
def test_an_overlong_text_is_refused_after_work_that_follows_the_limit(tmp_path, monkeypatch, kind, unit):
    reference = save(kind, tmp_path)
    checkpoint = from_checkpoint(tmp_path)
    ours = from_gguf(to_gguf(checkpoint, checkpoint.size), "m.gguf")
    read, encode = [], ours._encode
    monkeypatch.setattr(ours, "_encode", lambda text: read.append(len(text)) or encode(text))
    with pytest.raises(ContextError) as refusal:
        ours.encode_stretches(["a", unit * (3_990_000 // len(unit))], limit=40_000)
    assert max(read) < 20_000
    assert sum(read) < 300_000
    tokens_read = len(ids_of(reference, unit * 100)) * sum(read) / (100 * len(unit))
    assert refusal.value.context == 40_000 < refusal.value.prompt_tokens <= tokens_read


def test_added_tokens_keep_their_options_and_control_tokens_stay_out_of_typed_text(tmp_path):
    reference = save("qwen2", tmp_path)
    reference.add_tokens([AddedToken("cat", single_word=True), AddedToken("é!", normalized=True)])
    reference.add_special_tokens([AddedToken("<late>", normalized=True)])
    reference.save(str(tmp_path / "tokenizer.json"))
    ours = from_checkpoint(tmp_path)
    text = "cat concatenate cafe\u0301! <late>"
    assert ours.encode_stretches([text]) == [ids_of(reference, text)]
    assert ours.encode_stretches([ours.literal("<late>")]) == [ordinary_ids(reference, "<late>")]


def test_a_tiktoken_vocabulary(tmp_path):
    """A word that is a token is taken whole; otherwise the neighbours whose joined bytes rank first are joined."""
    ranked = [
        b"bc",
        b"ab",
        b"abc",
        b"xyz",
        b"eI",
        b"nt",
        "日".encode()[:2],
        "日".encode(),
        "日a".encode(),
        b"'t",
        b"n't",
    ]
    tokens = [bytes([byte]) for byte in range(256)] + ranked
    lines = (f"{base64.b64encode(token).decode()} {rank}\r\n" for rank, token in enumerate(tokens))
    (tmp_path / "tiktoken.model").write_text("".join(lines))
    end = {len(tokens) + 2: {"content": "[EOS]", "special": True}}
    config = {"tokenizer_class": "TikTokenTokenizer", "added_tokens_decoder": end, "eos_token": "[EOS]"}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(config))
    ours = from_checkpoint(tmp_path)
    metadata = to_gguf(ours, len(tokens) + 256)
    assert metadata["tokenizer.ggml.pre"] == "kimi-k2"
    for tokenizer in ours, from_gguf(metadata, "m.gguf"):
        encoded = tokenizer.encode_stretches(["abcd", "xyz", "xyzz", "eInt", "日a", "don't", "a[EOS]"])
        spelt = ["|".join(tokenizer.token_bytes(token).decode() for token in ids) for ids in encoded]
        assert spelt == ["abc|d", "xyz", "x|y|z|z", "e|I|nt", "日|a", "d|o|n't", "a|[EOS]"]
        assert encoded[-1][-1] == len(tokens) + 2
        assert tokenizer.is_control(tokenizer.id_of(f"<|reserved_token_{len(tokens) + 255}|>"))


def test_file_settings(tmp_path):
    reference = save("smollm", tmp_path)
    reference.add_special_tokens([AddedToken("<wide>", lstrip=True, rstrip=True)])
    text = "the cat  <wide> \n has the rest"
    expected, size = ids_of(reference, text), reference.get_vocab_size()
    reference.enable_truncation(2)
    reference.enable_padding(length=50)
    (tmp_path / "tokenizer.json").write_text(reference.to_str(pretty=True), encoding="utf-8-sig", newline="\r\n")
    late = {"added_tokens_decoder": {size: {"content": "<|late|>", "special": False}}}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(late))
    ours = from_checkpoint(tmp_path)
    assert ours.encode_stretches([text + "<|late|>"]) == [[*expected, size]]
    assert ours.is_control(size)


def test_vocab_and_merges_with_bom_and_crlf(tmp_path):
    reference = save("qwen2", tmp_path)
    (tmp_path / "tokenizer.json").unlink()
    reference.model.save(str(tmp_path))
    for path in tmp_path / "vocab.json", tmp_path / "merges.txt":
        path.write_text(path.read_text("utf-8"), encoding="utf-8-sig", newline="\r\n")
    (tmp_path / "added_tokens.json").write_text(json.dumps({text: reference.token_to_id(text) for text in CONTROLS}))
    with pytest.raises(ModelError, match="not Qwen2Tokenizer"):
        from_checkpoint(tmp_path)
    config = {"tokenizer_class": "Qwen2Tokenizer", "additional_special_tokens": ["</c>"]}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(config))
    ours = from_checkpoint(tmp_path)
    assert [text for text in CONTROLS if ours.is_control(ours.id_of(text))] == ["<|im_end|>", "</c>"]
    for text in texts(PLAIN + CONTROLS):
        assert ours.encode_stretches([text]) == [ids_of(reference, text)]


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda text: text[:100], "damaged"),
        (lambda text: "[]", "damaged"),
        (lambda text: "{}", "damaged"),
        (lambda text: json.dumps(json.loads(text) | {"decoder": {"type": "Fuse"}}), "cannot decode"),
        (lambda text: text.replace('"Digits"', '"Fingers"'), "damaged"),
        (lambda text: text.replace('"merges": [', '"merges": [["no", "such"],'), "damaged"),
    ],
)
def test_damaged_checkpoints(tmp_path, damage, cause):
    with pytest.raises(ModelError, match="has no tokenizer"):
        from_checkpoint(tmp_path)
    text = damage(save("smollm", tmp_path).to_str(pretty=True))
    (tmp_path / "tokenizer.json").write_text(text, encoding="utf-8")
    with pytest.raises(ModelError, match=cause):
        from_checkpoint(tmp_path)


def gguf(**values):
    return {f"tokenizer.ggml.{key}": value for key, value in values.items()}


def test_scores_join_the_best_pair_and_the_leftmost_on_a_tie():
    scores = {"<unk>": 0, "<s>": 0, "</s>": 0, "<0x21>": 0, "▁": 0, "a": 0, "b": 0, "c": 0}
    scores |= {"bc": -2, "ab": -2, "ca": -1}
    pieces = list(scores)
    metadata = gguf(model="llama", tokens=pieces, scores=list(scores.values()), token_type=[2, 3, 3, 6] + [1] * 7)
    ours = from_gguf(metadata, "m.gguf")
    (ids,) = ours.encode_stretches(["abc bca!<s>a"])
    assert [pieces[i] for i in ids] == ["▁", "ab", "c", "▁", "b", "ca", "<0x21>", "<s>", "▁", "a"]
    assert ours.adds_bos


@pytest.mark.parametrize("kind", BYTE_LEVEL)
def test_gguf_keys(tmp_path, kind):
    size = save(kind, tmp_path).get_vocab_size()
    ours = from_checkpoint(tmp_path)
    metadata = to_gguf(ours, size + 1)
    assert metadata["tokenizer.ggml.pre"] == kind
    assert metadata["tokenizer.ggml.tokens"][-3:] == ["</c>", "<tool>", f"[PAD{size}]"]
    assert metadata["tokenizer.ggml.token_type"][-9:] == [1, 3, 3, 3, 3, 3, 3, 4, 5]
    with pytest.raises(ModelError, match=f"{size} tokens"):
        to_gguf(ours, size - 1)


@pytest.mark.parametrize(
    ("kind", "token", "key", "name"),
    [
        ("gpt-2", "<doctag>", "pre", "granite-docling"),
        ("lfm2", "[gMASK]", "pre", "glm4"),
        ("gemma3", "<start_of_turn>", "model", "llama"),
        ("gemma4", "<|channel>", "model", "gemma4"),
    ],
)
def test_the_names_that_llama_cpp_has_for_relatives(tmp_path, kind, token, key, name):
    reference = save(kind, tmp_path)
    reference.add_special_tokens([token])
    reference.save(str(tmp_path / "tokenizer.json"))
    metadata = to_gguf(from_checkpoint(tmp_path), reference.get_vocab_size())
    assert metadata[f"tokenizer.ggml.{key}"] == name
    assert metadata["tokenizer.ggml.token_type"][-1] == (4 if kind == "gemma4" else 3)
    assert from_gguf(metadata, "m.gguf").is_control(reference.token_to_id(token))


SMALL = gguf(model="gpt2", tokens=["a", "b", "ab"], token_type=[1, 1, 1], merges=["a b"])


def test_the_tokens_that_end_a_turn():
    small = SMALL | gguf(pre="qwen2", eos_token_id=0)
    assert from_gguf(small, "m.gguf").end_ids == frozenset()
    assert from_gguf(small | gguf(eot_token_id=1, eom_token_id=2), "m.gguf").end_ids == {1, 2}
    assert from_gguf(small | gguf(eos_token_ids=[0, 2], eot_token_id=2**32 - 1), "m.gguf").end_ids == {0, 2}
    assert to_gguf(from_gguf(small, "m.gguf"), 3, {0, 2})["tokenizer.ggml.eot_token_id"] == 2


@pytest.mark.parametrize(("pre", "implied"), [("tekken", True), ("pixtral", True), ("qwen2", False)])
def test_a_pre_tokenizers_name_implies_the_bos_and_whole_words(pre, implied):
    ours = from_gguf(SMALL | gguf(pre=pre, merges=[], bos_token_id=0), "m.gguf")
    assert (ours.adds_bos, ours.encode_stretches(["ab"])) == (implied, [[2] if implied else [0, 1]])


def test_only_old_qwen2_files_may_leave_out_the_pre_tokenizer():
    assert from_gguf(SMALL | {"general.architecture": "qwen2"}, "m.gguf").encode_stretches(["aab"]) == [[0, 2]]
    with pytest.raises(ModelError, match="does not name"):
        from_gguf(SMALL | {"general.architecture": "llama"}, "m.gguf")


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"model": "bert"}, "bert"),
        ({"pre": "falcon"}, "falcon"),
        ({"model": "llama"}, "scores' is missing"),
        ({"token_type": [1]}, "1 entries for 3"),
        ({"merges": ["ab"]}, "two parts"),
        ({"merges": ["b a"]}, "damaged"),
        ({"merges": ["ab ab"]}, "damaged"),
        ({"eos_token_id": 3}, "outside the vocabulary"),
    ],
)
def test_damaged_gguf(change, cause):
    with pytest.raises(ModelError, match=f"m.gguf.*{cause}"):
        from_gguf(SMALL | gguf(**{"pre": "qwen2"} | change), "m.gguf")
