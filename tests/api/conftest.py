import pytest
import tiny

import visum
from visum.engine.encoder_runner import EncoderRunner


@pytest.fixture(scope="module")
def model():
    return visum.load(tiny.checkpoint("lfm2-vl"), precision="exact", cache_mb=0)


@pytest.fixture
def encoded(monkeypatch):
    """One entry for each picture that goes through the encoder."""
    calls, encode = [], EncoderRunner.encode
    monkeypatch.setattr(EncoderRunner, "encode", lambda self, views: calls.append(len(views)) or encode(self, views))
    return calls
