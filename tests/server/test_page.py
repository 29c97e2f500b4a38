"""The web page, in Chromium, and what browsers differ in also in Firefox."""

import itertools
import json
import random
import re
import threading
from dataclasses import replace
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import numpy as np
import pytest
import tiny
from api.thinkers import script, thinker
from documents.scripted import save_pdf
from markdown_it import MarkdownIt
from PIL import Image
from server import browsing
from server.browsing import attach, download, expect, hand_over, in_both, places, reload, say, seen, send, stored, visit
from server.harness import (
    CHAT,
    Gate,
    data_url,
    encoded,
    eventually,
    load,
    serving,
    serving_all,
    uncached,
    writing_boxes,
)

import visum
from visum import Message
from visum.server.guard import Guard
from visum.server.offers import offer_loaded
from visum.server.settings import Settings

downloads, launch, page = browsing.downloads, browsing.launch, browsing.page

PICTURE, OTHER = tiny.picture(451, 300), tiny.picture(100, 30, 1)
PNG = {"a.png": encoded(PICTURE)}
LETTERS = {"grammar": "start: /[a-z]{8}/", "image_max_tokens": 64}  # an answer that Markdown leaves alone
LINES = {"grammar": r"start: /([a-z]\n){400}/", "image_max_tokens": 64}


@pytest.fixture(scope="module")
def server():
    with serving(load(), defaults=LETTERS) as server:
        yield server


@pytest.fixture(scope="module")
def locator():
    with serving(load("locate-anything"), defaults=writing_boxes()) as server:
        yield server


@pytest.fixture(scope="module")
def pdf(tmp_path_factory):
    save_pdf(path := tmp_path_factory.mktemp("page") / "a.pdf", ["Ferry"], ["Ferry"], ["Ferry"])
    return {"a.pdf": path.read_bytes()}


def answers(reply, prompt, name="smolvlm"):
    """The reply is the model's to this very prompt. Returns it as a turn."""
    answer = uncached(name).ask(prompt, **LETTERS)
    assert reply.locator(".text").text_content() == answer.text.strip()
    assert f"Prompt: {len(answer.prompt_ids)} tokens" in reply.locator(".facts").text_content()
    return Message("assistant", answer.text.removeprefix(" "))


def user(*content):
    return Message("user", list(content))


def button(page, name):
    return page.get_by_role("button", name=name, exact=True)


def drawn_as_found(figure, pixels):
    findings = uncached("locate-anything").locate(pixels, ["cat", "dog"], **writing_boxes())
    size, frame = pixels.shape[1::-1], figure.locator("img").bounding_box()
    assert frame["width"] / frame["height"] == pytest.approx(size[0] / size[1], rel=0.01)
    assert len(findings) == 3
    for drawn, finding in zip(places(figure, ".shape"), findings, strict=True):
        wanted = [value / size[index % 2] for index, value in enumerate(finding.box or finding.point)]
        assert drawn == pytest.approx(wanted, abs=0.01)
    assert figure.locator("ol li").all_text_contents() == [
        f"{f.label}: {', '.join(str(int(value + 0.5)) for value in f.box or f.point)}" for f in findings
    ]


@in_both
def test_a_conversation_survives_a_reload_with_its_pictures_and_its_draft(page, server):
    visit(page, server)
    attach(page, {"other.png": encoded(OTHER)})
    attach(page, PNG, how="paste", text="What is")
    turns = [user(OTHER, PICTURE, "What is it?")]
    turns += [answers(say(page, " it?"), turns), user(OTHER, "Why?")]
    attach(page, {"next.png": encoded(OTHER)}, how="paste", text="/home/next.png")
    page.keyboard.type("Why?")
    stored(page, "Why?")
    reload(page)
    expect(page.locator(".user img")).to_have_count(2)
    reply = say(page)
    answers(seen(reply), turns)
    expect(reply.locator(".facts")).to_contain_text("cached")
    button(page, "New chat").press("Enter")
    stored(page, '"turns":[]')
    reload(page)
    answers(say(page, "Hi"), "Hi")
    loaded = page.evaluate("performance.getEntriesByType('resource').map((entry) => entry.name)")
    assert loaded and all(url.startswith((server.url, "data:")) for url in loaded)


