"""--video, in `visum run` and `visum chat`."""

import io
import json
from pathlib import Path

import pytest
import tiny
from tiny.clips import lossless

import visum

CLIP = lossless(40, "1/2", 64, 48)


@pytest.fixture(autouse=True)
def clip(pictures):
    Path("a, b.MOV").write_bytes(CLIP)


@pytest.fixture(scope="module")
def qwen():
    return visum.load(tiny.checkpoint("qwen3-vl"), threads=1)


def test_flags_place_and_sample_it(answers, qwen, pictures):
    def run(*words):
        [answer] = answers("-m", tiny.checkpoint("qwen3-vl"), "-t", 1, *words)
        return answer["prompt_ids"], answer["logprobs"]

    def asked(*prompt):
        answer = qwen.ask(list(prompt), max_tokens=3)
        return answer.prompt_ids, answer.logprobs

    few = visum.Video(CLIP, max_frames=4)
    files = "--video", "a, b.MOV", "--image", "a.png", "--max-frames", 4
    assert run(*files, "-p", "Hi") == asked(few, pictures[0], "Hi")
    assert run(*files, "-p", "A<__media__>B<__media__>") == asked("A", few, "B", pictures[0])
    part = visum.Video(CLIP, fps=0.3, start=12.5, end=70)
    sampling = "--video-fps", 0.3, "--start", 12.5, "--end", "1:10"
    assert run("--video", "a, b.MOV", *sampling, "-p", "Hi") == asked(part, "Hi")


@pytest.mark.parametrize(
    ("words", "status", "message"),
    [
        (["--video", "gone.mp4"], 1, "gone.mp4 does not exist"),
        (["--video", "a.png"], 1, "a.png is PNG, not a video. Give it with --image"),
        (["--image", "a, b.MOV"], 1, "a, b.MOV is a video, not a picture. Give it with --video"),
        (["--video", "a, b.MOV", "--start", "2:00"], 1, "lasts 80 s"),
        (["--video", "a, b.MOV", "--fps", "0"], 1, "fps must be"),
        (["--video", "a, b.MOV", "--end", "soon"], 2, "not a time"),
        (["a, b.MOV"], 2, "--video before each video"),
        (["--image", "a.png", "--fps", "2"], 1, "apply only to --video"),
    ],
)
def test_mistakes_are_found_before_the_model_is_looked_for(command, words, status, message):
    done = command("run", "-m", "./no-such-model", "-p", "Hi", *words)
    assert (done.status, message in done.err) == (status, True), done.err


@pytest.mark.parametrize("flag", ["--image", "--video"])
def test_a_batch_says_how_it_takes_files(command, flag):
    assert "with no flag before them" in command("batch", "-m", "m", "-p", "Hi", flag, "a, b.MOV").err


@pytest.mark.parametrize("typed", ["/video a, b.MOV", "/image a, b.MOV"])
def test_a_chat_takes_one(command, qwen, monkeypatch, typed):
    monkeypatch.setattr("sys.stdin", io.StringIO(f"{typed}\nHi\n"))
    done = command("chat", "-m", tiny.checkpoint("qwen3-vl"), "-t", 1, "-n", 5, "--max-frames", 4)
    assert done.out.strip() == qwen.ask("Hi", videos=visum.Video(CLIP, max_frames=4), max_tokens=5).text.strip()


def test_info_says_which_models_take_it(command):
    facts = [json.loads(command("info", "-m", tiny.checkpoint(name), "--json").out) for name in ("qwen2-vl", "smolvlm")]
    assert [own["takes_video"] for own in facts] == [True, False]
