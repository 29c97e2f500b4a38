"""Speculative decoding as a strategy. Every token is chosen from a causal row, just as it is without a draft."""

import math
from collections.abc import Sequence
from operator import eq

from visum.engine.decoder_runner import DecoderRunner, Prediction
from visum.engine.drafting.controller import Controller
from visum.engine.drafting.drafter import Drafter, SelfDrafter
from visum.engine.drafting.repeats import RepeatDrafter
from visum.engine.options import Options
from visum.engine.strategies import Draft, Strategy
from visum.engine.writer import Writer
from visum.families.base import Family


def open_drafters(family: Family, options: Options, mode: str, prompt_ids: list[int], writer: Writer) -> list[Drafter]:
    """Where two promise the same, the earlier one drafts. Their modules are imported only if they are used."""
    drafters: list[Drafter] = []
    if family.box_tokens and mode == "verified":
        from visum.engine.drafting.windows import WindowDrafter

        drafters.append(WindowDrafter(family.box_tokens))
    for source in options.get("draft") or ():
        from visum.engine.drafting.text import TextDrafter

        drafters.append(TextDrafter(family.tokenizer, source) if isinstance(source, str) else source.drafter(family))
    if writer.reasoner.constraint or writer.caller:
        from visum.engine.drafting.grammar import GrammarDrafter

        drafters.append(GrammarDrafter(family.tokenizer, writer.reasoner))
    return [*drafters, RepeatDrafter(token for token in prompt_ids if token != family.placeholder)]


def speculate(writer: Writer, drafters: Sequence[Drafter], decoder: DecoderRunner) -> Strategy:
    """The prompt's pass has no draft, so the first token comes as soon as it would without one."""
    controller = Controller(drafters, decoder.row_cost, decoder.vocabulary, replays=decoder.replays)
    own = next((drafter for drafter in drafters if isinstance(drafter, SelfDrafter)), None)
    author: Drafter | None = None
    draft: list[int] = []
    unread = 1
    while True:
        extra = own.rows if own and controller.pays(own) else 0
        wanted = 1 + len(draft)
        predictions = yield Draft(draft, wanted + extra, own.extend) if own and extra else Draft(draft, wanted)
        written = _verify(writer, draft, predictions[:wanted])
        accepted = sum(map(eq, written, draft))
        if author:
            writer.drafted[author.name] += len(draft)
            writer.accepted[author.name] += accepted
        if writer.finish_reason:
            return

        controller.learn(written)
        if written:
            if own:
                own.read(draft[accepted:], predictions[wanted:])
            for drafter in drafters:
                drafter.follow(written)
        unread = unread + len(written) if decoder.replays and len(written) < wanted else 1
        most = min(decoder.draft_rows - unread, writer.room - 1) if len(written) > accepted else 0
        author, draft = controller.choose(unread, max(most, 0))


def _verify(writer: Writer, draft: Sequence[int], predictions: Sequence[Prediction]) -> list[int]:
    """Write the draft's tokens for as long as the model chooses them, and then the one that it chose instead."""
    before = len(writer.ids)
    for guess, prediction in zip((*draft, None), predictions, strict=True):
        # A wrong token's NaN can reach the rows before it, as 0 x NaN in attention. A pass with no draft will tell.
        if draft and not math.isfinite(prediction.log_total):
            break
        token = writer.choose(prediction)
        if not writer.write(token, prediction) or token != guess:
            break
    return writer.ids[before:]