@in_both
def test_the_view_follows_an_answer_and_a_reload_keeps_what_has_come(page, monkeypatch):
    model = load()
    (gate := Gate(model, monkeypatch)).steps_allowed = 50
    with serving(model, defaults=LINES, parallel=1) as server:
        visit(page, server)
        send(page, "Talk.")
        text, scroller = page.locator(".assistant .text"), page.locator("#scroller")

        def more(lines):
            eventually(lambda: gate.steps_allowed < 0)
            gate.steps_allowed = 2 * lines
            wanted = text.text_content().count("\n") + lines - 1
            eventually(lambda: text.text_content().count("\n") >= wanted)

        def gap():
            return scroller.evaluate("(e) => e.scrollHeight - e.scrollTop - e.clientHeight")

        eventually(lambda: scroller.evaluate("(e) => e.scrollTop") > 0)
        attach(page, PNG)  # which makes the box taller, and needs no slot
        more(10)
        eventually(lambda: gap() < 2)
        scroller.evaluate("(e) => new Promise((done) => (e.addEventListener('scroll', done), (e.scrollTop = 0)))")
        more(5)
        assert scroller.evaluate("(e) => e.scrollTop") == 0
        so_far = text.text_content()
        stored(page, json.dumps(so_far)[1:-1])
        reload(page)
        assert text.text_content().startswith(so_far)
        expect(seen(page.locator(".facts"))).to_have_text("Stopped")
        seen(button(page, "Remove a.png"))
        eventually(lambda: not model._engine.scheduler.active)


@pytest.mark.parametrize("how", ["Escape", "reload"])
def test_a_question_that_is_stopped_before_its_first_word_goes_back_with_its_picture(page, monkeypatch, how):
    model = load()
    gate = Gate(model, monkeypatch)
    with serving(model, defaults=LETTERS) as server:
        visit(page, server)
        attach(page, PNG)
        send(page, "First.")
        page.keyboard.type("Next.")
        eventually(lambda: model._engine.scheduler.active)
        if how == "reload":
            stored(page, "Next.")
            reload(page)
        else:
            page.keyboard.press(how)
        expect(page.get_by_label("Message")).to_have_value("First.\nNext.")
        expect(page.locator("#log")).to_be_empty()
        eventually(lambda: not model._engine.scheduler.active)
        gate.open.set()
        answers(say(page), [user(PICTURE, "First.\nNext.")])


@in_both
def test_a_double_click_sends_once_and_waits_for_files_that_are_being_read(page, server):
    visit(page, server)
    page.evaluate("""() => {
      const [read, allowed] = [FileReader.prototype.readAsDataURL, new Promise((done) => (window.allow = done))];
      FileReader.prototype.readAsDataURL = function (file) { allowed.then(() => read.call(this, file)); };
    }""")
    page.keyboard.type("Both?")
    hand_over(page, PNG | {"other.png": encoded(OTHER)})
    button(page, "Send").dblclick()
    expect(page.locator(".user")).to_have_count(1)
    expect(page.get_by_label("Message")).to_be_focused()
    page.evaluate("allow()")
    expect(reply := page.locator(".assistant[aria-busy=false]")).to_have_count(1)
    answers(reply, [user(PICTURE, OTHER, "Both?")])
    expect(page.locator(".user img")).to_have_count(2)


