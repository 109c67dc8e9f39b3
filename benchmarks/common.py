"""What the benchmarks share: ordinary models for every tool, alternating timings, and exact scoring."""

import statistics
import time

import torch
from torch import nn

from advms.devices import has_native_bfloat16
from advms.models.paper import PaperCNN


def ordinary(member):
    """A built-in member as users write it, so that advms gains nothing from its own model code."""
    if not isinstance(member, PaperCNN):
        return member
    layers = [nn.ReLU() if isinstance(layer, nn.ReLU) else layer for layer in member]
    for at in (3, 8):
        layers[at], layers[at + 1] = layers[at + 1], layers[at]
    return nn.Sequential(*layers).eval()


class OneDrawPerBatch(nn.Module):
    """The cheapest way to show a switching pool to another tool."""

    def __init__(self, members):
        super().__init__()
        self.members = nn.ModuleList(members)

    def forward(self, x):
        return self.members[int(torch.randint(len(self.members), ()))](x)


def timed(work):
    started = time.perf_counter()
    output = work()
    return time.perf_counter() - started, output


def alternate(contenders, runs):
    """Each contender's median seconds and last output, from runs that take turns."""
    history = {name: [] for name in contenders}
    for _ in range(runs):
        for name, work in contenders.items():
            history[name].append(timed(work))
    return {name: (statistics.median(s for s, _ in past), past[-1][1]) for name, past in history.items()}


@torch.no_grad()
def accuracy(members, x, y):
    return 100 * statistics.mean((member(x).argmax(1) == y).double().mean().item() for member in members)


def machine(device="cpu"):
    if device.startswith("cuda"):
        return f"{torch.cuda.get_device_name(device)}, torch {torch.__version__}"
    native = "with" if has_native_bfloat16(torch.device("cpu")) else "without"
    name = torch.cpu.get_capabilities()["cpu_name"]
    return f"{name}, {torch.get_num_threads()} threads, {native} native bfloat16, torch {torch.__version__}"
