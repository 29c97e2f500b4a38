"""An Ollama model's system layer."""

from checkpoint.test_ollama import load_with

from visum import Message


def test_the_system_layer_stands_unless_the_user_gives_a_system_message(tmp_path, monkeypatch):
    monkeypatch.setenv("OLLAMA_MODELS", str(tmp_path))
    (tmp_path / "blobs").mkdir()
    preset, plain = load_with(tmp_path, system=b"Be brief.")

    def ids(model, prompt="Hi", **options):
        return model.ask(prompt, max_tokens=1, **options).prompt_ids

    assert ids(preset) == ids(plain, system="Be brief.") != ids(plain)
    own = ids(plain, system="Be kind.")
    assert ids(preset, system="Be kind.") == ids(preset, [Message("system", "Be kind."), Message("user", "Hi")]) == own
    assert ids(preset, raw=True) == ids(plain, raw=True)
