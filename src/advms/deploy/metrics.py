"""Prometheus metrics. None of them counts members or classes."""

from collections.abc import Callable
from functools import cache

import prometheus_client as prometheus
from starlette.responses import Response

_SECONDS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30)


class Metrics:
    def __init__(self, queued: Callable[[], float]) -> None:
        self._registry = registry = prometheus.CollectorRegistry()
        prometheus.ProcessCollector(registry=registry)
        gauge = prometheus.Gauge("advms_queued_requests", "Requests that await an answer", registry=registry)
        gauge.set_function(queued)
        requests = prometheus.Counter(
            "advms_requests", "Requests that have ended", ["route", "status"], registry=registry
        )
        seconds = prometheus.Histogram(
            "advms_request_seconds",
            "Time from a request's head to its reply",
            ["route"],
            buckets=_SECONDS,
            registry=registry,
        )
        self._requests, self._seconds = cache(requests.labels), cache(seconds.labels)
        self.batch_rows = prometheus.Histogram(
            "advms_batch_rows", "Rows that ran together", buckets=[2**n for n in range(11)], registry=registry
        )

    def count(self, route: str, status: int, seconds: float) -> None:
        self._requests(route, status).inc()
        self._seconds(route).observe(seconds)

    def response(self) -> Response:
        content = prometheus.generate_latest(self._registry)
        return Response(content, media_type="text/plain; version=0.0.4")
