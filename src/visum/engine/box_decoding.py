"""The modes of Parallel Box Decoding, in which a block of mask tokens predicts a whole box in one pass."""

from collections.abc import Sequence
from functools import partial

import numpy as np

from visum.engine.decoder_runner import DecoderRunner, Prediction
from visum.engine.frames import BLOCK, read_frame, use_frame
from visum.engine.options import Options, speculates
from visum.engine.sampling import Distribution
from visum.engine.strategies import NO_DRAFT, Draft, Strategy, one_by_one
from visum.engine.tools.options import must_call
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
        if must_call(options):
            raise RequestError(f"{mode} decoding cannot honour tool_choice. Use verified or slow.")
    return mode


def start_strategy(
    mode: str, family: Family, options: Options, prompt_ids: list[int], writer: Writer, decoder: DecoderRunner
) -> Strategy:
    if family.box_tokens and mode in ("fast", "hybrid"):
        return _unchecked(writer, family.box_tokens, mode == "hybrid")
    if not speculates(options) or writer.room <= 2:  # the first pass has no draft, and the last needs none
        return one_by_one(writer)
    from visum.engine.drafting.strategy import open_drafters, speculate

    return speculate(writer, open_drafters(family, options, mode, prompt_ids, writer), decoder)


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
    for slot in slots:
        slot.check()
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
