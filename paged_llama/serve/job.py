"""`Job`: the new tokens of one HTTP request, on their way from the engine to the client."""

import asyncio
from collections.abc import AsyncIterator

from paged_llama.api.gains import Gain
from paged_llama.request import Request
from paged_llama.serve.errors import ApiError


class Job:
    """A queue of gains, each of which is a new token of one answer (api/gains.py).

    worker.py calls `put` and `fail`, and routes.py reads `gains`. All three run on the event loop,
    so no lock is needed.
    """

    def __init__(self, requests: list[Request], arrived: float) -> None:
        self.requests = requests  # one for each prompt
        self.arrived = arrived  # time.monotonic() when the HTTP request arrived
        self.unread: list[Gain] = []
        self.error: ApiError | None = None
        self.sending = False  # whether the route is waiting for its client to read
        self._changed = asyncio.Event()

    def put(self, gain: Gain) -> None:
        if self.error is None:
            self.unread.append(gain)
            self._changed.set()

    def fail(self, error: ApiError) -> None:
        """Make `gains` raise once it has yielded the unread gains. Only the first error is kept."""
        if self.error is None:
            self.error = error
            self._changed.set()

    async def gains(self) -> AsyncIterator[list[Gain]]:
        """Yield the unread gains as they arrive, until every answer has ended."""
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
