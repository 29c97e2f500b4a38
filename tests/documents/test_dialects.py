"""Tables, formulas and figures as each model writes them."""

import random

import pytest

from visum.documents.blocks import Cell
from visum.documents.dialects import from_markdown
from visum.documents.pages import Page, page_markdown
from visum.documents.recipes import LIGHTON_OCR
from visum.documents.tables import read_table

SIZE = (2000, 1000)
PLAIN_TABLES = [
    "<fcel>Item<fcel>Share<fcel><nl><fcel>R&D<fcel><5%<fcel>$x^{2}$<nl>",
    '<TABLE border="1"><thead><tr><th>Item<th><b>Share</b><th></thead><tr><td>R&amp;D<td>&lt;5%<td>$x^{2}$</table>',
    r"\begin{tabular}{lp{2cm}r} \hline Item & \textbf{Share} & \\ \hline R\&D & <5\% & $x^{2}$ \\[2pt] \end{tabular}",
]
SPANNED_TABLES = [
    "<fcel>A<lcel><fcel>B<nl><ucel><xcel><fcel>C<nl><fcel>D<ecel><fcel>E",
    '<table><tr><td rowspan="2" colspan=2>A</td><td>B</td></tr><tr><td>C</tr><tr><td>D<td><td rowspan=99>E</table>',
    r"\begin{tabular}{ccc}\multicolumn{2}{c}{\multirow{2}{*}{A}} & B \\ \cline{3-3} \multicolumn{2}{c}{} & C \\ D & & E"
    r"\end{tabular}",
]


@pytest.fixture(autouse=True)
def extra():
    pytest.importorskip("docling_core", reason="needs the documents extra")


@pytest.mark.parametrize("table", PLAIN_TABLES)
def test_each_notation_gives_the_same_cells(table):
    assert [cell.text for cell in read_table(table)] == ["Item", "Share", "", "R&D", "<5%", "$x^{2}$"]


@pytest.mark.parametrize("table", SPANNED_TABLES)
def test_each_notation_gives_the_same_spans(table):
    last_row = Cell("D", 2, 0), Cell("", 2, 1), Cell("E", 2, 2)
    assert read_table(table) == (Cell("A", 0, 0, 2, 2), Cell("B", 0, 2), Cell("C", 1, 2), *last_row)


def test_a_table_is_markdown_unless_it_has_spans():
    spanned = '<table onclick="x"><caption>Two</caption><tr><td colspan=2>&lt;script&gt;<br><br>b</td></tr></table>'
    assert from_markdown(f"*One*\n{PLAIN_TABLES[1]}\n{spanned}", SIZE).markdown.split("\n\n") == [
        "*One*",
        "| Item | Share |         |\n| ---- | ----- | ------- |\n| R&D  | <5%   | $x^{2}$ |",
        "Two",
        '<table>\n<tr><th colspan="2">&lt;script&gt;<br><br>b</th></tr>\n</table>',
    ]


def test_formulas_get_dollars_and_code_is_left_alone():
    code = "```\n<table> \\(a\\)\n<!-- image -->\n```"
    content = from_markdown(f"If \\( a_1 * \\{{b_2 * c\\}} \\), `\\(x\\)`:\n\\[\nx\n- y\n\\]\n{code}", SIZE)
    assert content.markdown == f"If $a_1 * \\{{b_2 * c\\}}$, `\\(x\\)`:\n\n$$x - y$$\n\n{code}"
    assert [block.kind for block in content.blocks] == ["text", "formula", "code"]
    assert content.blocks[0].text == "If $a_1 * \\{b_2 * c\\}$, \\(x\\):"


def test_code_that_is_cut_short_ends_with_its_page():
    assert from_markdown("Run:\n```sh\nls", SIZE).markdown == "Run:\n```sh\nls\n```"


def test_lighton_keeps_prices_and_mends_formulas():
    answer = r"From \$5 to \$6, or \$5-\$6, where \$x^2\$ holds."
    assert LIGHTON_OCR.parse(answer, SIZE).markdown == answer.replace(r"\$x^2\$", "$x^2$")


def test_figures_and_furniture():
    answer = (
        "<watermark>COPY</watermark><img>A cat</img>\n![](page_1_2_3_4.png)\n<!-- Image (100, 200, 500, 1200) -->\n"
        f"<!-- Table (0, 0, 10, 10) -->\n\\begin{{table}}[h]\n{PLAIN_TABLES[2]}\n\\end{{table}}\n"
        "<signature>Ada</signature>\n<page_number>9/22</page_number>"
    )
    blocks, _, markdown = from_markdown(answer, SIZE)
    assert [(block.kind, block.box) for block in blocks] == [
        *((kind, None) for kind in ("watermark", "picture", "caption", "picture")),
        ("picture", (200, 200, 1000, 1000)),
        ("table", (0, 0, 20, 10)),
        ("text", None),
        ("page_footer", None),
    ]
    *parts, table, last = page_markdown(Page("a", 1, SIZE, blocks, _written=markdown), {4: "f.png"}).split("\n\n")
    assert (parts, last) == (["<!-- image -->", "A cat", "<!-- image -->", "![Figure](f.png)"], "Ada")
    assert table.startswith("| Item |")


def test_no_jumble_raises_or_loses_a_word():
    pieces = [
        "<table>",
        "</table>",
        "<tr>",
        "<td>",
        "<td rowspan=0 colspan=9999>",
        "</td>",
        "<![x",
        "&",
        "{",
        "}",
        "\n",
    ]
    pieces += [r"\begin{tabular}{c}", r"\end{tabular}", "\\\\", r"\multirow{2}{*}{}", "$$", "$", r"\[", r"\]", "|"]
    pieces += ["<img>", "</img>", "<!-- image -->", "```\n", *[" word "] * 5]
    choose = random.Random(5)
    for _ in range(1500):
        answer = "".join(choose.choices(pieces, k=10))
        assert from_markdown(answer, SIZE).markdown.count("word") == answer.count("word"), answer