@in_both
def test_errors_are_in_view_and_in_the_page_s_words(page, pdf):
    with serving(load(context=128), defaults=LETTERS) as server:
        visit(page, server)
        turns, notice = [user(PICTURE, "One")], page.locator("#notice")
        attach(page, PNG)
        turns += [answers(say(page, "One"), turns), user("Two")]
        attach(page, {"cut.png": PNG["a.png"][:2000], "notes.txt": b"words"})
        expect(seen(notice)).to_have_text(re.compile(r"^cut\.png is truncated.* notes\.txt is not in a format"))
        attach(page, pdf | {"b.png": encoded(OTHER)})
        send(page, "Two")
        expect(notice).to_contain_text("This chat is too long for the model")
        assert not re.search(r"-c|--|messages", seen(notice).text_content())
        expect(page.locator(".user")).to_have_count(1)
        for name in ("a.pdf", "b.png"):
            button(page, f"Remove {name}").press("Enter")
        answers(say(page), turns)
    send(page, "Three")
    expect(seen(notice)).to_have_text("The server cannot be reached. Check that it is running.")


def test_a_box_task_that_overflows_blames_its_picture_and_not_the_chat(page):
    with serving(load("locate-anything", context=64)) as server:
        visit(page, server)
        attach(page, PNG)
        send(page, "cat")
        expect(page.locator("#notice")).to_have_text(re.compile(r"room for 64\. Use a smaller picture"))


def test_a_file_that_turns_out_bad_holds_its_question_back(page, server):
    visit(page, server)
    page.keyboard.type("Read it.")
    waiting = []
    page.route("**/preview", lambda route: waiting.append(route))
    page.locator("#files").set_input_files({"name": "cut.png", "mimeType": "", "buffer": PNG["a.png"][:2000]})
    send(page)
    eventually(lambda: page.locator(".user").count() and waiting)
    waiting[0].continue_()
    expect(page.locator("#notice")).to_contain_text("cut.png is truncated")
    expect(page.locator(".user, #attached li")).to_have_count(0)
    expect(page.get_by_label("Message")).to_have_value("Read it.")


@in_both
def test_a_pdf_s_chosen_pages_are_sent(page, server, pdf):
    visit(page, server)
    attach(page, pdf)
    page.get_by_label("Pages of a.pdf").press_sequentially("7")  # fill fires no change event in Firefox
    page.keyboard.press("Enter")
    expect(page.locator("#notice")).to_have_text("a.pdf has no page 7. Choose pages from 1 to 3.")
    page.get_by_label("Pages of a.pdf").fill("2-")
    page.keyboard.press("Enter")
    answers(say(page, "Sum up."), [user(*visum.read_pages(pdf["a.pdf"], pages="2-3"), "Sum up.")])
    expect(page.locator(".user figcaption")).to_have_text("a.pdf, pages 2- of 3")
    expect(page.locator(".user img")).to_have_attribute("width", "404")


@pytest.mark.filterwarnings("ignore:this SmolVLM model was not made for video")
def test_a_video_is_sent_as_a_video(page, server):
    clip = pytest.importorskip("tiny.clips").lossless(20, 10, 64, 48)
    visit(page, server)
    attach(page, {"clip.bin": clip})
    answers(say(page, "What moves?"), [user(visum.Video(clip), "What moves?")])
    expect(page.locator(".user figcaption")).to_have_text("clip.bin, 2.0 s of video")
    expect(seen(page.locator(".user img"))).to_have_attribute("width", "64")
    expect(seen(page.locator(".remark"))).to_contain_text("not made for video")

    def spoil(route):  # as damage does that lies beyond the preview's frame
        request = route.request.post_data_json
        request["messages"][-1]["content"][0]["video_url"]["url"] = data_url(clip[:100])
        route.continue_(post_data=json.dumps(request))

    page.route(f"**{CHAT}", spoil)
    attach(page, {"later.mp4": clip})
    send(page)
    expect(page.locator("#notice")).to_have_text(re.compile(r"^later\.mp4 is truncated"))


