import io
import json
import wave
from pathlib import Path

import pytest
import tiny
from api.thinkers import OPEN_UNLESS_OFF, script, thinker


@pytest.fixture
def thinking(command, monkeypatch):
    script(monkeypatch, thinker(monkeypatch), "Hm.\n</think>\n\nOk")
    source = "-m", tiny.checkpoint("qwen3-vl"), "--chat-template", OPEN_UNLESS_OFF
    return lambda name, *words: command(name, *source, *words)


def test_reasoning_goes_to_standard_error(thinking, monkeypatch):
    done = thinking("run", "-p", "Hi")
    assert (done.out, done.err) == ("Ok\n", "Thinking: Hm.\n\n")
    done = thinking("run", "-p", "Hi", "--json")
    assert (json.loads(done.out)["reasoning"], json.loads(done.out)["text"], done.err) == ("Hm.", "Ok", "")
    assert "only reasoning" in thinking("run", "-p", "Hi", "-n", 2).err
    cut = json.loads(thinking("run", "-p", "Hi", "--json", "-n", 9, "--reasoning-budget", 0).out)
    assert cut["text"] and not cut.get("reasoning")
    monkeypatch.setattr("sys.stdin", io.StringIO("Hi\nAgain\n"))
    done = thinking("chat")
    assert (done.out, done.err) == ("Ok\n" * 2, "Thinking: Hm.\n\n" * 2)


@pytest.mark.parametrize(
    ("words", "options"),
    [
        ("--think off", {"think": False}),
        ("--think off -rea auto --reasoning-format deepseek --reasoning-budget -1", {}),
        ("--reasoning-effort low", {"template_arguments": {"reasoning_effort": "low"}}),
        (
            '--chat-template-kwargs {"note":"N"} --chat-template-kwargs {"enable_thinking":false}',
            {"think": False, "template_arguments": {"note": "N"}},
        ),
    ],
)
def test_flags(thinking, monkeypatch, words, options):
    done = thinking("run", "-p", "Hi", "--json", "-n", 1, *words.split())
    assert json.loads(done.out)["prompt_ids"] == thinker(monkeypatch).ask("Hi", max_tokens=0, **options).prompt_ids


@pytest.mark.parametrize(
    ("words", "status", "message"),
    [
        ("--think maybe", 2, "not on, off or auto"),
        ("--reasoning-format none", 2, "would change the answer"),
        ("--audio a.wav", 2, "no audio"),
        ("--chat-template-kwargs {a:1}", 1, "not valid JSON"),
        ("--chat-template-kwargs []", 1, "not a JSON object"),
    ],
)
def test_bad_flags_are_refused_before_the_model_is_sought(command, words, status, message):
    done = command("run", "-m", "missing.gguf", "-p", "Hi", *words.split())
    assert done.status == status and message in done.err


def test_audio_is_refused_by_name(command):
    with wave.open("a.wav", "wb") as file:
        file.setparams((1, 2, 16000, 0, "NONE", ""))
        file.writeframes(bytes(320))
    Path("a.mp3").write_bytes(b"ID3\4\0" + bytes(99))
    Path("a.m4a").write_bytes(b"\0\0\0\x1cftypM4A \0\0\0\0M4A isommp42")
    for kind in ("WAV", "MP3", "M4A"):
        done = command("run", "-m", "missing.gguf", "-p", "Hi", "--image", f"a.{kind.lower()}")
        assert done.status == 1 and f"a.{kind.lower()} is audio ({kind})" in done.err
