"""The server's routes, and the path of one request through them."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable, Iterator, Mapping
from concurrent.futures import Executor, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from advms.deploy import protocol
from advms.deploy.access import Access
from advms.deploy.batching import Batcher
from advms.deploy.bodies import SMALL_BYTES, Backlog, decompressed
from advms.deploy.connections import has_left
from advms.deploy.engine import Engine
from advms.deploy.exchange import Question, json_response
from advms.deploy.limits import Refusal, ServerLimits
from advms.deploy.metrics import Metrics
from advms.deploy.runtimes import Rows
from advms.deploy.uploads import read_upload
from advms.errors import AdvmsError
from advms.prediction import checked_for_pool

Reader = Callable[[bytes, Mapping[str, str], Engine, ServerLimits], Question]

_LONGEST_MESSAGE = 1000
_CLIENT_LEFT = 499
_logger = logging.getLogger("advms.serve")


@dataclass(frozen=True)
class _Route:
    name: str
    method: str
    answer: Callable[[Request], Awaitable[Response]]


class App:
    """An ASGI application. It answers while `running` is entered."""

    def __init__(self, engine: Engine, access: Access, limits: ServerLimits) -> None:
        self._engine, self._access, self._limits = engine, access, limits
        self._backlog = Backlog(limits)
        self._metrics = Metrics(lambda: self._backlog.requests)
        self._batcher = Batcher(self._run_batch, engine.batch_rows)
        # One thread, so that only one large image or body is ever unpacked at a time.
        self._decoder: Executor = ThreadPoolExecutor(1, "advms-decoding")
        self._routes = {
            "/v2": _fixed("metadata", protocol.SERVER_METADATA),
            "/v2/health/live": _fixed("health", {"live": True}),
            "/v2/health/ready": _fixed("health", {"ready": True}),
            "/predict": _Route("predict", "POST", partial(self._classify, read_upload)),
            "/metrics": _Route("metrics", "GET", self._report_metrics),
        }
        for version in ("", f"/versions/{protocol.MODEL_VERSION}"):
            model = f"/v2/models/{protocol.MODEL}{version}"
            self._routes[model] = _fixed("metadata", protocol.model_metadata(engine))
            self._routes[f"{model}/ready"] = _fixed("health", {"name": protocol.MODEL, "ready": True})
            self._routes[f"{model}/infer"] = _Route("infer", "POST", partial(self._classify, protocol.read_inference))

    @contextmanager
    def running(self) -> Iterator[None]:
        with self._batcher, self._decoder:
            yield

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        started, request = time.perf_counter(), Request(scope, receive)
        route = self._routes.get(scope["path"].rstrip("/"))
        try:
            response = await self._admitted(request, route).answer(request)
        except Exception as error:
            response = _error_response(error)
        self._metrics.count(route.name if route else "unknown", response.status_code, time.perf_counter() - started)
        if response.status_code == 200:
            await response(scope, receive, send)
        else:
            await _refuse(request, response, send)

    def _admitted(self, request: Request, route: _Route | None) -> _Route:
        self._access.require_no_foreign_page(request.headers)
        if not (route and route.name == "health"):
            self._access.require_token(request.headers)
        if route is None:
            raise Refusal(404, f"There is no such route. The routes are {', '.join(self._routes)}.")
        if request.method.replace("HEAD", "GET") != route.method:
            raise Refusal(405, f"This route takes {route.method}.", {"allow": route.method})
        return route

    async def _classify(self, read: Reader, request: Request) -> Response:
        client_has_left, encoding = has_left(request.scope), request.headers.get("content-encoding", "identity").lower()

        def decode() -> Question:
            if client_has_left():
                raise ClientDisconnect
            question = read(decompressed(body, encoding, self._limits), request.headers, self._engine, self._limits)
            return replace(question, x=checked_for_pool(question.x, self._engine.info))

        with self._backlog.share() as share:
            body = await self._backlog.receive(request, share)
            # A small plain tensor takes less time to read than to hand to a thread.
            if read is protocol.read_inference and encoding == "identity" and len(body) <= SMALL_BYTES:
                question = decode()
            else:
                question = await asyncio.get_running_loop().run_in_executor(self._decoder, decode)
            self._backlog.hold(share, question.x.nbytes)
            logits = await self._batcher.submit(question.x.numpy(), client_has_left)
        return question.reply(self._engine.answers(logits))

    def _run_batch(self, x: Rows) -> Rows:
        self._metrics.batch_rows.observe(len(x))
        return self._engine.logits(x)

    async def _report_metrics(self, request: Request) -> Response:
        return self._metrics.response()


def _fixed(name: str, content: dict[str, Any]) -> _Route:
    async def answer(request: Request) -> Response:
        return json_response(content)

    return _Route(name, "GET", answer)


def _error_response(error: Exception) -> Response:
    status, message, headers = 400, str(error)[:_LONGEST_MESSAGE], None
    if isinstance(error, Refusal):
        status, headers = error.status, error.headers
    elif isinstance(error, ClientDisconnect):
        status = _CLIENT_LEFT
    elif not isinstance(error, AdvmsError):
        _logger.error("A request failed.", exc_info=error)
        status, message = 500, "The server failed on this request. Its log has the cause."
    # Frames and their errors refer to each other, which would keep a refused body until the next collection.
    error.__traceback__ = None
    return json_response({"error": message}, status, headers)


async def _refuse(request: Request, response: Response, send: Send) -> None:
    """Reply at once, but discard the rest of the body before ending: a reset would cost the client the reply."""
    await send({"type": "http.response.start", "status": response.status_code, "headers": response.raw_headers})
    await send({"type": "http.response.body", "body": response.body, "more_body": True})
    with suppress(ClientDisconnect, RuntimeError):  # The second says that the body was read to its end already.
        async for _ in request.stream():
            pass
    await send({"type": "http.response.body"})
