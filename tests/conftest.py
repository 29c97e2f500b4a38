import os
import signal


def pytest_configure(config):
    config.addinivalue_line("markers", "real_weights: needs SmolVLM-256M from the hub or its cache (513 MB)")
    os.environ["VISUM_PACKED_CACHE_GB"] = "0"  # the tests leave nothing in the user's cache
    # A shell's background job ignores Ctrl-C, and so would every process that the tests interrupt.
    signal.signal(signal.SIGINT, signal.default_int_handler)
