"""What make_answers.py stored."""

import json
from pathlib import Path

import numpy as np
import tiny

FOLDER = Path(__file__).with_name("adapters")
PROMPT = [[70, 50, 3], "What is this?"]


def answers():
    return json.loads(FOLDER.with_name("answers.json").read_text())


def ask(model):
    return model.ask(tiny.prompt_of(PROMPT), max_tokens=8, temperature=0)


def assert_answers_as(model, name):
    answer, expected = ask(model), answers()[name]
    assert list(answer.output_ids) == expected["output_ids"]
    np.testing.assert_allclose(answer.logprobs, expected["logprobs"], atol=2e-4)
