"""The web page, in Chromium."""

import base64
import shutil
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import pytest
import tiny
from api.thinkers import script, thinker
from server.harness import CHAT, Gate, encoded, eventually, load, serving, uncached, writing_boxes

from visum import Message

sync_api = pytest.importorskip("playwright.sync_api")
expect = sync_api.expect
expect.set_options(timeout=60_000)

PICTURE = tiny.picture(451, 300)
PNG = {"name": "a.png", "mimeType": "image/png", "buffer": encoded(PICTURE)}
FLAGS = "--disable-gpu --disable-quic --disable-background-networking --disable-component-update --disable-sync"
HAND_OVER = """([how, content]) => {
  const transfer = new DataTransfer();
  transfer.items.add(new File([Uint8Array.from(atob(content), (c) => c.charCodeAt(0))], how + ".png"));
  const settings = { bubbles: true, cancelable: true, clipboardData: transfer, dataTransfer: transfer };
  document.body.dispatchEvent(how === "paste" ? new ClipboardEvent(how, settings) : new DragEvent(how, settings));
}"""


@pytest.fixture(scope="module")
def browser():
    if not (program := shutil.which("chromium") or shutil.which("chromium-browser")):
        pytest.skip("needs Chromium on PATH")
    with sync_api.sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program, args=FLAGS.split())


@pytest.fixture
def page(browser):
    page, faults = browser.new_page(viewport={"width": 360, "height": 700}), []
    page.set_default_timeout(60_000)
    page.on("pageerror", lambda error: faults.append(error))
    page.on("console", lambda message: "Content Security Policy" in message.text and faults.append(message.text))
    yield page
    assert page.evaluate(
        "[document.documentElement, document.querySelector('main')].every(e => !e || e.scrollWidth <= 360)"
    )
    page.close()
    assert faults == []


def visit(page, server):
    page.goto(server.url)
    expect(page.get_by_role("button", name="Send")).to_be_enabled()


def say(page, text):
    """By keyboard alone. Returns the finished reply."""
    replies = page.locator(".assistant[aria-busy=false]")
    count = replies.count()
    page.keyboard.type(text)
    page.keyboard.press("Enter")
    expect(replies).to_have_count(count + 1)
    return replies.last


def test_a_conversation_about_pasted_and_dropped_pictures(page):
    other, requested = tiny.picture(100, 30, 1), []
    page.on("request", lambda request: requested.append(request.url))
    with serving(load(), defaults={"max_tokens": 8}) as server:
        visit(page, server)
        for how, pixels in (("drop", other), ("paste", PICTURE)):
            page.evaluate(HAND_OVER, [how, base64.b64encode(encoded(pixels)).decode()])
            expect(page.get_by_role("button", name=f"Remove {how}.png")).to_be_visible()
        turns = [Message("user", [other, PICTURE, "What is it?"])]
        first = uncached().ask(turns, max_tokens=8).text
        assert say(page, "What is it?").locator(".text").text_content() == first.lstrip()
        turns += [Message("assistant", first.removeprefix(" ")), Message("user", "Why?")]
        reply = say(page, "Why?")
        assert reply.locator(".text").text_content() == uncached().ask(turns, max_tokens=8).text.lstrip()
        expect(reply.locator(".timings")).to_contain_text("cached")
        page.get_by_role("button", name="New chat").press("Enter")
        assert say(page, "Hi").locator(".text").text_content() == uncached().ask("Hi", max_tokens=8).text.lstrip()
    assert all(url.startswith((server.url, "data:")) for url in requested)


def test_markup_stays_text_and_a_key_is_asked_for(page):
    markup = "<img src=x><b>bold</b>"
    with serving(uncached(), defaults={"grammar": f'start: "{markup}"'}, api_keys=("zwölf",)) as server:
        page.goto(server.url)
        expect(page.get_by_label("API key")).to_be_focused()
        page.keyboard.type("zwölf\n")
        expect(page.get_by_label("Message")).to_be_focused()
        say(page, markup)
        assert page.locator("#log .text").all_text_contents() == [markup, markup]
        assert page.locator("#log img, #log b").count() == 0


