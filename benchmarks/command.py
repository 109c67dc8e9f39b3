"""The time and peak memory of each command, beside importing torch, on Linux.

python benchmarks/command.py [--runs 3]
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path


def measure(words):
    """Seconds until the command ends or, for a server, is ready; and its peak megabytes."""
    started = time.perf_counter()
    process = subprocess.Popen([sys.executable, *map(str, words)], stdout=subprocess.PIPE)
    if "serve" in words:
        json.loads(process.stdout.readline())
        process.terminate()
    else:
        process.stdout.read()
    seconds, (_, status, usage) = time.perf_counter() - started, os.wait4(process.pid, 0)
    assert status == 0, words
    return seconds, usage.ru_maxrss / 2**10


def commands(folder):
    """The smallest job of each kind, so that the time is nearly all start-up."""
    pool, data = folder / "demo", ["--data", "fashion-sample", "--quiet"]
    yield "--help", []
    yield "demo", ["--out", pool, "--quiet"]
    yield "predict", [pool, pool / "images" / "image-0.png"]
    yield "evaluate", [pool, *data, "--limit", 1, "--attack", "fgsm"]
    again = ["--epochs", 1, "--steps", 1, "--batch-size", 32]
    yield "train", [*data, "--eps", 0.1, *again, "--out", pool]
    yield "import", ["--model", "paper-cnn", *pool.glob("member-*"), "--out", folder / "imported", "--overwrite"]
    yield "compact", [pool, "--out", folder / "compact", "--overwrite"]
    yield "export", [pool, "--out", folder / "pool.onnx", "--overwrite", "--quiet"]
    yield "serve", [pool, "--port", 0, "--json"]
    yield "serve", [pool, "--port", 0, "--json", "--runtime", "torch"]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=3)
    runs = parser.parse_args().runs
    with tempfile.TemporaryDirectory() as temporary:
        for name, words in commands(Path(temporary)):
            ours, torch = zip(
                *(
                    (measure(["-m", "advms", name, *words]), measure(["-c", "import torch"]))
                    for _ in range(1 if name == "demo" else runs)
                ),
                strict=True,
            )
            seconds, bare = (statistics.median(each[0] for each in both) for both in (ours, torch))
            label = name + " --runtime torch" * ("torch" in words)
            print(f"{label:22}{seconds:6.2f} s, {ours[-1][1]:5.0f} MB; torch alone {bare:.2f} s, {torch[-1][1]:.0f} MB")
