"""--lora, --lora-scaled and --quantize, as they are typed."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import tiny
from batch.jobs import read, words
from PIL import Image
from weights.stored import FOLDER, PROMPT, answers, assert_answers_as

import visum
from visum.api.sources import open_model
from visum.batch import cluster
from visum.batch.identity import job_settings
from visum.batch.job import Job
from visum.cli import main


@pytest.fixture(autouse=True)
def working_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    shutil.copytree(FOLDER / "everywhere", "adapter")
    Image.fromarray(tiny.picture(*PROMPT[0])).save("a.png")


def model():
    return str(tiny.checkpoint("smolvlm"))


@pytest.mark.parametrize(
    "flags", ["--lora adapter", "--lora-scaled adapter:1.5,./adapter:0.5 --lora-scaled adapter:-1"]
)
def test_run_gives_pefts_answer(flags, capsys):
    question = ["--image", "a.png", "-p", PROMPT[1], "-n", "8", "--temp", "0", "--precision", "exact", "-t", "1"]
    assert main(["run", "-m", model(), *question, "--json", *flags.split()]) == 0
    np.testing.assert_allclose(
        json.loads(capsys.readouterr().out)["logprobs"], answers()["everywhere"]["logprobs"], atol=2e-4
    )


def test_convert_takes_the_same_flags():
    for file in (["--outfile", "m.gguf"], ["--outfile", "p.gguf", "--mmproj"]):
        assert main(["convert", model(), "--outtype", "f32", "--lora-scaled", "adapter:0.5,adapter:0.5", *file]) == 0
    assert_answers_as(visum.load("m.gguf", "p.gguf", precision="exact", threads=1), "everywhere")


def test_they_are_settings_of_a_batch_job(capsys):
    assert main(words("a.png", "--lora", "adapter", "--quantize", "q4_k")) == 0
    adapted = visum.load(model(), lora="adapter", quantize="q4_k_m", precision="exact", threads=1)
    assert read()[0]["text"] == adapted.ask("Describe.", "a.png", max_tokens=6).text.strip()
    shutil.copytree("adapter", "copy")
    assert main(words("a.png", "--lora", "copy", "--quantize", "Q4_K_M")) == 0
    config = Path("copy/adapter_config.json")
    config.write_text(json.dumps(json.loads(config.read_text()) | {"lora_alpha": 1}))
    for flags, changed in {
        "--quantize q4_k": "lora",
        "--quantize q4_k --lora copy": "lora",
        "--quantize q4_k --lora-scaled adapter:2": "lora",
        "--lora adapter": "quantize",
        "--lora adapter --quantize q4_0": "quantize",
    }.items():
        assert main(words("a.png", *flags.split())) != 0
        assert f"other settings ({changed})" in capsys.readouterr().err


def test_an_actor_finds_the_drivers_adapter_and_refuses_another(tmp_path, monkeypatch):
    load = {"model": model(), "mmproj": None, "lora": {"adapter": 1}, "precision": "exact", "parallel": 1, "threads": 1}
    job = Job((None, "Read."))
    arguments = cluster._portable(load), job_settings(job, open_model(model()), load), job
    monkeypatch.chdir(tmp_path.parent)
    assert_answers_as(cluster._Actor(*arguments)._model, "everywhere")
    shutil.copytree(FOLDER / "patterns", tmp_path / "adapter", dirs_exist_ok=True)
    assert "not the driver's" in cluster._Actor(*arguments)({"item": []})["failure"][0]


@pytest.mark.parametrize("flag", [["--lora", "adapter"], ["--quantize", "q8_0"]])
def test_commands_that_cannot_apply_them_say_so(flag, capsys):
    with pytest.raises(SystemExit):
        main(["verify", "-m", model(), "--image", "a.png", *flag])
    assert f"no flag {flag[0]}" in capsys.readouterr().err
    assert main(["bench", "-m", model(), "--image", "a.png", "--llama", ".", *flag]) != 0
    assert "as they are" in capsys.readouterr().err
