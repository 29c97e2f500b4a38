"""`ask_many` gives the answers that `ask` gives, in order."""

import io
import itertools

import numpy as np
import pytest
import tiny
from PIL import Image, ImageSequence

import visum
from visum.api.runner import READERS

A, B, C = (tiny.picture(40, 40, seed) for seed in range(3))
TURNS = [visum.Message("system", "Be brief."), visum.Message("user", "Read it.")]
SHORT = {"max_tokens": 3, "ignore_eos": True}
SLOTS = 3


@pytest.fixture(scope="module")
def model():
    return visum.load(tiny.checkpoint("lfm2-vl"), threads=1, parallel=SLOTS, cache_mb=0)


def frames():
    """Pillow gives one and the same object for each frame."""
    file = io.BytesIO()
    Image.fromarray(A).save(file, "TIFF", save_all=True, append_images=[Image.fromarray(B)])
    return ImageSequence.Iterator(Image.open(file))


@pytest.mark.parametrize(
    ("prompts", "images", "alone"),
    [
        (["a", [B, "b"], TURNS], None, [("a", None), ([B, "b"], None), (TURNS, None)]),
        ("a", [A, [B, C], None], [("a", A), ("a", [B, C]), ("a", None)]),
        (TURNS, np.stack([A, B]), [(TURNS, A), (TURNS, B)]),
        ("a", frames(), [("a", A), ("a", B)]),
        (["a", "b"], A, [("a", A), ("b", A)]),
        (iter("ab"), [[A, B]], [("a", [A, B]), ("b", [A, B])]),
        (iter("ab"), iter([A, B]), [("a", A), ("b", B)]),
        ("a", [], []),
        ("a", A, [("a", A)]),
    ],
)
def test_the_pairing(model, prompts, images, alone):
    answers = [answer.logprobs for answer in model.ask_many(prompts, images, **SHORT)]
    assert answers == [model.ask(*question, **SHORT).logprobs for question in alone]


@pytest.mark.filterwarnings("ignore:.*frames")
def test_one_prompt_about_many_videos(model, tmp_path):
    pytest.importorskip("av", reason="needs the video extra")
    clips = [tmp_path / "a.gif", tmp_path / "b.gif"]
    for clip, (first, second) in zip(clips, [(A, B), (C, A)], strict=True):
        Image.fromarray(first).save(clip, save_all=True, append_images=[Image.fromarray(second)], duration=1000)
    expected = [model.ask("a", videos=clip, **SHORT).logprobs for clip in clips]
    assert [answer.logprobs for answer in model.ask_many("a", videos=clips, **SHORT)] == expected
    assert expected[0] != expected[1]


def test_the_answers_are_a_list_that_outlives_the_model():
    with visum.load(tiny.checkpoint("lfm2-vl"), threads=1) as model:
        answers, expected = model.ask_many(["a", "b"], **SHORT), model.ask("b", **SHORT)
    assert (len(answers), answers[1].logprobs) == (2, expected.logprobs)


def test_steps_are_shared_and_a_late_first_answer_keeps_its_place(model, monkeypatch):
    prompts, options = ["Count. " * 400, *map(str, range(12))], {"max_tokens": 40, "ignore_eos": True}
    expected, step, sharers = [model.ask(prompt, **options).logprobs for prompt in prompts], model._decoder.step, []
    monkeypatch.setattr(model._decoder, "step", lambda spans: sharers.append(len(spans)) or step(spans))
    assert [answer.logprobs for answer in model.ask_many(prompts, **options)] == expected
    assert max(sharers) > 1


def test_an_endless_supply_is_taken_only_as_slots_come_free_and_leaving_stops_the_work(model):
    numbers = itertools.count()
    answers = model.ask_each(map(str, numbers), max_tokens=60, ignore_eos=True, speculate=False)
    next(answers)
    assert next(numbers) <= 2 * (SLOTS + READERS)
    answers.close()
    assert not any(request.alive for request in (*model._engine.scheduler.active, *model._engine.scheduler.waiting))


def test_a_bad_item_loses_nothing(model):
    images, expected = [A, "missing.png", B], [model.ask("a", image, **SHORT).logprobs for image in (A, B)]
    first, error, last = model.ask_many("a", images, return_exceptions=True, **SHORT)
    assert ([first.logprobs, last.logprobs], type(error), error.__traceback__) == (expected, visum.ImageError, None)
    answers = model.ask_each("a", images, **SHORT)
    assert next(answers).logprobs == expected[0]
    with pytest.raises(visum.ImageError, match=r"missing\.png"):
        next(answers)


@pytest.mark.parametrize(("prompts", "images"), [("abc", [A, B]), ("ab", [A, B, C])])
def test_uneven_iterators_raise_after_the_pairs_that_there_are(model, prompts, images):
    answers = model.ask_each(iter(prompts), iter(images), **SHORT)
    assert len(list(itertools.islice(answers, 2))) == 2
    with pytest.raises(visum.RequestError, match="ran out before"):
        next(answers)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"prompts": ["a", "b"], "images": [A, B, C]}, "2 and 3 entries"),
        ({"prompts": {"a", "b"}}, "the type set"),
        ({"prompts": "a", "images": 3}, "the type int"),
        ({"prompts": "a", "top_p": 2}, "top_p must be"),
    ],
)
def test_a_mistake_in_the_whole_call_raises_at_the_call(model, arguments, cause):
    with pytest.raises(visum.RequestError, match=cause):
        model.ask_each(**arguments, return_exceptions=True)
