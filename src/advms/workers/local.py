"""One worker process for each local device."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import loky
import torch

from advms.workers.jobs import Job, Workers, run_in_worker


@contextmanager
def local_workers(devices: list[torch.device]) -> Iterator[Workers]:
    threads = max(1, torch.get_num_threads() // len(devices))
    # loky would take a job's working memory for a leak, and restart the worker.
    environment = {"OMP_NUM_THREADS": str(threads), "LOKY_MAX_MEMORY_LEAK_SIZE": "1e15"}
    with ExitStack() as stack:
        lanes = []
        for device in devices:
            # Unlike multiprocessing, loky does not run the user's script again, and it can send lambdas.
            process = loky.ProcessPoolExecutor(max_workers=1, env=environment)
            stack.callback(process.shutdown, kill_workers=True)
            lanes.append(partial(process.submit, _run, device, os.getpid()))
        yield Workers(devices[0], lanes, (loky.BrokenProcessPool,))


def _run(device: torch.device, parent: int, job: Job) -> Any:
    def leave_if_orphaned(amount: float) -> None:
        if os.getppid() != parent:
            os._exit(1)

    return run_in_worker(job, device, leave_if_orphaned)
