"""Decoding strategies. Each asks for one decoder pass at a time, is sent its predictions, and writes tokens."""

from collections.abc import Generator, Sequence
from dataclasses import dataclass
from itertools import takewhile
from typing import TypeAlias

from visum.engine.frames import WINDOW, read_frame, use_frame
from visum.engine.options import Options
from visum.engine.sampling import Distribution
from visum.engine.writer import Writer
from visum.errors import RequestError
from visum.families.base import BoxTokens, Family
from visum.layers.decoder import Prediction


@dataclass(frozen=True)
class Pass:
    """A pass reads every token that the decoder has not seen yet, and then these."""

    wanted: int = 1  # predictions, for the last rows
    guesses: Sequence[int] = ()  # causal rows; those that are not written afterwards are forgotten
    mask: int | None = None  # if set, a window follows: a copy of the last row, then this token


Strategy: TypeAlias = Generator[Pass, list[Prediction], None]


def choose_mode(family: Family, options: Options) -> str:
    mode = options.get("decode") or ("verified" if family.box_tokens else "slow")
    if mode != "slow" and family.box_tokens is None:
        raise RequestError(f"{family.name} has no {mode} decoding: only LocateAnything decodes in parallel. Use slow.")
    if mode in ("fast", "hybrid"):
        for name in ("schema", "grammar", "ignore_eos"):
            if options.get(name) not in (None, False):
                raise RequestError(f"{mode} decoding cannot honour {name}. Use verified or slow.")
    return mode


def start_strategy(mode: str, writer: Writer, vocabulary: BoxTokens | None) -> Strategy:
    if vocabulary is None or mode == "slow":
        return _one_by_one(writer)
    return _verified(writer, vocabulary) if mode == "verified" else _windows(writer, vocabulary, mode == "hybrid")


def _one_by_one(writer: Writer) -> Strategy:
    while True:
        (prediction,) = yield Pass()
        if not writer.write(writer.choose(prediction), prediction):
            return


def _distributions(writer: Writer, slots: Sequence[Prediction]) -> list[Distribution]:
    sampler = writer.sampler
    return [sampler.distribution(sampler.adjusted(slot.logits, writer.ids)) for slot in slots]


def _windows(writer: Writer, vocabulary: BoxTokens, hybrid: bool) -> Strategy:
    """NVIDIA's fast and hybrid modes: a frame is output as it is read, unchecked."""
    while True:
        slots = yield Pass(WINDOW, mask=vocabulary.mask)
        frame = read_frame(_distributions(writer, slots), vocabulary, writer.sampler.pick, hybrid=hybrid)
        tokens, after = use_frame(frame, vocabulary, hybrid=hybrid)
        if not all(writer.write(t, slot, ends=after == "stop") for t, slot in zip(tokens, slots, strict=False)):
            return
        while after == "token":
            (prediction,) = yield Pass()
            token = writer.choose(prediction)
            inside = token in vocabulary.coordinates or token == vocabulary.none
            after = "token" if inside else "window" if token == vocabulary.box_end else "stop"
            if not writer.write(token, prediction, ends=after == "stop"):
                return


def _verified(writer: Writer, vocabulary: BoxTokens) -> Strategy:
    """Every token is chosen from a causal row, as in slow mode. A window only guesses which rows to compute next."""
    guesses: list[int] = []
    while True:
        predictions = yield Pass(1 + len(guesses) + WINDOW, guesses, vocabulary.mask)
        for index, prediction in enumerate(predictions[:-WINDOW]):
            token = writer.choose(prediction)
            if not writer.write(token, prediction):
                return
            if index == len(guesses) or token != guesses[index]:
                guesses = _next_guesses(token, guesses[index:], predictions[-WINDOW:], vocabulary)
                break


def _next_guesses(written: int, unused: list[int], slots: Sequence[Prediction], vocabulary: BoxTokens) -> list[int]:
    """`unused` guesses, and then the window's frame, were expected from the token just written on."""
    frame = takewhile(lambda token: token not in (vocabulary.null, vocabulary.end), (slot.best for slot in slots))
    expected = [*unused, *frame] if len(unused) < WINDOW else unused  # never more than two frames ahead
    if not expected:
        return []
    # One wrong coordinate says little against what follows it. Any other wrong token does.
    near_miss = written in vocabulary.coordinates and expected[0] in vocabulary.coordinates
    return expected[1:] if written == expected[0] or near_miss else []
