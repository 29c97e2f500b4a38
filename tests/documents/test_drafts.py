"""A page's text layer as a draft."""

import random
import re
import threading
from functools import cache
from itertools import islice
from pathlib import Path

import pytest
import tiny
from api import thinkers
from batch.jobs import PATIENCE
from documents.scripted import PARAGRAPH, doctags, read, save_pdf, tag
from engine.replay import misses
from tiny.variants import family, load
from tokenizers import Tokenizer as Library

from visum.batch import answer_files
from visum.documents.doctags_drafter import DocTagsDrafter
from visum.documents.drafts import PageDraft
from visum.documents.text_layer import part_of, table_rows
from visum.errors import ImageError
from visum.media.pages import Document
from visum.media.pdf import PdfPages
from visum.media.words import BROKEN, TextLayer, Word
from visum.text.tokenizer import Tokenizer

# granite-docling's answer for examples/report.pdf.
REPORT = """<doctag><section_header_level_1><loc_58><loc_35><loc_183><loc_50>Orchard report</section_header_level_1>
<text><loc_58><loc_61><loc_432><loc_78>A dry July kept the fruit small, and the September rain came in time to fill \
it out. The three fields gave 51 tonnes, a tenth more than last year.</text>
<section_header_level_1><loc_58><loc_90><loc_102><loc_100>Harvest</section_header_level_1>
<otsl><loc_58><loc_107><loc_357><loc_156><fcel>Field<fcel>Variety<fcel>Trees<fcel>Tonnes<nl><fcel>Mill Lane<fcel>Gala\
<fcel>420<fcel>23.5<nl><fcel>Long Acre<fcel>Cox<fcel>385<fcel>16.1<nl><fcel>The Slope<fcel>Russet<fcel>260<fcel>11.4\
<nl></otsl>
<section_header_level_1><loc_58><loc_167><loc_105><loc_177>Weather</section_header_level_1>
<picture><loc_64><loc_192><loc_336><loc_262><caption><loc_58><loc_271><loc_226><loc_279>Figure 1. Rainfall in \
millimetres, by month.</caption></picture>
<section_header_level_1><loc_58><loc_291><loc_165><loc_301>Work for the winter</section_header_level_1>
<unordered_list><list_item><loc_73><loc_310><loc_211><loc_318>Prune the old trees on Mill Lane.</list_item>
<list_item><loc_73><loc_319><loc_213><loc_327>Mend the drain below The Slope.</list_item>
<list_item><loc_73><loc_328><loc_218><loc_336>Order sixty saplings for the spring.</list_item>
</unordered_list>
<page_footer><loc_58><loc_463><loc_79><loc_469>Page 1</page_footer>
</doctag>"""
EXAMPLE = Path(__file__).parents[2] / "examples/report.pdf"


@cache
def smolvlm():
    return family(tiny.checkpoint("smolvlm"))


@cache
def tokenizer():
    """As in granite-docling's, a tag and a number are one token each, and `<loc_` is not."""
    library = Library.from_file(str(tiny.checkpoint("smolvlm") / "tokenizer.json"))
    library.add_tokens([*sorted(set(re.findall(r"</?(?!loc)\w+>", REPORT))), "<ecel>", *map(str, range(10, 501))])
    return Tokenizer(library, bos_token=None, eos_token=None, adds_bos=False)


def typeset(*lines):
    """Each line is its left, its baseline and its text, on a page of 500 points a side. A letter is 5 by 10."""
    words = [
        Word(found[0], x + 5 * found.start(), y - 8, x + 5 * found.end(), y + 2, y, 10, "Body")
        for x, y, text in lines
        for found in re.finditer(r"\S+", text)
    ]
    return TextLayer(words, 500, 500)


def wrong_tokens(layer, answer, spelling=None):
    found = misses(DocTagsDrafter(spelling or tokenizer(), layer), spelling or tokenizer(), answer)
    return [re.search(r"<loc_\d+$|</?\w+>$|.$", text, re.S)[0] for text in found]


