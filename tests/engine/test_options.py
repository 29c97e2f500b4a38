import math

import numpy as np
import pytest

from visum import RequestError
from visum.checkpoint.settings import Settings
from visum.engine.options import check_options, with_sampling_defaults


def test_options_become_plain_values():
    checked = check_options({"max_tokens": np.int64(3), "top_p": np.float32(0.5), "stop": "x", "seed": None})
    assert checked == {"max_tokens": 3, "top_p": 0.5, "stop": ("x",)}
    assert (type(checked["max_tokens"]), type(checked["top_p"])) == (int, float)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"max_new_tokens": 1}, r"no option 'max_new_tokens'. Did you mean max_tokens\?"),
        ({"repetition_penalty": 1}, "Did you mean repeat_penalty"),
        ({"response_format": {}}, "Did you mean schema"),
        ({"colour": 1}, "The options are max_tokens, "),
        ({"schema": list[int]}, r"RootModel\[list\[int\]\]"),
        ({"tools": [{"name": "f", "parameters": int}]}, "model_json_schema"),
        ({"max_tokens": -1}, "max_tokens must be a whole number of at least 0, not -1"),
        ({"max_tokens": 1.5}, "whole number"),
        ({"max_tokens": True}, "not True"),
        ({"temperature": math.nan}, "not nan"),
        ({"temperature": math.inf}, "not inf"),
        ({"temperature": "0"}, "not '0'"),
        ({"top_p": 95}, "from 0 to 1, not 95"),
        ({"repeat_penalty": 0}, "from 0.01 to 100"),
        ({"stop": ["a", ""]}, "stop takes"),
        ({"stop": ["a"] * 65}, "up to 64"),
        ({"stop": [1]}, "stop takes"),
        ({"logit_bias": {"5": 1}}, "a token in logit_bias"),
        ({"logit_bias": {5: math.inf}}, "a logit bias"),
        ({"decode": "quick"}, "slow, fast, hybrid, verified"),
        ({"schema": "{}"}, "schema must be a mapping"),
        ({"schema": {}, "grammar": ""}, "cannot both"),
        ({"schema": {}, "ignore_eos": True}, "ignore_eos"),
    ],
)
def test_refusals(options, message):
    with pytest.raises(RequestError, match=message):
        check_options(options)


SAMPLED = {"do_sample": True, "temperature": 0.7, "repetition_penalty": 1.1, "top_p": None}
FROM_CHECKPOINT = {"temperature": 0.7, "top_k": 50, "top_p": 1, "min_p": 0, "repeat_penalty": 1.1}


@pytest.mark.parametrize(
    ("generation", "given", "added"),
    [
        ({}, {}, {}),
        (SAMPLED | {"do_sample": False}, {}, {"repeat_penalty": 1.1}),
        (SAMPLED | {"do_sample": False}, {"repeat_penalty": 1}, {}),
        (
            {"stop_strings": "USER:", "visum_options": {"repeat_last_n": 64}},
            {},
            {"stop": ("USER:",), "repeat_last_n": 64},
        ),
        ({}, {"seed": 1, "top_k": 0, "top_p": 1.0, "repeat_penalty": 1.2}, {}),
        ({}, {"top_k": 40}, {"temperature": 1}),
        ({}, {"top_p": 0.9, "temperature": 0}, {}),
        (SAMPLED, {}, FROM_CHECKPOINT),
        (SAMPLED, {"top_k": 0, "temperature": 2}, FROM_CHECKPOINT),
        (SAMPLED, {"temperature": 0}, {"repeat_penalty": 1.1}),
    ],
)
def test_sampling_defaults(generation, given, added):
    assert with_sampling_defaults(given, Settings(generation, "generation_config.json")) == added | given
