"""The server on loopback, with an engine that a test can step itself."""

import contextlib
import dataclasses
import json
import socket
import threading
import time
from unittest import mock

import httpx
import openai
import torch
from prometheus_client.parser import text_string_to_metric_families

from paged_llama.api.engine import Engine
from paged_llama.options import Options
from paged_llama.run import prepare
from paged_llama.serve.command import listen
from paged_llama.serve.flags import ServerSettings
from paged_llama.serve.server import serving

CHAT = "/v1/chat/completions"
TEXT = "/v1/completions"
HELLO = [{"role": "user", "content": "Hello"}]
GREEDY = {"model": "tiny", "temperature": 0, "extra_body": {"ignore_eos": True}}


def until(condition):
    """The deadline only keeps a broken server from hanging the tests."""
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.002)


class Server:
    """Its engine stands still, except within `stepping` or when a test calls `step`."""

    def __init__(self, worker, port, http):
        self.worker = worker
        self.engine = worker.engine
        self.port = port
        self.http = http
        url = f"http://127.0.0.1:{port}/v1"
        self.client = openai.OpenAI(base_url=url, api_key="key", max_retries=0, http_client=http)
        self.complete = self.client.completions.create
        self.chat = self.client.chat.completions.create

    @contextlib.contextmanager
    def stepping(self):
        done = threading.Event()

        def loop():
            while not done.is_set():
                self.worker.step(0.01)

        thread = threading.Thread(target=loop)
        thread.start()
        try:
            yield self
        finally:
            done.set()
            thread.join()

    def step(self, count=1):
        for _ in range(count):
            self.worker.step(0)

    def post(self, path=TEXT, **body):
        return self.http.post(path, content=json.dumps(body))

    def open(self, **body):
        """Send a completion on a bare connection, and wait until the server has taken it."""
        before = self.worker.num_submitted
        queued = self.worker.inbox.qsize()
        connection = socket.socket()
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 2048)
        connection.settimeout(60)
        connection.connect(("127.0.0.1", self.port))
        data = json.dumps({"temperature": 0, "ignore_eos": True} | body)
        connection.sendall(f"POST {TEXT} HTTP/1.0\r\nContent-Length: {len(data)}\r\n\r\n".encode())
        connection.sendall(data.encode())
        until(lambda: self.worker.num_submitted > before and self.worker.inbox.qsize() > queued)
        return connection

    def hang_up(self, connection):
        before = len(self.worker.jobs)
        connection.close()
        until(lambda: len(self.worker.jobs) < before and not self.worker.inbox.empty())

    def text(self, ids):
        return self.engine.run.tokenizer.continuation(ids)

    def ids(self, text):
        return self.engine.run.tokenizer.plain(text)

    def metrics(self):
        found = {}
        for family in text_string_to_metric_families(self.http.get("/metrics").text):
            for sample in family.samples:
                name = sample.name.removeprefix("vllm:")
                found[name] = found.get(name, 0) + sample.value
        return found

    def assert_empty(self):
        blocks = self.engine.blocks
        assert not self.engine.busy and not self.worker.num_waiting()
        assert len(blocks.free) == blocks.num_blocks and not any(blocks.ref_count)
        assert not self.worker.job_of


@contextlib.contextmanager
def started(model, **keywords):
    """The keywords are fields of ServerSettings or of Options."""
    names = {field.name for field in dataclasses.fields(ServerSettings)}
    own = {name: keywords.pop(name) for name in names & keywords.keys()}
    settings = ServerSettings(**{"model_name": "tiny"} | own)
    options = Options(**{"model": model, "device": "cpu", "num_blocks": 256} | keywords)
    engine = Engine(prepare(options, with_prompts=False))
    listener = listen("127.0.0.1", 0)
    port = listener.getsockname()[1]
    # No proxy, and no certificates to load.
    http = httpx.Client(base_url=f"http://127.0.0.1:{port}", trust_env=False, verify=False)
    http.timeout = 60
    # uvicorn takes 0.2 s to stop, which the next test need not wait for.
    no_wait = mock.patch("paged_llama.serve.server.SHUTDOWN_SECONDS", 0)
    with no_wait, serving(engine, settings, listener) as worker, http:
        yield Server(worker, port, http)


def reply_on(connection):
    with connection, connection.makefile("rb") as file:
        head, _, body = file.read().decode().partition("\r\n\r\n")
    return int(head.split()[1]), body


def text_on(connection):
    return json.loads(reply_on(connection)[1])["choices"][0]["text"]


def script_of(server, text):
    """Make the model answer any prompt with this text, a byte a token."""
    ids = server.ids(text)

    def compute(work):
        places = [max(0, s.num_computed + n - len(s.request.prompt)) for s, n in work]
        return torch.nn.functional.one_hot(torch.tensor([ids[i] for i in places]), 260).float()

    return mock.patch.object(server.engine, "_forward", compute)
