"""Small models and data with known answers."""

import gzip
import itertools
import struct

import numpy as np
import pytest
import torch
from scipy.optimize import linprog, nnls
from torch import nn

needs_torchscript = pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="this torch has no TorchScript")


class Constant(nn.Module):
    """Ignores its input and answers one class."""

    def __init__(self, answer, classes=4):
        super().__init__()
        self.register_buffer("logits", torch.eye(classes)[answer] * 5)

    def forward(self, x):
        return self.logits.expand(len(x), -1)


class Wrapped(nn.Module):
    """`after(model(before(x)))`."""

    def __init__(self, model, before=lambda x: x, after=lambda logits: logits):
        super().__init__()
        self.model, self.before, self.after = model, before, after

    def forward(self, x):
        return self.after(self.model(self.before(x)))


def linear(weight, bias=None):
    weight = torch.as_tensor(weight, dtype=torch.float32)
    layer = nn.Linear(weight.shape[1], len(weight))
    layer.weight.data = weight.clone()
    layer.bias.data = torch.zeros(len(weight)) if bias is None else torch.as_tensor(bias, dtype=torch.float32)
    return layer


def linear_problem(members=1, classes=3, features=20, rows=64, seed=0, spread=0.7):
    """Related linear members, inputs well inside [0, 1], and labels from what the members share."""
    generator = torch.Generator().manual_seed(seed)
    common = torch.randn(classes, features, generator=generator)
    weights = [common + spread * torch.randn(classes, features, generator=generator) for _ in range(members)]
    x = 0.25 + 0.5 * torch.rand(rows, features, generator=generator)
    return [linear(w, -0.5 * w.sum(1)) for w in weights], x, ((x - 0.5) @ common.T).argmax(1)


def linear_robust(model, x, y, threat):
    """Which rows one linear model keeps, in closed form, while the bounds are out of reach."""
    logits, weight = model(x).detach(), model.weight.detach()
    reach = torch.linalg.vector_norm(weight[None] - weight[y, None], 1 if threat.norm == "linf" else 2, dim=2)
    worst = logits - logits.gather(1, y[:, None]) + threat.eps * reach
    return worst.scatter(1, y[:, None], -1).amax(1) < 0


def true_accuracy(members, probs, x, y, threat):
    """Each row's least accuracy over the threat, by trying every subset and every choice of wrong classes."""
    subsets = [s for size in range(len(members) + 1) for s in itertools.combinations(range(len(members)), size)]
    subsets.sort(key=lambda subset: -sum(probs[m] for m in subset))
    weights = [member.weight.detach().double().numpy() for member in members]

    def can_fool(subset, point, label):
        logits = [member(point).detach().double().numpy() for member in members]
        wrong = [c for c in range(len(weights[0])) if c != label]
        for rivals in itertools.product(wrong, repeat=len(subset)):
            normals = np.array([weights[m][c] - weights[m][label] for m, c in zip(subset, rivals, strict=True)])
            gaps = np.array([logits[m][label] - logits[m][c] for m, c in zip(subset, rivals, strict=True)])
            if not subset or _reachable(normals, gaps, threat):
                return True
        return False

    return torch.tensor(
        [
            1 - sum(probs[m] for m in next(s for s in subsets if can_fool(s, point, int(label))))
            for point, label in zip(x, y, strict=True)
        ],
        dtype=torch.float64,
    )


def _reachable(normals, gaps, threat):
    """Whether some offset within the radius has normals @ offset >= gaps."""
    if (threat.eps * np.linalg.norm(normals, 1 if threat.norm == "linf" else 2, axis=1) < gaps).any():
        return False
    if threat.norm == "linf":
        return linprog(np.zeros(normals.shape[1]), -normals, -gaps, bounds=(-threat.eps, threat.eps)).success
    # The shortest such offset, by Lawson and Hanson's least-distance programming.
    system, unit = np.vstack([normals.T, gaps]), np.eye(normals.shape[1] + 1)[-1]
    residual = system @ nnls(system, unit)[0] - unit
    return np.linalg.norm(residual) > 1e-9 and np.linalg.norm(residual[:-1] / residual[-1]) <= threat.eps


def accuracy(model, x, y):
    """The exact expectation, computed without advms."""
    members, probs = getattr(model, "members", [model]), getattr(model, "probs", [1.0])
    return sum(p * (m(x).argmax(1) == y).double().mean().item() for m, p in zip(members, probs, strict=True))


def distance(a, b, norm):
    return torch.linalg.vector_norm((a.double() - b.double()).flatten(1), torch.inf if norm == "linf" else 2, dim=1)


def small_cnn():
    return nn.Sequential(
        *(nn.Conv2d(1, 6, 5, stride=2), nn.BatchNorm2d(6), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Flatten(), nn.Dropout(0.1), nn.Linear(216, 10)),
    )


def write_idx(folder, splits, packed=True):
    folder.mkdir(parents=True, exist_ok=True)
    for prefix, split in zip(("train", "t10k"), splits, strict=True):
        for kind, values in (("images", split.stored[:, 0]), ("labels", split.y.byte())):
            content = struct.pack(f">{1 + values.ndim}I", 0x800 + values.ndim, *values.shape) + values.numpy().tobytes()
            name = f"{prefix}-{kind}-idx{values.ndim}-ubyte"
            (folder / (name + ".gz" * packed)).write_bytes(gzip.compress(content, 1) if packed else content)
    return folder


def same_weights(first, second):
    a, b = first.state_dict(), second.state_dict()
    return a.keys() == b.keys() and all(torch.equal(a[name], b[name]) for name in a)
