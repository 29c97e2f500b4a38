import numpy as np
import pytest
import tiny

import visum
from visum.engine.caches import ImageCache

FAMILIES = ["smolvlm", "lfm2-vl"]  # the second has convolution state
PICTURE = tiny.picture(200, 120)


def load(name="smolvlm", **settings):
    return visum.load(tiny.checkpoint(name), **{"backend": "cpu", "precision": "exact", "threads": 1} | settings)


def bits(answer):
    return answer.output_ids, answer.logprobs


def count_encodes(model, monkeypatch):
    calls, encode = [], model._encoder.encode
    monkeypatch.setattr(model._encoder, "encode", lambda views: calls.append(1) or encode(views))
    return calls


@pytest.mark.parametrize("name", FAMILIES)
def test_a_second_question_reuses_the_picture_and_keeps_its_answer(name, monkeypatch):
    model, fresh = load(name), load(name, cache_mb=0)
    encodes = count_encodes(model, monkeypatch)
    assert model.ask([PICTURE, "What is it?"], max_tokens=8).cached_tokens == 0
    for question in ("Read it.", "What is it?", "Read it. Now."):
        answer = model.ask([PICTURE, question], max_tokens=8)
        assert answer.image_tokens <= answer.cached_tokens < len(answer.prompt_ids)
        assert bits(answer) == bits(fresh.ask([PICTURE, question], max_tokens=8))
    moved = ["Another start. ", PICTURE]
    assert bits(model.ask(moved, max_tokens=8)) == bits(fresh.ask(moved, max_tokens=8))
    assert len(encodes) == 1


@pytest.mark.parametrize("name", FAMILIES)
def test_a_question_reuses_the_prompt_of_an_answer_that_is_still_running(name):
    model = load(name)
    running = model.stream([PICTURE, "Talk."], ignore_eos=True, max_tokens=500)
    next(running)
    answer = model.ask([PICTURE, "Read it."], max_tokens=8)
    assert answer.cached_tokens >= answer.image_tokens
    assert bits(answer) == bits(load(name, cache_mb=0).ask([PICTURE, "Read it."], max_tokens=8))


def test_equal_long_prompts_that_arrive_together_are_read_once():
    model = load(context=8192)
    streams = [model.stream("word " * 700, max_tokens=2) for _ in range(3)]
    first, *others = (stream.result() for stream in streams)
    assert all(other.cached_tokens > len(first.prompt_ids) / 2 and bits(other) == bits(first) for other in others)


@pytest.mark.parametrize("name", FAMILIES)
def test_pictures_that_differ_in_one_value_or_in_shape_share_nothing(name, monkeypatch):
    model, fresh = load(name), load(name, cache_mb=0)
    encodes = count_encodes(model, monkeypatch)
    altered = PICTURE.copy()
    altered[-1, -1, -1] ^= 128
    for picture in (PICTURE, altered, PICTURE.reshape(200, 120, 3)):
        answer = model.ask([picture, "Read it."], max_tokens=4)
        assert answer.cached_tokens <= answer.prompt_ids.index(model._family.placeholder)
        assert bits(answer) == bits(fresh.ask([picture, "Read it."], max_tokens=4))
    assert len(encodes) == 3


def test_the_image_budget_is_part_of_the_key():
    model = load("lfm2-vl")
    full = model.ask([PICTURE, "Read it."], max_tokens=4)
    options = {"max_tokens": 4, "image_max_tokens": full.image_tokens - 1}
    small = model.ask([PICTURE, "Read it."], **options)
    assert bits(small) == bits(load("lfm2-vl").ask([PICTURE, "Read it."], **options)) != bits(full)


def test_the_budget_holds_and_the_newest_entries_stay():
    model = load(cache_mb=1)
    for seed in range(30):
        model.ask([tiny.picture(200, 120, seed), "Read it."], max_tokens=2)
        assert 0 < model._caches.images.nbytes + model._caches.prefixes.nbytes <= 1 << 20
    newest, oldest = (model.ask([tiny.picture(200, 120, seed), "Again."], max_tokens=1) for seed in (29, 0))
    assert oldest.cached_tokens < oldest.image_tokens <= newest.cached_tokens


def test_a_short_prompt_is_not_charged_for_the_long_one_that_it_began_like():
    model = load(context=8192)
    model.ask("word " * 1000, max_tokens=1)
    long = model._caches.prefixes.nbytes
    assert model.ask("Hello", max_tokens=1).cached_tokens > 0
    assert model._caches.prefixes.nbytes - long < long / 2


def test_the_least_recently_used_picture_goes_first():
    rows = np.zeros((1, 10), np.float32)
    cache = ImageCache(2 * rows.nbytes)
    cache.put(b"a", rows)
    cache.put(b"b", rows)
    cache.get(b"a")
    cache.put(b"c", rows)
    cache.put(b"too large", np.zeros((3, 10), np.float32))
    assert [key for key in (b"a", b"b", b"c", b"too large") if cache.get(key) is not None] == [b"a", b"c"]