def test_text_streams_in_and_escape_stops_it(page, monkeypatch):
    model = load()
    Gate(model, monkeypatch).steps_allowed = 3
    with serving(model, defaults={"grammar": "start: /a{1000}/"}) as server:
        visit(page, server)
        page.keyboard.type("Talk.\n")
        expect(page.locator(".assistant[aria-busy=true] .text")).to_contain_text("aaa")
        expect(page.get_by_role("button", name="Stop")).to_be_visible()
        page.keyboard.press("Escape")
        expect(page.locator(".timings")).to_have_text("Stopped")
        eventually(lambda: not model._engine.scheduler.active)


def test_a_bad_file_is_explained_and_can_be_taken_out(page):
    with serving(uncached(), defaults={"max_tokens": 4}) as server:
        page.on("filechooser", lambda _: None)  # the browser starts to report them only some time after this
        visit(page, server)
        with page.expect_file_chooser() as chooser:
            page.keyboard.press("Tab")
            page.keyboard.press("Enter")
        chooser.value.set_files(PNG | {"buffer": PNG["buffer"][:2000]})
        expect(page.get_by_role("button", name="Remove a.png")).to_be_visible()
        expect(say(page, "Read it.").locator(".error")).to_contain_text("a.png (messages[0].content[0]) is truncated")
        page.get_by_role("button", name="Remove a.png").press("Enter")
        assert say(page, "").locator(".text").text_content() == uncached().ask("Read it.", max_tokens=4).text.lstrip()


def test_boxes_lie_where_the_model_put_them(page):
    findings = uncached("locate-anything").locate(PICTURE, ["cat", "dog"], **writing_boxes())
    with serving(load("locate-anything"), defaults=writing_boxes()) as server:
        visit(page, server)
        page.locator("#files").set_input_files(PNG)
        expect(page.get_by_role("button", name="Remove a.png")).to_be_visible()
        reply = say(page, "cat, dog")
    frame, shapes = reply.locator("img").bounding_box(), reply.locator(".shape").all()
    assert [shape.text_content() for shape in shapes] == [finding.label for finding in findings] != []
    for shape, finding in zip(shapes, findings, strict=True):
        x, y, width, height = (shape.bounding_box()[key] for key in ("x", "y", "width", "height"))
        x, y = x - frame["x"], y - frame["y"]
        drawn = (x, y, x + width, y + height) if finding.box else (x + width / 2, y + height / 2)
        assert drawn == pytest.approx([v * frame["width"] / 451 for v in finding.box or finding.point], abs=1)


def test_a_page_of_another_origin_is_refused(page, tmp_path):
    handler = partial(SimpleHTTPRequestHandler, directory=tmp_path)
    with serving(uncached()) as server, ThreadingHTTPServer(("127.0.0.1", 0), handler) as site:
        threading.Thread(target=site.serve_forever, args=(0.01,), daemon=True).start()
        page.goto(f"http://127.0.0.1:{site.server_port}/")
        site.shutdown()
        with page.expect_response(url := server.url + CHAT) as response:
            page.evaluate("url => fetch(url, {method: 'POST', mode: 'no-cors', body: '{}'}).catch(() => {})", url)
        assert response.value.status == 403


def test_reasoning_is_folded_and_goes_back_with_its_answer(page, monkeypatch):
    model = thinker(monkeypatch)
    script(monkeypatch, model, "<b>Hm</b></think>Ok")
    with serving(model) as server:
        visit(page, server)
        reply = say(page, "Hi")
        expect(reply.locator(".text")).to_have_text("Ok")
        expect(reply.locator(".reasoning p")).to_be_hidden()
        with page.expect_request(f"**{CHAT}") as sent:
            say(page, "More")
        assert sent.value.post_data_json["messages"][1]["reasoning_content"] == "<b>Hm</b>"
        page.get_by_text("Thinking").first.click()
        expect(page.get_by_text("<b>Hm</b>").first).to_be_visible()
