"""Windows, scaled rotary positions and biases, against transformers."""

import pytest
import tiny
from tiny.families.llama_options import OPTIONS
from tiny.variants import ask, assert_matches, copy, edit_json, load, shift

every_option = pytest.mark.parametrize("name", OPTIONS)


@every_option
def test_from_the_checkpoint(name):
    assert_matches(load(tiny.checkpoint(name)), tiny.cases(name))


@every_option
def test_after_conversion(name):
    assert_matches(load(*tiny.gguf_pair(name)), tiny.cases(name))


@every_option
def test_the_option_has_a_say_in_the_stored_answer(name):
    (case,) = tiny.cases(name)
    assert shift(ask(load(tiny.checkpoint("smolvlm")), case), case) > 0.01


@pytest.mark.parametrize("name", ["rope-linear", "rope-llama3", "rope-yarn-tuned"])
def test_the_spelling_of_transformers_5(name, tmp_path):
    folder = copy(name, tmp_path)
    with edit_json(folder / "config.json") as config:
        text = config["text_config"]
        text["rope_parameters"] = text.pop("rope_scaling") | {"rope_theta": text.pop("rope_theta")}
    assert_matches(load(folder), tiny.cases(name))


def test_mistrals_context_goes_past_its_window():
    assert load(tiny.checkpoint("mistral-window")).context == load(*tiny.gguf_pair("mistral-window")).context == 8192
