"""SmolVLM-256M's published weights, against transformers' greedy float32 answers."""

import numpy as np
import pytest
import tiny

import visum

pytestmark = pytest.mark.real_weights


@pytest.fixture(scope="module")
def model():
    return visum.load("HuggingFaceTB/SmolVLM-256M-Instruct")


@pytest.mark.parametrize("name", ["picture", "text-only"])
def test_fast_stays_close_to_the_reference(model, name):
    case = tiny.case("smolvlm-256m", name)
    ids = case.output_ids[:-1]  # the last may be the end token
    forced = "start: " + " ".join(f"<[{token}]>" for token in ids)  # or a near tie would part the two answers
    answer = model.ask(case.prompt, grammar=forced, max_tokens=len(ids), image_max_tokens=64)
    assert (answer.prompt_ids, answer.output_ids) == (case.prompt_ids, ids)
    shifts = np.abs(np.subtract(answer.logprobs, case.logprobs[:-1]))
    assert shifts.mean() < 0.02
    assert shifts.max() < 0.1


def test_digits_are_split_as_tokenizer_json_says(model):
    """transformers 5.27 drops the file's digit split, and so has 198, 198 for the two line breaks."""
    assert model.ask("a\n\n1. b", raw=True, max_tokens=1).prompt_ids == [81, 1116, 33, 30, 278]


def test_every_published_key_is_known(model):
    assert model._family.unknown_keys == []
