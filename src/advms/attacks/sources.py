"""What an attacker may ask of a pool: one member, some draws, or the exact expectation."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from advms.attacks.losses import Loss, margin
from advms.attacks.panel import Panel
from advms.region import per_row

Rows = Tensor | slice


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

    @cached_property
    def fooled(self) -> Tensor:
        """The total weight of the fooled members."""
        return (self.weights * (self.margins > 0)).sum(1)

    @property
    def complete(self) -> Tensor:
        """Whether every member that counts is fooled."""
        return ((self.margins > 0) | (self.weights == 0)).all(1)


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
        self._dense = bool(weights.all())

    def read(self, x: Tensor, active: Tensor | None = None, gradient: bool = True) -> Reading:
        reading = self._blank(x)
        for number, rows, losses, gradients in self._poll(x, active, gradient, reading.margins):
            weight = self.weights[rows, number]
            reading.value[rows] += weight * losses
            if gradients is not None:
                reading.gradient[rows] += gradients.mul_(per_row(weight, x))
        return reading

    def of_rows(self, rows: Tensor) -> "Source":
        return Source(self.panel, self.loss, self.goal[rows], self.weights[rows], self.steer[rows])

    def _blank(self, x: Tensor) -> Reading:
        margins = torch.full_like(self.weights, -torch.inf)
        return Reading(torch.zeros_like(x), x.new_zeros(len(x)), margins, self.weights)

    def _poll(
        self, x: Tensor, active: Tensor | None, gradient: bool, margins: Tensor
    ) -> Iterator[tuple[int, Rows, Tensor, Tensor | None]]:
        """Run each member on its rows, fill in `margins`, and yield its losses and their gradients."""
        self.panel.tick()
        for number, member in enumerate(self.panel.members):
            rows: Rows = slice(None)
            if active is not None or not self._dense:
                wanted = self.weights[:, number] > 0
                rows = (wanted if active is None else wanted & active).nonzero()[:, 0]
                if not len(rows):
                    continue
            steer = self.steer[rows, number]
            logits, gradients = (
                member.gradient(x[rows], self.loss, steer) if gradient else (member.logits(x[rows]), None)
            )
            margins[rows, number] = margin(logits, self.goal[rows])
            yield number, rows, self.loss(logits, steer), gradients


class DrawingSource(Source):
    """Expectation over fresh draws for each row. A member that is drawn twice runs once and counts twice."""

    def __init__(self, panel: Panel, loss: Loss, goal: Tensor, draws: int, generator: torch.Generator) -> None:
        super().__init__(panel, loss, goal, panel.probs.new_zeros(len(goal), len(panel.members)))
        self._odds, self._draws, self._generator = panel.probs.cpu().expand_as(self.weights), draws, generator

    def read(self, x: Tensor, active: Tensor | None = None, gradient: bool = True) -> Reading:
        drawn = torch.multinomial(self._odds, self._draws, replacement=True, generator=self._generator)
        counts = torch.zeros_like(self._odds).scatter_add_(1, drawn, torch.ones_like(drawn, dtype=torch.float32))
        self.weights, self._dense = (counts / self._draws).to(x.device), bool(counts.all())
        return super().read(x, active, gradient)
