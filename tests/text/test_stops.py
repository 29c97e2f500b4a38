import random

from visum.text.stops import StopScanner


def test_holds_back_only_what_could_become_a_stop():
    scanner = StopScanner(["END", ""])
    assert [scanner.push(text) for text in ("an E", "N", "ERGY E")] == ["an ", "", "ENERGY "]
    assert (scanner.flush(), scanner.stopped) == ("E", False)


def test_the_earliest_match_wins():
    scanner = StopScanner(["c", "bcd"])
    assert (scanner.push("abcde"), scanner.push("f"), scanner.flush(), scanner.stopped) == ("a", "", "", True)


def test_agrees_with_searching_all_the_text_after_each_piece():
    rng = random.Random(0)
    for _ in range(2000):
        stops = ["".join(rng.choices("ab", k=rng.randint(2, 5))) for _ in range(rng.randrange(3))]
        scanner, text, shown, starts = StopScanner(stops), "", "", []
        for _ in range(5):
            piece = "".join(rng.choices("abc", k=rng.randrange(4)))
            text += piece
            shown += scanner.push(piece)
            starts = starts or [text.find(stop) for stop in stops if stop in text]
            assert scanner.stopped == bool(starts)
        assert shown + scanner.flush() == text[: min(starts, default=None)]


def test_the_stop_string_can_be_kept():
    scanner = StopScanner(["</a>", "b"], include=True)
    assert [scanner.push(text) for text in ("x</", "a>b", "y")] == ["x", "</a>", ""]
