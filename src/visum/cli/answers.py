"""Showing an answer while it is written."""

import argparse
import os
import sys
from collections.abc import Callable, Iterable, Iterator
from itertools import chain, islice

import visum
from visum.cli.progress import StageBar, stage_progress
from visum.cli.terminal import harmless, note


def follow(start: "Callable[[StageBar | None], visum.Stream]", *, quiet: bool = False) -> "visum.Answer":
    """Start a stream, with a bar until its first piece, and print it unless `quiet`."""
    with stage_progress() as progress, start(progress) as stream:
        first = list(islice(stream, 1))
        if progress:
            progress.close()
        if not quiet:
            _print_text(_after_reasoning(chain(first, stream)))
        return stream.result()


def _after_reasoning(pieces: "Iterator[visum.Piece]") -> Iterator[str]:
    """The answer's texts, once any reasoning has been shown on standard error."""
    terminal, begun, first = sys.stderr.isatty(), False, ""
    faint, plain = ("\x1b[2m", "\x1b[0m") if terminal and not os.environ.get("NO_COLOR") else ("", "")
    try:
        for piece in pieces:
            if piece.reasoning:
                shown = harmless(piece.reasoning) if terminal else piece.reasoning
                print(f"{faint}{'' if begun else 'Thinking: '}{shown}{plain}", end="", file=sys.stderr, flush=True)
                begun = True
            if first := piece.text:
                break
    finally:
        if begun:
            print("\n", file=sys.stderr, flush=True)
    yield first
    yield from (piece.text for piece in pieces)


def _print_text(texts: Iterable[str]) -> None:
    """The space that many models put before their first word is left out."""
    shown, begun, last = harmless if sys.stdout.isatty() else str, False, ""
    try:
        for text in filter(None, texts):
            print(shown(text if begun else text.removeprefix(" ")), end="", flush=True)
            begun, last = True, text
    finally:
        if not last.endswith("\n"):
            print(flush=True)


def explain_ending(answer: "visum.Answer", arguments: argparse.Namespace, context: int) -> None:
    """Warn of an ending that neither the model nor the user chose."""
    if answer.reasoning and not answer.text:
        remedy = "Allow more tokens, or give --think off." if answer.finish_reason == "length" else "Try --think off."
        note(f"warning: the model wrote only reasoning, and no answer. {remedy}")
    if answer.finish_reason == "loop":
        note("warning: the answer fell into a loop and was ended. Try --repeat-penalty 1.1, or give -n to go on.")
    elif answer.finish_reason == "length" and len(answer.output_ids) != arguments.max_tokens:
        if len(answer.prompt_ids) + len(answer.output_ids) < context:
            note(f"warning: the answer reached the model's own limit, {len(answer.output_ids)} tokens. Give -n.")
        else:
            note(f"warning: the answer filled the context of {context} tokens. Raise -c, or lower --image-max-tokens.")
