"""Put the routes behind uvicorn, on a thread of their own.

The engine stays on the main thread, which loaded the model: on another it would start a second
team of OpenMP threads, and run slower. uvicorn handles signals only on the main thread, so here
Ctrl-C is an ordinary KeyboardInterrupt in the engine's loop, and leaving `serving` stops uvicorn.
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

# How long the last replies get at shutdown. A client that does not read is not waited for.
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
            worker.closed = True

    thread = threading.Thread(target=run_server, daemon=True)
    thread.start()
    try:
        yield worker
    finally:
        worker.close()
        server.should_exit = True
        thread.join(SHUTDOWN_SECONDS)


def build_app(worker: Worker, settings: ServerSettings, address: str) -> ASGIApp:
    """The routes, wrapped in the middleware. A request meets the last wrapper first."""
    app: ASGIApp = Routes(worker, settings.model_name, settings.api_key).app()
    if settings.allowed_origins:
        app = CORSMiddleware(
            app, settings.allowed_origins, allow_methods=["GET", "POST"], allow_headers=["*"]
        )
    app = BrowserGuard(app, settings.allowed_origins, _allowed_hosts(settings, address))
    return DrainUnreadBody(app)


def _allowed_hosts(settings: ServerSettings, address: str) -> list[str]:
    """Other machines may know a server by any name, so beyond loopback the default is all."""
    if not settings.allowed_hosts and not ipaddress.ip_address(address).is_loopback:
        return ["*"]
    return [settings.host, *settings.allowed_hosts]
