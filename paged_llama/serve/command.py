"""python -m paged_llama serve: load the model, listen, and step the engine until interrupted."""

import gc
import ipaddress
import json
import shlex
import socket
import subprocess
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from importlib.util import find_spec
from typing import Any

from paged_llama.api.engine import Engine
from paged_llama.base.errors import BadInput, first_line
from paged_llama.base.terminal import printable, tell
from paged_llama.cli import signals
from paged_llama.cli.arguments import ServeOptions
from paged_llama.run import prepare


def listen(host: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        listener = socket.create_server((host, port), family=family)
    except (OSError, TypeError) as error:  # the second for a name that cannot be encoded
        cause = first_line(error).partition(" (while")[0]
        raise BadInput(f"cannot listen on --host {host} --port {port}: {cause}") from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # or tokens wait for an ACK
    return listener


def allow_connections(count: int) -> None:
    """Each is an open file. At the usual limit of 1,024 they would hang before the queue fills."""
    with suppress(ImportError, ValueError, OSError):  # Windows has no such limit
        import resource

        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(count, hard)), hard))


@contextmanager
def serving(engine: Engine, options: ServeOptions, listener: socket.socket) -> Iterator[Any]:
    """Speak HTTP on a thread of its own. The caller keeps calling the worker's `turn`.

    The engine stays on the thread that loaded the model: a second team of OpenMP threads would
    slow it, and Ctrl-C reaches only the main thread.
    """
    import uvicorn  # these need the extra, which `main` checks for

    from paged_llama.serve.routes import Api
    from paged_llama.serve.worker import Worker

    model = options.served_model_name or options.model
    worker = Worker(engine, model, options.max_waiting)
    app = Api(worker, model, options.api_key).app(options.allowed_origins)
    server = uvicorn.Server(uvicorn.Config(app, log_level="warning", lifespan="off", ws="none"))

    def speak() -> None:
        try:
            server.run([listener])
        finally:
            worker.closed = True

    thread = threading.Thread(target=speak, daemon=True)
    thread.start()
    try:
        yield worker
    finally:
        worker.close()
        server.should_exit = True
        thread.join(2)  # for the last replies; a client that does not read is not waited for


def greeting(options: ServeOptions, address: str, port: int) -> str:
    ip = ipaddress.ip_address(address)
    if not ip.is_loopback and not options.api_key:
        tell(f"warning: anyone who can reach {address} can use this server; consider --api-key")
    host = "localhost" if ip.is_unspecified else f"[{ip}]" if ip.version == 6 else ip
    url, model = f"http://{host}:{port}/v1", options.served_model_name or options.model
    messages = [{"role": "user", "content": "Why is the sky blue?"}]
    body = json.dumps({"messages": messages, "max_tokens": 64})
    windows = sys.platform == "win32"  # whose cmd knows neither single quotes nor $
    quoted = subprocess.list2cmdline if windows else shlex.join
    curl = quoted(["curl", f"{url}/chat/completions", "-H", "Content-Type: application/json"])
    variable = "%API_KEY%" if windows else "$API_KEY"
    key = f' -H "Authorization: Bearer {variable}"' if options.api_key else ""
    hint = "With the key in API_KEY, try" if key else "Try"
    return f"Serving {model} at {url} until Ctrl-C. {hint}:\n{curl}{key} -d {quoted([body])}"


def main(options: ServeOptions) -> int:
    extra = "starlette", "uvicorn", "pydantic", "prometheus_client"
    if missing := " ".join(name for name in extra if not find_spec(name)):
        raise BadInput(f"serve needs its extra, paged-llama[serve]: pip install {missing}")
    listen(options.host, options.port).close()  # say that a port is taken before the slow part
    engine = Engine(prepare(options, with_prompts=False), options.seed)
    gc.freeze()  # or every thread stops while a collection goes over torch's objects
    listener = listen(options.host, options.port)
    allow_connections(options.max_waiting + 8192)
    with serving(engine, options, listener) as worker:
        print(printable(greeting(options, *listener.getsockname()[:2])), flush=True)
        while not worker.closed:
            signals.unwind()
            worker.turn()
    return 1  # the HTTP thread has died, and has said why
