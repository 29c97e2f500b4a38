"""From an answer to blocks, and from blocks to each form."""

import random
from html.parser import HTMLParser

import numpy as np
import pytest
from documents.scripted import PARAGRAPH, doctags, tag
from markdown_it import MarkdownIt
from PIL import Image, ImageDraw

from visum.documents.blocks import Block, Cell, table_block
from visum.documents.checks import is_blank, missing_share
from visum.documents.doctags import read_doctags
from visum.documents.html import write_html
from visum.documents.markdown import read_markdown, unfence, write_markdown

HOSTILE = [
    "<script>alert(1)</script>",
    '"><img src=x onerror=alert(1)>',
    "[a](javascript:alert(1)) ![b](b.png)",
    "[a]: b.html",
    "# of items",
    "1986. A good year",
    "- 5 degrees",
    "> 3 &amp; &lt; <!-- c -->",
    "*a* _b_ `c` ~~d~~ C:\\dir\\_x\\*",
    "a | b",
    "---",
    "```",
]


def blocks_of(*elements, size=(1000, 2000)):
    pytest.importorskip("docling_core", reason="needs the documents extra")
    return read_doctags(doctags(*elements), size)


class Shown(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.text = set(), ""
        self.feed(html)

    def handle_starttag(self, name, attributes):
        self.tags.add(name)

    def handle_data(self, data):
        self.text += data


def test_a_page_of_every_kind():
    table = "<ched>Route<ched>Trips<lcel><nl><fcel>North<fcel><0.5<fcel>a|b<nl><ucel><ecel><fcel>7<nl>"
    blocks, parsed = blocks_of(
        tag("page_header", "Harbour Board"),
        tag("title", "Report", (50, 25, 250, 50)),
        tag("section_header_level_1", "Traffic"),
        f"<unordered_list>{tag('list_item', '• one')}{tag('list_item', 'two')}</unordered_list>",
        tag("otsl", table + tag("caption", "Table 1", (10, 100, 200, 110)), (10, 120, 400, 200)),
        tag("picture", "<logo>" + tag("caption", "Figure 1", (10, 310, 200, 320)), (400, 300, 10, 210)),
        f"<ordered_list>{tag('list_item', '4. four')}</ordered_list>",
        tag("formula", "a<b"),
        tag("code", "<_Java_>List<String> a;\n  b();"),
        tag("checkbox_selected", "Paid"),
        tag("page_footer", "9"),
    )
    assert parsed
    assert blocks[1] == Block("heading", "Report", (100, 100, 500, 200), level=1)
    assert (blocks[0].kind, blocks[-1].kind, blocks[-1].text) == ("page_header", "page_footer", "9")
    assert (blocks[7].kind, blocks[7].box) == ("picture", (20, 840, 800, 1200))
    assert write_markdown(blocks, {7: "my figures/1.png"}).split("\n\n") == [
        "# Report",
        "## Traffic",
        "- one\n- two",
        "Table 1",
        "| Route | Trips | Trips |\n| ----- | ----- | ----- |\n| North | <0.5  | a\\|b  |\n| North |       | 7     |",
        "![Figure](my%20figures/1.png)",
        "Figure 1",
        "4. four",
        "$$a< b$$",
        "```\nList<String> a;\n  b();\n```",
        "- [x] Paid",
    ]
    html = write_html(blocks)
    assert '<th colspan="2">Trips</th>' in html and '<td rowspan="2">North</td><td>&lt;0.5</td>' in html
    assert "Harbour Board" not in html
    assert [Block.from_json(block.as_json()) for block in blocks] == blocks


@pytest.mark.parametrize("element", ["no tags at all", "<text><loc_1><loc_2><loc_3><loc_4>open", tag("form", "Name")])
def test_text_that_the_parser_drops_is_noticed(element):
    assert not blocks_of(tag("text", "Kept"), element)[1]


def test_inline_runs_fields_and_a_figures_note_are_kept():
    runs = "".join(f"<formula>{name}</formula><text>and</text>" for name in "xyz")
    fields = tag("key_0", "Name<link_1>") + tag("value_1", "Ada", (0, 0, 5, 5))
    blocks, parsed = blocks_of(
        tag("inline", runs), tag("key_value_region", fields), tag("picture", tag("footnote", "N"))
    )
    assert parsed and write_markdown(blocks) == "$x$ and $y$ and $z$ and\n\nName\n\nAda\n\n<!-- image -->\n\nN"
    assert blocks[2].box == (0, 0, 10, 20)


def test_a_cut_table_keeps_its_whole_rows():
    (table,), parsed = blocks_of("<otsl><loc_1><loc_2><loc_3><loc_4><fcel>a<fcel>b<nl><fcel>c<fcel>d<nl><fcel>e")
    assert (table.text, parsed) == ("a\tb\nc\td", False)


def test_no_jumble_of_tags_raises():
    names = ["otsl", "picture", "chart", "caption", "text", "inline", "ordered_list", "list_item", "footnote", "code"]
    names += ["key_value_region", "key_0", "value_1", "section_header_level_1", "document_index"]
    pieces = [f"<{slash}{name}>" for name in names for slash in ("", "/")]
    pieces += [*["<fcel>", "<nl>", "a"] * 4, "<lcel>", "<ucel>", "<xcel>", "<ecel>", "<link_1>", "<", "<loc_7>"]
    pieces += ["<loc_9><loc_9><loc_9><loc_900>"] * 4
    choose = random.Random(3)
    for _ in range(300):
        name = choose.choice(names)
        blocks, _ = blocks_of(f"<{name}>{''.join(choose.choices(pieces, k=12))}</{name}>")
        assert Shown(write_html(blocks)).text.count("a") == "".join(block.text for block in blocks).count("a")
        write_markdown(blocks)


@pytest.mark.parametrize("text", HOSTILE)
def test_text_stays_text_in_html_and_in_rendered_markdown(text):
    blocks = [Block("text", text), Block("heading", text, level=2), Block("list_item", text, marker="-")]
    blocks += [table_block((Cell(text, 0, 0),)), Block("code", text)]
    renderer = MarkdownIt("commonmark").enable(["table", "strikethrough"])
    for html in (write_html(blocks), renderer.render(write_markdown(blocks))):
        shown = Shown(html)
        assert shown.tags <= {"p", "h2", "ul", "li", "table", "thead", "tr", "th", "pre", "code"}
        assert [line for line in shown.text.splitlines() if line] == [text] * 5


def test_ordinary_text_and_formulas_are_not_escaped():
    text = "snake_case, 2 * 3, [12], p < 0.05, R&D, $5 or $6, and $x_{1}^{*} = \\{a\\}$"
    assert write_markdown([Block("text", text)]) == text


def test_a_markdown_answer_gives_blocks():
    answer = "```markdown\n# A *title*\n\n<b>x</b>\n\n3. c\n   - d\n\n| a | b |\n|---|---|\n| 1 | |\n\n$$e_1$$\n```"
    assert [(block.kind, block.text, block.level, block.marker) for block in read_markdown(unfence(answer))] == [
        ("heading", "A title", 1, ""),
        ("text", "<b>x</b>", 0, ""),
        ("list_item", "c", 0, "3."),
        ("list_item", "d", 1, "-"),
        ("table", "a\tb\n1\t", 0, ""),
        ("formula", "e_1", 0, ""),
    ]


def test_blank_is_one_colour_under_a_scanners_noise():
    noise = np.random.RandomState(0).normal(235, 6, (1584, 1224, 3)).clip(0, 255).astype(np.uint8)
    assert is_blank(noise) and is_blank(np.zeros((1, 1, 3), np.uint8))
    for colour in ("black", "#b4b4b4", "yellow"):
        page = Image.fromarray(noise)
        ImageDraw.Draw(page).text((600, 800), "Paid", colour, font_size=20)
        assert not is_blank(np.asarray(page))


def test_the_text_layer_is_compared_by_letters():
    chinese = "今年春天渡轮的班次比新码头启用以来的任何一个季节都多大部分增长来自早班船它现在比第一班火车开得还早"
    assert missing_share(f"{chinese}\n{PARAGRAPH}", [Block("text", PARAGRAPH.upper()), Block("text", chinese)]) == 0
    assert missing_share(f"{PARAGRAPH}\n{PARAGRAPH}", [Block("text", PARAGRAPH)]) == 0.5
    assert missing_share(chinese, [Block("text", PARAGRAPH)]) == 1
    labels = "\n".join([PARAGRAPH, *["Rainfall in mm"] * 20])
    assert missing_share(labels, [Block("text", PARAGRAPH), Block("picture", "")]) == 0
    assert missing_share(labels, [Block("text", PARAGRAPH)]) > 0.5
