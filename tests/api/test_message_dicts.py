"""Messages as OpenAI's client and transformers write them give the answer that Messages give."""

import base64
import io
from pathlib import Path

import pytest
from PIL import Image

import visum
from visum import Message, ToolCall

PATH = Path(__file__).parents[1] / "tiny/line.png"
BASE64 = base64.b64encode(PATH.read_bytes()).decode()
URL = f"data:image/png;base64,{BASE64}"
OPTIONS = {"max_tokens": 2, "image_max_tokens": 64}


def outcome(asker, prompt, *images):
    answer = asker.ask(prompt, *images, **OPTIONS)
    return answer.prompt_ids, answer.logprobs


@pytest.mark.parametrize(
    "part",
    [
        {"type": "image_url", "image_url": {"url": URL, "detail": "auto"}},
        {"type": "image_url", "image_url": URL},
        {"type": "image", "image": Image.open(PATH).copy()},
        {"type": "image", "image": str(PATH)},
        {"type": "image", "image": PATH.as_uri()},
        {"type": "image", "url": URL},
        {"type": "image", "path": PATH},
        {"type": "image", "base64": BASE64},
        {"type": "image"},
    ],
    ids=range(9),
)
def test_a_picture_in_each_form(model, part):
    parts, apart = ["See ", part, {"type": "text", "text": "Read it."}], [str(PATH)] * (len(part) == 1)
    expected = outcome(model, ["See ", PATH, "Read it."])
    assert outcome(model, [{"role": "user", "content": parts}], apart) == expected
    assert outcome(model.chat(), parts, apart) == expected


def test_low_detail_gives_that_picture_the_small_budget(model):
    file = io.BytesIO()
    Image.open(PATH).resize((900, 900)).save(file, "PNG")
    url = f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"
    low, high = ({"type": "image_url", "image_url": {"url": url, "detail": detail}} for detail in ("low", "high"))
    small = model.ask([high], max_tokens=0, image_max_tokens=model._family.preprocessing.small_budget).image_tokens
    usual = model.ask([high], max_tokens=0).image_tokens
    assert small < usual
    for asker in (model, model.chat()):
        assert asker.ask([low, high], max_tokens=0).image_tokens == small + usual


def test_a_whole_conversation(model):
    call = {"id": "1", "type": "function", "function": {"name": "look", "arguments": '{"at":"caf\\u00e9"}'}}
    dicts = [
        {"role": "developer", "content": "Be brief."},
        {"role": "user", "content": "What is there?", "name": "Ann"},
        {"role": "assistant", "content": None, "tool_calls": [call], "refusal": None, "annotations": []},
        {"role": "tool", "tool_call_id": "1", "content": [{"type": "image_url", "image_url": {"url": URL}}]},
    ]
    messages = [
        Message("system", "Be brief."),
        Message("user", "What is there?"),
        Message("assistant", "", tool_calls=[ToolCall("look", {"at": "café"}, "1")]),
        Message("tool", [PATH], tool_call_id="1"),
    ]
    assert outcome(model, dicts) == outcome(model.chat(), dicts) == outcome(model, messages)
    assert outcome(model, dicts[1]) == outcome(model, "What is there?")


def calling(arguments):
    call = {"function": {"name": "f", "arguments": arguments}}
    return [{"role": "user", "content": "?"}, {"role": "assistant", "tool_calls": [call]}, {"role": "tool"}]


@pytest.mark.parametrize(
    ("prompt", "cause"),
    [
        ([{"type": "image_url", "image_url": {"url": "https://example.invalid/a.png"}}], "fetches nothing"),
        ([{"type": "image", "url": "HTTP://example.invalid/a.png"}], "fetches nothing"),
        ([{"type": "image_url", "image_url": PATH.as_uri()}], "not a data URL"),
        ([{"type": "image_url", "image_url": "data:image/png;base64,@@"}], "not valid base64"),
        ([{"type": "video_url", "video_url": {"url": URL, "detail": "low"}}], "image_max_tokens"),
        ([{"type": "image", "image": PATH, "max_pixels": 100}], "unsupported key 'max_pixels'"),
        ([{"type": "image", "image": PATH, "url": URL}], "both image and url"),
        ([{"type": "image"}], "1 image parts hold no picture"),
        ([{"type": "input_audio"}], "the type 'input_audio'"),
        ([{"type": "text"}], "needs a string"),
        ([{"role": "user", "content": "?", "images": [BASE64]}], "unsupported key 'images'"),
        ([{"role": "robot", "content": "?"}], "the role 'robot'"),
        ([{"role": "user", "content": {"a": 1}}], "not dict"),
        ([{"role": "user", "content": "?"}, {"role": "tool", "content": {"a": 1}}], "json.dumps"),
        (calling('{"a": '), "call of f are not valid JSON"),
        (calling("[1]"), "must be a JSON object"),
    ],
)
def test_refusals(model, prompt, cause):
    with pytest.raises(visum.Error, match=cause):
        model.ask(prompt)


def test_a_conversation_does_not_continue_an_answer(model):
    with pytest.raises(visum.RequestError, match="must end with a user's or a tool's"):
        model.chat().ask([Message("user", "?"), Message("assistant", "It")])
