"""Attacking a set of members at once: raise the lowest of their margins.

A mean of losses lets opposed gradients cancel, and lets members that are already fooled keep pulling.
"""

import torch
from torch import Tensor

from advms.attacks.rules import annealed
from advms.attacks.sources import Reading, Source
from advms.region import TINY, Region, per_row

_BALANCING_ROUNDS = 4
_BALANCING_RATE = 2.0
# A member's weight never falls so far that it cannot return within a step.
_LEAST_LOG_WEIGHT = -5.0


class JointSource(Source):
    """Keeps the members' gradients apart, as (N, M, ...). The value is the lowest margin in the set."""

    def read(self, x: Tensor, active: Tensor | None = None, gradient: bool = True) -> Reading:
        reading = self._blank(x)
        reading.gradient = x.new_zeros(*self.weights.shape, *x.shape[1:])
        for share, _, gradients in self._poll(x, active, gradient, reading.margins):
            if gradients is not None:
                reading.gradient[share.rows, share.member] = gradients
        reading.value = reading.margins.where(self.weights > 0, torch.inf).amin(1)
        return reading


class BalancedSteps:
    """Each step comes close to the best one for the members' linearised margins.

    That problem's dual is one weight per member. A few multiplicative updates per step track it, and
    need no gradients: a member that would be left lowest gains weight.
    """

    def __init__(self, region: Region, sets: Tensor, steps: int, size: float) -> None:
        self._region, self._sets, self._steps, self._size = region, sets, steps, size
        self._log_weights = torch.where(sets, 0.0, -torch.inf)

    @property
    def weights(self) -> Tensor:
        """(N, M): how much each member holds the others back."""
        return self._log_weights.softmax(1)

    def step(self, number: int, x: Tensor, reading: Reading) -> Tensor:
        gradients = reading.gradient.flatten(2)
        slopes = self._region.slope(gradients.flatten(0, 1)).view_as(self._sets).clamp_min(TINY)
        normals = gradients.div_(per_row(slopes, gradients))
        size = annealed(self._size, number, self._steps)
        heights = (reading.margins / slopes / size).clamp(-1e6, 1e6).nan_to_num(0)
        total = torch.zeros_like(x)
        for _ in range(_BALANCING_ROUNDS):
            direction = self._region.direction((self.weights[:, None] @ normals).view_as(x), x)
            move = self._region.project(x.add(direction, alpha=size)) - x
            self._rebalance(heights + (normals @ move.flatten(1)[:, :, None])[:, :, 0] / size)
            total += move
        return x + total / _BALANCING_ROUNDS

    def _rebalance(self, heights: Tensor) -> None:
        raised = self._log_weights - _BALANCING_RATE * heights
        raised = (raised - raised.amax(1, keepdim=True)).clamp_min(_LEAST_LOG_WEIGHT)
        self._log_weights = raised.where(self._sets, -torch.inf)
