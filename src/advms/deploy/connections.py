"""Cutting off clients that hold a connection without using it properly.

uvicorn limits neither the time that a request takes to arrive nor the size of its head.
"""

import asyncio
from collections.abc import Callable
from typing import Any

from starlette.types import Scope
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

_HEAD_BYTES = 2**16
_MOST_PIPELINED = 256
_SECONDS_OF_PATIENCE_AT_SHUTDOWN = 3
_HAS_LEFT = "advms.has_left"


def has_left(scope: Scope) -> Callable[[], bool]:
    """Tells whether the client that sent this request has gone."""
    return scope[_HAS_LEFT]


class Connection(HttpToolsProtocol):
    """Runs a clock whenever it is the client's turn: to start a request, to finish it, or to read the reply."""

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._patience: float = self.config.timeout_keep_alive
        self._unanswered = self._bytes_outside_bodies = 0
        self._clock_started = self.loop.time()
        self._check_clock()

    def connection_lost(self, exc: Exception | None) -> None:
        self._timer.cancel()
        super().connection_lost(exc)

    def data_received(self, data: Any) -> None:  # Bytes or, in later releases of uvicorn, a view of them.
        self._bytes_outside_bodies += len(data)
        super().data_received(data)
        if self._bytes_outside_bodies > _HEAD_BYTES or self._unanswered > _MOST_PIPELINED:
            self.transport.abort()

    def on_message_begin(self) -> None:
        super().on_message_begin()
        self.scope[_HAS_LEFT] = self.transport.is_closing  # type: ignore[literal-required]
        self._clock_started = self.loop.time()

    def on_body(self, body: bytes) -> None:
        self._bytes_outside_bodies = 0
        super().on_body(body)

    def on_message_complete(self) -> None:
        self._unanswered += 1
        self._bytes_outside_bodies = 0
        super().on_message_complete()

    def on_response_complete(self) -> None:
        self._unanswered -= 1
        self._clock_started = self.loop.time()
        super().on_response_complete()

    def shutdown(self) -> None:
        super().shutdown()
        self._patience = min(self._patience, _SECONDS_OF_PATIENCE_AT_SHUTDOWN)
        self._clock_started = self.loop.time()
        self._timer.cancel()
        self._check_clock()

    def _check_clock(self) -> None:
        is_servers_turn = self._unanswered > 0 and not self.transport.get_write_buffer_size()
        if is_servers_turn:
            self._clock_started = self.loop.time()
        remaining = self._clock_started + self._patience - self.loop.time()
        if remaining > 0:
            self._timer: asyncio.TimerHandle = self.loop.call_later(remaining, self._check_clock)
        else:
            self.transport.abort()
