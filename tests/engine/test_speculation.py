"""Whatever is drafted, right or wrong, the answer is that of plain decoding, to the bit."""

import random
from functools import cache
from itertools import islice

import numpy as np
import pytest
import tiny
from tiny.families.gemma3 import WINDOW
from tiny.variants import copy, edit_tensors, load

import visum
from visum.engine.decoder_runner import DecoderRunner
from visum.engine.drafting.drafter import Drafter, Kind
from visum.engine.options import DraftSource
from visum.engine.row_cost import RowCost
from visum.ops.backend import complete

PICTURE = tiny.picture(60, 45)
PROMPT = [PICTURE, "Go on."]
LENGTH = 70  # past two pages of the KV cache, and past every tiny window
SCHEMA = {
    "type": "object",
    "properties": {"name of the shop": {"type": "string", "maxLength": 6}, "items in the basket": {"type": "boolean"}},
    "required": ["name of the shop", "items in the basket"],
    "additionalProperties": False,
}
KINDS_OF_STATE = ["smolvlm", "lfm2-vl", "qwen3.5", "gemma-3"]  # attention alone; convolutions; delta nets; windows


class Oracle(DraftSource):
    """Knows the answer, and drafts a random length of it, with a wrong token at a random place in most drafts."""

    def __init__(self, ids, seed, mistakes=0.6, wrong=range(200)):
        self.ids, self.seed, self.mistakes, self.wrong = ids, seed, mistakes, wrong

    def drafter(self, family):
        return OracleDrafter(self)


class OracleDrafter(Drafter):
    name = "oracle"

    def __init__(self, source):
        self.source, self.written, self.random = source, 0, random.Random(source.seed)

    def follow(self, tokens):
        assert list(tokens) == self.source.ids[self.written : self.written + len(tokens)]
        self.written += len(tokens)

    def propose(self):
        source, draw = self.source, self.random
        tokens = [*source.ids[self.written :], *draw.choices(source.wrong, k=5)][: draw.choice([1, 2, 5, 9, 17, 40])]
        if draw.random() < source.mistakes:
            tokens[draw.randrange(len(tokens))] = draw.choice(source.wrong)
        return [(token, Kind(1.0)) for token in tokens]  # a new kind has no record, so the controller believes it


@pytest.fixture
def steady_row_cost():
    """Here the clock does size the drafts, as it does for a user. No answer may depend on it."""


@cache
def loaded(name, precision="fast", **settings):
    return load(tiny.checkpoint(name), precision=precision, **{"cache_mb": 0} | settings)


def run(model, prompt=PROMPT, **options):
    """Everything that a reader of the stream can see, and the answer."""
    stream = model.stream(prompt, **options)
    pieces, answer = list(stream), stream.result()
    return (pieces, answer.output_ids, answer.logprobs, answer.text, answer.reasoning, answer.finish_reason), answer


