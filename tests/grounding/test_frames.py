"""The frame rules, on constructed distributions."""

import numpy as np
import pytest

from visum.engine.frames import DOUBTFUL, read_frame, use_frame
from visum.grounding.box_tokens import BoxTokens

# Coordinate n is token n, so frames read as they are written.
MASK, NULL, END, NONE, BOX, BOX_END, REF, REF_END, A, B, C, D, E = range(2000, 2013)
TOKENS = BoxTokens(MASK, NULL, END, NONE, BOX, BOX_END, REF, REF_END, range(1001))
OWN = -7  # what a slot picks for itself in these tests
OWN_PICKS = [OWN] * 6
EMPTY = [BOX, NONE, BOX_END, NULL, NULL, NULL]


def frame(*slots, hybrid=False):
    """A slot is a certain token, or some tokens' chances; the rest of its mass is spread over 200 words."""
    distributions = []
    for slot in slots:
        chances = slot if isinstance(slot, dict) else {slot: 1.0}
        if (rest := 1 - sum(chances.values())) > 1e-9:
            chances = dict.fromkeys(range(3000, 3200), rest / 200) | chances
        distributions.append((np.array(list(chances)), np.array(list(chances.values()))))
    return read_frame(distributions, TOKENS, lambda distribution: OWN, hybrid=hybrid)


JUST_EMPTY = [{BOX: 0.7}, {NONE: 0.201, 5: 0.7}, {BOX_END: 0.201, 6: 0.7}, {NULL: 0.101, 7: 0.8}, {NULL: 0.101, 8: 0.8}]


def test_the_empty_rule_comes_before_the_box_rule():
    assert frame(*JUST_EMPTY, BOX_END) == EMPTY


@pytest.mark.parametrize(
    ("slot", "chance"), list(enumerate([{BOX: 0.699}, {NONE: 0.2}, {BOX_END: 0.2}, {NULL: 0.1}, {NULL: 0.1}]))
)
def test_the_empty_rule_needs_every_threshold(slot, chance):
    slots = list(JUST_EMPTY)
    slots[slot] = slots[slot] | chance
    assert frame(*slots, BOX_END) == [BOX, 5, 6, 7, 8, BOX_END]


@pytest.mark.parametrize(
    ("last", "fits"),
    [
        ({BOX_END: 0.2}, True),
        ({NULL: 0.2}, True),
        ({END: 0.2}, True),
        ({BOX_END: 0.07, NULL: 0.07, END: 0.07}, True),
        ({BOX_END: 0.07, NULL: 0.07, END: 0.05}, False),
    ],
)
def test_the_box_rule_adds_up_three_endings(last, fits):
    assert frame(BOX, 0, 2, 3, 1000, last) == ([BOX, 0, 2, 3, 1000, BOX_END] if fits else OWN_PICKS)


@pytest.mark.parametrize("slot", [1, 2, 3, 4])
def test_the_box_rule_takes_a_coordinate_from_the_top_four_only(slot):
    slots = [BOX, 9, 9, 9, 9, BOX_END]
    slots[slot] = {A: 0.4, B: 0.2, C: 0.15, 9: 0.1, D: 0.05}
    assert frame(*slots) == [BOX, 9, 9, 9, 9, BOX_END]
    slots[slot] = {A: 0.4, B: 0.2, C: 0.15, D: 0.1, 9: 0.05}
    assert frame(*slots) == OWN_PICKS


def test_the_box_rule_averages_nothing():
    assert frame(BOX, {100: 0.3, 500: 0.4, 900: 0.29}, 2, 3, 4, BOX_END) == [BOX, 500, 2, 3, 4, BOX_END]


def test_the_box_rule_comes_before_the_label_rule():
    either = {A: 0.6, 9: 0.4}
    assert frame(REF, either, either, either, either, NULL) == [BOX, 9, 9, 9, 9, BOX_END]


@pytest.mark.parametrize(
    ("slot", "doubtful"),
    [
        ({100: 0.89, 161: 0.1}, True),
        ({100: 0.9, 161: 0.09}, False),
        ({100: 0.89, 160: 0.1}, False),
        ({100: 0.5, 70: 0.2, 131: 0.2}, True),
        ({A: 0.6, 100: 0.3}, False),
        ({100: 0.5, 101: 0.2, A: 0.1, 900: 0.06, B: 0.05}, True),
        ({100: 0.5, 101: 0.2, A: 0.1, B: 0.06, 900: 0.05}, False),
    ],
)
def test_only_hybrid_mode_doubts_a_slot(slot, doubtful):
    sure = [BOX, 1, 100, 3, 4, BOX_END]
    assert frame(BOX, 1, slot, 3, 4, BOX_END) == sure
    expected = [BOX, 1, DOUBTFUL, 3, 4, BOX_END] if doubtful else sure
    assert frame(BOX, 1, slot, 3, 4, BOX_END, hybrid=True) == expected


