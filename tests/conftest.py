def pytest_configure(config):
    config.addinivalue_line("markers", "real_weights: needs SmolVLM-256M from the hub or its cache (513 MB)")