def test_a_real_page_s_text_is_foreseen_whole_and_most_of_its_boxes():
    wrong = wrong_tokens(Document(EXAMPLE).words(1), REPORT)
    numbers = [token for token in wrong if token.startswith("<loc_")]
    assert 0 < len(numbers) <= REPORT.count("<loc_") / 2
    # The layer has nothing of the figure but its labels, and nothing of the bullets, which are drawn.
    assert set(wrong) - set(numbers) == {"<picture>", "<unordered_list>", "<list_item>"}


def test_tags_and_numbers_may_be_spelt_letter_by_letter():
    wrong = wrong_tokens(Document(EXAMPLE).words(1), REPORT, smolvlm().tokenizer)
    assert len(wrong) < len(smolvlm().tokenizer.encode_continuation(REPORT)) / 10


def test_a_scan_still_has_its_tags_drafted():
    answer = doctags(*(tag("text", "", (50, top, 400, top + 20)) for top in range(100, 400, 30)))
    assert wrong_tokens(TextLayer(), answer)[-7:] == ["</text>"] * 7  # even the boxes, which keep to a rhythm


LEFT = [(50, 100, f"The o\ufb03ce\u2019s \ufb01rst har{BROKEN}"), (50, 112, "bour wall stood for"), (50, 124, "years.")]
RIGHT = [(260, 100, "Boats came and"), (260, 112, "boats went away.")]
TEXTS = "The office's first harbour wall stood for years.", "Boats came and boats went away."
COLUMNS = doctags(tag("text", TEXTS[0], (49, 92, 150, 126)), tag("text", TEXTS[1], (259, 92, 340, 114))) + "</doctag>"


def test_hyphens_ligatures_and_columns():
    assert wrong_tokens(typeset(*LEFT, *RIGHT), COLUMNS) == []


@pytest.mark.parametrize("order", [[3, 4, 0, 1, 2], [0, 3, 1, 4, 2]], ids=["right first", "line by line"])
def test_a_box_finds_its_text_in_any_order_of_the_file(order):
    wrong = wrong_tokens(typeset(*([*LEFT, *RIGHT][index] for index in order)), COLUMNS)
    assert [token for token in wrong if not token.startswith("<")] == []


def test_a_model_that_writes_markdown_gets_paragraphs():
    drafter = PageDraft([typeset(*LEFT), TextLayer(), typeset(*RIGHT, (260, 140, "• Nets"))], "---\n").drafter(
        smolvlm()
    )
    answer = "---\n" + "\n\n".join([*TEXTS, "- Nets"]).replace("'", "\u2019")
    assert misses(drafter, smolvlm().tokenizer, answer) == []


def test_table_cells_may_be_empty_or_take_two_lines():
    layer = typeset(
        (50, 100, "Route     Boat        Fare"),
        (50, 120, "North     The old"),
        (100, 131, "ferry"),
        (160, 120, "4"),
        (50, 150, "South                 6"),
    )
    assert list(table_rows(layer.words)) == [
        ["Route", "Boat", "Fare"],
        ["North", "The old\u2028ferry", "4"],
        ["South", "", "6"],
    ]


def test_a_region_has_its_own_words_in_its_own_places():
    part = part_of(typeset(*LEFT, *RIGHT), (0.5, 0.1, 1, 0.5))
    assert part == typeset(*((x - 250, y - 50, text) for x, y, text in RIGHT))._replace(width=250, height=200)


@pytest.mark.parametrize("seed", range(30))
def test_no_layer_and_no_answer_can_break_a_drafter(seed):
    draw = random.Random(seed)
    texts = ["a", "Table 1", "•", "1.", BROKEN, "<text>", "\ue000", "\u2028", "中", "\ufb01", "_", "\u037a", "\x02"]

    def place():
        return draw.choice([0.0, -1.0, 1e30, -1e30, *(draw.uniform(0, 60) for _ in range(30))])

    words = [Word(draw.choice(texts), *(place() for _ in range(6)), draw.choice("ab")) for _ in range(seed * 2)]
    layer = TextLayer(words, draw.choice([0, 60, 60]), draw.choice([-1, 60, 60]))
    parts = [*re.findall(r"</?(?!loc)\w+>", REPORT), *texts, "<", "<loc_", "<loc_12345>", "\n"]
    parts += ["".join(f"<loc_{draw.randrange(520)}>" for _ in range(count)) for count in [4] * 30 + [1, 2, 5]]
    ids = tokenizer().encode_continuation("".join(draw.choices(parts, k=40)))
    for drafter in DocTagsDrafter(tokenizer(), layer), PageDraft([layer]).drafter(smolvlm()):
        for start in range(0, len(ids), 3):
            drafter.follow(ids[start : start + 3])
            assert all(0 <= token < tokenizer().size for token, _ in islice(drafter.propose(), 31))


