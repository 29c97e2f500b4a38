import signal


def pytest_configure(config):
    config.addinivalue_line("markers", "real_weights: needs SmolVLM-256M from the hub or its cache (513 MB)")
    # A shell's background job ignores Ctrl-C, and so would every process that the tests interrupt.
    signal.signal(signal.SIGINT, signal.default_int_handler)
