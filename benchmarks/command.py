"""The time and peak memory of `advms --help` and `advms demo`, on Linux.

python benchmarks/command.py
"""

import resource
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path


def seconds(*words):
    started = time.perf_counter()
    subprocess.run([Path(sys.executable).with_name("advms"), *words], check=True, capture_output=True)
    return time.perf_counter() - started


if __name__ == "__main__":
    print(f"advms --help: {statistics.median(seconds('--help') for _ in range(11)):.3f} s")
    with tempfile.TemporaryDirectory() as folder:
        taken = seconds("demo", "--out", folder)
    print(f"advms demo: {taken:.0f} s, {resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss / 2**20:.2f} GB")
