"""Run the routes under uvicorn on a background thread, while command.py steps the engine.

The engine stays on the main thread, which loaded the model. On any other thread it would start a
second pool of OpenMP threads and run slower. uvicorn installs no signal handlers on a background
thread, so Ctrl-C is an ordinary KeyboardInterrupt in the engine's loop. Leaving the `serving`
context then stops uvicorn.
"""

import ipaddress
import socket
import threading
from collections.abc import Iterator
from contextlib import contextmanager

import uvicorn
from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp

from paged_llama.api.engine import Engine
from paged_llama.serve.flags import ServerSettings
from paged_llama.serve.middleware import BrowserGuard, DrainUnreadBody
from paged_llama.serve.routes import Routes
from paged_llama.serve.worker import Worker

# At shutdown, wait at most this long for the last replies to be sent.
SHUTDOWN_SECONDS = 2


@contextmanager
def serving(engine: Engine, settings: ServerSettings, listener: socket.socket) -> Iterator[Worker]:
    """Answer HTTP requests for as long as the caller keeps calling the worker's `step`."""
    worker = Worker(engine, settings.model_name, settings.max_waiting)
    app = build_app(worker, settings, address=listener.getsockname()[0])
    server = uvicorn.Server(uvicorn.Config(app, log_level="warning", lifespan="off", ws="none"))

    def run_server() -> None:
        try:
            server.run([listener])
        finally:
            worker.closed = True  # if uvicorn dies, this ends the engine's loop too

    thread = threading.Thread(target=run_server, daemon=True)
    thread.start()
    try:
        yield worker
    finally:
        worker.close()
        server.should_exit = True
        thread.join(SHUTDOWN_SECONDS)


def build_app(worker: Worker, settings: ServerSettings, address: str) -> ASGIApp:
    """Wrap the routes in the middleware. The wrapper added last sees a request first."""
    app: ASGIApp = Routes(worker, settings.model_name, settings.api_key).app()
    if settings.allowed_origins:
        app = CORSMiddleware(
            app, settings.allowed_origins, allow_methods=["GET", "POST"], allow_headers=["*"]
        )
    # Refuse requests from other sites' pages, which a browser would let through.
    app = BrowserGuard(app, settings.allowed_origins, _allowed_hosts(settings, address))
    # Outermost, so that a client that is still uploading can read any refusal.
    return DrainUnreadBody(app)


def _allowed_hosts(settings: ServerSettings, address: str) -> list[str]:
    """The names that a Host header may have.

    Other machines may know the server by any name. So unless it listens on a loopback address,
    the default is to allow every name.
    """
    if not settings.allowed_hosts and not ipaddress.ip_address(address).is_loopback:
        return ["*"]
    return [settings.host, *settings.allowed_hosts]
