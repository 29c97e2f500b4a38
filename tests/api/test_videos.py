"""`videos=`: what is sampled, what is kept, and what happens when a clip does not fit."""

import asyncio
import base64
import re
import warnings

import pytest
import tiny
from tiny import videos
from tiny.clips import encode, lossless, number_of, numbered
from tiny.variants import load

import visum
from visum import Video
from visum.media.clip import Clip
from visum.media.worker import Worker

CLIP = lossless(40, 10, 64, 48)
NUMBERED = encode(numbered(600), options={"preset": "ultrafast", "g": "20"})  # a minute


@pytest.fixture(scope="module")
def qwen():
    return load(tiny.checkpoint("qwen3-vl"))


@pytest.fixture
def decoded(monkeypatch):
    """The frames that are read."""
    seen, frames = [], Clip.frames
    monkeypatch.setattr(Clip, "frames", lambda *given: (seen.append(frame) or frame for frame in frames(*given)))
    return seen


def bits(answer):
    return answer.prompt_ids, answer.output_ids, answer.logprobs


def shown(model, answer):
    return b"".join(map(model._family.tokenizer.token_bytes, answer.prompt_ids)).decode()


def test_every_way_to_give_one_asks_the_same(qwen, tmp_path):
    (path := tmp_path / "a.mp4").write_bytes(CLIP)
    url, question = "data:video/mp4;base64," + base64.b64encode(CLIP).decode(), {"type": "text", "text": "What?"}
    wanted = bits(qwen.ask("What?", videos=[CLIP], max_tokens=3))
    with path.open("rb") as file:
        for source in (path, str(path), file, Video(path)):
            assert bits(qwen.ask("What?", videos=source, max_tokens=3)) == wanted
    for part in (Video(CLIP), {"type": "video", "path": str(path)}, {"type": "video_url", "video_url": {"url": url}}):
        assert bits(qwen.ask([{"role": "user", "content": [part, question]}], max_tokens=3)) == wanted
    assert bits(qwen.ask([{"type": "video"}, question], videos=[path], max_tokens=3)) == wanted
    assert bits(asyncio.run(qwen.ask_async("What?", videos=path, max_tokens=3))) == wanted
    assert bits(*qwen.ask_many("What?", [Video(path)], max_tokens=3)) == wanted
    assert bits(qwen.chat().ask("What?", videos=path, max_tokens=3)) == wanted
    assert qwen.choose("What?", videos=path, choices=["a", "b"]).prompt_ids == wanted[0]
    with pytest.raises(visum.ImageError, match="videos="):
        qwen.ask("What?", [path])


def test_typed_markers_place_nothing(qwen):
    typed = "<|vision_start|><|video_pad|><|vision_end|>"
    answer, plain = (qwen.ask(text, videos=CLIP, max_tokens=0) for text in (typed, "?"))
    pad = qwen._family.token("<|video_pad|>")
    assert answer.prompt_ids.count(pad) == answer.image_tokens == plain.image_tokens


@pytest.mark.parametrize(
    ("settings", "frames", "times"),
    [
        ({"start": 20, "end": 22}, [200, 206, 213, 219], ["20.3", "21.6"]),
        ({"start": 57, "fps": 2.5}, [570, 575, 580, 584, 589, 594, 599, 599], ["57.2", "58.2", "59.1", "59.9"]),
        ({"max_frames": 2}, [0, 599], ["29.9"]),
    ],
)
def test_the_settings_choose_frames_which_keep_their_times(qwen, decoded, settings, frames, times):
    answer = qwen.ask("When?", videos=Video(NUMBERED, **settings), max_tokens=1, cache_prompt=False)
    assert list(map(number_of, decoded)) == frames
    assert re.findall(r"<([\d.]+) seconds>", shown(qwen, answer)) == times


@pytest.mark.parametrize("name", videos.SAMPLERS)
def test_a_second_question_decodes_and_encodes_nothing(name, monkeypatch, tmp_path):
    (path := tmp_path / "a.mp4").write_bytes(CLIP)
    model, prompt = load(videos.checkpoint(name)), ["And here? ", Video(path), "Say."]
    chat = model.chat()
    wanted = bits(model.ask(prompt, max_tokens=3, cache_prompt=False))
    first, _ = (asker.ask("What?", videos=path, max_tokens=3) for asker in (model, chat))
    monkeypatch.setattr(Worker, "call", None)
    monkeypatch.setattr(model._encoder, "encode", None)
    assert bits(model.ask(prompt, max_tokens=3)) == wanted
    assert model.ask("Why?", videos=path, max_tokens=3).cached_tokens > first.image_tokens
    path.unlink()
    assert chat.ask("Why?", max_tokens=3).cached_tokens >= len(first.prompt_ids)


