import csv
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import tiny
from batch.jobs import read, save_pictures, words
from PIL import Image
from tiny import clips

import visum
from visum.batch import Answerer, answer_files, footage
from visum.batch.footage import Footage
from visum.batch.video_inputs import InputsWithVideos
from visum.cli import main

LOAD = {"precision": "exact", "threads": 1}
STRETCHES = [(0, 2), (2, 4), (4, 5)]


@pytest.fixture(scope="module")
def model():
    return visum.load(tiny.checkpoint("qwen3-vl"), cache_mb=0, **LOAD)


@pytest.fixture(scope="module")
def five_seconds():
    return clips.lossless(25, 5, 64, 64)


@pytest.fixture(autouse=True)
def folder(working_folder, five_seconds):
    save_pictures("in", 1)
    Path("in/clip.MP4").write_bytes(five_seconds)


def batch(*more):
    return main(words(*more, model=tiny.checkpoint("qwen3-vl")))


def answer(model, **sampling):
    return model.ask("Describe.", videos=[visum.Video("in/clip.MP4", **sampling)], max_tokens=6).text.removeprefix(" ")


def found(**settings):
    inputs = InputsWithVideos(None, Footage(**settings), locates=False)
    inputs.add("in")
    return {Path(item.file).name: bool(item.times) for item in inputs}, "\n".join(inputs.messages())


def test_a_video_in_a_folder_gets_the_answer_of_ask_and_a_caption(model):
    Path("in/broken.mov").write_bytes(Path("in/clip.MP4").read_bytes()[:200])
    assert batch("in", "--sidecar", "--max-frames", "4", "--start", "1", "--end", "60") == 1
    picture, broken, clip = read()
    assert "start" not in picture and "in/broken.mov" in broken["error"]
    assert (clip["page"], clip["start"], clip["end"], clip["text"]) == (1, 1, 5, answer(model, max_frames=4, start=1))
    assert Path("in/clip.txt").read_text(encoding="utf-8").split() == clip["text"].split()


def test_stretches_resume_one_by_one_and_follow_their_file(model, capsys, monkeypatch):
    assert batch("in/000.png") == 0
    job = ["in", "--segment", "2", "--fps", "3", "--csv", "out.csv"]
    assert batch(*job) == 0  # no answer about a video is on record yet
    whole = read()
    expected = [(start, end, answer(model, fps=3, start=start, end=end)) for start, end in STRETCHES]
    assert [(line["start"], line["end"], line["text"]) for line in whole[1:]] == expected
    with Path("out.csv").open(encoding="utf-8-sig", newline="") as file:
        places = [row[1:4] for row in csv.reader(file)]
    assert places[:4] == [["page", "start", "end"], ["1", "", ""], ["1", "0.0", "2.0"], ["2", "2.0", "4.0"]]

    Path("out.jsonl").write_text("".join(f"{json.dumps(line)}\n" for line in whole if line["page"] != 2))
    capsys.readouterr()
    assert batch(*job) == 0 and read() == whole
    assert "1 answered, 0 failed, 3 done before" in capsys.readouterr().err

    monkeypatch.setattr(visum, "load", None)
    Path("in/clip.MP4").rename("in/moved.mp4")
    assert batch(*job) == 0 and [line["file"] for line in read()[1:]] == ["in/moved.mp4"] * 3
    for flag in ("--segment", "--fps", "--max-frames", "--start", "--end", "--videos"):
        assert batch(*job, flag, "all" if flag == "--videos" else "4") == 1
        assert f"other settings ({flag[2:].replace('-', '_')})" in capsys.readouterr().err


def test_failed_stretches_give_way_to_other_ones(capsys):
    assert batch("in/clip.MP4", "--segment", "1", "-j", '{"required": ["a"], "type": "object"}', "-n", "1") == 1
    assert "in/clip.MP4, from 4.0 to 5.0 s: the answer is incomplete" in capsys.readouterr().err
    assert batch("in/clip.MP4", "--segment", "3") == 0
    assert [(line["end"], "text" in line) for line in read()] == [(3, True), (5, True)]


def test_stretches_are_classified_in_python_too(model, five_seconds):
    asked = {"choices": ["yes", "no"], "segment": 2}
    videos = [visum.Video(five_seconds, start=start, end=end) for start, end in STRETCHES]
    expected = [model.choose("A cat?", videos=[video], choices=["yes", "no"]).probabilities for video in videos]
    assert len({shares["yes"] for shares in expected}) == 3
    lines = sorted(answer_files(model, "in/*.mp4", "A cat?", **asked), key=lambda line: line["start"])
    assert [line["probabilities"] for line in lines] == expected

    answerer = Answerer(tiny.checkpoint("qwen3-vl"), "A cat?", load=LOAD, **asked)
    rows = answerer({"path": np.array(["in/clip.MP4", five_seconds, "in/000.png"], object)})
    assert list(zip(rows["start"], rows["end"], strict=True)) == [*STRETCHES, *STRETCHES, (None, None)]
    assert list(map(json.loads, rows["probabilities"][:6])) == expected * 2