def test_a_key_is_asked_for_and_again_when_it_has_changed(page, monkeypatch):
    guards, begin = [], Guard.__init__
    monkeypatch.setattr(Guard, "__init__", lambda guard, *a, **k: guards.append(guard) or begin(guard, *a, **k))
    with serving(uncached(), defaults=LETTERS, api_keys=("zwölf", "other")) as server:
        page.goto(server.url)
        expect(page.get_by_label("API key")).to_be_focused()
        hand_over(page, PNG)
        expect(page.locator("#notice")).to_contain_text("API key")
        for key in ("zwölf", "other"):
            expect(page.get_by_label("API key")).to_be_focused()
            seen(page.get_by_label("API key"))
            send(page, key)
            expect(page.get_by_label("API key")).to_be_hidden()
            expect(page.get_by_label("Message")).to_be_focused()
            expect(page.locator("#attached img")).to_have_count(1)
            if key == "zwölf":
                del guards[0]._keys[0]
                send(page, "Hi")
        answers(say(page), [user(PICTURE, "Hi")])


def test_the_menu_loads_only_the_model_that_is_asked(page):
    settings, names = Settings(defaults=LETTERS), ["smolvlm", "qwen3-vl", "llava-1.5"]
    offers = [replace(offer_loaded(uncached(name), settings), name=f"a/{name}&") for name in names]
    with serving_all(offers) as server:
        visit(page, server)
        assert page.locator("#model option").all_text_contents() == [offer.name for offer in offers]
        expect(page.get_by_label("Task")).to_be_hidden()
        page.get_by_label("Model").select_option("a/qwen3-vl&")
        reload(page)
        expect(page.get_by_label("Task")).to_have_value("chat")
        answers(say(page, "Hi"), "Hi", "qwen3-vl")
        loaded = [server.get("/props", params={"model": offer.name}).json()["loaded"] for offer in offers]
        assert loaded == [False, True, False]
        attach(page, {"clip.mp4": pytest.importorskip("tiny.clips").lossless(20, 10, 64, 48)})
        expect(say(page).locator(".remark")).to_be_empty()


@in_both
def test_boxes_lie_on_a_turned_picture_and_labels_cover_none(page, locator):
    upright, exif = np.zeros((300, 200, 3), np.uint8), Image.Exif()
    upright[:100, :100], exif[0x0112] = 255, 6
    visit(page, locator)
    attach(page, {"turned.webp": encoded(np.rot90(upright), "WEBP", exif=exif, lossless=True)})
    reply = say(page, "cat, dog")
    drawn_as_found(reply, upright)
    corners = """async (image) => {
      const canvas = new OffscreenCanvas(2, 3).getContext("2d");
      canvas.drawImage(await createImageBitmap(image), 0, 0, 2, 3);
      return [0, 1, 2, 3, 4, 5].map((place) => canvas.getImageData(place % 2, place >> 1, 1, 1).data[0] > 127);
    }"""
    assert reply.locator("img").evaluate(corners) == [True, *[False] * 5]
    expect(reply.locator(".label:visible")).to_have_text(["cat", "cat"])  # the dog is inside a cat
    assert reply.locator(".legend li").all_text_contents() == ["cat × 2", "dog"]
    for a, b in itertools.product(places(reply, ".label")[:2], places(reply, ".shape")[:2]):
        assert a[2] <= b[0] or b[2] <= a[0] or a[3] <= b[1] or b[3] <= a[1]


def test_box_tasks_take_any_format_and_share_the_latest_picture_with_the_chat(page, locator, pdf):
    heic = (Path(__file__).parents[1] / "media/turned.heic").read_bytes()
    visit(page, locator)
    send(page, "cat")
    expect(page.locator("#notice")).to_have_text("Attach a picture first.")
    attach(page, {"a.heic": heic, "a.tif": encoded(OTHER, "TIFF")} | pdf)
    seen(button(page, "Remove a.pdf"))  # the last of more than fit side by side
    page.get_by_label("Pages of a.pdf").fill("2-3")
    page.keyboard.press("Enter")
    pictures = [*visum.read_pages(heic), OTHER, *visum.read_pages(pdf["a.pdf"], pages="2-3")]
    for figure, pixels in zip(say(page, ", dog").locator(".findings").all(), pictures, strict=True):
        drawn_as_found(figure, pixels)
    names = ["a.heic", "a.tif", "a.pdf, page 2", "a.pdf, page 3"]
    expect(page.locator(".findings summary")).to_have_text([f"3 found in {name}" for name in names])

    page.get_by_label("Task").select_option("chat")
    attach(page, PNG)
    with page.expect_request(f"**{CHAT}") as sent:
        say(page, "And?")
    asked, found, _ = sent.value.post_data_json["messages"]
    assert [part.get("file", {}).get("filename") for part in asked["content"]] == ["a.heic", "a.tif", "a.pdf", None]
    assert found["content"].splitlines() == page.locator(".findings ol li").all_text_contents()
    page.get_by_label("Task").select_option("detect")
    page.get_by_label("Message").focus()
    drawn_as_found(say(page, "cat, dog"), PICTURE)


