"""The HTTP routes, which run on the event loop.

A completion or a chat takes two stages. `_generate` reads and checks the request (parsing.py).
`_send_reply` then submits it to the engine (worker.py) and sends the new tokens to the client,
formatted by replies.py.
"""

import asyncio
import hmac
import time
from collections.abc import AsyncIterator
from functools import partial

from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.requests import Request as HttpRequest
from starlette.responses import Response, StreamingResponse
from starlette.routing import Route
from starlette.types import ASGIApp, Receive, Scope, Send

from paged_llama.api.gains import Gain
from paged_llama.serve.encoding import to_json
from paged_llama.serve.errors import ApiError, client_hung_up, model_not_found
from paged_llama.serve.job import Job
from paged_llama.serve.parsing import parse
from paged_llama.serve.protocol import ChatRequest, CompletionRequest, GenerationRequest
from paged_llama.serve.replies import ChatReply, CompletionReply, Reply, event
from paged_llama.serve.worker import Worker

MAX_BODY_BYTES = 4_000_000


class Routes:
    def __init__(self, worker: Worker, model_name: str, api_key: str | None) -> None:
        self.worker = worker
        self.engine = worker.engine
        self.model_name = model_name
        self.api_key = api_key
        self.created = int(time.time())

    def app(self) -> Starlette:
        routes = [
            Route("/v1/completions", self.complete, methods=["POST"]),
            Route("/v1/chat/completions", self.chat, methods=["POST"]),
            Route("/v1/models", self.list_models),
            Route("/v1/models/{name:path}", self.get_model),
            Route("/health", self.health),
            Route("/metrics", self.metrics),
        ]
        handlers = dict.fromkeys([ApiError, HTTPException, ClientDisconnect], _error_response)
        return Starlette(routes=routes, exception_handlers=handlers)

    async def complete(self, http: HttpRequest) -> ASGIApp:
        return await self._generate(http, CompletionRequest, CompletionReply)

    async def chat(self, http: HttpRequest) -> ASGIApp:
        return await self._generate(http, ChatRequest, ChatReply)

    async def list_models(self, http: HttpRequest) -> Response:
        self._check_key(http)
        return _json_response(to_json({"object": "list", "data": [self._model_card()]}))

    async def get_model(self, http: HttpRequest) -> Response:
        name = http.path_params["name"]
        if not name:  # the path is /v1/models/
            return await self.list_models(http)
        self._check_key(http)
        if name != self.model_name:
            raise model_not_found(name, self.model_name)
        return _json_response(to_json(self._model_card()))

    async def health(self, http: HttpRequest) -> Response:
        return Response(status_code=503 if self.worker.closed else 200)

    async def metrics(self, http: HttpRequest) -> Response:
        text = generate_latest(self.worker.metrics.registry)
        return Response(text, media_type=CONTENT_TYPE_LATEST)

    def _model_card(self) -> dict[str, object]:
        return {
            "id": self.model_name,
            "object": "model",
            "created": self.created,
            "owned_by": "paged-llama",
            "root": self.engine.run.options.model,
            "max_model_len": self.engine.max_model_len,
        }

    def _check_key(self, http: HttpRequest) -> None:
        if self.api_key is None:
            return
        # Starlette decodes headers as Latin-1, so this recovers the bytes that the client sent.
        header = http.headers.get("authorization", "").encode("latin-1")
        scheme, _, key = header.partition(b" ")
        # compare_digest takes the same time however much of the key is right.
        matches = hmac.compare_digest(key.strip(), self.api_key.strip().encode())
        if scheme.lower() != b"bearer" or not matches:
            raise ApiError(401, "the API key is missing or wrong", code="invalid_api_key")

    async def _generate(
        self, http: HttpRequest, schema: type[GenerationRequest], reply_cls: type[Reply]
    ) -> ASGIApp:
        """Check a request, and return the ASGI function that Starlette calls to send the reply."""
        self._check_key(http)
        data = await _read_body(http)
        arrived = time.monotonic()
        self.worker.check_room()
        # A long text takes a while to tokenize, and other clients must not wait for that.
        body, requests = await asyncio.to_thread(parse, data, schema, self.engine, self.model_name)
        reply = reply_cls(body, requests, self.model_name, self.engine.run.tokenizer)
        return partial(self._send_reply, reply, arrived)

    async def _send_reply(
        self, reply: Reply, arrived: float, scope: Scope, receive: Receive, send: Send
    ) -> None:
        with self.worker.submit(reply.requests, arrived) as job:
            watcher = asyncio.create_task(self._cancel_on_hang_up(job, receive))
            try:
                if reply.body.stream:
                    stream = StreamingResponse(_events(job, reply), media_type="text/event-stream")
                    await stream.stream_response(send)
                else:
                    response = _json_response(await _whole_reply(job, reply))
                    await response(scope, receive, send)
            finally:
                watcher.cancel()

    async def _cancel_on_hang_up(self, job: Job, receive: Receive) -> None:
        """Cancel the job when its client disconnects.

        A queued or non-streamed request writes nothing, so no failed write would reveal that.
        """
        while True:
            message = await receive()
            if message["type"] == "http.disconnect":
                self.worker.cancel(job, client_hung_up())
                return


async def _read_body(http: HttpRequest) -> bytes:
    too_large = ApiError(413, f"the body is over the limit of {MAX_BODY_BYTES:,} bytes")
    if int(http.headers.get("content-length", 0)) > MAX_BODY_BYTES:
        raise too_large
    body = bytearray()
    async for piece in http.stream():  # a chunked body has no Content-Length, so count the bytes
        body += piece
        if len(body) > MAX_BODY_BYTES:
            raise too_large
    return bytes(body)


async def _events(job: Job, reply: Reply) -> AsyncIterator[str]:
    """Yield a stream's server-sent events.

    Nothing is yielded before the first token, because benchmarks take the first event as the time
    to first token.
    """
    try:
        async for gains in job.gains():
            events = await _add_gains(reply, gains)
            job.sending = True
            yield events
            job.sending = False
        if reply.body.stream_options.include_usage:
            yield event(reply.finish())
    except ApiError as error:  # status 200 has been sent already, so the error becomes an event
        yield event(error.to_json())
    yield event("[DONE]")


async def _whole_reply(job: Job, reply: Reply) -> str:
    async for gains in job.gains():
        await _add_gains(reply, gains)
    return await asyncio.to_thread(reply.finish)


async def _add_gains(reply: Reply, gains: list[Gain]) -> str:
    """Call `reply.add`. Log-probabilities are slow to format, so they go to another thread."""
    first = gains[0]
    if first.logprobs or first.request.prompt_logprobs:
        return await asyncio.to_thread(reply.add, gains)
    return reply.add(gains)


def _json_response(text: str) -> Response:
    return Response(text, media_type="application/json")


async def _error_response(http: HttpRequest, error: Exception) -> Response:
    if isinstance(error, ApiError):
        return error.to_response()
    if isinstance(error, HTTPException):  # from Starlette: an unknown path or a wrong method
        message = f"{error.detail}: {http.method} {http.scope['path']}"
        return ApiError(error.status_code, message).to_response()
    return client_hung_up().to_response()  # the error is a ClientDisconnect
