"""OpenAI's predicted outputs, and a file's text layer as a draft."""

import pytest
from api.thinkers import script
from documents.scripted import PARAGRAPH, save_pdf
from server.harness import bits, data_url, events, serving, uncached

ASKED = {"max_tokens": 200, "logprobs": True, "image_max_tokens": 16}


@pytest.fixture(scope="module")
def server():
    with serving(uncached()) as client:
        yield client


@pytest.fixture(autouse=True)
def says_the_paragraph(monkeypatch):
    script(monkeypatch, uncached(), PARAGRAPH)


def counts(reply):
    details = reply["usage"]["completion_tokens_details"]
    return details["accepted_prediction_tokens"], details["rejected_prediction_tokens"]


def test_a_prediction_is_counted_and_changes_nothing(server):
    plain = server.chat(speculate=False, **ASKED)
    total = plain.json()["usage"]["completion_tokens"]
    assert (counts(plain.json()), plain.json()["timings"]["draft_n"]) == ((0, 0), 0)

    right = server.chat(prediction={"type": "content", "content": PARAGRAPH}, **ASKED)
    parts = [{"type": "text", "text": text} for text in PARAGRAPH.replace("spring", "autumn").partition("this")]
    edited = server.chat(prediction={"type": "content", "content": parts}, **ASKED)
    assert bits(right) == bits(edited) == bits(plain)
    assert counts(right.json())[1] == 0 < counts(edited.json())[1]
    assert total / 2 < counts(edited.json())[0] < counts(right.json())[0] < total
    assert right.json()["timings"]["draft_n_accepted"] == counts(right.json())[0]

    streaming = {"stream": True, "stream_options": {"include_usage": True}}
    chunks = events(server.chat(prediction={"type": "content", "content": parts}, **ASKED, **streaming))
    assert counts(chunks[-1]) == counts(edited.json())


@pytest.mark.parametrize("prediction", ["text", {"type": "content"}, {"type": "content", "content": [3]}])
def test_a_malformed_prediction_is_refused(server, prediction):
    assert "prediction" in server.chat(prediction=prediction).json()["error"]["param"]


def test_a_file_s_text_layer_is_a_draft(server, tmp_path):
    save_pdf(tmp_path / "a.pdf", ["Not asked for."], [PARAGRAPH[:44]], [PARAGRAPH[45:]])
    content = [{"type": "file", "file": {"file_data": data_url((tmp_path / "a.pdf").read_bytes()), "pages": "2-"}}]
    plain, drafted = server.chat(content, speculate=False, **ASKED), server.chat(content, **ASKED)
    assert bits(drafted) == bits(plain)
    assert drafted.json()["timings"]["draft_n_accepted"] > 0.75 * plain.json()["usage"]["completion_tokens"]
    assert counts(drafted.json()) == (0, 0)
