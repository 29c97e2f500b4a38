"""Files that a release wrote keep working. Never write samples/v1 again: a new format gets a folder of its own.

visum 0.1.0 made them. The pair is the tiny SmolVLM in Q8_0, and answer.json is its answer on the NumPy back end.
boxes.jsonl comes from the tiny LocateAnything. The results give their pictures' folder as /samples.
"""

import json
import shutil
from pathlib import Path

import pytest
import tiny

import visum
from visum.cli import main

SAMPLES = Path(__file__).parent / "samples/v1"
ASKING = ["-m", "model.gguf", "-p", "Describe.", "-n", "12", "--ignore-eos", "-o", "answers.jsonl"]


@pytest.fixture(autouse=True)
def copied(tmp_path, monkeypatch):
    shutil.copytree(SAMPLES, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    for results in tmp_path.glob("*.jsonl"):
        write(results, [line | {"path": str(Path(line["file"]).resolve())} for line in read(results)])


def read(results):
    return [json.loads(line) for line in Path(results).read_text(encoding="utf-8").splitlines()]


def write(results, lines):
    Path(results).write_text("".join(f"{json.dumps(line)}\n" for line in lines), encoding="utf-8")


def batch(*words):
    return main(["batch", "--precision", "exact", "--backend", "cpu", *words])


@pytest.mark.parametrize("backend", ["cpu", "numpy"])
def test_the_pair_gives_its_answer(backend):
    expected = json.loads(Path("answer.json").read_text(encoding="utf-8"))
    model = visum.load("model.gguf", backend=backend, precision="exact")
    answer = model.ask(expected.pop("prompt"), "a.png", max_tokens=12, ignore_eos=True)
    assert answer.logprobs == pytest.approx(expected.pop("logprobs"), abs=1e-3)
    assert {key: getattr(answer, key) for key in expected} == expected


def test_a_job_resumes_and_retries_only_its_failure():
    answered, failed = sorted(read("answers.jsonl"), key=lambda line: line["file"])
    assert "error" in failed
    marked = answered | {"text": "not asked again"}
    write("answers.jsonl", [marked, failed])
    shutil.copy("a.png", "b.png")
    assert batch(*ASKING, "a.png", "b.png") == 0
    kept, retried = read("answers.jsonl")
    assert kept == marked
    assert (retried["file"], retried["text"]) == ("b.png", answered["text"])


def test_other_settings_are_still_refused(capsys):
    assert batch(*ASKING, "-n", "7", "a.png") == 1
    assert "other settings (max_tokens)" in capsys.readouterr().err


def test_answers_export_over_their_earlier_export():
    assert batch(*ASKING, "--csv", "answers.csv", "a.png") == 0
    assert Path("answers.csv").read_bytes() == (SAMPLES / "answers.csv").read_bytes()


def test_boxes_export():
    for export in ("boxes.csv", "boxes.json"):
        Path(export).unlink()
    locating = ["-m", str(tiny.checkpoint("locate-anything")), "--task", "ocr", "-o", "boxes.jsonl"]
    assert batch(*locating, "--csv", "boxes.csv", "--coco", "boxes.json", "receipt.png") == 0
    assert Path("boxes.csv").read_bytes() == (SAMPLES / "boxes.csv").read_bytes()
    assert json.loads(Path("boxes.json").read_bytes()) == json.loads((SAMPLES / "boxes.json").read_bytes())
