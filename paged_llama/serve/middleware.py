"""The ASGI middleware that server.py wraps around every route.

`BrowserGuard` refuses requests from other sites' web pages. `DrainUnreadBody` makes sure that an
error response reaches a client that is still uploading.
"""

import ipaddress
from collections.abc import Sequence

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from paged_llama.serve.errors import ApiError


class BrowserGuard:
    """Keeps the web pages that the user happens to visit from using the server.

    A page could reach the server in two ways:

    - It can POST to any address without a CORS preflight. The Origin header then names the page.
    - It can point its own domain name at 127.0.0.1 (DNS rebinding), which also lets it read the
      replies. The Host header then names that domain.

    Starlette's own middleware is not enough. CORSMiddleware still runs such a POST, and
    TrustedHostMiddleware returns a bare 400 that does not tell the user which flag to add.
    """

    def __init__(self, app: ASGIApp, origins: Sequence[str], hosts: Sequence[str]) -> None:
        """`origins` and `hosts` list what is allowed. In either, "*" allows everything."""
        self.app = app
        self.origins = origins
        self.hosts = [host.lower() for host in hosts]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        refusal = self._refusal(Headers(scope=scope))
        app = self.app if refusal is None else refusal.to_response()  # a Response is an ASGI app
        await app(scope, receive, send)

    def _refusal(self, headers: Headers) -> ApiError | None:
        host = headers.get("host", "").lower()  # an HTTP/1.0 client may send none
        name = _without_port(host)
        if name and not self._allows_host(name):
            message = f"this server does not answer to the name {name[:200]!r}"
            return ApiError(403, f"{message}; allow it with --allowed-hosts")

        origin = headers.get("origin")  # only browsers send one
        if origin is not None and not self._allows_origin(origin, host):
            message = f"a page from {origin[:200]!r} may not use this server"
            return ApiError(403, f"{message}; allow it with --allowed-origins")
        return None

    def _allows_host(self, name: str) -> bool:
        # DNS rebinding is impossible for localhost and for IP addresses.
        if name == "localhost" or name.endswith(".localhost") or _is_ip_address(name):
            return True
        return name in self.hosts or "*" in self.hosts

    def _allows_origin(self, origin: str, host: str) -> bool:
        if origin in (f"http://{host}", f"https://{host}"):  # a page behind the same proxy
            return True
        return origin in self.origins or "*" in self.origins


def _without_port(host: str) -> str:
    """The name in "example.com:8000", or the address in "[::1]:8000"."""
    name, _, port = host.rpartition(":")
    if name and port.isdecimal():
        host = name
    return host.strip("[]").removesuffix(".")


def _is_ip_address(name: str) -> bool:
    try:
        ipaddress.ip_address(name)
    except ValueError:
        return False
    return True


class DrainUnreadBody:
    """Lets a client finish its upload after a refusal, before the connection closes.

    Closing a socket with unread data resets the connection. A client such as urllib reads nothing
    until it has sent everything, so it would see the reset and never the refusal. The response is
    therefore sent immediately, but is marked as complete only after the rest of the request's body
    has been read and discarded.
    """

    def __init__(self, app: ASGIApp) -> None:
        self.app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        uploading = True

        async def receive_and_track() -> Message:
            nonlocal uploading
            message = await receive()
            uploading = message.get("more_body", False)
            return message

        async def send_and_drain(message: Message) -> None:
            is_last = message["type"] == "http.response.body" and not message.get("more_body")
            if is_last and uploading:
                await send({**message, "more_body": True})
                while uploading:
                    await receive_and_track()
                message = {"type": "http.response.body"}  # an empty last part ends the response
            await send(message)

        await self.app(scope, receive_and_track, send_and_drain)
