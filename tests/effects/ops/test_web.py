import gzip
import json
import socket
import ssl
import subprocess
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, urlsplit

import pytest

from reyn.effects.ops import web
from reyn.effects.ops.addresses import is_public


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.requests.append((self.headers["Host"], self.path))
        status, headers, body = self.server.pages[urlsplit(self.path).path]
        self.send_response(status)
        for header in headers.items():
            self.send_header(*header)
        self.end_headers()
        self.wfile.write(self.rfile.read() if body is None else body)  # None: wait for the client to leave

    def log_message(self, *arguments):
        pass


@pytest.fixture
def site(project):
    project.configure(allow_hosts=["127.0.0.1"])
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.pages, server.requests, server.url = {}, [], f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()


def test_only_public_addresses_pass_the_classifier():
    inner = "127.0.0.1 0.0.0.0 10.1.2.3 172.16.0.1 192.168.1.1 169.254.0.1 100.64.0.1 192.0.0.100 224.0.0.1"
    inner += " 255.255.255.255 ::1 :: fe80::1%lo fc00::1 fec0::1 ff0e::1 ::ffff:10.0.0.1 ::10.0.0.1"
    inner += " 64:ff9b::10.0.0.1 2002:7f00:1:: 2001::1"
    assert [address for address in inner.split() if is_public(address)] == []
    assert all(map(is_public, ["93.184.216.34", "2606:2800::1", "64:ff9b::93.184.216.34"]))


def test_html_becomes_text_after_a_redirect(project, site):
    page = "<meta charset=koi8-r><script>bad()</script><h1>Привет</h1><p>a_b <a href=/x>link</a>"
    site.pages["/old"] = 302, {"Location": "/new"}, b""
    site.pages["/new"] = 200, {"Content-Type": "text/html"}, page.encode("koi8-r")
    value = project.do("web_fetch", url=f"{site.url}/old").value
    assert value == {"url": f"{site.url}/new", "text": "# Привет\n\na_b [link](/x)"}


@pytest.mark.parametrize("host", ["127.0.0.1", "localhost", "2130706433", "[::ffff:127.0.0.1]"])
def test_loopback_is_refused_however_it_is_spelt(project, site, host):
    project.configure()
    assert project.do("web_fetch", url=f"http://{host}:{site.server_port}/").error == "blocked_address"
    assert site.requests == []


def test_a_redirect_is_checked_like_the_first_address(project, site):
    site.pages["/"] = 302, {"Location": f"http://localhost:{site.server_port}/inner"}, b""
    assert project.do("web_fetch", url=site.url).error == "blocked_address"
    assert len(site.requests) == 1


def test_the_name_is_looked_up_once_and_that_address_is_used(project, site, monkeypatch):
    lookups, real = [], socket.getaddrinfo

    def resolve(host, *arguments, **options):
        lookups.append(host)
        return real("127.0.0.1", *arguments, **options)

    monkeypatch.setattr(socket, "getaddrinfo", resolve)
    project.configure(allow_hosts=["Wiki.Test"])
    site.pages["/"] = 200, {}, b"hello"
    assert project.do("web_fetch", url=f"http://wiki.test:{site.server_port}/").value["text"] == "hello"
    assert (lookups, site.requests) == ([b"wiki.test"], [(f"wiki.test:{site.server_port}", "/")])


@pytest.mark.parametrize("url", ["file:///a", "", "no-scheme", "http://", "http://[", "http://\ud800/"])
def test_only_http_addresses_are_looked_up(project, url, monkeypatch):
    monkeypatch.delattr(socket, "getaddrinfo")
    assert project.do("web_fetch", url=url).error == "bad_url"


@pytest.mark.parametrize(
    ("page", "error"),
    [
        ((404, {}, b""), "http_error"),
        ((302, {"Location": "/"}, b""), "http_error"),
        ((200, {"Content-Type": "image/png"}, b"x"), "not_text"),
        ((200, {"Content-Encoding": "gzip"}, gzip.compress(bytes(6_000_000))), "too_large"),
        ((200, {"Content-Type": "text/html"}, b"<div>" * 2000), "too_large"),
    ],
)
def test_a_page_that_cannot_be_read_is_explained(project, site, page, error):
    site.pages["/"] = page
    assert project.do("web_fetch", url=site.url).error == error


def test_a_body_that_never_ends_times_out(project, site, monkeypatch):
    monkeypatch.setattr(web, "SECONDS", 0.2)
    site.pages["/"] = 200, {}, None
    assert project.do("web_fetch", url=site.url).error == "timeout"


def test_search_sends_the_query_as_text(project, site):
    project.configure(search_url=f"{site.url}/search?language=en")
    hit = {"title": "T", "url": "https://a.test/", "content": "C"}
    site.pages["/search"] = 200, {}, json.dumps({"results": [hit] * 20}).encode()
    results = project.do("web_search", query="é&format=html").value["results"]
    assert results == [{"title": "T", "url": "https://a.test/", "snippet": "C"}] * 8
    sent = parse_qs(urlsplit(site.requests[0][1]).query)
    assert sent == {"language": ["en"], "q": ["é&format=html"], "format": ["json"]}
    site.pages["/search"] = 200, {}, b"<html>"
    assert project.do("web_search", query="x").error == "http_error"


def test_search_defaults_to_ddgs(project, monkeypatch):
    class StandIn:
        def text(self, query, max_results):
            return [{"title": query, "href": "https://a.test/", "body": "B"}]

    monkeypatch.setattr("ddgs.DDGS", StandIn)
    results = project.do("web_search", query="q").value["results"]
    assert results == [{"title": "q", "url": "https://a.test/", "snippet": "B"}]


def test_a_certificate_is_checked_against_the_name_and_not_the_address(project, site, monkeypatch):
    pem = project.root / "site.pem"
    request = "req -x509 -nodes -newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -subj /CN=localhost"
    subprocess.run(
        ["openssl", *request.split(), "-keyout", pem, "-out", pem], check=True, capture_output=True
    )
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(pem)
    accept = site.get_request
    site.get_request = lambda: (context.wrap_socket(accept()[0], server_side=True), ("", 0))
    site.pages["/"] = 200, {"Content-Length": "2"}, b"ok"
    monkeypatch.setattr(web, "_TLS", ssl.create_default_context(cafile=pem))
    project.configure(allow_hosts=["localhost", "127.0.0.1"])
    assert project.do("web_fetch", url=f"https://localhost:{site.server_port}/").value["text"] == "ok"
    assert "mismatch" in project.do("web_fetch", url=f"https://127.0.0.1:{site.server_port}/").message
