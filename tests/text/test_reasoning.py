from itertools import combinations_with_replacement

import pytest

from visum.text.reasoning import ReasoningSplitter, Stage

MARKERS = [("<think>", "</think>"), ("<|channel>thought\n", "<channel|>"), ("◁think▷", "◁/think▷")]
# ( and ) stand for the markers, and [ and ] for their first three characters.
CASES = [
    (Stage.UNDECIDED, "(\na\n\nb \n)\n\n  c\n", "a\n\nb", "  c\n"),
    (Stage.UNDECIDED, " \n(a)b", "a", "b"),
    (Stage.UNDECIDED, "(\n\n)\n\nb", "", "b"),
    (Stage.UNDECIDED, "(a)b(c)d", "a", "b(c)d"),
    (Stage.UNDECIDED, "(a ]])b", "a ]]", "b"),
    (Stage.UNDECIDED, " b(a)", "", " b(a)"),
    (Stage.UNDECIDED, "\n[ b", "", "\n[ b"),
    (Stage.UNDECIDED, " [", "", " ["),
    (Stage.UNDECIDED, "(a ]", "a ]", ""),
    (Stage.OPENED, "\na\n)\n\nb", "a", "b"),
    (Stage.OPENED, "a\n", "a", ""),
    (Stage.REASONING, " a)b", " a", "b"),
    (Stage.ANSWER, "\n(a)b", "", "\n(a)b"),
]


@pytest.mark.parametrize(("opening", "closing"), MARKERS)
def test_the_split_is_the_same_wherever_tokens_end(opening, closing):
    spelling = str.maketrans({"(": opening, ")": closing, "[": opening[:3], "]": closing[:3]})
    for stage, *texts in CASES:
        written, *expected = (text.translate(spelling) for text in texts)
        cuts = combinations_with_replacement(range(len(written) + 1), 2)
        for *tokens, last in [written, *([written[:a], written[a:b], written[b:]] for a, b in cuts)]:
            splitter = ReasoningSplitter(opening, closing, stage)
            shown = [*map(splitter.push, tokens), splitter.finish(last)]
            assert ["".join(column) for column in zip(*shown, strict=True)] == expected, (tokens, last)


def test_only_what_may_be_a_marker_is_held_back():
    splitter = ReasoningSplitter("<think>", "</think>", Stage.UNDECIDED)
    shown = [splitter.push(text) for text in ("<th", "ink>a", " </", "b", "</think>c", "</")]
    assert shown == [("", ""), ("a", ""), ("", ""), (" </b", ""), ("", "c"), ("", "</")]
