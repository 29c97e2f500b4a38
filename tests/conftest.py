import os
import signal

import pytest


def pytest_configure(config):
    config.addinivalue_line("markers", "real_weights: needs SmolVLM-256M from the hub or its cache (513 MB)")
    os.environ["VISUM_PACKED_CACHE_GB"] = "0"  # the tests leave nothing in the user's cache
    # A shell's background job ignores Ctrl-C, and so would every process that the tests interrupt.
    signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(autouse=True)
def steady_row_cost(monkeypatch):
    """No clock sizes a draft, so the number of passes is the same in every run."""
    monkeypatch.setattr("visum.engine.row_cost.RowCost.record", lambda cost, *step: None)
