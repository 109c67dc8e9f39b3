"""What an attacker may ask of a pool: one member, some draws, or the exact expectation."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from advms.attacks.losses import Loss, margin
from advms.attacks.panel import Panel
from advms.devices import sent
from advms.region import per_row


@dataclass
class Reading:
    """A source's answer at one point per row.

    Attributes:
        gradient: The way up. It is zero when it was not asked for.
        value: The height of each row, for comparing points.
        margins: (N, M), positive where a member is fooled, and minus infinity where it was not run.
        weights: (N, M), how much each member counts for each row.
    """

    gradient: Tensor
    value: Tensor
    margins: Tensor
    weights: Tensor

    def __getitem__(self, rows: Tensor) -> "Reading":
        return Reading(self.gradient[rows], self.value[rows], self.margins[rows], self.weights[rows])

    @cached_property
    def fooled(self) -> Tensor:
        """The total weight of the fooled members."""
        return (self.weights * (self.margins > 0)).sum(1)

    @property
    def complete(self) -> Tensor:
        """Whether every member that counts is fooled."""
        return ((self.margins > 0) | (self.weights == 0)).all(1)


class _Share(NamedTuple):
    """One member's rows, and what belongs to them."""

    member: int
    rows: Tensor | slice
    weight: Tensor
    goal: Tensor
    steer: Tensor


class Source:
    """The weighted mean of the members' losses. A member runs only on rows where it has weight.

    Args:
        goal: The aim that counts as fooling a member.
        weights: (N, M).
        steer: (N, M, 2, classes), the aim of each member's loss, if it is not the goal.
    """

    def __init__(self, panel: Panel, loss: Loss, goal: Tensor, weights: Tensor, steer: Tensor | None = None) -> None:
        self.panel, self.loss, self.goal, self.weights = panel, loss, goal, weights
        self.steer = goal[:, None].expand(-1, weights.shape[1], -1, -1) if steer is None else steer
        self._counted = (weights > 0).cpu().numpy()
        self._shares: list[_Share] | None = None
        self._shared_for: Tensor | None = None

    def read(self, x: Tensor, active: Tensor | None = None, gradient: bool = True) -> Reading:
        reading = self._blank(x)
        for share, losses, gradients in self._poll(x, active, gradient, reading.margins):
            reading.value[share.rows] += share.weight * losses
            if gradients is not None:
                reading.gradient[share.rows] += gradients.mul_(per_row(share.weight, x))
        return reading

    def of_rows(self, rows: Tensor | slice) -> "Source":
        return Source(self.panel, self.loss, self.goal[rows], self.weights[rows], self.steer[rows])

    def _blank(self, x: Tensor) -> Reading:
        margins = torch.full_like(self.weights, -torch.inf)
        return Reading(torch.zeros_like(x), x.new_zeros(len(x)), margins, self.weights)

    def _poll(
        self, x: Tensor, active: Tensor | None, gradient: bool, margins: Tensor
    ) -> Iterator[tuple[_Share, Tensor, Tensor | None]]:
        """Run each member on its rows, fill in `margins`, and yield its losses and their gradients."""
        self.panel.tick()
        if self._shares is None or active is not self._shared_for:
            self._shares, self._shared_for = list(self._share_out(active)), active
        for share in self._shares:
            member, own = self.panel.members[share.member], x[share.rows]
            logits, gradients = member.gradient(own, self.loss, share.steer) if gradient else (member.logits(own), None)
            margins[share.rows, share.member] = margin(logits, share.goal)
            yield share, self.loss(logits, share.steer), gradients

    def _share_out(self, active: Tensor | None) -> Iterator[_Share]:
        """The rows are chosen on the host, so that a step need not wait for the device to count them."""
        wanted = self._counted if active is None else self._counted & active.cpu().numpy()[:, None]
        for number in np.flatnonzero(wanted.any(0)).tolist():
            own = np.flatnonzero(wanted[:, number])
            rows = slice(None) if len(own) == len(wanted) else sent(torch.from_numpy(own), self.weights.device)
            yield _Share(number, rows, self.weights[rows, number], self.goal[rows], self.steer[rows, number])


class DrawingSource(Source):
    """Expectation over fresh draws for each row. A member that is drawn twice runs once and counts twice."""

    def __init__(self, panel: Panel, loss: Loss, goal: Tensor, draws: int, generator: torch.Generator) -> None:
        super().__init__(panel, loss, goal, panel.probs.new_zeros(len(goal), len(panel.members)))
        self._odds, self._draws, self._generator = panel.probs.cpu().expand_as(self.weights), draws, generator

    def read(self, x: Tensor, active: Tensor | None = None, gradient: bool = True) -> Reading:
        drawn = torch.multinomial(self._odds, self._draws, replacement=True, generator=self._generator)
        counts = torch.zeros_like(self._odds).scatter_add_(1, drawn, torch.ones_like(drawn, dtype=torch.float32))
        self.weights, self._counted, self._shares = sent(counts / self._draws, x.device), counts.numpy() > 0, None
        return super().read(x, active, gradient)
