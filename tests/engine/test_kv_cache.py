"""The 8-bit KV cache, as an option of `load` and of the commands."""

import json

import pytest
import tiny

import visum
from visum.cli import main


def test_it_stays_near_the_reference_and_a_cached_prefix_changes_nothing():
    model, case = visum.load(tiny.checkpoint("smolvlm"), kv_cache="int8"), tiny.case("smolvlm", "picture")
    first, again = (model.ask(case.prompt, max_tokens=4) for _ in range(2))
    assert again.cached_tokens > 0 and again.logprobs == first.logprobs
    assert first.logprobs == pytest.approx(case.logprobs[:4], abs=0.1)
    assert (
        first.logprobs != visum.load(tiny.checkpoint("smolvlm"), backend="cpu").ask(case.prompt, max_tokens=4).logprobs
    )


def test_the_flag_reaches_the_model_and_a_batch_jobs_settings(tmp_path, capsys):
    flags = ["-m", str(tiny.checkpoint("smolvlm")), "-p", "Hello", "-n", "3", "--kv-cache", "int8"]
    assert main(["run", "--json", *flags]) == 0
    expected = visum.load(tiny.checkpoint("smolvlm"), kv_cache="int8").ask("Hello", max_tokens=3)
    assert json.loads(capsys.readouterr().out)["logprobs"] == list(expected.logprobs)
    job = ["batch", str(tiny.ANSWERS.with_name("line.png")), "-o", str(tmp_path / "out.jsonl")]
    assert (main([*job, *flags]), main([*job, *flags[:-2]])) == (0, 1)
    assert "other settings (kv_cache)" in capsys.readouterr().err


@pytest.mark.parametrize("other", [{"precision": "exact"}, {"backend": "numpy"}, {"device": "cuda"}], ids=str)
def test_it_is_refused_where_it_would_be_ignored(other):
    with pytest.raises(visum.BackendError, match="int8 KV cache is for the cpu back end in fast"):
        visum.load("no-such-model", kv_cache="int8", **other)


def test_another_type_is_refused():
    with pytest.raises(visum.BackendError, match="kv_cache must be 'int8' or None, not 'q4_0'"):
        visum.load("no-such-model", kv_cache="q4_0")