def test_reasoning_is_folded_and_markdown_is_rendered_as_it_arrives(page, monkeypatch):
    model = thinker(monkeypatch)
    table = "|a|b|\n|-|-|\n|<i>|**c**|\n\n"
    ids = script(monkeypatch, model, f"<b>Hm</b></think>{table}", "The end of it.")
    (gate := Gate(model, monkeypatch)).steps_allowed = len(ids) - 3
    with serving(model, defaults={"speculate": False}) as server:
        visit(page, server)
        send(page, "<img src=x>")
        expect(page.locator("[aria-busy=true] td")).to_have_text(["<i>", "c"])
        expect(page.locator(".reasoning p")).to_be_hidden()
        gate.open.set()
        expect(page.locator("[aria-busy=false] td strong")).to_have_text("c")
        with page.expect_request(f"**{CHAT}") as sent:
            say(page, "More")
        earlier = {"role": "assistant", "content": f"{table}The end of it.", "reasoning_content": "<b>Hm</b>"}
        assert sent.value.post_data_json["messages"][1] == earlier
        page.get_by_text("Reasoning").first.click()
        seen(page.get_by_text("<b>Hm</b>").first)
        assert page.locator("#log :is(img, b, i)").count() == 0


# Tags and words, apart from what only the layout differs in: white space, and a list item's paragraph.
OUTLINE = """async ([texts, references]) => {
  const { markdown } = await import("/static/markdown.js");
  const outline = (node) => {
    if (!node.tagName) return node.data.replace(/\\s/g, "");
    const inside = [...node.childNodes].map(outline).join("");
    const tag = `${node.tagName}${node.getAttribute("href") ?? ""}${node.start ?? ""}`;
    return node.matches("li > p") ? inside : `{${tag} ${inside}}`;
  };
  const parsed = (html) => new DOMParser().parseFromString(html, "text/html").body.childNodes;
  return [texts.map(markdown), references.map(parsed)].map((all) => all.map((n) => [...n].map(outline).join("")));
}"""
SPANS = [
    *("word", "*one*", "**two words**", "***both***", "**a *b* c**", "_low_", "~~gone~~", "`a*b*`", "`` a`b ``"),
    *("snake_case_name", "2 * 3", r"\*plain\*", "**Total:**", "(*x*)", "é**ü**", "[a *b*](https://a.invalid/x_(y))"),
    *("<https://a.invalid>", "<b onclick=x>", "<script>", "[x](javascript:alert(1))", "[12]", "a<b", "5$"),
]
SHAPES = [
    *("{} {}\n{}", "# {}", "### {} {}", "- {}\n- {}\n  - {}\n  - {}\n- {}", "3. {}\n\n   {}\n4. {}\n   * {}", "---"),
    *("> {}\n> - {}", "```py\n{}\n\n  # {}\n```", "| {} | {} |\n|---|---|\n| {} | a \\| b |", "{}:\n* {}\n* {}"),
    *("{} | {}\n--- | ---\n{} | {}", "1. {}\n   ```\n   {}\n   ```", "{}\r\n## {}\r\n"),
]


