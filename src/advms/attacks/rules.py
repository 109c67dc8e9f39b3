"""Step rules: from a point and its gradient to the next point, before projection."""

import math
from typing import Protocol

import torch
from torch import Tensor

from advms.attacks.sources import Reading
from advms.region import Region, per_row


class Rule(Protocol):
    def step(self, number: int, x: Tensor, reading: Reading) -> Tensor: ...


class FixedSteps:
    """The steps of FGSM and PGD."""

    def __init__(self, region: Region, size: float) -> None:
        self._region, self._size = region, size

    def step(self, number: int, x: Tensor, reading: Reading) -> Tensor:
        return x.add(self._region.direction(reading.gradient, x), alpha=self._size)


def annealed(size: float, number: int, steps: int) -> float:
    return size * (1 + math.cos(math.pi * number / steps)) / 2


class AnnealedSteps:
    """Steps whose size falls to zero on a cosine."""

    def __init__(self, region: Region, steps: int, size: float) -> None:
        self._region, self._steps, self._size = region, steps, size

    def step(self, number: int, x: Tensor, reading: Reading) -> Tensor:
        return x.add(self._region.direction(reading.gradient, x), alpha=annealed(self._size, number, self._steps))


class AutoSteps:
    """Auto-PGD (Croce and Hein, 2020): a row that stalls halves its step and returns to its best point."""

    def __init__(self, region: Region, steps: int, size: float) -> None:
        self._region = region
        self._reviews = _review_periods(steps)
        rows = region.centre.new_zeros(len(region))
        self._size = rows + size
        self._rises = rows.clone()
        self._just_halved = torch.ones_like(rows, dtype=torch.bool)
        self._last_value = self._best_value = self._reviewed_value = rows - torch.inf
        self._previous = self._best = self._best_gradient = region.centre

    def step(self, number: int, x: Tensor, reading: Reading) -> Tensor:
        gradient = reading.gradient
        improved = per_row(reading.value > self._best_value, x)
        self._best, self._best_gradient = (x.where(improved, self._best), gradient.where(improved, self._best_gradient))
        self._best_value = reading.value.maximum(self._best_value)
        self._rises += (reading.value > self._last_value) * (number > 0)
        self._last_value = reading.value
        if number in self._reviews:
            stalled = per_row(self._review(self._reviews[number]), x)
            x, gradient = self._best.where(stalled, x), self._best_gradient.where(stalled, gradient)
        ahead = self._region.project(x + per_row(self._size, x) * self._region.direction(gradient, x))
        previous, self._previous = self._previous, x
        return ahead if number == 0 else x + 0.75 * (ahead - x) + 0.25 * (x - previous)

    def _review(self, period: int) -> Tensor:
        stuck = ~self._just_halved & (self._best_value <= self._reviewed_value)
        stalled = stuck | (self._rises <= 0.75 * period)
        self._size = torch.where(stalled, self._size / 2, self._size)
        self._just_halved, self._reviewed_value = stalled, self._best_value
        self._rises.zero_()
        return stalled


def _review_periods(steps: int) -> dict[int, int]:
    """The steps at which Auto-PGD reviews progress, each with the length of the period that it ends."""
    periods, at, share = {}, 0, 0.22
    while at < steps:
        period = max(1, round(share * steps))
        at += period
        periods[at], share = period, max(share - 0.03, 0.06)
    return periods
