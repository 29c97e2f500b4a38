"""What each drafter guesses, and how much of it the controller sends."""

import random
from functools import cache

import pytest
import tiny
from engine.replay import misses
from tiny.variants import family

from visum.engine.drafting.controller import Controller
from visum.engine.drafting.drafter import Drafter, Kind
from visum.engine.drafting.repeats import RepeatDrafter
from visum.engine.drafting.text import TextDrafter
from visum.engine.drafting.windows import WindowDrafter
from visum.engine.row_cost import RowCost


@cache
def tokenizer(name="smolvlm"):
    return family(tiny.checkpoint(name)).tokenizer


def test_repeats_continue_the_latest_longest_match():
    draw = random.Random(0)
    for _ in range(40):
        seen = draw.choices(range(4), k=draw.randrange(20))
        drafter = RepeatDrafter(seen)
        for _ in range(12):
            drafter.follow(written := draw.choices(range(4), k=draw.randint(1, 3)))
            seen = seen + written
            ends = [
                (n, end) for end in range(1, len(seen)) for n in range(1, end + 1) if seen[end - n : end] == seen[-n:]
            ]
            guess = [token for (token, _), _ in zip(drafter.propose(), range(9), strict=False)]
            longest = max(ends, default=(0, 0))[0]
            continuations = [(seen[end:] * 9)[:9] for n, end in ends if n == longest]
            assert guess in continuations if ends else not guess


@pytest.mark.parametrize("name", ["smolvlm", "llava-1.5", "gemma-3", "qwen3-vl"])
def test_a_right_text_is_guessed_whole_from_anywhere(name):
    text = "def café(x):\n    return {'中文': [x, 1.5]}  # \N{RIGHT SINGLE QUOTATION MARK}twas so\n" * 2
    for reach in (1, 3, 50):
        assert misses(TextDrafter(tokenizer(name), text), tokenizer(name), text, reach) == []


FIRST = "The ferry made more crossings this spring than in any season before. "
SECOND = "Most of the growth came from the early boat, which leaves at six. "


@pytest.mark.parametrize(
    ("answer", "most"),
    [
        (FIRST.replace("more", "many more") + SECOND, 7),
        (FIRST.replace("this spring ", "") + SECOND, 3),
        (FIRST.replace("crossings", "crossimgs") + SECOND, 2),
        (SECOND + FIRST, 9),
        (f"## {FIRST.upper()[:9]}{FIRST[9:]}\n\n**{SECOND}", 16),
    ],
    ids=["added", "left out", "misread", "moved", "marked up"],
)
def test_the_place_is_found_again(answer, most):
    """This vocabulary has about a token for each letter."""
    assert 0 < len(misses(TextDrafter(tokenizer(), FIRST + SECOND), tokenizer(), answer)) <= most


def test_the_model_s_spelling_of_a_mark_is_learnt():
    text = "".join(f"Number {n} is the \N{LEFT DOUBLE QUOTATION MARK}best of all. " for n in range(9))
    answer = text.replace("\N{LEFT DOUBLE QUOTATION MARK}", "'")
    assert (
        len(misses(TextDrafter(tokenizer(), text), tokenizer(), answer)) == 2
    )  # the second was drafted with the first


class Fixed(Drafter):
    name = "fixed"

    def __init__(self, *priors):
        self.guesses = [(1, kind) for kind in map(cache(Kind), priors)]

    def follow(self, tokens):
        pass

    def propose(self):
        return self.guesses


def controller(*drafters, cost=0.1, sharers=1, replays=False):
    row_cost = RowCost(cost, measured=False)
    row_cost.sharers = sharers
    return Controller(drafters, row_cost, 100, replays=replays)


def length(rate, unread=1, **settings):
    return len(controller(Fixed(*[rate] * 31), **settings).choose(unread, 31)[1])


def test_drafts_shrink_as_they_pay_less():
    for lengths in (
        [length(rate) for rate in (0.99, 0.9, 0.6, 0.1)],
        [length(0.9, cost=cost) for cost in (0.02, 0.1, 0.3, 0.95)],
        [length(0.9, sharers=sharers) for sharers in (1, 3, 8, 64)],
        [length(0.9), *(length(0.9, unread, replays=True) for unread in (1, 6, 28))],
    ):
        assert lengths == sorted(set(lengths), reverse=True)
        assert lengths[-1] == 0


@pytest.mark.parametrize("replays", [False, True])
@pytest.mark.parametrize("cost", [0.03, 0.1, 0.3])
@pytest.mark.parametrize("rate", [0, 0.1, 0.3, 0.6, 0.9, 0.98])
def test_it_never_loses_whatever_the_drafter_claims(rate, cost, replays):
    """A simulation in which each guess is right by chance. Time is counted in single-row steps."""
    draw, chooser = random.Random(0), controller(Fixed(*[0.9] * 31), cost=cost, replays=replays)
    tokens, time, unread = 0, 0.0, 1
    while tokens < 1500:
        _, draft = chooser.choose(unread, max(32 - unread, 0))
        written = [int(draw.random() < rate) for _ in range(len(draft) + 1)]
        written = written[: [*written, 0].index(0) + 1]
        chooser.learn(written)
        tokens, time = tokens + len(written), time + 1 + cost * (unread + len(draft) - 1)
        unread = unread + len(written) if replays and len(written) <= len(draft) else 1
    assert tokens / time > (1.3 if rate >= 0.9 else 0.97)


def test_a_drafter_that_gets_no_rows_is_still_judged():
    boaster, modest = Fixed(0.9, 0.9), Fixed(0.05, 0.05)
    modest.guesses = [(2, kind) for _, kind in modest.guesses]
    chooser, authors = controller(boaster, modest), []
    for _ in range(12):
        authors.append(chooser.choose(1, 9)[0])
        chooser.learn([2])
    assert (authors[0], authors[-1]) == (boaster, modest)


def test_windows_that_never_help_run_only_now_and_then():
    windows = WindowDrafter(family(tiny.checkpoint("locate-anything")).box_tokens)
    windows.propose = lambda: [(1, windows.kind)]
    chooser, runs = controller(windows), []
    for _ in range(200):
        runs.append(chooser.pays(windows))
        chooser.choose(1, 9)
        chooser.learn([2])
    assert runs[0]
    assert 2 <= sum(runs[20:]) <= 6


@pytest.fixture
def steady_row_cost():
    """These tests give it the times."""


@pytest.mark.parametrize("share", [0.04, 0.25])
def test_a_row_s_cost_is_measured_through_drift_and_pauses(share):
    draw, cost = random.Random(0), RowCost(0.1, measured=True)
    for step in range(200):
        answers = 1 + step // 50
        rows = answers + draw.choice([0, 0, 3, 15, 31])
        pause = 5.0 if draw.random() < 0.1 else 0
        cost.record(answers, rows, 0.01 * (1 + step / 100) * (1 + share * (rows - 1)) + pause)
    assert cost.share == pytest.approx(share, rel=0.1)
