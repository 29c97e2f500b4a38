import re

import pytest

from visum.engine.loops import LoopGuard


def tokens_until_trip(tokens, room=8000):
    guard = LoopGuard(room)
    return next((count for count, token in enumerate(tokens, 1) if guard.trips(token)), None)


@pytest.mark.parametrize(("cycle", "needed"), [(1, 1024), (7, 1024), (256, 1024), (300, 1200), (512, 2048)])
def test_a_cycle_trips_after_1024_tokens_and_four_rounds(cycle, needed):
    opening = list(range(1000, 1050))
    assert tokens_until_trip(opening + [n % cycle for n in range(3000)]) == len(opening) + needed


@pytest.mark.parametrize(("room", "needed"), [(1000, 500), (300, 256)])
def test_a_small_context_is_less_patient(room, needed):
    assert tokens_until_trip([1, 2] * 1000, room) == needed


@pytest.mark.parametrize(
    "text",
    [
        "".join(f"Chapter {n} " + ". " * 70 + f"{n * 11}\n" for n in range(60)),
        "| Name | A | B | C | D | E |\n" + "|---" * 6 + "|\n" + "| | | | | | |\n" * 60 + "| Total | 1 |\n",
        "".join(f"| {n} | 0.00 | 0.00 | 0.00 | 0.00 | n/a |\n" for n in range(300)),
        "<table>" + ("<tr>" + "<td></td>" * 8 + "</tr>") * 12 + "</table>",
        ("Signature: " + "_" * 200 + "\n") * 3,
    ],
    ids=["contents", "empty rows", "ledger", "html", "form"],
)
def test_what_real_pages_repeat_does_not_trip(text):
    """Every mark is a token of its own here, which is the worst case."""
    numbers = {}
    tokens = [numbers.setdefault(word, len(numbers)) for word in re.findall(r" ?(?:[A-Za-z]+|\S)|\n", text)]
    assert len(tokens) > 450
    assert tokens_until_trip(tokens) is None
