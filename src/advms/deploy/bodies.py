"""Taking in request bodies, with a bound on each and on all of them together."""

import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from starlette.requests import Request

from advms.deploy.limits import Refusal, ServerLimits
from advms.errors import AdvmsError

SMALL_BYTES = 2**17
_LARGEST_BODIES_HELD = 16
_GZIP_OR_ZLIB = 32 + zlib.MAX_WBITS


@dataclass
class Share:
    """One request's part of the backlog."""

    bytes: int = 0
    queued: bool = False


class Backlog:
    """Counts what unanswered requests hold. Only what has really arrived counts, so promises reserve nothing."""

    def __init__(self, limits: ServerLimits) -> None:
        self.limits = limits
        self.requests = self.bytes = 0

    @contextmanager
    def share(self) -> Iterator[Share]:
        share = Share()
        try:
            yield share
        finally:
            self.requests -= share.queued
            self.bytes -= share.bytes

    def hold(self, share: Share, size: int) -> None:
        share.bytes += size
        self.bytes += size
        # Small requests still pass while large ones, perhaps stalled, have used up the memory.
        if share.bytes > SMALL_BYTES and self.bytes - share.bytes > _LARGEST_BODIES_HELD * self.limits.body_bytes:
            raise _busy()

    async def receive(self, request: Request, share: Share) -> bytes:
        """Read the body, and give the request a place in the queue."""
        _require_size(int(request.headers.get("content-length", 0)), self.limits)
        chunks = []
        async for chunk in request.stream():
            _require_size(share.bytes + len(chunk), self.limits)
            self.hold(share, len(chunk))
            chunks.append(chunk)
        if not share.bytes:
            # The HTTP parser drops the body of a request that offers to change protocols, as Java's client does.
            hint = " Use HTTP/1.1 without an Upgrade header." if "upgrade" in request.headers else ""
            raise AdvmsError(f"The request has no body.{hint}")
        if self.requests >= self.limits.max_queue:
            raise _busy()
        self.requests += 1
        share.queued = True
        return b"".join(chunks)


def decompressed(body: bytes, encoding: str, limits: ServerLimits) -> bytes:
    if encoding == "identity":
        return body
    if encoding not in ("gzip", "deflate"):
        raise Refusal(415, f"The Content-Encoding must be gzip or deflate, not {encoding!r}.")
    stream = zlib.decompressobj(_GZIP_OR_ZLIB)
    try:
        content = stream.decompress(body, limits.body_bytes + 1)
    except zlib.error as error:
        raise AdvmsError(f"Cannot read the body as {encoding}: {error}") from error
    _require_size(len(content), limits)
    if not stream.eof or stream.unused_data:
        raise AdvmsError(f"The body is not one whole {encoding} stream.")
    return content


def _require_size(size: int, limits: ServerLimits) -> None:
    if size > limits.body_bytes:
        raise Refusal(413, f"A body may hold {limits.max_body_mb:g} MB, as sent and decompressed. Send fewer rows.")


def _busy() -> Refusal:
    return Refusal(503, "The server's queue is full. Try again shortly.", {"retry-after": "1"})
