"""What a reply's text keeps and drops. A grammar makes the tiny models write what is needed."""

import shutil

import numpy as np
import pytest
import tiny
from PIL import Image
from server.harness import CHAT, bits, data_url, encoded, events, expected, image, load, serving, uncached
from tokenizers import Tokenizer

import visum
from visum import Message

SPACED = 'root ::= " 4 2"'
STOPS = ["</doctag>", "<|end_of_text|>"]


@pytest.fixture(autouse=True)
def no_trials(monkeypatch):
    """Each new grammar would start a Python."""
    monkeypatch.setattr("visum.server.answering.try_constraint", lambda options, seconds: None)


@pytest.fixture(scope="module")
def server():
    with serving(load()) as client:
        yield client


def content(response):
    if response.headers["content-type"] == "application/json":
        return response.json()["choices"][0]["message"]["content"]
    return "".join(chunk["choices"][0]["delta"].get("content") or "" for chunk in events(response))


def turns(*texts):
    return [{"role": ("user", "assistant")[index % 2], "content": text} for index, text in enumerate(texts)]


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("messages", "written", "shown"),
    [
        (turns("Hi"), " 4 2", "4 2"),
        (turns("Hi"), " the end", "the end"),
        (turns("Hi"), "  4", " 4"),
        (turns("Hi", ""), " 4 2", "4 2"),
        (turns("Hi", "It is"), " 4 2", " 4 2"),
    ],
)
def test_one_leading_space_is_dropped_unless_a_message_is_continued(server, stream, messages, written, shown):
    assert content(server.chat(messages=messages, grammar=f'root ::= "{written}"', stream=stream)) == shown


def test_logprobs_are_of_the_tokens_that_were_written(server):
    response = server.chat(grammar=SPACED)
    assert bits(response) == expected("Hello", grammar=SPACED)
    whole = response.json()["choices"][0]["logprobs"]["content"]
    assert "".join(token["token"] for token in whole) == " 4 2<end_of_utterance>"
    parts = [chunk["choices"][0]["logprobs"] for chunk in events(server.chat(grammar=SPACED, stream=True))]
    assert [token for part in parts if part for token in part["content"]] == whole


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(("skip", "shown"), [(None, "4 2"), (True, "4 2"), (False, "4 2<end_of_utterance>")])
def test_control_tokens_are_kept_on_request(server, stream, skip, shown):
    assert content(server.chat(grammar=SPACED, skip_special_tokens=skip, stream=stream)) == shown


@pytest.mark.parametrize("skip", [True, False])
@pytest.mark.parametrize(("name", "written"), [("smolvlm", " 42"), ("lfm2-vl", "42"), ("nanollava", "42")])
def test_an_answer_that_comes_back_is_found_in_the_cache(name, written, skip):
    """SmolVLM's template writes a space before an earlier answer, and the others do not."""
    with serving(load(name)) as server:
        first = server.chat("Hi", grammar=f'root ::= "{written}"', skip_special_tokens=skip)
        usage = server.chat(messages=turns("Hi", content(first), "More")).json()["usage"]
    assert usage["prompt_tokens_details"]["cached_tokens"] == first.json()["usage"]["total_tokens"] - 1


def test_an_earlier_answer_keeps_its_space_if_the_template_writes_none():
    wanted = expected([Message("user", "Hi"), Message("assistant", " 42"), Message("user", "More")], "lfm2-vl")
    with serving(uncached("lfm2-vl")) as server:
        assert bits(server.chat(messages=turns("Hi", " 42", "More"))) == wanted


@pytest.fixture(scope="module")
def doctags_server(tmp_path_factory):
    """Some of the tiny SmolVLM's unused control tokens become DocTags."""
    folder = shutil.copytree(tiny.checkpoint("smolvlm"), tmp_path_factory.mktemp("doctags") / "model")
    tags = {"<row_6_col_4>": "<doctag>", "<row_6_col_5>": "<fcel>", "<row_6_col_6>": "</doctag>"}
    for file in folder.glob("token*.json"):
        text = file.read_text(encoding="utf-8")
        for old, new in tags.items():
            text = text.replace(old, new)
        file.write_text(text, encoding="utf-8")
    opening, cell, closing = map(Tokenizer.from_file(str(folder / "tokenizer.json")).token_to_id, tags.values())
    grammar = f'start: <[{opening}]> <[{cell}]> "Süd" <[{closing}]> "!"'
    with serving(visum.load(folder, threads=1, context=1024), defaults={"grammar": grammar}) as client:
        yield client


@pytest.mark.parametrize(
    ("fields", "ending"),
    [
        ({"model": "ibm-granite/granite-docling-258M", "max_tokens": 4096, "skip_special_tokens": True}, "</doctag>!"),
        ({"model": "ibm/granite-docling:258m", "max_tokens": 8192, "stop": STOPS}, ""),
        ({"max_completion_tokens": 8192, "stop": STOPS, "skip_special_tokens": False, "stream": True}, ""),
        ({"stop": STOPS, "include_stop_str_in_output": True}, "</doctag>"),
        ({"stop": STOPS, "include_stop_str_in_output": True, "stream": True}, "</doctag>"),
    ],
)
def test_doclings_requests_get_their_doctags(doctags_server, fields, ending):
    page = encoded(np.asarray(Image.fromarray(tiny.picture(60, 80)).convert("RGBA")))
    parts = [image(data_url(page)), {"type": "text", "text": "Convert this page to docling."}]
    response = doctags_server.post(CHAT, json={"messages": turns(parts), "temperature": 0.0} | fields)
    assert content(response) == "<doctag><fcel>Süd" + ending
    if fields.get("stream"):  # without it, `requests` would decode the lines as Latin-1
        assert response.headers["content-type"].endswith("charset=utf-8")
