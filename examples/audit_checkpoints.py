"""Audit models that were trained elsewhere, as one pool.

    python examples/audit_checkpoints.py

The first half stands in for your own training code. It leaves checkpoints of two architectures, which
expect normalised inputs, in runs/checkpoints.
"""

from pathlib import Path

import torch
from torch import nn

import advms

MEAN, STD = 0.29, 0.35


def convolutional():
    return nn.Sequential(nn.Conv2d(1, 8, 5, stride=2), nn.BatchNorm2d(8), nn.ReLU(), nn.Flatten(), nn.Linear(1152, 10))


def dense():
    return nn.Sequential(nn.Flatten(), nn.Linear(784, 64), nn.ReLU(), nn.Dropout(0.1), nn.Linear(64, 10))


def train_elsewhere(model, rows, path):
    optimizer = torch.optim.Adam(model.parameters(), 0.003)
    for x, y in zip(rows.x.split(50), rows.y.split(50), strict=True):
        optimizer.zero_grad()
        nn.functional.cross_entropy(model((x - MEAN) / STD), y).backward()
        optimizer.step()
    path.parent.mkdir(parents=True, exist_ok=True)
    torch.save({"epoch": 1, "state_dict": model.state_dict(), "optimizer": optimizer.state_dict()}, path)


torch.manual_seed(0)
data = advms.load_data("fashion-sample")
models = {Path("runs/checkpoints/convolutional.pt"): convolutional, Path("runs/checkpoints/dense.pt"): dense}
for path, make in models.items():
    train_elsewhere(make(), data.train, path)

# The normalisation goes inside the members, so that the radius is measured in pixels from 0 to 1.
pool = advms.import_pool(
    list(models), list(models.values()), input_shape=(1, 28, 28), class_names=data.class_names, mean=MEAN, std=STD
)
test = data.test.first(64)
result = advms.evaluate(pool, test.x, test.y, advms.Threat("8/255"), effort="quick")
print(advms.summary(result))
