"""Starting a server, and an HTTP client that takes little from it, as the two share the cores."""

import argparse
import asyncio
import json
import socket
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import NamedTuple

import psutil

from paged_llama.base.errors import BadInput

HOST = "127.0.0.1"
COMPLETIONS = "/v1/completions"
CHAT = "/v1/chat/completions"


class Reply(NamedTuple):
    data: bytes  # all of it, from the status line on
    marker_time: float  # when the bytes that `send` was to look out for arrived

    @property
    def status(self) -> int:
        return int(self.data.split()[1])


class Server(NamedTuple):
    port: int
    process: psutil.Process


def http_request(path: str, body: object = None) -> bytes:
    """A GET or, with a body, a POST. A body that is not bytes goes as JSON."""
    if body is None:
        return f"GET {path} HTTP/1.1\r\nHost: localhost\r\nConnection: close\r\n\r\n".encode()
    data = body if isinstance(body, bytes) else json.dumps(body).encode()
    head = f"POST {path} HTTP/1.1\r\nHost: localhost\r\nConnection: close\r\n"
    head += f"Content-Type: application/json\r\nContent-Length: {len(data)}\r\n\r\n"
    return head.encode() + data


async def send(port: int, request: bytes, marker: bytes = b"HTTP") -> Reply:
    reader, writer = await asyncio.open_connection(HOST, port)
    try:
        writer.write(request)
        beginning = await reader.readuntil(marker)
        marker_time = time.perf_counter()
        return Reply(beginning + await reader.read(), marker_time)
    finally:
        writer.close()


def fetch(port: int, path: str, body: object = None) -> Reply:
    return asyncio.run(send(port, http_request(path, body)))


def is_healthy(port: int) -> bool:
    try:
        return fetch(port, "/health").status == 200
    except ConnectionError:
        return False


@contextmanager
def started(command: Sequence[object]) -> Iterator[Server]:
    """Run a server's command on a free port, and wait until it is healthy."""
    with socket.create_server((HOST, 0)) as free:
        port = free.getsockname()[1]
    line = [*map(str, command), "--host", HOST, "--port", str(port)]
    with tempfile.TemporaryFile("w+") as log, psutil.Popen(line, stdout=log, stderr=log) as process:
        try:
            while not is_healthy(port):
                if process.poll() is not None:
                    log.seek(0)
                    raise BadInput(f"{line[0]} did not start: {log.read()[-300:]}")
                time.sleep(0.2)
            yield Server(port, process)
        finally:
            with suppress(psutil.NoSuchProcess):
                process.kill()


def our_server(args: argparse.Namespace, *flags: object) -> list[object]:
    model = ["--model", args.model, "--dtype", args.dtype, "--device", "cpu"]
    return [sys.executable, "-m", "paged_llama", "serve", *model, *flags]