@pytest.mark.parametrize(
    ("settings", "stretches"),
    [
        ({}, [(0, 5)]),
        ({"segment": 60}, [(0, 5)]),
        ({"segment": 2.4}, [(0, 2.4), (2.4, 5)]),
        ({"segment": 0.1, "start": 1, "end": 1.3}, [(1, 1.1), (1.1, 1.2), (1.2, 1.3)]),
    ],
)
def test_stretches_cover_the_span_and_leave_no_sliver(settings, stretches):
    assert Footage(**settings).stretches("in/clip.MP4") == stretches


def test_too_many_stretches_are_refused(monkeypatch):
    monkeypatch.setattr(footage, "MOST_STRETCHES", 4)
    with pytest.raises(visum.RequestError, match="5 stretches"):
        Footage(segment=1).stretches("in/clip.MP4")


@pytest.mark.parametrize("more", [["--segment", "0"], ["--fps", "0"], ["--start", "3", "--end", "2"]])
def test_bad_settings_are_refused_before_the_model_loads(more, monkeypatch):
    monkeypatch.setattr(visum, "load", None)
    assert batch("in", *more) == 1 and not Path("out.jsonl").exists()


def test_gifs_and_live_photos_stay_pictures_unless_asked():
    first, *others = map(Image.fromarray, clips.moving(3, 32, 32))
    first.save("in/loop.gif", save_all=True, append_images=others, duration=100)
    Path("in/clip.MP4").rename("in/IMG_1.MOV")
    Path("in/talk.mp4").write_bytes(clips.lossless(8, 1, 32, 32))
    Path("in/code.ts").write_text("export const one = 1;")
    for still in ("IMG_1.JPG", "talk.jpg"):
        shutil.copy("in/000.png", Path("in", still))
    stills = {"000.png": False, "IMG_1.JPG": False, "talk.jpg": False, "loop.gif": False}
    taken, said = found()
    assert taken == stills | {"talk.mp4": True} and "in/IMG_1.MOV is passed over: a Live Photo" in said
    assert "GIF" not in said and "in/loop.gif is read as a picture" in found(segment=1)[1]
    assert found(videos="all") == (stills | {"talk.mp4": True, "IMG_1.MOV": True, "loop.gif": True}, "")
    assert found(videos="off") == (stills, "")


def test_a_job_from_before_videos_goes_on_without_them_until_asked(capsys):
    assert batch("in/000.png") == 0
    record = json.loads(Path("out.jsonl.settings.json").read_text())
    del record["reads_videos"]
    Path("out.jsonl.settings.json").write_text(json.dumps(record))
    save_pictures("in", 2)
    for _ in range(2):
        assert batch("in") == 0 and len(read()) == 2
        assert "--videos on adds them" in capsys.readouterr().err
    assert batch("in", "--videos", "on") == 0 and len(read()) == 3


def test_without_pyav_a_folder_job_goes_on_and_says_so(model, capsys, monkeypatch):
    monkeypatch.setattr(footage, "find_spec", lambda _: None)
    assert batch("in") == 0 and len(read()) == 1
    assert "in/clip.MP4 is passed over: videos need PyAV" in capsys.readouterr().err
    assert batch("in", "--segment", "2") == 1
    with pytest.warns(UserWarning, match="video extra"):
        assert len(list(answer_files(model, "in", "Describe.", max_tokens=1))) == 1


@pytest.mark.filterwarnings("ignore:LocateAnything's weights")
def test_a_locate_task_takes_no_video(capsys):
    job = ["batch", "-m", str(tiny.checkpoint("locate-anything")), "--task", "ocr", "-n", "2", "-o", "out.jsonl"]
    assert main([*job, "in"]) == 0 and "passed over: a locate task" in capsys.readouterr().err
    assert main([*job, "in/clip.MP4"]) == 1 and "only pictures" in read()[1]["error"]


def test_a_cameras_small_copies_count_once():
    def taken(videos):
        inputs = InputsWithVideos(None, Footage(videos), locates=False)
        inputs.add("card")
        return [Path(item.file).name for item in inputs], "".join(inputs.messages())

    save_pictures("card", 2)
    Path("card/000.png").rename("card/GX01.THM")
    Path("card/001.png").rename("card/lone.THM")
    for name in ("GX01.MP4", "GL01.LRV", "GX01.LRF"):
        Path("card", name).write_bytes(clips.lossless(2, 10, 16, 16))
    names, said = taken(None)
    assert names == ["GX01.MP4", "lone.THM"] and "2 videos" in said
    assert taken("all") == (["GL01.LRV", "GX01.LRF", *names], "")
