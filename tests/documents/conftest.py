import pytest
from documents.scripted import Script

import visum


@pytest.fixture(autouse=True)
def working_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("visum.batch.reading.cache_folder", lambda: tmp_path / "cache")


@pytest.fixture
def script(monkeypatch):
    """Every model knows DocTags, and answers from the script."""
    pytest.importorskip("docling_core", reason="needs the documents extra")
    script = Script()
    monkeypatch.setattr(visum.Model, "stream", lambda model, *given, **options: script.stream(*given, **options))
    monkeypatch.setattr(visum.Model, "has_token", lambda model, text: text == "<doctag>")
    return script