def test_the_label_rule_takes_words_from_the_top_five():
    fifth = {1: 0.3, 2: 0.2, 3: 0.15, 4: 0.1, B: 0.05, C: 0.04}
    assert frame({REF: 0.6}, A, fifth, REF_END, NULL, NULL) == [REF, A, B, REF_END, NULL, NULL]
    assert frame({REF: 0.599}, A, fifth, REF_END, NULL, NULL) == OWN_PICKS
    assert frame(REF, A, REF_END, NULL, NULL, fifth | {5: 0.06}) == OWN_PICKS


@pytest.mark.parametrize("stop", [END, NULL])
@pytest.mark.parametrize("hybrid", [False, True])
def test_stray_coordinates_do_not_turn_a_stop_into_a_box(stop, hybrid):
    stray = {NULL: 0.99, 500: 0.005}
    stopping = frame({stop: 0.5, BOX: 0.49}, *[stray] * 4, NULL, hybrid=hybrid)
    assert use_frame(stopping, TOKENS, hybrid=hybrid) == ([END], "stop")
    assert frame({stop: 0.49, BOX: 0.5}, *[stray] * 4, NULL, hybrid=hybrid) == [BOX, 500, 500, 500, 500, BOX_END]


@pytest.mark.parametrize("hybrid", [False, True])
@pytest.mark.parametrize(
    ("given", "appended", "after"),
    [
        ([NULL, 1, 2, 3, 4, BOX_END], [END], "stop"),
        ([END, A, B, C, D, E], [END], "stop"),
        (EMPTY, [BOX, NONE, BOX_END], "block"),
        ([BOX, NONE, 1, 2, 3, A], [BOX, NONE, BOX_END], "block"),
        ([BOX, 0, 2, 3, 1000, BOX_END], [BOX, 0, 2, 3, 1000, BOX_END], "block"),
        ([BOX, 1, 2, BOX_END, NULL, NULL], [BOX, 1, 2, BOX_END], "block"),
        ([BOX, 1, 2, BOX_END, 3, BOX_END], [BOX, 1, 2, BOX_END], "block"),
        ([REF, A, REF_END, NULL, B, NULL], [REF, A, REF_END], "block"),
        ([REF, A, REF_END, REF_END, NULL, NULL], [REF, A, REF_END], "block"),
        ([REF, A, B, REF_END, REF_END, REF_END], [REF, A, B, REF_END, REF_END], "block"),
        ([REF, REF_END, REF_END, A, B, C], [REF, REF_END, REF_END, A, B, C], "block"),
        ([REF_END, NULL, NULL, NULL, NULL, NULL], [REF_END], "block"),
        ([A, B, END, C, NULL, NULL], [A, B, END, C], "block"),
        ([1, 2, 3, 4, BOX_END, NULL], [1, 2, 3, 4, BOX_END], "block"),
    ],
)
def test_frames_that_both_modes_use_alike(given, appended, after, hybrid):
    assert use_frame(given, TOKENS, hybrid=hybrid) == (appended, after)


@pytest.mark.parametrize(
    ("given", "coordinates"),
    [
        ([BOX, A, 2, 3, 4, BOX_END], 0),
        ([BOX, BOX_END, NULL, NULL, NULL, NULL], 0),
        ([BOX, 1, BOX_END, NULL, NULL, NULL], 1),
        ([BOX, 1, 2, NULL, 4, BOX_END], 2),
        ([BOX, 1, 2, 3, BOX_END, BOX_END], 3),
        ([BOX, 1, 2, 3, 4, NULL], 4),
        ([BOX, 1, 2, 3, 4, 5], 4),
    ],
)
def test_a_malformed_box_is_kept_by_fast_mode_and_finished_by_hybrid(given, coordinates):
    assert use_frame(given, TOKENS, hybrid=False) == (given, "block")
    assert use_frame(given, TOKENS, hybrid=True) == (given[: 1 + coordinates], "token")


@pytest.mark.parametrize("slot", [1, 2, 3, 4])
def test_hybrid_mode_goes_token_by_token_from_a_doubtful_slot(slot):
    slots = [BOX, 1, 2, 3, 4, BOX_END]
    slots[slot] = {100: 0.6, 900: 0.4}
    assert use_frame(frame(*slots, hybrid=True), TOKENS, hybrid=True) == (slots[:slot], "token")
