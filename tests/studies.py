"""A study of linear members, whose every cell has a known answer."""

import torch
from parts import linear_problem

import advms

STUDY = {
    "training_radii": [0, 0.02],
    "members": [1, 2, 3],
    "attack_radii": [0.02, 0.05],
    "limit": 24,
    "clean_limit": 100,
    "training": {"epochs": 2, "steps": 1, "batch_size": 16, "learning_rate": 0.1},
    "attacks": [
        "audit",
        {"name": "pgd", "label": "One member", "steps": 1, "knowledge": "member"},
        {"name": "pgd", "label": "White-box", "steps": 1, "knowledge": "draw", "targeted": True},
    ],
}
SMALL = STUDY | {"training_radii": [0.02], "members": [1, 2], "attack_radii": [0.05], "attacks": ["audit"]}


def linear_model():
    return torch.nn.Linear(8, 3)


def points():
    _, x, y = linear_problem(features=8, rows=400)
    return advms.Data(advms.Split(x[:300], y[:300]), advms.Split(x[300:], y[300:]))
