import threading
from itertools import count
from pathlib import Path

import numpy as np
import pytest
import tiny
from api.thinkers import script, thinker
from batch.jobs import PATIENCE, save_document, save_pictures

import visum
from visum.batch import Answerer, answer_files
from visum.batch.job import Job
from visum.batch.runner import answer_items
from visum.documents.inputs import Item

LOAD = {"precision": "exact", "threads": 1}


@pytest.fixture(scope="module")
def model():
    return visum.load(tiny.checkpoint("smolvlm"), cache_mb=0, **LOAD)


def answer(model, picture):
    return model.ask("Describe.", [picture], max_tokens=6).text.removeprefix(" ")


def test_the_iterator_gives_each_answer(model):
    save_pictures("in", 14)
    save_document("in/pages.tif", 3)
    expected = {(str(path), 1): answer(model, path) for path in Path("in").glob("*.png")}
    expected["in/pages.tif", 2] = answer(model, next(visum.read_pages("in/pages.tif", pages="2")))
    lines = list(answer_files(model, Path("in"), "Describe.", pages="2", max_tokens=6))
    assert len(lines) == 15 and {(line["file"], line["page"]): line["text"] for line in lines} == expected


def test_reasoning_is_kept_apart_from_the_answer(monkeypatch):
    save_pictures("in", 1)
    model = thinker(monkeypatch)
    script(monkeypatch, model, "Hm", "</think>", "Ok")
    (line,) = answer_files(model, "in", "Describe.")
    assert (line["reasoning"], line["text"]) == ("Hm", "Ok")


@pytest.mark.parametrize("more", [{"paths": "gone"}, {"top_k": -1}, {"task": "detect"}, {"prompt": ()}, {"pages": "x"}])
def test_a_bad_request_raises_at_the_call(model, more):
    with pytest.raises(visum.RequestError):
        answer_files(model, **{"paths": ".", "prompt": "Describe."} | more)


def test_items_are_taken_as_needed_and_closing_stops_the_work(model):
    save_pictures("in", 1)
    taken = count()
    endless = (Item("a", "in/000.png", 1) for _ in taken)
    lines = answer_items(model, Job((None, "Describe."), {"max_tokens": 200, "ignore_eos": True}), endless, parallel=3)
    next(lines)
    lines.close()
    assert next(taken) == 5
    for thread in threading.enumerate():
        if thread.name.startswith("visum-batch"):
            thread.join(PATIENCE)
    assert not model._engine.scheduler.active and not model._engine.scheduler.waiting


def test_the_callable_class_takes_paths_bytes_and_pixels(model):
    save_document("scan.pdf", 2)
    sources = np.empty(4, object)
    sources[:] = ["scan.pdf", b"no picture", tiny.picture(40, 30), Path("scan.pdf").read_bytes()]
    answerer = Answerer(tiny.checkpoint("smolvlm"), "Describe.", column="image", load=LOAD, max_tokens=6)
    rows = answerer({"id": np.arange(4), "image": sources})
    pages = [answer(model, page) for page in visum.read_pages("scan.pdf")]
    assert list(zip(rows["id"], rows["page"], strict=True)) == [(0, 1), (0, 2), (1, None), (2, 1), (3, 1), (3, 2)]
    assert list(rows["text"]) == [*pages, None, answer(model, sources[2]), *pages]
    assert [bool(error) for error in rows["error"]] == [False, False, True, False, False, False]
    with pytest.raises(visum.RequestError, match="column 'text'"):
        answerer({"image": sources, "text": np.arange(4)})
