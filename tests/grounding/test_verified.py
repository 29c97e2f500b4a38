"""`verified` gives `slow`'s answer however wrong its guesses are."""

import shutil
import warnings
from functools import cache

import numpy as np
import pytest
import tiny
from safetensors.numpy import load_file, save_file

from visum.api.convert import convert
from visum.engine.drafting.windows import WindowDrafter

PROMPT = [tiny.picture(84, 56), "Point to: the button."]
LENGTH = 24

pytestmark = pytest.mark.usefixtures("trusting")  # these models' windows are nearly always wrong


@pytest.fixture(scope="module")
def random_files(tmp_path_factory):
    """The tiny model with a random decoder, in one weight type."""

    @cache
    def random_files(seed, outtype):
        folder, random = tmp_path_factory.mktemp("random"), np.random.default_rng(seed)
        checkpoint = shutil.copytree(tiny.checkpoint("locate-anything"), folder / "checkpoint")
        for shard in sorted(checkpoint.glob("*.safetensors")):
            tensors = load_file(shard)
            for name, tensor in sorted(tensors.items()):
                if name.startswith("language_model."):
                    scale = 2 / tensor.shape[1] ** 0.5 if tensor.ndim == 2 else 1
                    tensors[name] = random.normal(0, scale, tensor.shape).astype(np.float32)
            shard.unlink()
            save_file(tensors, shard)
        with warnings.catch_warnings(action="ignore", category=UserWarning):
            return [convert(checkpoint, outtype, folder, mmproj=mmproj) for mmproj in (False, True)]

    return random_files


@pytest.fixture(
    scope="module",
    params=[
        (0, "f32", "exact"),
        (1, "q8_0", "exact"),
        (2, "f32", "fast"),
        (3, "bf16", "fast"),
        (4, "f16", "fast"),
        (5, "q8_0", "fast"),
    ],
    ids=lambda param: "-".join(map(str, param)),
)
def load_random(request, random_files, load):
    seed, outtype, precision = request.param
    return lambda **settings: load(*random_files(seed, outtype), precision=precision, backend="cpu", **settings)


@pytest.fixture(scope="module")
def random_model(load_random):
    return load_random()


def outcome(answer):
    return answer.output_ids, answer.logprobs, answer.text, answer.finish_reason


def slow(model, prompt=PROMPT, **options):
    return model.ask(prompt, decode="slow", **{"max_tokens": LENGTH} | options)


def test_every_limit(random_model):
    for limit in range(LENGTH + 1):
        verified = random_model.ask(PROMPT, max_tokens=limit, decode="verified")
        assert outcome(verified) == outcome(slow(random_model, max_tokens=limit))
        assert len(verified.output_ids) == limit


def test_guesses_that_are_right_for_a_while(random_model, monkeypatch):
    """Any guesses at all, wrong from any place on, leave the answer as it is."""
    whole, random, written = slow(random_model, max_tokens=60), np.random.default_rng(0), []

    def guess(drafter, tokens):
        written.extend(tokens)
        drafter._expected = guesses = whole.output_ids[len(written) :][: random.integers(11)]
        if guesses and random.random() < 0.7:
            guesses[random.integers(len(guesses))] = int(random.integers(256))

    monkeypatch.setattr(WindowDrafter, "follow", guess)
    verified = random_model.ask(PROMPT, max_tokens=60)
    assert outcome(verified) == outcome(whole)
    assert 20 < verified.accepted_tokens["windows"] < verified.draft_tokens["windows"]


def test_the_end_of_the_context(load_random, random_model):
    whole = slow(random_model)
    for room in (1, 2, 5, 6, 7, 13):
        verified = load_random(context=len(whole.prompt_ids) + room).ask(PROMPT)
        assert (verified.output_ids, verified.logprobs) == (whole.output_ids[:room], whole.logprobs[:room])
        assert verified.finish_reason == "length"


