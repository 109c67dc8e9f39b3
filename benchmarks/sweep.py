"""A sweep's own overhead, the time to run it again, and two one-core Ray workers beside one.

python benchmarks/sweep.py [--only overhead cluster] [--study demo]
"""

# ruff: noqa: E402 (The clock starts before the imports.)
import time

STARTED = time.perf_counter()

import argparse
import subprocess
import sys
import tempfile
from pathlib import Path

from common import machine, timed

import advms
from advms.workers.jobs import Workers

sys.path.append(str(Path(__file__).parents[1] / "tests"))
import sealed


def overhead(study, folder):
    """Everything but the jobs counts as overhead: imports, checks, figures and the report."""
    in_jobs, run = [], Workers.run

    def timed_run(workers, jobs, advance):
        for job in jobs:
            seconds, (finished,) = timed(lambda job=job: list(run(workers, [job], advance)))
            in_jobs.append(seconds)
            yield finished

    Workers.run = timed_run
    advms.sweep(study, folder, device="cpu")
    total = time.perf_counter() - STARTED
    print(f"{len(in_jobs)} jobs took {sum(in_jobs):.1f} s of {total:.1f} s: overhead {total / sum(in_jobs) - 1:.1%}")
    again = [sys.executable, "-m", "advms", "sweep", study, "--out", folder]
    print(f"Again, as a command: {timed(lambda: subprocess.run(again, check=True, capture_output=True))[0]:.1f} s")


def cluster(study, folder):
    sealed.run_sealed(__file__, "--only", "sealed", "--study", study, check=True)


def in_sealed_cluster(study, folder):
    with sealed.ray_cluster() as nodes:
        seconds = []
        for workers in (1, 2):
            sealed.add_worker(nodes)
            out = Path(folder, str(workers))
            seconds.append(timed(lambda out=out: advms.sweep(study, out, cluster=nodes.address))[0])
        print(f"One Ray worker: {seconds[0]:.1f} s. Two: {seconds[1]:.1f} s, {seconds[0] / seconds[1]:.2f}x as fast")


if __name__ == "__main__":
    parts = {"overhead": overhead, "cluster": cluster, "sealed": in_sealed_cluster}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=parts, default=["overhead", "cluster"])
    parser.add_argument("--study", default="demo")
    arguments = parser.parse_args()
    print(machine(), flush=True)
    for part in arguments.only:
        with tempfile.TemporaryDirectory() as temporary:
            parts[part](arguments.study, temporary)
