"""Web pages cannot use the server uninvited, and a refusal reaches a client that is uploading."""

import json
import socket
import urllib.error
import urllib.request

import pytest
from starlette.testclient import TestClient
from support.server import CHAT, TEXT

from paged_llama.serve.flags import ServerSettings
from paged_llama.serve.routes import MAX_BODY_BYTES
from paged_llama.serve.server import build_app

BODY = json.dumps({"prompt": "Hi", "max_tokens": 1})


def assert_forbidden(response, flag):
    assert response.status_code == 403
    assert flag in response.json()["error"]["message"]


@pytest.mark.parametrize("origin", ["http://example.test", "null", "http://localhost:3000"])
def test_a_page_cannot_post_without_a_preflight(live, origin):
    before = live.worker.num_submitted
    headers = {"Origin": origin, "Content-Type": "text/plain"}
    assert_forbidden(live.http.post(TEXT, content=BODY, headers=headers), "--allowed-origins")
    assert live.worker.num_submitted == before


def test_no_origin_and_the_servers_own_are_served(live):
    for headers in ({"Content-Type": "text/plain"}, {"Origin": f"http://127.0.0.1:{live.port}"}):
        assert live.http.post(TEXT, content=BODY, headers=headers).is_success


@pytest.mark.parametrize(
    "host",
    ["example.test:8000", "localhost.example.test", "127.0.0.1.example.test", "notlocalhost"],
)
def test_a_page_that_rebinds_its_name_gets_no_route(live, host):
    headers = {"Host": host, "Origin": f"http://{host}"}
    assert_forbidden(live.http.post(TEXT, content=BODY, headers=headers), "--allowed-hosts")
    for path in ("/v1/models", "/metrics", "/health"):
        assert_forbidden(live.http.get(path, headers={"Host": host}), "--allowed-hosts")


def test_the_names_of_this_machine_are_served(live):
    for host in ("localhost", "LocalHost.:80", "app.localhost:1", "[::1]", "[::1]:80", "0.0.0.0:1"):
        assert live.http.get("/v1/models", headers={"Host": host}).is_success, host


@pytest.mark.parametrize(
    ("address", "settings", "served"),
    [
        ("127.0.0.1", {"allowed_hosts": ["Proxy.test"]}, ["proxy.test"]),
        ("127.0.1.1", {"host": "proxy.test"}, ["proxy.test"]),
        ("::1", {}, []),
        ("::1", {"allowed_hosts": ["*"]}, ["proxy.test", "other.test"]),
        ("0.0.0.0", {}, ["proxy.test", "other.test"]),
        ("0.0.0.0", {"allowed_hosts": ["proxy.test"]}, ["proxy.test"]),
    ],
)
def test_allowed_hosts_on_loopback_and_beyond(live, address, settings, served):
    """The app is called directly, so nothing listens on these addresses."""
    client = TestClient(build_app(live.worker, ServerSettings(model_name="m", **settings), address))
    for name in ("proxy.test", "other.test"):
        status = client.get("/health", headers={"Host": f"{name}:443"}).status_code
        assert status == (200 if name in served else 403)
    from_a_page = client.get("/health", headers={"Host": "localhost", "Origin": "http://page.test"})
    assert_forbidden(from_a_page, "--allowed-origins")


def test_only_allowed_origins_pass_a_browsers_preflight(start, live):
    server = start(allowed_origins=["http://page.test"], api_key="key")
    page = "http://page.test"

    def allowed(server, origin):
        asks = {"Method": "POST", "Headers": "authorization,content-type,x-stainless-os"}
        headers = {f"Access-Control-Request-{key}": value for key, value in asks.items()}
        found = server.http.options(CHAT, headers=headers | {"Origin": origin})
        return found.is_success, found.headers.get("access-control-allow-origin")

    assert allowed(server, page) == (True, page)
    assert allowed(server, "http://other.test") == allowed(live, page) == (False, None)
    refused = server.http.post(CHAT, headers={"Origin": page})  # the page can read an error too
    assert (refused.status_code, refused.headers["access-control-allow-origin"]) == (401, page)


@pytest.mark.parametrize(
    ("path", "headers", "status"),
    [(TEXT, {}, 413), (TEXT, {"Origin": "http://example.test"}, 403), ("/v1/other", {}, 404)],
)
def test_urllib_reads_the_refusal_of_a_large_body(live, path, headers, status):
    """It asks for the connection to be closed, and reads only once it has sent everything."""
    without_proxy = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    for size in (4_100_000, 30_000_000):
        url = f"http://127.0.0.1:{live.port}{path}"
        with pytest.raises(urllib.error.HTTPError) as refused:
            without_proxy.open(urllib.request.Request(url, b" " * size, headers), timeout=60)
        with refused.value as response:
            assert response.status == status and json.load(response)["error"]["message"]


def test_a_client_that_asks_first_is_refused_before_it_uploads(live):
    """curl does this with a large body."""
    headers = f"Host: localhost\r\nExpect: 100-continue\r\nContent-Length: {MAX_BODY_BYTES + 1}"
    with socket.create_connection(("127.0.0.1", live.port), timeout=60) as connection:
        connection.sendall(f"POST {TEXT} HTTP/1.1\r\n{headers}\r\n\r\n".encode())
        assert connection.recv(100).startswith(b"HTTP/1.1 413")
