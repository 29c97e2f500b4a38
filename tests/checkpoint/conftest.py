import pytest
from checkpoint.fake_hub import FakeHub, http
from huggingface_hub import constants
from huggingface_hub.utils import _http, enable_progress_bars


@pytest.fixture
def hub(tmp_path, monkeypatch):
    (tmp_path / "remote").mkdir()
    fake = FakeHub(tmp_path / "remote")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("HF_ASSETS_CACHE", str(tmp_path / "assets"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    for name in ("HF_HUB_DISABLE_TELEMETRY", "HF_HUB_DISABLE_IMPLICIT_TOKEN", "HF_HUB_DISABLE_XET"):
        monkeypatch.setattr(constants, name, True)
    monkeypatch.setattr(constants, "HF_TOKEN_PATH", str(tmp_path / "token"))
    enable_progress_bars()  # `visum verify` turns them off for its whole process
    hooks = {"request": [_http.hf_request_event_hook]}
    _http.set_client_factory(lambda: http.Client(transport=http.MockTransport(fake), event_hooks=hooks))
    yield fake
    _http.set_client_factory(_http.default_client_factory)
