"""The decoder step. Prefill, decoding, box windows and batched serving are all this one step."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from visum.backends import Backends
from visum.errors import ModelError
from visum.layers.transformer import DecoderConfig
from visum.ops.backend import Call, Work
from visum.ops.program import Program
from visum.ops.state import SequenceState, Span
from visum.ops.tensor import Floats, Ints

IMAGE_ROW = -1  # in `Feed.ids`: take the next of `Feed.image_rows`


@dataclass(frozen=True)
class Feed:
    """One sequence's rows in a step."""

    state: SequenceState
    ids: Sequence[int]
    wanted: int = 1  # logits are computed for this many last rows
    window: int = 0  # this many last rows are a window (see `Span`), which starts at the position of the row before it
    image_rows: Sequence[Floats] = field(default_factory=tuple)


@dataclass(frozen=True)
class Prediction:
    """What one row predicts."""

    logits: Floats
    best: int
    log_total: float

    def logprob(self, token: int) -> float:
        return float(self.logits[token]) - self.log_total


class Decoder:
    def __init__(self, config: DecoderConfig, program: Program, backends: Backends) -> None:
        backend = backends.choose(program)
        self.executable = backend.compile(program)
        self._no_rows = np.empty((0, config.width), np.float32)
        # Rounded to float32 at each step, as transformers does: at long contexts the rounding shows in the angles.
        exponents = np.arange(0, config.head_size, 2, dtype=np.float32) / np.float32(config.head_size)
        self._frequencies = 1 / (config.rope_theta ** exponents.astype(np.float64)).astype(np.float32)
        self.rows_per_step = backend.rows_per_step
        self.vocabulary = program.outputs["logits"].width
        self.stages = {"decode": backend.name}

    def new_state(self) -> SequenceState:
        return self.executable.new_state()

    def step(self, feeds: Sequence[Feed]) -> Work[list[list[Prediction]]]:
        """Advance each feed's state by its causal rows. If the work is dropped, no state has changed."""
        ids: list[int] = []
        positions: list[int] = []
        wanted: list[int] = []
        for feed in feeds:
            start, rows = feed.state.length, len(feed.ids)
            feed.state.reserve(start + rows)
            end = start + rows - feed.window
            ids += feed.ids
            positions += [*range(start, end), *range(end - 1, end - 1 + feed.window)]
            wanted += range(len(ids) - feed.wanted, len(ids))
        id_column = np.array(ids, np.int32).reshape(-1, 1)
        image_rows = self._no_rows
        if given := [rows for feed in feeds for rows in feed.image_rows]:
            image_rows = np.concatenate(given)
            id_column[id_column == IMAGE_ROW] = -1 - np.arange(len(image_rows))
        angles = np.array(positions, np.float32).reshape(-1, 1) * self._frequencies
        inputs: dict[str, Floats | Ints] = {
            "ids": id_column,
            "image_rows": image_rows,
            "rotation": np.concatenate([np.cos(angles), np.sin(angles)], axis=1),
            "wanted": np.array(wanted, np.int32).reshape(-1, 1),
        }
        spans = [Span(feed.state, len(feed.ids), feed.window) for feed in feeds]
        outputs = yield from self.executable.run(Call(inputs, spans=spans))

        ranks = outputs["ranks"].tolist()
        if not all(abs(total) < np.inf for _, total in ranks):
            raise ModelError("the model computed values that are not numbers. Its weights are probably damaged.")
        predictions = (
            Prediction(logits, int(best), total) for logits, (best, total) in zip(outputs["logits"], ranks, strict=True)
        )
        for span in spans:
            span.state.length += span.rows - span.window
        return [[next(predictions) for _ in range(feed.wanted)] for feed in feeds]
