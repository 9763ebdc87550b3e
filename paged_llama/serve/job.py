"""One HTTP request's stay in the engine."""

import asyncio
from collections.abc import AsyncIterator

from paged_llama.api.gains import Gain
from paged_llama.request import Request
from paged_llama.serve.errors import ApiError


class Job:
    """A mailbox between the worker, which puts gains in, and the route that sends them on.

    Only the event loop calls its methods, so it needs no lock.
    """

    def __init__(self, requests: list[Request], arrived: float) -> None:
        self.requests = requests  # one for each prompt
        self.arrived = arrived  # by time.monotonic
        self.unread: list[Gain] = []
        self.error: ApiError | None = None
        self.sending = False  # whether the route is waiting for its client to read
        self._changed = asyncio.Event()

    def put(self, gain: Gain) -> None:
        if self.error is None:
            self.unread.append(gain)
            self._changed.set()

    def fail(self, error: ApiError) -> None:
        """The first error counts. The route gets it after the gains that came before it."""
        if self.error is None:
            self.error = error
            self._changed.set()

    async def gains(self) -> AsyncIterator[list[Gain]]:
        """Whatever is new, until every answer has ended."""
        unfinished = sum(request.samples for request in self.requests)
        while unfinished:
            if self.unread:
                new = self.unread
                self.unread = []
                unfinished -= len([gain for gain in new if gain.finish_reason])
                yield new
            elif self.error:
                raise self.error
            else:
                self._changed.clear()
                await self._changed.wait()