@pytest.mark.parametrize("rotation", [0, 90])
def test_words_lie_where_they_are_drawn(rotation):
    save_pdf("a.pdf", ["Dry July har-", "vest"])
    content = (
        Path("a.pdf").read_bytes().replace(b"/MediaBox", b"/Rotate %d /CropBox [5 100 150 245] /MediaBox" % rotation)
    )
    with Document(content) as document:
        layer, ink = document.words(1), document.render(1, 720).min(axis=2) < 128
    assert sorted(word.text for word in layer.words) == ["Dry", "July", "har-" if rotation else f"har{BROKEN}", "vest"]
    assert (layer.height, layer.width) == pytest.approx([side / 10 for side in ink.shape], abs=0.2)
    for word in layer.words:
        inside = ink[
            round(10 * word.top) - 1 : round(10 * word.bottom) + 1,
            round(10 * word.left) - 1 : round(10 * word.right) + 1,
        ]
        assert inside.mean() > 0.1
        inside[:] = False
    assert not ink.any()


@pytest.fixture(scope="module")
def model():
    return load(tiny.checkpoint("smolvlm"), cache_mb=0)


@pytest.mark.parametrize("way", ["read", "batch"])
def test_the_layer_changes_only_the_passes(model, monkeypatch, way):
    thinkers.script(monkeypatch, model, PARAGRAPH)
    options, streams, stream = {"image_max_tokens": 16}, [], model.stream
    monkeypatch.setattr(model, "stream", lambda *given, **more: streams.append(stream(*given, **more)) or streams[-1])

    def answer(**switch):
        if way == "read":
            model.read("a.pdf", **options, **switch)
        else:
            list(answer_files(model, "a.pdf", "Read.", **options, **switch))
        return streams[-1].result()

    save_pdf("a.pdf", [PARAGRAPH[:44], PARAGRAPH[45:]])
    plain, drafted = answer(speculate=False), answer()
    assert (drafted.text, drafted.logprobs) == (PARAGRAPH, plain.logprobs)
    assert drafted.forward_passes < 10 < 60 < plain.forward_passes

    monkeypatch.setattr(PdfPages, "words", lambda *_: typeset(*LEFT))
    assert answer().logprobs == plain.logprobs

    def fail(*_):
        raise ImageError("it takes too long")

    monkeypatch.setattr(PdfPages, "words", fail)
    assert answer().logprobs == plain.logprobs


def test_the_switch_reaches_the_model_and_starts_no_new_journal(script, monkeypatch):
    save_pdf("a.pdf", ["one"])
    monkeypatch.setattr(PdfPages, "words", lambda *_: pytest.fail("the words are read for nothing"))
    assert read("a.pdf", "-o", "out", "--speculate", "off") == read("a.pdf", "-o", "out", "--speculate", "on") == 0
    assert [options["speculate"] for *_, options in script.asked] == [False]


def test_the_next_page_is_drawn_and_handed_over_while_this_one_runs(script):
    save_pdf("a.pdf", ["one"], ["two"])
    handed_over = threading.Event()
    script.answers = {
        1: [lambda: doctags(tag("text", "First." if handed_over.wait(PATIENCE) else "Alone."))],
        2: [lambda: handed_over.set() or doctags(tag("text", "Second."))],
    }
    assert read("a.pdf", "--parallel", "1", "-o", "a.md") == 0
    assert Path("a.md").read_text().split() == ["First.", "Second."]