@pytest.mark.parametrize(
    "options",
    [
        {"temperature": 1.0},
        {"temperature": 0.7, "top_p": 0.9, "repeat_penalty": 1.1},
        {"temperature": 0.2, "top_k": 2, "frequency_penalty": 0.5, "ignore_eos": True},
        {"repeat_penalty": 1.5},
        {"temperature": 1.0, "grammar": "root ::= [a-z]{30}"},
    ],
    ids=lambda options: "-".join(options),
)
def test_the_same_seed_gives_the_same_sample(random_model, options):
    for seed in range(3):
        verified = random_model.ask(PROMPT, max_tokens=LENGTH, seed=seed, **options)
        assert outcome(verified) == outcome(slow(random_model, seed=seed, **options))


def test_a_cached_prefix_holds_no_guess_and_no_window(load_random, random_model):
    caching = load_random(cache_mb=64)
    first = caching.ask(PROMPT, max_tokens=LENGTH)
    again = caching.ask(PROMPT, max_tokens=LENGTH)
    assert again.cached_tokens == len(again.prompt_ids) - 1
    assert outcome(first) == outcome(again) == outcome(slow(random_model))

    # A raw prompt that goes on from an answer reuses the answer's keys too.
    spell = {"grammar": "root ::= [0-9]{40}", "max_tokens": 12}
    continued = f"<|im_start|>{caching.ask('<|im_start|>', raw=True, **spell).text}<box>"
    verified = caching.ask(continued, raw=True, max_tokens=LENGTH)
    assert verified.cached_tokens == 12
    assert outcome(verified) == outcome(slow(random_model, continued, raw=True))


def test_several_requests_at_once(load_random, random_model):
    prompts = [[tiny.picture(28 * size, 56, size), "Point to: a" + " b" * size] for size in range(1, 7)]
    model = load_random(parallel=4)
    streams = [model.stream(prompt, max_tokens=10 + 3 * n) for n, prompt in enumerate(prompts)]
    beside = model.stream(PROMPT, max_tokens=LENGTH, decode="fast")
    for n, (prompt, stream) in enumerate(zip(prompts, streams, strict=True)):
        assert outcome(stream.result()) == outcome(slow(random_model, prompt, max_tokens=10 + 3 * n))
    assert outcome(beside.result()) == outcome(random_model.ask(PROMPT, max_tokens=LENGTH, decode="fast"))


@pytest.mark.parametrize("closed", [True, False], ids=["closing-tag", "image-row"])
def test_a_prompt_that_ends_in_a_picture(random_model, monkeypatch, closed):
    """Without the closing tag, the window's first slot is a copy of an image row."""
    if not closed:
        tokenizer = type(random_model._family.tokenizer)
        encode = tokenizer.encode_stretches
        monkeypatch.setattr(tokenizer, "encode_stretches", lambda *given, limit=None: [*encode(*given)[:-1], []])
    prompt = ["Look: ", tiny.picture(84, 56)]
    verified = random_model.ask(prompt, raw=True, max_tokens=LENGTH)
    assert (verified.prompt_ids[-1] != random_model._family.placeholder) == closed
    assert outcome(verified) == outcome(slow(random_model, prompt, raw=True))


def test_a_prompt_of_several_chunks(load_random, random_model):
    chunked = load_random()
    chunked._decoder.rows_per_step = 5
    assert outcome(chunked.ask(PROMPT, max_tokens=LENGTH)) == outcome(slow(random_model))


def test_a_long_prompt(random_model):
    """Attention then works through several blocks of keys."""
    prompt = [tiny.picture(28, 28), "".join(np.random.default_rng(0).choice(list("0123456789"), 1100))]
    assert outcome(random_model.ask(prompt, max_tokens=LENGTH)) == outcome(slow(random_model, prompt))


def test_on_numpy(load, random_files):
    """BLAS rounds one row and twelve differently, so here the log-probabilities are only close."""
    model = load(*random_files(0, "f32"), backend="numpy")
    verified, expected = model.ask(PROMPT, max_tokens=LENGTH), slow(model)
    assert verified.output_ids == expected.output_ids
    assert verified.logprobs == pytest.approx(expected.logprobs, abs=1e-4)
