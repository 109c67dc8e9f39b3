"""Jobs, and handing them to whichever worker is free."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from dataclasses import dataclass
from typing import Any, Protocol, TypeVar

import torch

from advms.errors import AdvmsError
from advms.progress import Advance


class Job(Protocol):
    """Work that is named by its inputs and safe to repeat, so any worker may run it, even twice."""

    @property
    def work(self) -> float:
        """Its cost, in the units that it reports to `advance`."""

    def __call__(self, device: torch.device, advance: Advance) -> Any: ...


SomeJob = TypeVar("SomeJob", bound=Job)
Lane = Callable[[Job], Future[Any]]


@dataclass(frozen=True)
class Workers:
    """Runs jobs here on `device` or, given lanes, one job in each lane at a time.

    Attributes:
        crashes: What a lane raises when its worker dies.
    """

    device: torch.device
    lanes: Sequence[Lane] = ()
    crashes: tuple[type[Exception], ...] = ()

    def run(self, jobs: Sequence[SomeJob], advance: Advance) -> Iterator[tuple[SomeJob, Any]]:
        """Each job with its outcome, as they finish."""
        if not self.lanes:
            yield from ((job, job(self.device, advance)) for job in jobs)
            return
        # The longest go first, so that the workers end together.
        waiting, idle = deque(sorted(jobs, key=lambda job: -job.work)), list(self.lanes)
        running: dict[Future[Any], tuple[Lane, SomeJob]] = {}
        while waiting or running:
            while waiting and idle:
                lane, job = idle.pop(), waiting.popleft()
                running[lane(job)] = lane, job
            for future in wait(running, return_when=FIRST_COMPLETED).done:
                lane, job = running.pop(future)
                idle.append(lane)
                advance(job.work)
                yield job, self._outcome(future)

    def _outcome(self, future: Future[Any]) -> Any:
        try:
            outcome = future.result()
        except self.crashes as error:
            raise AdvmsError(
                f"A worker died ({type(error).__name__}). Run the same command again to resume."
            ) from error
        if isinstance(outcome, AdvmsError):
            raise outcome
        return outcome


def run_in_worker(job: Job, device: torch.device, advance: Advance = lambda amount: None) -> Any:
    """A user's mistake comes back as a value, so that no remote traceback is added to its message."""
    try:
        return job(device, advance)
    except AdvmsError as error:
        return error
