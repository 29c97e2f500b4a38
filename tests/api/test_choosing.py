import json
import math
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from pathlib import Path

import numpy as np
import pytest
import tiny
from api.thinkers import ALWAYS_OPEN, OPEN_UNLESS_OFF, spelt, thinker

import visum
from visum.api.choosing import start_choosing
from visum.engine.decoder_runner import DecoderRunner

REFERENCE = json.loads(Path(__file__).with_name("choices.json").read_text(encoding="utf-8"))
REAL = REFERENCE.pop("smolvlm-256m")
PICTURE = tiny.picture(90, 70)


@cache
def load(name, **settings):
    return visum.load(tiny.checkpoint(name), **{"precision": "exact", "threads": 1} | settings)


def log_masses(choice):
    return {label: math.log(share * choice.coverage) for label, share in choice.probabilities.items()}


def expected(scores):
    return {label: np.logaddexp.reduce(list(spellings.values())) for label, spellings in scores.items()}


def probability(model, *spellings):
    """Of an answer that begins with any of these texts, by ordinary decoding."""
    total = 0
    for spelling in spellings:
        ids = model._family.tokenizer.encode_continuation(spelling)
        forced = "start: " + " ".join(f"<[{token}]>" for token in ids)
        total += math.exp(sum(model.ask("What?", PICTURE, grammar=forced, max_tokens=len(ids)).logprobs))
    return total


@pytest.fixture
def steps(monkeypatch):
    """The tokens of each span, in each decoder step."""
    seen, step = [], DecoderRunner.step
    monkeypatch.setattr(DecoderRunner, "step", lambda self, s: seen.append([x.ids for x in s]) or step(self, s))
    return seen


@pytest.mark.parametrize("name", REFERENCE)
def test_probabilities_are_those_of_transformers(name):
    case = tiny.case(name, "picture")
    choice = load(name).choose(case.prompt, choices=list(REFERENCE[name]))
    wanted = expected(REFERENCE[name])
    assert (choice.prompt_ids, choice.image_tokens) == (case.prompt_ids, case.image_tokens)
    assert log_masses(choice) == pytest.approx(wanted, abs=2e-3)
    assert list(choice.probabilities) == list(wanted)
    assert sum(choice.probabilities.values()) == pytest.approx(1)
    assert choice.best == max(wanted, key=wanted.get)


@pytest.mark.real_weights
def test_real_weights_in_the_default_precision():
    model, receipt = (
        visum.load("HuggingFaceTB/SmolVLM-256M-Instruct"),
        Path(__file__).parents[2] / "examples/receipt.png",
    )
    choice = model.choose("Is this a receipt or a shopping list?", receipt, choices=list(REAL), image_max_tokens=64)
    assert log_masses(choice) == pytest.approx(expected(REAL), abs=0.1)


def test_an_answer_counts_for_the_longest_label_that_it_begins_with(monkeypatch):
    model = load("lfm2-vl")
    monkeypatch.setattr("visum.engine.decoder_runner.Prediction.logprob", lambda self, token: math.log(0.25))
    choice = model.choose("What?", choices=["1", "100", "10", "2"])
    assert [len(model._family.tokenizer.encode_continuation(text)) for text in ("100", " 100")] == [3, 4]
    one, two, three = (0.25**digits + 0.25 ** (digits + 1) for digits in (1, 2, 3))
    masses = {"1": one - two, "100": three, "10": two - three, "2": one}
    assert choice.coverage == pytest.approx(2 * one)
    assert choice.probabilities == pytest.approx({label: mass / (2 * one) for label, mass in masses.items()})


@pytest.mark.parametrize(
    "spellings",
    [
        {"cat": ["cat"], "Cat": ["Cat"]},
        {"A": ["A"], "New York": ["New York"], "USA": ["USA"], " pear\r": ["pear", "Pear"]},
        {"ılık": ["ılık", "Ilık"], "ilık": ["ilık"]},  # both have the same capital, which counts once
    ],
)
def test_each_spelling_counts_for_one_label(spellings):
    model = load("lfm2-vl")
    choice = model.choose("What?", PICTURE, choices=list(spellings))
    wanted = {k: math.log(probability(model, *texts, *(f" {t}" for t in texts))) for k, texts in spellings.items()}
    assert log_masses(choice) == pytest.approx(wanted, abs=1e-4)


def test_a_label_that_spells_a_control_token_is_text(steps):
    model = load("lfm2-vl")
    model.choose("What?", choices=["<|im_end|>.", "<image>."])
    read = [token for step in steps[1:] for ids in step for token in ids]
    assert "im_end" in spelt(model, read)
    assert not any(map(model._family.tokenizer.is_control, read))


