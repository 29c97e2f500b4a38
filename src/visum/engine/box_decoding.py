"""The modes of Parallel Box Decoding, in which a block of mask tokens predicts a whole box in one pass."""

from collections.abc import Sequence
from functools import partial
from itertools import takewhile

import numpy as np

from visum.engine.decoder_runner import Prediction
from visum.engine.frames import BLOCK, read_frame, use_frame
from visum.engine.options import Options
from visum.engine.sampling import Distribution
from visum.engine.strategies import NO_DRAFT, Draft, Strategy, one_by_one
from visum.engine.writer import Writer
from visum.errors import RequestError
from visum.families.base import Family
from visum.grounding.box_tokens import BoxTokens
from visum.layers.step import causal_rows
from visum.ops.span import IMAGE_ROW, Span


def choose_mode(family: Family, options: Options) -> str:
    mode = options.get("decode") or ("verified" if family.box_tokens else "slow")
    if mode != "slow" and family.box_tokens is None:
        raise RequestError(
            f"{family.name} has no {mode} decoding: it was not trained to write boxes in parallel. Use slow."
        )
    if mode in ("fast", "hybrid"):
        for name in ("schema", "grammar", "ignore_eos"):
            if options.get(name) not in (None, False):
                raise RequestError(f"{mode} decoding cannot honour {name}. Use verified or slow.")
    return mode


def start_strategy(mode: str, writer: Writer, vocabulary: BoxTokens | None) -> Strategy:
    if vocabulary is None or mode == "slow":
        return one_by_one(writer)
    return _verified(writer, vocabulary) if mode == "verified" else _unchecked(writer, vocabulary, mode == "hybrid")


def with_block(span: Span, mask_token: int) -> Span:
    """The span, and then a block: a copy of its last row, at that row's position, and mask tokens.

    The block's rows see each other and all earlier ones, except the row that was copied.
    """
    ids, last = [*span.ids, span.ids[-1], *[mask_token] * (BLOCK - 1)], span.state.length + span.rows - 1
    image_rows = [*span.image_rows, span.image_rows[-1][-1:]] if span.ids[-1] == IMAGE_ROW else span.image_rows
    positions = np.array([*range(span.state.length, last + 1), *range(last, last + BLOCK)], np.int32)[:, None]
    extended = Span(span.state, ids, span.wanted, image_rows, positions)
    extended.visible = causal_rows(extended)
    extended.visible[-BLOCK:, 1:] = last + 1 + BLOCK, last
    return extended


def _distributions(writer: Writer, slots: Sequence[Prediction]) -> list[Distribution]:
    sampler = writer.sampler
    return [sampler.distribution(sampler.adjusted(slot.logits, writer.ids)) for slot in slots]


def _unchecked(writer: Writer, vocabulary: BoxTokens, hybrid: bool) -> Strategy:
    """NVIDIA's fast and hybrid modes: a frame is output as it is read, unchecked."""
    while True:
        slots = yield Draft((), BLOCK, partial(with_block, mask_token=vocabulary.mask))
        frame = read_frame(_distributions(writer, slots), vocabulary, writer.sampler.pick, hybrid=hybrid)
        tokens, after = use_frame(frame, vocabulary, hybrid=hybrid)
        if not all(writer.write(t, slot, ends=after == "stop") for t, slot in zip(tokens, slots, strict=False)):
            return
        while after == "token":
            (prediction,) = yield NO_DRAFT
            token = writer.choose(prediction)
            inside = token in vocabulary.coordinates or token == vocabulary.none
            after = "token" if inside else "block" if token == vocabulary.box_end else "stop"
            if not writer.write(token, prediction, ends=after == "stop"):
                return


def _verified(writer: Writer, vocabulary: BoxTokens) -> Strategy:
    """Every token is chosen from a causal row, as in slow mode. A block only drafts the tokens to check next."""
    draft: list[int] = []
    while True:
        predictions = yield Draft(draft, 1 + len(draft) + BLOCK, partial(with_block, mask_token=vocabulary.mask))
        for index, prediction in enumerate(predictions[:-BLOCK]):
            token = writer.choose(prediction)
            if not writer.write(token, prediction):
                return
            if index == len(draft) or token != draft[index]:
                draft = _next_draft(token, draft[index:], predictions[-BLOCK:], vocabulary)
                break


def _next_draft(written: int, unused: list[int], slots: Sequence[Prediction], vocabulary: BoxTokens) -> list[int]:
    """The `unused` draft tokens, and then the block's frame, were expected to start with the token just written."""
    frame = takewhile(lambda token: token not in (vocabulary.null, vocabulary.end), (slot.best for slot in slots))
    expected = [*unused, *frame] if len(unused) < BLOCK else unused  # never more than two frames ahead
    if not expected:
        return []
    # One wrong coordinate says little against what follows it. Any other wrong token does.
    near_miss = written in vocabulary.coordinates and expected[0] in vocabulary.coordinates
    return expected[1:] if written == expected[0] or near_miss else []
