"""The resolver is a table that knows only loopback addresses, so even a broken guard reaches only this file's site."""

import socket
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote

import pytest
import tiny
from server.harness import bits, encoded, expected, image, refusal, serving, uncached

from visum.server import download
from visum.server import settings as limits

PICTURE = tiny.picture(200, 120)
PUBLIC, PRIVATE = "127.0.0.1", "::ffff:127.0.0.1"  # two spellings of the site's address; only one counts as public


class Site(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.visits.append((self.headers["Host"], self.path))
        if self.path == "/slow":
            self.server.finished.wait(60)
            return
        redirect = self.path.startswith("/to/") or self.path == "/loop"
        self.send_response(302 if redirect else 404 if self.path == "/missing" else 200)
        if redirect:
            self.send_header("Location", unquote(self.path.removeprefix("/to/")))
        self.end_headers()
        self.wfile.write(b"" if redirect else encoded(PICTURE))

    def log_message(self, *_):
        pass


@pytest.fixture
def site(monkeypatch):
    site = ThreadingHTTPServer(("127.0.0.1", 0), Site)
    site.visits, site.finished = [], threading.Event()
    site.url = lambda name, path="/a.png": f"http://{name}.test:{site.server_port}{path}"
    rebinding = iter([[PUBLIC]])
    names = {"public.test": [PUBLIC], "private.test": [PRIVATE], "both.test": [PUBLIC, PRIVATE], PUBLIC: [PUBLIC]}

    def resolve(host, port, *_, **__):
        host = host.decode() if isinstance(host, bytes) else host
        found = next(rebinding, None) if host == "rebinding.test" else names.get(host)
        if not found:
            raise socket.gaierror("no such name")
        return [(socket.AF_INET, socket.SOCK_STREAM, 6, "", (address, port or 0)) for address in found]

    monkeypatch.setattr(socket, "getaddrinfo", resolve)
    threading.Thread(target=site.serve_forever, args=(0.01,)).start()
    yield site
    site.finished.set()
    site.shutdown()
    site.server_close()


@pytest.fixture
def site_is_public(monkeypatch):
    monkeypatch.setattr(download, "is_public", lambda address: address == PUBLIC)


@pytest.fixture(scope="module")
def server():
    with serving(uncached(), media_urls=True) as client:
        yield client


def test_which_addresses_are_public():
    """A pure function: nothing connects."""
    private = (
        "0.0.0.0 10.1.2.3 100.64.0.1 127.8.8.8 169.254.1.1 172.31.0.1 192.0.0.100 192.168.0.1 198.18.0.1 224.0.0.1 "
        "255.255.255.255 :: ::1 ::7f00:1 ::ffff:10.0.0.1 64:ff9b::a00:1 64:ff9b:1::1 2002:a00:1:: 2001::1 fd00::1 "
        "fe80::1%eth0 fec0::1 ff0e::1"
    )
    assert [address for address in private.split() if download.is_public(address)] == []
    assert all(map(download.is_public, ["11.0.0.1", "172.32.0.1", "2600::1", "::ffff:11.0.0.1", "64:ff9b::b00:1"]))


def test_downloads_are_off_unless_asked_for(site, site_is_public):
    with serving(uncached()) as closed:
        assert "--media-urls" in refusal(closed.chat([image(site.url("public"))]))["message"]
    assert site.visits == []


def test_loopback_is_refused_by_name_and_by_number(server, site):
    for url in (site.url("public"), f"http://127.0.0.1:{site.server_port}/a.png"):
        assert "private address" in refusal(server.chat([image(url)]))["message"]
    assert site.visits == []


def test_a_public_picture_is_fetched_through_a_redirect(server, site, site_is_public):
    assert bits(server.chat([image(site.url("public", "/to//a.png"))])) == expected([PICTURE])
    assert site.visits[-1] == (f"public.test:{site.server_port}", "/a.png")


def test_the_connection_goes_to_the_address_that_was_checked(server, site, site_is_public):
    """The name resolves only once, so a second look-up would fail."""
    assert bits(server.chat([image(site.url("rebinding"))])) == expected([PICTURE])


def test_private_addresses_are_refused_after_redirects_and_among_public_ones(server, site, site_is_public):
    for url in (site.url("public", "/to/" + site.url("private")), site.url("both")):
        assert "private address" in refusal(server.chat([image(url)]))["message"]
    assert len(site.visits) == 1


@pytest.mark.parametrize(
    ("name", "path", "cause"),
    [
        ("public", "/missing", "answered 404"),
        ("public", "/loop", "more than 5 redirects"),
        ("public", "/to/ftp://public.test/a.png", "not an http or https address"),
        ("unknown", "/", "no such name"),
    ],
)
def test_a_failed_download_is_the_requests_fault(server, site, site_is_public, name, path, cause):
    assert cause in refusal(server.chat([image(site.url(name, path))]))["message"]


def test_limits_on_size_and_time(server, site, site_is_public, monkeypatch):
    monkeypatch.setattr(limits, "LARGEST_DOWNLOAD", 1000)
    assert "over the limit" in refusal(server.chat([image(site.url("public"))]))["message"]
    monkeypatch.setattr(limits, "DOWNLOAD_SECONDS", 0.2)
    assert "download" in refusal(server.chat([image(site.url("public", "/slow"))]))["message"]
