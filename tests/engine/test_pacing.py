"""How time is shared, on a clock that only the work moves."""

import math
import threading
from itertools import pairwise

import pytest
import tiny

from visum.api.loading import check_and_open_backends, load_on
from visum.api.stream import next_event
from visum.backends.turns import Turns
from visum.engine.pacing import Pacer

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
TALK = {"ignore_eos": True, "max_tokens": 1500, "speculate": False}
LONGEST_SLICE, TASK, ROW = 0.05, 0.0005, 1 / 16  # seconds, seconds, and a row's share of a step


class Timeline:
    """A tiny model's work, at the cost of a larger one's. It pauses as native code does: after a task."""

    def __init__(self, model, step_seconds, encode_seconds):
        self.now, self.tokens, self.slices, self.chunks = 0.0, [], [], []
        model._engine.scheduler._pacer = Pacer(lambda: self.now)
        encoder, decoder, encode, step = model._encoder, model._decoder, model._encoder.encode, model._decoder.step

        def slow_encode(views):
            yield from self._spend(encode_seconds, encoder.executable, self.slices)
            return finish(encode(views))

        def slow_step(spans):
            self.chunks += [span.rows for span in spans[1:]]
            yield from self._spend(step_seconds * (1 + ROW * (sum(s.rows for s in spans) - 1)), decoder.executable, [])
            self.tokens.append(self.now)
            return finish(step(spans))

        encoder.encode, decoder.step = slow_encode, slow_step

    def _spend(self, seconds, executable, slices):
        while True:
            slices.append(min(seconds, TASK * math.ceil(min(LONGEST_SLICE, executable.pause_seconds) / TASK)))
            self.now, seconds = self.now + slices[-1], seconds - slices[-1]
            if seconds < 1e-9:
                return
            yield 0.0


def finish(work):
    try:
        while True:
            next(work)
    except StopIteration as finished:
        return finished.value


def load(backends=None, name="smolvlm"):
    return load_on(backends or check_and_open_backends("cpu", "exact", 1, None, None), tiny.checkpoint(name))


def look(model):
    return model.ask([tiny.picture(60, 40), "Read it. " * 20], max_tokens=1)


@pytest.mark.parametrize("step", [0.002, 0.01, 0.2])
def test_a_stream_keeps_half_its_pace_through_anothers_picture_and_prompt(step):
    model = load()
    next(talker := model.stream("Talk.", **TALK))
    timeline = Timeline(model, step, encode_seconds=30 * step)
    look(model)
    gaps = [later - earlier for earlier, later in pairwise(timeline.tokens)]
    assert max(gaps) <= 2 * step + max(0.004 + TASK, step / 4) and sum(timeline.chunks) > 100
    assert sum(timeline.slices) == pytest.approx(30 * step)
    assert 28 <= len(timeline.tokens) - len(timeline.chunks) <= 33  # the picture got its half too
    assert [next(talker).token.logprob for _ in range(30)] == load().ask("Talk.", **TALK | {"max_tokens": 31}).logprobs[
        1:
    ]


@pytest.mark.parametrize("company", [False, True])
def test_work_without_a_reader_keeps_its_long_slices_and_chunks(company):
    model = load()
    if company:
        next_event(talker := model.stream("Talk.", **TALK), paced=False)
    timeline = Timeline(model, 0.01, encode_seconds=0.5)
    look(model)
    assert timeline.slices == pytest.approx([LONGEST_SLICE] * 10)
    assert not company or (min(timeline.chunks) > 32 and not talker._request.done)


def test_a_piece_that_cannot_pause_is_made_up_for_only_briefly():
    now, order = [0.0], []

    def spend(name, seconds):
        now[0] += seconds
        order.append(name)

    pacer = Pacer(lambda: now[0])
    for _ in range(15):
        pacer.share(lambda: spend("step", 0.02), lambda _: spend("encode", 5), 1)
    assert [index for index, name in enumerate(order) if name == "encode"] == [1, 8]


def test_turns_go_in_order_and_are_short_only_in_company():
    now, order = [0.0], []
    turns = Turns(lambda: now[0])

    def take(model):
        with turns.take(model) as crowded:
            order.append((model, crowded))

    with turns.take(0):
        threads = [threading.Thread(target=take, args=(model,)) for model in (1, 2)]
        for count, thread in enumerate(threads, 2):
            thread.start()
            while len(turns._line) < count:
                thread.join(0.001)
    take(0)
    take(0)
    now[0] += 1
    take(0)
    assert order == [(1, True), (2, True), (0, True), (0, True), (0, False)]


def test_models_on_shared_back_ends_have_one_pool_and_their_own_answers():
    backends, names = check_and_open_backends("cpu", "exact", 2, None, None), ("smolvlm", "lfm2-vl")
    models, answers, inside, overlaps = [load(backends, name) for name in names], {}, [], []
    assert len({model._decoder.executable.engine for model in models}) == 1

    def alone(work):
        def watched(longest):
            overlaps.append(len(inside))
            inside.append(work)
            work(longest)
            inside.pop()

        return watched

    def ask(model):
        return model.ask([tiny.picture(90, 120), "What is it?"], max_tokens=40, ignore_eos=True).logprobs

    for model in models:
        model._engine.scheduler._work = alone(model._engine.scheduler._work)
    threads = [threading.Thread(target=lambda m=model: answers.update({m.name: ask(m)})) for model in models]
    for action in (threading.Thread.start, threading.Thread.join):
        list(map(action, threads))
    assert answers == {name: ask(load(name=name)) for name in names} and set(overlaps) == {0}
    models[0].close()
    assert ask(models[1]) == answers["lfm2-vl"]
