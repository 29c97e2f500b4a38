from functools import cache
from pathlib import Path

import pytest
import tiny

from visum import Message, ModelError, RequestError
from visum.checkpoint.sources import open_model
from visum.engine.messages import choose_template, render
from visum.families.registry import open_family
from visum.text.markers import unescape
from visum.text.parts import Text

A, B = Path("a.png"), Path("b.png")
USER, END, ASSISTANT = "<|im_start|>user\n", "<|im_end|>\n", "<|im_start|>assistant\n"
START = "<|startoftext|>"


@cache
def family():
    return open_family(open_model(tiny.checkpoint("lfm2-vl")))


def rendered(prompt, images=(), system=None, raw=False, template=None):
    parts = render(family(), choose_template(family(), template), prompt, images, system, raw)
    text = "".join(unescape(part.text) if isinstance(part, Text) else "@" for part in parts)
    return text, [part.source for part in parts if not isinstance(part, Text)]


def test_pictures_given_apart_go_first():
    assert rendered(["x", B, "y"], [A]) == (f"{START}{USER}@x@y{END}{ASSISTANT}", [A, B])


def test_pictures_given_apart_join_the_last_user_turn():
    turns = [Message("user", [B, "x"]), Message("assistant", "y"), Message("user", "z")]
    text = f"{START}<|im_start|>system\ns{END}{USER}@x{END}{ASSISTANT}y{END}{USER}@z{END}{ASSISTANT}"
    assert rendered(turns, [A], "s") == (text, [B, A])


@pytest.mark.parametrize("begun", ["", "The total is "])
def test_a_last_assistant_turn_is_continued(begun):
    assert rendered([Message("user", "x"), Message("assistant", begun)])[0] == f"{START}{USER}x{END}{ASSISTANT}{begun}"


def test_raw_prompts():
    assert rendered("x<image>y<image>", [A, B], raw=True) == ("x@y@", [A, B])
    assert rendered("x", [A], raw=True) == ("@x", [A])


def test_other_templates():
    assert rendered("x", [A], "s", template="vicuna")[0] == "s USER: @x ASSISTANT:"
    assert rendered("x", template="Q: {{ messages[0].content }} A:")[0] == "Q: x A:"
    with pytest.raises(RequestError, match=r"'llama9' is unsupported.*chatml"):
        rendered("x", template="llama9")
    with pytest.raises(ModelError, match="0 <image> markers for 1 pictures"):
        rendered("x", [A], template="{{ 'nothing' }}")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"prompt": "<image><image>", "images": [A], "raw": True}, "2 <image> markers for 1 pictures"),
        ({"prompt": "x", "system": "s", "raw": True}, "no system message"),
        ({"prompt": None}, "not NoneType"),
        ({"prompt": [Message("function", "x")]}, "roles"),
        ({"prompt": [Message("user", "x"), "y"]}, "only Messages"),
        ({"prompt": [Message("system", "x")]}, "no user turn"),
        ({"prompt": [A] * 257}, "limit of 256"),
        ({"prompt": "x" * 4_000_001}, "limit is 4,000,000"),
    ],
)
def test_refusals(arguments, message):
    with pytest.raises(RequestError, match=message):
        rendered(**arguments)