def random_options(draw):
    sampling = [
        {"temperature": 0},
        {"temperature": 1.0},
        {"temperature": 0.8, "top_k": 5},
        {"temperature": 1.3, "top_p": 0.8, "min_p": 0.02},
    ]
    penalties = [
        {},
        {"repeat_penalty": 1.4, "repeat_last_n": 9},
        {"presence_penalty": 0.7, "frequency_penalty": 0.4},
        {"logit_bias": {draw.randrange(200): 4.0, draw.randrange(200): -np.inf}, "top_logprobs": 3},
    ]
    endings = [{"ignore_eos": True}, {"ignore_eos": True}, {}, {"grammar": 'root ::= ([a-f]{1,5} " then ")+'}]
    options = {"seed": draw.randrange(1000), "max_tokens": draw.randint(LENGTH // 2, LENGTH)}
    return options | draw.choice(sampling) | draw.choice(penalties) | draw.choice(endings)


@pytest.mark.parametrize(("name", "kv_cache"), [*((name, None) for name in tiny.NAMES), ("gemma-3", "int8")])
def test_random_drafts_leave_every_family_s_answer_as_it_is(name, kv_cache):
    draw, accepted, drafted = random.Random(name), 0, 0
    model = loaded(name, kv_cache=kv_cache) if kv_cache else loaded(name, draw.choice(["fast", "exact"]))
    for trial in range(3):
        options = random_options(draw) if trial else {"max_tokens": LENGTH, "ignore_eos": True}
        expected, plain = run(model, speculate=False, **options)
        seen, answer = run(model, draft=Oracle(plain.output_ids, trial), **options)
        assert seen == expected, options
        assert (plain.forward_passes, plain.draft_tokens) == (len(plain.output_ids), {})
        # A pass gives one token more than it accepts, unless the last that it accepts ends the answer.
        assert answer.forward_passes + sum(answer.accepted_tokens.values()) - len(answer.output_ids) in (0, 1)
        accepted += answer.accepted_tokens.get("oracle", 0)
        drafted += answer.draft_tokens.get("oracle", 0)
    assert 20 < accepted < drafted


def test_forward_passes_counts_the_decoder_s_steps(monkeypatch):
    model, rows, step = loaded("lfm2-vl"), [], DecoderRunner.step
    ids = model.ask("Go on.", max_tokens=LENGTH, ignore_eos=True, speculate=False).output_ids
    monkeypatch.setattr(DecoderRunner, "step", lambda self, spans: rows.append(spans[0].rows) or step(self, spans))
    answer = model.ask("Go on.", max_tokens=LENGTH, ignore_eos=True, draft=Oracle(ids, 0))
    assert answer.forward_passes == len(rows) < LENGTH / 1.5
    assert rows[0] == len(answer.prompt_ids)
    assert max(rows[1:]) <= model._decoder.draft_rows  # with the rows that are read again


@pytest.mark.parametrize("name", KINDS_OF_STATE)
def test_an_answer_may_end_anywhere_in_a_draft(name):
    model, options = loaded(name), {"temperature": 1.0, "seed": 3, "grammar": "root ::= [a-z]{60}"}
    whole = model.ask("Go on.", speculate=False, **options)
    endings = [{"max_tokens": count} for count in (2, 3, 4, 9)]
    endings += [{"stop": whole.text[at : at + 4], "include_stop": at % 2 == 0} for at in range(20, 23)]
    for seed, ending in enumerate([{}, *endings]):
        expected, _ = run(model, "Go on.", speculate=False, **options, **ending)
        assert run(model, "Go on.", draft=Oracle(whole.output_ids, seed, 0.1), **options, **ending)[0] == expected
    cramped = load(tiny.checkpoint(name), precision="fast", context=len(whole.prompt_ids) + 11)
    answer = cramped.ask("Go on.", draft=Oracle(whole.output_ids, 0, 0), **options)
    assert (answer.logprobs, answer.finish_reason) == (whole.logprobs[:11], "length")


def test_the_loop_guard_trips_at_the_same_token(cheap_rows):
    model, options = (
        loaded("lfm2-vl", context=360),
        {"logit_bias": {40: 100, 41: 150}, "presence_penalty": 100, "repeat_last_n": 1},
    )
    expected, plain = run(model, "Count.", speculate=False, **options)
    seen, answer = run(model, "Count.", **options)
    assert (seen, plain.finish_reason) == (expected, "loop")
    assert answer.forward_passes < plain.forward_passes / 5


@pytest.mark.parametrize("name", KINDS_OF_STATE)
def test_caches_and_neighbours_see_nothing_of_a_draft(name):
    model, alone = loaded(name, cache_mb=64, parallel=3), loaded(name)
    options = {"max_tokens": 40, "grammar": "root ::= [0-7]{60}", "temperature": 1.0, "seed": 1}
    chat = model.chat()
    for turn, prompt in enumerate([PROMPT, "More.", "Again."]):
        plain = alone.ask([*chat.messages, visum.Message("user", prompt)], speculate=False, **options)
        answer = chat.ask(prompt, draft=Oracle(plain.output_ids, turn), **options)
        assert answer.logprobs == plain.logprobs
        assert (answer.cached_tokens > 0) == (turn > 0)

    prompts = [[PICTURE, "Go on" + "." * (count // 2)] for count in range(5)]  # twins fork a state that is drafting
    plain = [alone.ask(prompt, speculate=False, **options) for prompt in prompts]
    streams = []
    for seed, (prompt, expected) in enumerate(zip(prompts, plain, strict=True)):
        streams.append(model.stream(prompt, draft=Oracle(expected.output_ids, seed), **options))
        next(streams[-1]), next(streams[-1])
    assert [stream.result().logprobs for stream in streams] == [answer.logprobs for answer in plain]


def test_drafting_frees_the_pages_that_have_left_the_window():
    model, options = loaded("gemma-3"), {"max_tokens": 200, "ignore_eos": True}
    ids = model.ask("Talk.", speculate=False, **options).output_ids
    with model.stream("Talk.", draft=Oracle(ids, 0), **options) as stream:
        assert [piece.token.id for piece in islice(stream, 130)] == ids[:130]
        state = stream._request.state
        held = {window: sum(map(bool, pages)) for window, pages in zip(state.layout.windows, state.pages, strict=True)}
    assert held[WINDOW] <= 3 < held[None]


def test_a_wrong_token_that_breaks_the_arithmetic_is_just_wrong(tmp_path):
    options = {"max_tokens": 30, "ignore_eos": True}
    plain = loaded("qwen3-vl").ask("Go on.", speculate=False, **options)
    broken = min(set(range(200)) - {*plain.prompt_ids, *plain.output_ids})
    with edit_tensors(folder := copy("qwen3-vl", tmp_path)) as tensors:
        tensors["model.language_model.embed_tokens.weight"][broken] = np.nan
    model = load(folder, precision="fast")
    oracle = Oracle(plain.output_ids, 0, 1, [broken, 10**6])  # the second is past the vocabulary
    assert model.ask("Go on.", draft=oracle, **options).logprobs == plain.logprobs
    with pytest.raises(visum.ModelError, match="not numbers"):
        model.ask("Go on.", logit_bias={broken: 100}, **options)


@pytest.mark.parametrize("backend", ["numpy", "torch"])
@pytest.mark.parametrize("name", ["lfm2-vl", "gemma-3"])
def test_other_back_ends_differ_only_in_rounding_and_never_from_run_to_run(name, backend):
    pytest.importorskip(backend, reason="needs the gpu extra")
    model = loaded(name, "exact", backend=backend, **{"device": "cpu"} if backend == "torch" else {})
    options, cost = {"max_tokens": 24, "ignore_eos": True}, model._decoder.row_cost.share
    plain = model.ask("Go on.", speculate=False, **options)
    first, second = (model.ask("Go on.", draft=Oracle(plain.output_ids, 2), **options) for _ in range(2))
    assert (first.output_ids, first.logprobs) == (plain.output_ids, pytest.approx(plain.logprobs, abs=1e-4))
    assert first.forward_passes < 20
    assert (first.logprobs, model._decoder.row_cost.share) == (second.logprobs, cost)


@pytest.fixture
def cheap_rows(monkeypatch):
    monkeypatch.setattr(RowCost, "share", property(lambda cost: 0.05, lambda cost, share: None), raising=False)


def test_steps_are_timed_only_once_an_answer_speculates(monkeypatch):
    model, steps = load(tiny.checkpoint("smolvlm")), []
    monkeypatch.setattr(RowCost, "record", lambda cost, *step: steps.append(step))
    ids = model.ask("Go on.", max_tokens=20, ignore_eos=True, speculate=False).output_ids
    assert steps == []
    answer = model.ask("Go on.", max_tokens=20, ignore_eos=True, draft=Oracle(ids, 0))
    answers, rows, seconds = zip(*steps, strict=True)  # of every pass but the prompt's
    assert (set(answers), min(seconds) > 0) == ({1}, True)
    assert sum(rows) == answer.forward_passes - 1 + sum(answer.draft_tokens.values())


@pytest.mark.parametrize("name", ["smolvlm", "llava-1.5"])  # byte-level, and SentencePiece with its leading space
def test_a_caller_s_text_is_a_draft(name, cheap_rows):
    text = "Dear Ann, the café opens at 9.30 — 中文 is spoken there. Bring the blue folder and both keys."
    model, options = loaded(name), {"grammar": f'root ::= "{text}"', "max_tokens": 200}
    expected, plain = run(model, "Write.", speculate=False, **options)
    for draft, least in (text, 0.8), (text.replace("blue", "red").replace("Ann", "Annie"), 0.6), ("\ud800 ?" * 9, 0):
        seen, answer = run(model, "Write.", draft=draft, **options)
        assert seen == expected
        assert sum(answer.accepted_tokens.values()) >= least * len(plain.output_ids)


def test_a_schema_s_forced_tokens_are_drafted(cheap_rows):
    model = loaded("smolvlm")
    for seed in range(3):
        options = {"schema": SCHEMA, "temperature": 1.0, "seed": seed}
        expected, plain = run(model, "Go on.", speculate=False, **options)
        seen, answer = run(model, "Go on.", **options)
        assert seen == expected
        assert answer.accepted_tokens["grammar"] > len(plain.output_ids) / 3


def test_what_turns_it_off(cheap_rows):
    options = {"grammar": 'root ::= "1 2 3 "{9}'}
    for model in loaded("smolvlm"), loaded("locate-anything"):
        on = [{}, {"speculate": True, "decode": "slow"}]
        off = [{"speculate": False}, {"decode": "slow"}, {"speculate": False, "draft": "1 2 3"}]
        answers = [model.ask("Count.", **options, **switch) for switch in on + off]
        assert [answer.forward_passes < len(answer.output_ids) for answer in answers] == [True] * 2 + [False] * 3


@pytest.mark.parametrize("options", [{"draft": 3}, {"draft": [b"x"]}, {"draft": ["x"] * 17}, {"speculate": "on"}])
def test_bad_options(options):
    with pytest.raises(visum.RequestError, match=next(iter(options))):
        loaded("smolvlm").stream("Hi", **options)


@pytest.mark.parametrize("per_call", [1, 10**6])
def test_identical_views_are_encoded_once(monkeypatch, per_call):
    encoder = loaded("lfm2-vl")._encoder
    blank, other = np.full((64, 64, 3), 255, np.uint8), tiny.picture(64, 64)
    speck = blank.copy()
    speck[5, 7, 1] = 0  # between the pixels that are sampled
    views = [other, blank, speck, blank[:32], blank.copy(), other[::-1], speck, blank]
    expected = np.concatenate([complete(encoder.encode([view])) for view in views])
    encoded, original = [], encoder.run
    monkeypatch.setattr(encoder._backend, "patches_per_call", per_call)
    monkeypatch.setattr(encoder, "run", lambda batch: encoded.extend(batch) or original(batch))
    assert np.array_equal(complete(encoder.encode(views)), expected)
    assert len(encoded) == 5
