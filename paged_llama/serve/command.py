"""python -m paged_llama serve: load the model, listen, and step the engine until interrupted."""

import argparse
import gc
import ipaddress
import json
import shlex
import socket
import subprocess
import sys
from contextlib import suppress
from importlib.util import find_spec

from paged_llama.api.engine import Engine
from paged_llama.base.errors import BadInput, first_line
from paged_llama.base.terminal import printable, tell
from paged_llama.cli import signals
from paged_llama.cli.flags import options_from
from paged_llama.run import prepare
from paged_llama.serve.flags import ServerSettings, settings_from

REQUIRED_PACKAGES = ("starlette", "uvicorn", "pydantic", "prometheus_client")
SPARE_CONNECTIONS = 8192  # for running requests and idle clients, in addition to --max-waiting


def main(args: argparse.Namespace) -> int:
    options = options_from(args)
    settings = settings_from(args, options.model)
    check_packages()
    from paged_llama.serve.server import serving  # imported late: it needs REQUIRED_PACKAGES

    # Try the port now, so that a port in use is reported before the model takes time to load.
    listen(settings.host, settings.port).close()
    engine = Engine(prepare(options, with_prompts=False), options.seed)
    # A garbage collection pauses every thread. Exempt torch's many objects to keep pauses short.
    gc.freeze()

    listener = listen(settings.host, settings.port)
    allow_connections(settings.max_waiting + SPARE_CONNECTIONS)
    address, port = listener.getsockname()[:2]
    with serving(engine, settings, listener) as worker:
        warn_if_open_to_all(settings, address)
        print(printable(greeting(settings, address, port)), flush=True)
        while not worker.closed:
            signals.raise_keyboard_interrupts()  # in case a library has swallowed a Ctrl-C
            worker.step()
    return 1  # the loop ends only if the HTTP thread has died, and that thread prints the cause


def check_packages() -> None:
    missing = [name for name in REQUIRED_PACKAGES if not find_spec(name)]
    if missing:
        install = f"pip install {' '.join(missing)}"
        raise BadInput(f"serve needs its extra, paged-llama[serve]: {install}")


def listen(host: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        listener = socket.create_server((host, port), family=family)
    except (OSError, TypeError) as error:  # TypeError: the host name cannot be encoded
        cause = first_line(error).partition(" (while")[0]  # the rest repeats the address
        raise BadInput(f"cannot listen on --host {host} --port {port}: {cause}") from None
    # Turn off Nagle's algorithm, which would delay a stream's small writes to combine them.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def allow_connections(count: int) -> None:
    """Raise the process's limit on open files to `count`, as each connection uses a descriptor.

    At the usual limit of 1,024, clients would hang before the queue is full enough for a 503.
    """
    with suppress(ImportError, ValueError, OSError):  # Windows has no such limit
        import resource

        soft_limit, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
        wanted = min(count, hard_limit)
        if wanted > soft_limit:
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard_limit))


def warn_if_open_to_all(settings: ServerSettings, address: str) -> None:
    if not ipaddress.ip_address(address).is_loopback and not settings.api_key:
        tell(f"warning: anyone who can reach {address} can use this server; consider --api-key")


def greeting(settings: ServerSettings, address: str, port: int) -> str:
    """The startup message: the server's URL, and a curl command to try."""
    url = f"http://{_url_host(address)}:{port}/v1"
    advice = "With the key in API_KEY, try" if settings.api_key else "Try"
    curl = _curl_command(f"{url}/chat/completions", with_key=bool(settings.api_key))
    return f"Serving {settings.model_name} at {url} until Ctrl-C. {advice}:\n{curl}"


def _url_host(address: str) -> str:
    ip = ipaddress.ip_address(address)
    if ip.is_unspecified:  # 0.0.0.0 is for listening, and not every system can connect to it
        return "localhost"
    return f"[{ip}]" if ip.version == 6 else str(ip)


def _curl_command(url: str, with_key: bool) -> str:
    """An example request. It reads the API key from a shell variable, so no key is printed."""
    if sys.platform == "win32":  # cmd.exe has neither single quotes nor $VARIABLE
        quote = subprocess.list2cmdline
        key = "%API_KEY%"
    else:
        quote = shlex.join
        key = "$API_KEY"
    body = {"messages": [{"role": "user", "content": "Why is the sky blue?"}], "max_tokens": 64}
    parts = [quote(["curl", url, "-H", "Content-Type: application/json"])]
    if with_key:
        parts.append(f'-H "Authorization: Bearer {key}"')
    parts.append(quote(["-d", json.dumps(body)]))
    return " ".join(parts)
