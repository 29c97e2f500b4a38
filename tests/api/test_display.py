"""What `print` and a notebook show."""

import dataclasses
import io

import numpy as np
import pytest
import tiny
from markdown_it import MarkdownIt
from PIL import Image

import visum
from visum.api.grounding import with_preview
from visum.documents.markdown import read_markdown


def test_an_answer_prints_as_its_text_and_its_repr_has_no_ids(model):
    answer = dataclasses.replace(model.ask("Read it.", [tiny.picture(60, 40)], max_tokens=3), text="A cat.")
    counts = f"{len(answer.prompt_ids)} tokens in, 3 out"
    assert (f"{answer}", repr(answer)) == ("A cat.", f"<Answer text='A cat.', finish_reason='length', {counts}>")
    assert len(repr(dataclasses.replace(answer, text="a" * 10**5, reasoning="b" * 10**5))) < 1200


def test_findings_are_drawn_at_their_place_on_a_smaller_copy():
    findings = visum.Findings([visum.Finding("", box=(400, 200, 1200, 800))], (2048, 1024))
    assert findings._repr_png_() is None
    shown = Image.open(io.BytesIO(with_preview(findings, np.zeros((1024, 2048, 3), np.uint8))._repr_png_()))
    red = np.argwhere((np.asarray(shown) == (0xC6, 0x28, 0x28)).all(axis=2))
    assert (shown.format, shown.size) == ("PNG", (1024, 512))
    assert (red.min(axis=0).tolist(), red.max(axis=0).tolist()) == ([100, 200], [400, 600])


@pytest.mark.parametrize(
    "written",
    [
        "<img src=x onerror=alert(1)>",
        "<script>\nalert(1)\n</script>",
        "![a](http://example.invalid/a.png) [b](javascript:alert(1))",
        "$<b>x</b>$ and `<b>`",
        "| <b> |\n|---|\n| <i> |",
    ],
)
def test_a_document_shows_as_markdown_in_which_a_models_html_is_text(written):
    written = f"# Title\n\n{written}"
    page = visum.Page("a.pdf", 1, (10, 10), read_markdown(written), _written=written)
    shown = visum.Document("a.pdf", [page, page])._repr_markdown_()
    tokens = MarkdownIt("commonmark").enable("table").parse(shown)
    kinds = [each.type for token in tokens for each in (token, *(token.children or ()))]
    assert kinds.count("heading_open") == 2
    assert not {"html_block", "html_inline", "image", "link_open"} & set(kinds)
