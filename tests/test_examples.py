"""The scripts in examples/, on tiny models."""

import csv
import runpy
import sys
from pathlib import Path

import pytest
import tiny
from batch.jobs import save_pictures

import visum
from visum.engine.sampling import Sampler

EXAMPLES = Path(__file__).parents[1] / "examples"


@pytest.fixture
def run(tmp_path, monkeypatch):
    def run(script, family, *words):
        monkeypatch.setattr(sys, "argv", [script, "-m", str(tiny.checkpoint(family)), *words])
        return runpy.run_path(EXAMPLES / script, run_name="__main__")

    monkeypatch.chdir(tmp_path)
    return run


def test_receipts_to_table(run, monkeypatch):
    pytest.importorskip("pydantic")
    model = visum.load(tiny.checkpoint("smolvlm"))
    (ids,) = model._family.tokenizer.encode_stretches(['{"shop": "=Deli", "total": -4.5}'])
    ids = [*ids, *model._family.end_tokens]
    monkeypatch.setattr(Sampler, "choose", lambda sampler, prediction, output, allowed=None: ids[len(output)])
    save_pictures("in", 1)
    Path("in/empty.jpg").touch()
    names = run("receipts_to_table.py", "smolvlm", "in", "out.csv")

    with Path("out.csv").open(encoding="utf-8-sig", newline="") as file:
        good, bad = sorted(csv.DictReader(file), key=lambda row: row["file"])
    confidence = model.ask(names["PROMPT"], "in/000.png", schema=names["Receipt"], show_schema=True).confidence
    assert (good["shop"], good["total"], good["error"]) == ("'=Deli", "-4.5", "")
    assert {name: float(good[f"confidence.{name}"]) for name in confidence} == pytest.approx(confidence, abs=5e-4)
    assert "is empty" in bad["error"]
    with pytest.raises(SystemExit):
        run("receipts_to_table.py", "smolvlm", "in", "out.csv")


def test_sort_photos_loses_and_overwrites_nothing(run, capsys):
    def contents(folder):
        return {path: path.read_bytes() for path in Path(folder).rglob("?*.*")}

    save_pictures("in", 3)
    Path("in/trip").mkdir()
    Path("in/002.png").rename("in/trip/000.png")
    Path("in/notes.txt").write_text("no photo")
    save_pictures("in/.thumbnails", 1)
    Path("in/.thumbnails/000.png").rename("in/.thumbnails/small.jpg")
    for folder in ("cat", "dog", "unsure"):
        Path("out", folder).mkdir(parents=True)
        Path("out", folder, "001.png").write_bytes(b"mine")
    photos, mine = contents("in"), contents("out")
    for _ in range(2):
        run("sort_photos.py", "smolvlm", "in", "out", "cat", "dog")
    assert contents("in") == photos and contents("out").items() >= mine.items()
    copies = [content for path, content in contents("out").items() if path not in mine]
    assert sorted(copies) == sorted(content for path, content in photos.items() if path.suffix == ".png")
    assert "notes.txt" in capsys.readouterr().err


def test_search_video_prints_the_likeliest_stretch(run, capsys):
    from tiny import clips

    Path("clip.mp4").write_bytes(clips.lossless(25, 5, 64, 64))
    model, yes = visum.load(tiny.checkpoint("qwen3-vl")), {}
    for start, end in (0, 2), (2, 4), (4, 5):
        stretch = visum.Video("clip.mp4", max_frames=4, start=start, end=end)
        choice = model.choose("A cat? Answer yes or no.", videos=[stretch], choices=["yes", "no"])
        yes[f"0:00:0{start} to 0:00:0{end}"] = choice.probabilities["yes"]
    best = max(yes, key=yes.get)
    run("search_video.py", "qwen3-vl", "clip.mp4", "A cat?", "--seconds", "2", "--threshold", repr(yes[best]))
    assert capsys.readouterr().out == f"{best}  {yes[best]:.0%}\n"

    Path("cut.mp4").write_bytes(Path("clip.mp4").read_bytes()[:999])
    with pytest.raises(SystemExit, match="1"):
        run("search_video.py", "qwen3-vl", "cut.mp4", "A cat?")
    said = capsys.readouterr()
    assert "cut.mp4 is truncated" in said.err and not said.out