def test_markdown_is_rendered_as_markdown_it_does(page, server):
    choose, reference = random.Random(0), MarkdownIt("commonmark", {"html": False}).enable(["table", "strikethrough"])
    shapes = [[shape.format(*choose.choices(SPANS, k=6)) for shape in choose.sample(SHAPES, 3)] for _ in range(300)]
    texts = ["\n\nThen\n\n".join(parts) for parts in shapes] + ["```\nstill open", "**still open"]
    visit(page, server)
    ours, theirs = page.evaluate(OUTLINE, [texts, list(map(reference.render, texts))])
    assert ours == theirs

    own = {
        "![a](https://a.invalid/a.png)": "{P {Ahttps://a.invalid/a.png a}}",
        "![b](data:image/png,x)": "{P ![b](data:image/png,x)}",
        r"$a_1*b_2*c$ \(x\)": r"{P $a_1*b_2*c$\(x\)}",
        "42.": "{P 42.}",
    }
    assert page.evaluate(OUTLINE, [list(own), []])[0] == list(own.values())
    floods = [unit * 20_000 + "end" for unit in (">", "- ", "*a ", "[", "` `` ", "$a ", "|\n", " ")]
    assert all("end" in text for text in page.evaluate(OUTLINE, [floods, []])[0])


@in_both
def test_a_document_is_shown_page_by_page_beside_its_boxes_and_downloaded(page, monkeypatch, pdf, downloads):
    model = thinker(monkeypatch)
    written = "# Ferry <b>\n\n<!-- Table (100, 200, 600, 900) -->\n<table><tr><td colspan=2>a</td></tr></table>"
    ids = script(monkeypatch, model, written)
    options = {"image_max_tokens": 64, "speculate": False}
    wanted = model.read(pdf["a.pdf"], pages="2-3", **options)
    (gate := Gate(model, monkeypatch)).steps_allowed = len(ids) + 5
    with serving(model, defaults=options, parallel=1) as server:
        page.set_viewport_size({"width": 800, "height": 500})
        visit(page, server, "#document")
        hand_over(page, pdf)
        expect(page.get_by_label("Pages")).to_be_focused()
        send(page, "2-3")
        expect(page.locator("#progress")).to_contain_text("1 of 2 pages done")
        sheet = page.get_by_role("region", name="Page 2")
        assert places(sheet, ".shape") == [pytest.approx([0.1, 0.2, 0.6, 0.9], abs=0.01)]
        expect(seen(sheet.locator("h1"))).to_have_text("Ferry <b>")
        expect(sheet.locator("th")).to_have_attribute("colspan", "2")
        button(page, "Stop").click()
        expect(page.locator("#progress")).to_have_text("Stopped after 1 of 2 pages.")
        eventually(lambda: not model._engine.scheduler.active)
        gate.open.set()
        stored(page, "Ferry", "document")
        reload(page)
        hand_over(page, {"notes.txt": b"words"})
        expect(seen(page.locator("#documentNotice"))).to_contain_text("notes.txt is not in a format")
        page.get_by_label("Pages").fill("3")
        send(page)
        expect(page.locator("#progress")).to_have_text("Read 1 of 1 page.")
    page.set_viewport_size(browsing.PHONE)
    assert download(button(page, "Download Markdown"), downloads) == f"{wanted.markdown}\n"
    saved = json.loads(download(button(page, "Download JSON"), downloads))["pages"]
    assert [one["blocks"] for one in saved] == [one.as_json()["blocks"] for one in wanted.pages]


def test_a_page_of_another_origin_is_refused(page, server, tmp_path):
    handler = partial(SimpleHTTPRequestHandler, directory=tmp_path)
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as site:
        threading.Thread(target=site.serve_forever, args=(0.01,), daemon=True).start()
        page.goto(f"http://127.0.0.1:{site.server_port}/")
        site.shutdown()
        with page.expect_response(url := server.url + CHAT) as response:
            page.evaluate("url => fetch(url, {method: 'POST', mode: 'no-cors', body: '{}'}).catch(() => {})", url)
        assert response.value.status == 403