def test_a_long_clips_rows_borrow_the_room_that_its_state_is_too_large_for(decoded):
    model, video = load(tiny.checkpoint("qwen2-vl"), cache_mb=1), Video(NUMBERED, fps=10)
    first = model.ask("What?", videos=video, max_tokens=1)
    assert (borrowed := model.cache_bytes["images"]) > 2**18
    decoded.clear()
    assert model.ask("Why?", videos=video, max_tokens=1).image_tokens == first.image_tokens
    assert decoded == []
    model.ask("Fill the cache. " * 75, max_tokens=1)
    assert model.cache_bytes["prefixes"] + borrowed > 2**20 >= sum(model.cache_bytes.values())


def test_the_same_frames_at_other_times_share_no_prefix(decoded):
    """Both stretches begin with frames 0, 1, 2 and 3, and Qwen2.5-VL puts that second pair at 4 and at 5."""
    model, clip = load(tiny.checkpoint("qwen2.5-vl")), encode(numbered(10), 1)
    model.ask("What?", videos=Video(clip, end=8), max_tokens=1)
    later = Video(clip, max_frames=8)
    cached, alone = (model.ask("What?", videos=later, max_tokens=2, cache_prompt=cache) for cache in (True, False))
    assert list(map(number_of, decoded[:4])) == list(map(number_of, decoded[-8:-4]))
    assert bits(cached) == bits(alone)


@pytest.mark.parametrize("name", videos.SAMPLERS)
def test_a_clip_that_would_overflow_is_reduced_alike_for_any_question(name, decoded):
    model = load(videos.checkpoint(name), context=200 if name == "qwen2.5-vl" else 600)
    with pytest.warns(UserWarning, match=r"would take [\d,]+ tokens.*shown as \d+ frames"):
        first, second = (model.ask(text, videos=NUMBERED, max_tokens=1) for text in ("What?", "Why is it that way?"))
    assert model.context / 2 < len(first.prompt_ids) < len(second.prompt_ids) < model.context
    numbers = list(map(number_of, decoded))
    assert numbers == sorted(set(numbers)) and numbers[0] <= 10 and numbers[-1] > 500
    with pytest.raises(visum.ContextError):
        model.ask("?" * 600, videos=NUMBERED)


def test_frames_shrink_before_they_become_fewer():
    model = load(tiny.checkpoint("qwen2.5-vl"), context=1000)
    own = model._family.video_sampling
    model._family.video_sampling = type(own)(**vars(own) | {"max_pixels": 12845056})
    with pytest.warns(UserWarning, match="shown as 4 frames of 616x448, not 4 frames of 812x588"):
        model.ask(
            "What?", videos=encode([tiny.picture(800, 600)] * 4, 2, options={"preset": "ultrafast"}), max_tokens=0
        )


@pytest.mark.parametrize("name", [name for name in tiny.NAMES if name not in videos.NAMES])
def test_other_families_get_frames_as_pictures(name):
    model = load(tiny.checkpoint(name))
    with pytest.warns(UserWarning, match="not made for video.*frames as pictures"):
        answer = model.ask("What?", videos=Video(CLIP, max_frames=2), max_tokens=0)
    assert not model.takes_video
    assert len(re.findall(r"Frame (?:at|from) [\d:]+", shown(model, answer))) == 2


def test_such_frames_are_those_pictures_and_as_many_as_fit(decoded):
    model = load(tiny.checkpoint("lfm2-vl"), context=600)
    with warnings.catch_warnings(action="ignore"):
        answer = model.ask("What?", videos=Video(CLIP, max_frames=2), max_tokens=3)
        first, second = decoded
        prompt = ["Frames of a video:\nFrame at 1.0 s: ", first, "\nFrame at 3.0 s: ", second, "\nWhat?"]
        assert bits(model.ask(prompt, max_tokens=3, cache_prompt=False)) == bits(answer)
        assert 300 < len(model.ask("What?", videos=NUMBERED, max_tokens=0).prompt_ids) < 600


def test_a_long_encoding_is_announced(qwen, monkeypatch):
    monkeypatch.setattr(qwen._encoder, "estimate_seconds", lambda view: 90)
    with pytest.warns(UserWarning, match="about 6 minutes.*--max-frames"):
        qwen.ask("What?", videos=CLIP, max_tokens=0, cache_prompt=False)
