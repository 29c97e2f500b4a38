import warnings

import numpy as np
import pytest
import tiny

import visum
from visum.engine.decoder_runner import DecoderRunner, Prediction
from visum.engine.drafting.drafter import Kind


@pytest.fixture(scope="session")
def load():
    """`visum.load` without the licence notice, and with no cache unless one is asked for."""

    def load(*files, **settings):
        with warnings.catch_warnings(action="ignore", category=UserWarning):
            return visum.load(
                *files or [tiny.checkpoint("locate-anything")], **{"cache_mb": 0, "threads": 1} | settings
            )

    return load


@pytest.fixture(scope="session")
def model(load):
    return load(precision="exact")


@pytest.fixture
def trusting(monkeypatch):
    """Every window runs and all of its guesses are checked, however many have been wrong."""
    monkeypatch.setattr("visum.engine.drafting.controller.Controller.learn", lambda controller, written: None)
    monkeypatch.setattr("visum.engine.drafting.windows.WindowDrafter.kind", Kind(1.0))


@pytest.fixture
def script(model, monkeypatch):
    """Replace what the decoder predicts. `script(*passes)` returns a list that gains each pass's Span.

    A pass is its wanted rows. A row is a token's spelling, or some spellings with their chances.
    """
    real_step, family = DecoderRunner.step, model._family

    def predict(row, size):
        logits = np.full(size, -1e4, np.float32)
        logits[[family.token(letter) for letter in "vwxyz"]] = -50  # so that no coordinate is among the top five
        for spelling, chance in (row if isinstance(row, dict) else {row: 1}).items():
            logits[family.token(spelling)] = np.log(chance)
        return Prediction(logits, int(logits.argmax()), 0.0)

    def script(*passes):
        spans = []

        def step(decoder, given):
            (real,) = yield from real_step(decoder, given)
            if not real:
                return [[]]
            rows = passes[len(spans)]
            rows = rows.split() if isinstance(rows, str) else rows
            spans.extend(given)
            return [[predict(row, decoder.vocabulary) for row, _ in zip(rows, real, strict=True)]]

        monkeypatch.setattr(DecoderRunner, "step", step)
        return spans

    return script