def test_branches_share_a_step_and_shared_tokens_are_read_once(steps):
    model = load("lfm2-vl", cache_mb=0)
    model.choose("What?", choices=["1234", "1235", "678"])
    assert [sorted(spelt(model, ids) for ids in step) for step in steps[1:]] == [[" ", "123", "67"], ["123", "67"]]


@pytest.mark.parametrize("name", ["qwen3.5", "gemma-3", "qwen2.5-vl"])
def test_steps_caches_and_neighbours_change_nothing(name, monkeypatch):
    model, labels = load(name, precision="fast"), [f"{n * 37} of {'many ' * (n % 9)}kinds" for n in range(20)]
    alone = model.choose("What?", PICTURE, choices=labels, cache_prompt=False)
    answer = model.ask("What?", PICTURE, max_tokens=12, cache_prompt=False)
    monkeypatch.setattr("visum.engine.scoring._ROWS", 7)
    with ThreadPoolExecutor(4) as pool:
        choices = [pool.submit(model.choose, "What?", PICTURE, choices=labels) for _ in range(3)]
        assert pool.submit(model.ask, "What?", PICTURE, max_tokens=12).result().logprobs == answer.logprobs
        assert [choice.result().probabilities for choice in choices] == [alone.probabilities] * 3
    monkeypatch.setattr("visum.engine.scoring._FORK_BYTES", 1)
    again = model.choose("What?", PICTURE, choices=labels)
    assert (again.probabilities, again.cached_tokens >= again.image_tokens) == (alone.probabilities, True)
    assert model.ask("What?", PICTURE, max_tokens=12).logprobs == answer.logprobs


def test_a_step_that_a_neighbour_drops_is_read_again(monkeypatch):
    model, labels = load("lfm2-vl"), ["a cat", "a dog", "the moon"]
    alone, step = model.choose("What?", choices=labels), DecoderRunner.step
    stopped, kept = (start_choosing(model, "What?", choices=labels) for _ in range(2))

    def interrupted(decoder, spans):
        if len(spans) > 2 and not stopped._request.cancelled:
            stopped.close()
            yield 0.0
        return (yield from step(decoder, spans))

    monkeypatch.setattr(DecoderRunner, "step", interrupted)
    assert kept.result().probabilities == alone.probabilities
    with pytest.raises(visum.RequestError, match="stopped before its end"):
        stopped.result()


@pytest.mark.parametrize("template", [OPEN_UNLESS_OFF, ALWAYS_OPEN])
def test_no_reasoning_is_open_before_a_label(template, monkeypatch):
    model = thinker(monkeypatch, template)
    assert spelt(model, model.choose("What?", choices=["a", "b"]).prompt_ids).endswith("<think>\n\n</think>\n\n")


def test_the_longest_spelling_must_fit_the_context():
    needed = len(load("lfm2-vl").choose("What?", choices=["1", "2"]).prompt_ids) + len(" 234")
    model = load("lfm2-vl", context=needed)
    assert model.choose("What?", choices=["1", "234"]).best == "1"
    with pytest.raises(visum.ContextError, match=f"needs {needed + 1} tokens"):
        model.choose("What?", choices=["1", "2345"])


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"choices": "yes,no"}, "choices is a str"),
        ({"choices": {"yes", "no"}}, "choices is a set"),
        ({"choices": ["yes"]}, "too few"),
        ({"choices": map(str, range(10**9))}, "too many choices. Give 2 to 2,048"),
        ({"choices": ["yes", 1]}, "choice 2 is of type int"),
        ({"choices": ["yes", " "]}, "choice 2 is empty"),
        ({"choices": ["yes", "no", "yes "]}, "'yes' is given twice"),
        ({"choices": ["yes", "\ud800"]}, "not valid Unicode"),
        ({"choices": ["yes", "o" * 513]}, "limit of 512"),
        ({"choices": [f"{n:500}" for n in range(200)]}, "limit of 65,536"),
        ({"choices": ["caf\u00e9", "cafe\u0301"]}, "the same text to this model"),
        ({"temperature": 0.5}, "temperature has no meaning"),
        ({"schema": {}}, "schema has no meaning"),
        ({"think": True}, "no reasoning"),
    ],
)
def test_bad_input_is_refused_before_any_work(given, message, encoded):
    with pytest.raises(visum.RequestError, match=message):
        load("qwen2.5-vl").choose("What?", tiny.picture(64, 64, 5), **{"choices": ["yes", "no"]} | given)
    assert encoded == []
