"""Every feature of the library on networks that nothing was tuned on: time, peak memory, and a peer where one exists.

    python benchmarks/survey.py DATA WORK [--models resnet] [--features pgd audit] [--device cuda]

DATA holds images, which become 32-pixel colour ones. WORK keeps briefly trained pools of 20 between runs.
Each cell runs in a fresh process, and shows seconds, the growth of peak memory, and how many times as fast as its peer
advms is.
"""

import argparse
import multiprocessing
import resource
import tempfile
import warnings
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import models
import torch
from common import alternate, machine, timed
from features import FEATURES, THREAT, Case
from torch.nn import functional

import advms

MODELS = ("resnet", "transformer", "wide_mlp", "hundred_classes")
USUAL_ROWS = 32
# Rows and members.
CELLS = ((1, 1), (USUAL_ROWS, 1), (USUAL_ROWS, 5), (USUAL_ROWS, 20), (10 * USUAL_ROWS, 5))
TRAINING_ROWS = 4096


def prepare(source, work, name):
    """The hundred classes are the data's ten, each split into ten by brightness."""
    if (work / name / "rows.pt").exists():
        return
    rows = advms.load_data(source).train.first(2 * TRAINING_ROWS)
    x, y = functional.interpolate(rows.x, 32).expand(-1, 3, -1, -1), rows.y
    half = len(x) // 2
    if name == "hundred_classes":
        y = 10 * y + x.mean((1, 2, 3)).argsort().argsort() * 10 // len(x)
    options = {"model": getattr(models, name), "epochs": 1, "steps": 1, "out": work / name}
    advms.train((x[half:], y[half:]), advms.Threat("2/255"), 20, **options)
    torch.save((x[:half].contiguous().clone(), y[:half].clone()), work / name / "rows.pt")


def peak_megabytes(device):
    if device.startswith("cuda"):
        return torch.cuda.max_memory_allocated(device) / 2**20
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**10


def measure(work, name, feature, rows, members, device):
    warnings.simplefilter("ignore")
    model = getattr(models, name)
    files = sorted((work / name).glob("member-*"))[:members]
    modules = [advms.load_checkpoint(model(), file).to(device) for file in files]
    pool = advms.Pool(modules, info=advms.PoolInfo((3, 32, 32), threat=THREAT))
    x, y = torch.load(work / name / "rows.pt", mmap=True)
    with tempfile.TemporaryDirectory() as folder:
        contenders = FEATURES[feature](Case(pool, model, files, rows, x, y, device, Path(folder)))
        if not contenders:
            return ""
        before = peak_megabytes(device)
        seconds, _ = timed(contenders["advms"])
        memory = peak_megabytes(device) - before
        times = {}
        if seconds < 3 or len(contenders) > 1:
            # The first run paid for imports and for preparing kernels.
            runs = 7 if seconds < 0.3 else 3 if seconds < 1 else 1
            times = {each: median for each, (median, _) in alternate(contenders, runs).items()}
            seconds = times.pop("advms")
    return f"{seconds:.3g} s, {memory:.0f} MB" + (f", {min(times.values()) / seconds:.2f}x" if times else "")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data")
    parser.add_argument("work", type=Path)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=MODELS)
    parser.add_argument("--features", nargs="*", choices=FEATURES, default=FEATURES)
    parser.add_argument("--device", default="cpu")
    arguments = parser.parse_args()
    multiprocessing.set_forkserver_preload(["features"])
    print(machine(arguments.device))
    print("| Model | Feature |", *(f"N = {rows}, M = {members} |" for rows, members in CELLS))
    with ProcessPoolExecutor(1, multiprocessing.get_context("forkserver"), max_tasks_per_child=1) as fresh:
        for name in arguments.models:
            fresh.submit(prepare, arguments.data, arguments.work, name).result()
            for feature in arguments.features:
                cells = [
                    fresh.submit(measure, arguments.work, name, feature, *cell, arguments.device) for cell in CELLS
                ]
                print(f"| {name} | {feature} |", *(f"{cell.result()} |" for cell in cells), flush=True)
