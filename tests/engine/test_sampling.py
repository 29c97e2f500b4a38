import math

import numpy as np
import pytest

from visum import RequestError
from visum.engine.decoder_runner import Prediction
from visum.engine.options import check_options
from visum.engine.sampling import Sampler, likeliest


def sampler(size, prompt=(), ends=(), top_p_first=False, **options):
    return Sampler(check_options(options), prompt, size, ends, top_p_first)


def prediction(logits):
    logits = np.array(logits, np.float32)
    return Prediction(logits, int(logits.argmax()), float(np.logaddexp.reduce(logits)))


def dense(chooser, logits, output=()):
    tokens, probabilities = chooser.distribution(chooser.adjusted(np.array(logits, np.float32), output))
    result = np.zeros(len(logits))
    result[tokens] = probabilities
    return result


def test_distribution_equals_transformers():
    torch = pytest.importorskip("torch")
    reference = pytest.importorskip("transformers.generation.logits_process")
    random = np.random.default_rng(0)
    for _ in range(200):
        logits = (random.normal(size=300) * random.choice([0.5, 3])).astype(np.float32)
        seen = random.integers(300, size=30).tolist()
        options = {
            "repeat_penalty": random.choice([0.8, 1.0, 1.3]),
            "temperature": random.choice([0.2, 1.0, 1.7]),
            "top_k": random.choice([1, 7, 50, 300, 1000]),
            "top_p": random.choice([0.0, 0.3, 0.95, 1.0]),
            "min_p": random.choice([0.0, 0.05, 0.5]),
        }
        stages = (
            "RepetitionPenaltyLogitsProcessor",
            *(f"{s}LogitsWarper" for s in ("Temperature", "TopK", "TopP", "MinP")),
        )
        scores = torch.tensor(logits[None]).double()
        for stage, value in zip(stages, options.values(), strict=True):
            scores = getattr(reference, stage)(value.item())(torch.tensor([seen]), scores)
        got = dense(sampler(300, seen[:20], **options), logits, seen[20:])
        np.testing.assert_allclose(got, scores.softmax(-1)[0].numpy(), rtol=1e-4, atol=1e-12, err_msg=str(options))


@pytest.mark.parametrize(
    ("options", "weights"),
    [
        ({"temperature": 1}, [4, 3, 2, 1]),
        ({"temperature": 0.5}, [16, 9, 4, 1]),
        ({"top_k": 2}, [4, 3, 0, 0]),
        ({"top_p": 0.75}, [4, 3, 2, 0]),
        ({"min_p": 0.6}, [4, 3, 0, 0]),
        ({"top_k": 3, "top_p": 0.75}, [4, 3, 0, 0]),
        ({"top_k": 3, "top_p": 0.75, "top_p_first": True}, [4, 3, 2, 0]),
        ({"logit_bias": {0: -math.inf, 3: math.log(5)}}, [0, 3, 2, 5]),
        ({"ignore_eos": True, "ends": [1, 99]}, [4, 0, 2, 1]),
        ({"temperature": 1e-320}, [1, 0, 0, 0]),
    ],
)
def test_filters(options, weights):
    assert dense(sampler(4, **options), np.log([4, 3, 2, 1])) == pytest.approx(np.divide(weights, sum(weights)))


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"repeat_penalty": 2}, [2, -8, 2, 4]),
        ({"repeat_penalty": 2, "repeat_last_n": 3}, [4, -8, 2, 4]),
        ({"repeat_penalty": 2, "repeat_last_n": 0}, [4, -4, 4, 4]),
        ({"presence_penalty": 1}, [4, -5, 3, 4]),
        ({"frequency_penalty": 1}, [4, -6, 3, 4]),
        ({"frequency_penalty": 1, "presence_penalty": 0.5, "repeat_last_n": 1}, [4, -4, 2.5, 4]),
    ],
)
def test_penalties(options, expected):
    logits = np.array([4, -4, 4, 4], np.float32)
    beyond_the_vocabulary = 4  # an image placeholder can be
    assert sampler(4, [beyond_the_vocabulary, 0], **options).adjusted(logits, [1, 1, 2]).tolist() == expected
    assert logits.tolist() == [4, -4, 4, 4]


def draws(count, **options):
    chooser, row = sampler(4, temperature=1, **options), prediction(np.log([4, 3, 2, 1]))
    return [chooser.choose(row, []) for _ in range(count)]


def test_draws_follow_the_distribution():
    assert np.bincount(draws(5000, seed=1, top_k=3), minlength=4) / 5000 == pytest.approx(
        [4 / 9, 3 / 9, 2 / 9, 0], 0.07
    )


def test_a_seed_fixes_the_draws():
    assert draws(100, seed=-5) == draws(100, seed=-5) != draws(100, seed=5)
    assert draws(100) != draws(100)


def test_greedy_choice_obeys_penalties_and_constraints():
    row = prediction([3, 2, 1])
    assert sampler(3, [0], repeat_penalty=2).choose(row, []) == 1
    assert sampler(3, ends=[0], ignore_eos=True).choose(row, []) == 1
    assert sampler(3).choose(row, [], np.array([False, False, True])) == 2
    with pytest.raises(RequestError, match="no token"):
        sampler(3, logit_bias={2: -math.inf}).choose(row, [], np.array([False, False, True]))


def test_a_bias_for_a_token_that_does_not_exist_is_refused():
    with pytest.raises(RequestError, match="from 0 to 2, not 3"):
        sampler(3, logit_bias={3: 1})


@pytest.mark.parametrize(("count", "expected"), [(0, []), (2, [1, 3]), (9, [1, 3, 2, 0])])
def test_likeliest(count, expected):
    assert likeliest(np.array([0.0, 5, 1, 5]), count).tolist() == expected
