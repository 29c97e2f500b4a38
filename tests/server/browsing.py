"""The system's Chromium and Firefox, and a user's hands and eyes in them."""

import base64
import shutil
from functools import cache, partial

import pytest
from server.harness import eventually

sync_api = pytest.importorskip("playwright.sync_api")
expect = sync_api.expect
expect.set_options(timeout=60_000)

PHONE = {"width": 360, "height": 640}
PROGRAMS = {"chromium": ("chromium", "chromium-browser"), "firefox": ("firefox-esr", "firefox")}
# The tests' servers have no names, so a browser that resolves none reaches nothing else.
CHROMIUM_FLAGS = [
    *("--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"),
    *("--disable-sync", "--no-proxy-server", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"),
]
FIREFOX_PREFERENCES = {
    "network.dns.disabled": True,
    "network.trr.mode": 5,  # nor over HTTPS
    "network.proxy.type": 0,
    "network.captive-portal-service.enabled": False,
    "dom.ipc.processPrelaunch.enabled": False,
}
WATCH = """window.faults = [];
addEventListener("securitypolicyviolation", (event) => faults.push(event.blockedURI));
addEventListener("unhandledrejection", (event) => faults.push(String(event.reason)));
addEventListener("error", (event) => faults.push(event.message));"""
HAND_OVER = """([how, files, text]) => {
  const transfer = new DataTransfer();
  for (const [name, content] of files) {
    transfer.items.add(new File([Uint8Array.from(atob(content), (c) => c.charCodeAt(0))], name));
  }
  transfer.setData("text/plain", text);
  const event = new Event(how, { bubbles: true, cancelable: true });
  document.activeElement.dispatchEvent(Object.assign(event, { clipboardData: transfer, dataTransfer: transfer }));
}"""
# Nothing is found at a point that is outside the window, scrolled away, or behind something else.
IS_SEEN = """(node) => {
  const { left, right, top, bottom } = node.getBoundingClientRect();
  return [top + 1, bottom - 1].every((y) => node.contains(document.elementFromPoint((left + right) / 2, y)));
}"""
TOO_WIDE = "[...document.querySelectorAll('html, .scroller')].filter((e) => e.scrollWidth > e.clientWidth).length"

in_both = pytest.mark.parametrize("page", PROGRAMS, indirect=True)


@pytest.fixture(scope="module")
def downloads(tmp_path_factory):
    """Firefox does not tell Playwright of a download that a script made, so tests look in this folder."""
    return tmp_path_factory.mktemp("downloads")


@pytest.fixture(scope="module")
def launch(downloads):
    with sync_api.sync_playwright() as playwright:

        @cache
        def browser(name):
            if not (program := next(filter(None, map(shutil.which, PROGRAMS[name])), None)):
                pytest.skip(f"needs {name} on PATH")
            start = partial(getattr(playwright, name).launch, executable_path=program, downloads_path=downloads)
            if name == "chromium":
                return start(args=CHROMIUM_FLAGS)
            # This channel drives an ordinary Firefox, by WebDriver BiDi.
            return start(channel="moz-firefox", firefox_user_prefs=FIREFOX_PREFERENCES)

        yield browser


@pytest.fixture
def page(launch, request):
    """As narrow as a phone. No test may leave a script's error, a blocked load or a sideways scroll bar."""
    page = launch(getattr(request, "param", "chromium")).new_page(viewport=PHONE)
    page.set_default_timeout(60_000)
    page.add_init_script(WATCH)
    yield page
    faults, too_wide = page.evaluate(f"[faults, {TOO_WIDE}]")
    page.close()
    assert (faults, too_wide) == ([], 0)


def visit(page, server, view=""):
    page.goto(f"{server.url}/{view}")
    expect(page.locator("#model")).to_be_enabled()


def reload(page):
    page.reload()
    expect(page.locator("#model")).to_be_enabled()


def hand_over(page, files, how="drop", text=""):
    """`files` maps names to contents."""
    page.evaluate(HAND_OVER, [how, [(name, base64.b64encode(data).decode()) for name, data in files.items()], text])


def attach(page, files, **how):
    hand_over(page, files, **how)
    expect(page.locator("#attached li[aria-busy=true]")).to_have_count(0)


def send(page, text=""):
    page.keyboard.type(text)
    page.keyboard.press("Enter")


def say(page, text=""):
    """By keyboard alone. Returns the finished reply."""
    replies = page.locator(".assistant[aria-busy=false]")
    count = replies.count()
    send(page, text)
    expect(replies).to_have_count(count + 1)
    return replies.last


def seen(locator):
    eventually(lambda: locator.evaluate(IS_SEEN))
    return locator


def stored(page, text, store="chat"):
    """Waits until the browser has written the text."""
    read = "async (name) => JSON.stringify(await (await import('/static/store.js')).restore(name))"
    eventually(lambda: text in page.evaluate(read, store))


def download(button, folder):
    before = set(folder.iterdir())
    button.click()

    def whole():
        new = set(folder.iterdir()) - before
        return [path for path in new if path.suffix not in (".part", ".crdownload") and path.stat().st_size]

    eventually(whole)
    return whole()[0].read_text()


def places(parent, selector):
    """Left, top, right and bottom, as shares of the parent's picture. A point has only its middle."""
    return parent.evaluate(
        """(parent, selector) => {
          const frame = parent.querySelector("img").getBoundingClientRect();
          return [...parent.querySelectorAll(selector)].map((node) => {
            const { left, top, right, bottom } = node.getBoundingClientRect();
            const middle = [(left + right) / 2, (top + bottom) / 2];
            const place = node.matches(".point") ? middle : [left, top, right, bottom];
            return place.map((v, i) => (i % 2 ? (v - frame.top) / frame.height : (v - frame.left) / frame.width));
          });
        }""",
        selector,
    )
