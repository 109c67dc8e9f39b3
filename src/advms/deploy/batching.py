"""Running the rows of concurrent requests together, on a thread of their own.

A batch is whatever is waiting when the last one ends, so a lone request never waits for company.
"""

import asyncio
import queue
import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Self

import numpy as np
from starlette.requests import ClientDisconnect

from advms.deploy.runtimes import Rows


@dataclass
class _Job:
    rows_left: Rows
    has_left: Callable[[], bool]
    future: "asyncio.Future[Rows]"
    outputs: list[Rows] = field(default_factory=list)
    error: Exception | None = None

    def settle(self) -> None:
        if self.future.cancelled():
            return
        if self.error:
            self.future.set_exception(self.error)
        else:
            self.future.set_result(np.concatenate(self.outputs))


class Batcher:
    """Calls `work` on at most `batch_rows` rows at a time, for as long as it is entered as a context."""

    def __init__(self, work: Callable[[Rows], Rows], batch_rows: int) -> None:
        self._work, self._batch_rows = work, batch_rows
        self._jobs: queue.SimpleQueue[_Job | None] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._run, name="advms-batches")

    def __enter__(self) -> Self:
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._jobs.put(None)
        self._thread.join()

    def submit(self, rows: Rows, has_left: Callable[[], bool]) -> "asyncio.Future[Rows]":
        job = _Job(rows, has_left, asyncio.get_running_loop().create_future())
        self._jobs.put(job)
        return job.future

    def _run(self) -> None:
        while self._run_one_batch():
            pass

    def _run_one_batch(self) -> bool:
        jobs: list[_Job] = []
        parts: list[tuple[_Job, Rows]] = []
        room = self._batch_rows
        while room and not (jobs and self._jobs.empty()):
            if (job := self._jobs.get()) is None:
                return False
            jobs.append(job)
            if job.has_left():
                job.error = ClientDisconnect()
            else:
                rows, job.rows_left = job.rows_left[:room], job.rows_left[room:]
                parts.append((job, rows))
                room -= len(rows)
        if parts:
            self._compute(parts)
        # The rest of a long request goes to the back, so that it does not hold up short ones.
        if len(jobs[-1].rows_left) and not jobs[-1].error:
            self._jobs.put(jobs.pop())
        if jobs and not (loop := jobs[0].future.get_loop()).is_closed():
            loop.call_soon_threadsafe(_settle, jobs)
        return True

    def _compute(self, parts: list[tuple[_Job, Rows]]) -> None:
        try:
            outputs = self._work(np.concatenate([rows for _, rows in parts]))
        except Exception as error:  # A user's model may fail in any way, and only the request at fault should suffer.
            if len(parts) == 1:
                parts[0][0].error = error
            else:
                for part in parts:
                    self._compute([part])
            return
        for job, rows in parts:
            job.outputs.append(outputs[: len(rows)])
            outputs = outputs[len(rows) :]


def _settle(jobs: list[_Job]) -> None:
    for job in jobs:
        job.settle()
