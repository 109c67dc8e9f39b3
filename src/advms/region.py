"""A threat placed around a batch of inputs: where to start, which way to step, and how to stay inside."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from advms.devices import sent
from advms.threat import Threat

TINY = 1e-30
_FLOAT32_SLACK = 2e-7


def per_row(values: Tensor, like: Tensor) -> Tensor:
    """Give one value per row the shape that broadcasts against `like`."""
    return values.reshape(*values.shape, *[1] * (like.ndim - values.ndim))


def row_norms(x: Tensor, order: float) -> Tensor:
    # Unlike vector_norm, sum adds pairwise, which keeps the norm of a large image accurate.
    sizes = x.flatten(1).abs()
    return sizes.amax(1) if order == torch.inf else sizes.sum(1) if order == 1 else sizes.square().sum(1).sqrt()


@dataclass(frozen=True)
class Region:
    """The allowed inputs around each row of `centre`. All of it is float32."""

    threat: Threat
    centre: Tensor
    lower: Tensor
    upper: Tensor

    @classmethod
    def around(cls, centre: Tensor, threat: Threat) -> "Region":
        if threat.table:
            from advms.columns.region import TableRegion

            return TableRegion.of_table(centre, threat, threat.table)
        if threat.eight_bit:
            levels, reach = (centre * 255).round(), int(threat.eps * 255 + 1e-6)
            edges = [(levels - reach) / 255, (levels + reach) / 255]
        else:
            # Rounding can land an edge just outside the radius, far outside for large features.
            edges = [
                torch.where((edge - centre).abs() > threat.eps, edge.nextafter(centre), edge)
                for edge in (centre - threat.eps, centre + threat.eps)
            ]
        lower, upper = (edge.clamp_(*threat.limits) for edge in edges)
        return cls(threat, centre, lower, upper)

    def __len__(self) -> int:
        return len(self.centre)

    def __getitem__(self, rows: Tensor | slice) -> "Region":
        return replace(self, centre=self.centre[rows], lower=self.lower[rows], upper=self.upper[rows])

    @property
    def order(self) -> float:
        return torch.inf if self.threat.norm == "linf" else 2

    @property
    def has_whole_steps(self) -> bool:
        """Whether some of a table's columns move only by whole numbers."""
        return False

    def offset(self, x: Tensor) -> Tensor:
        """The way from the centre to `x`, in the units of the radius."""
        return x - self.centre

    def moved(self, offset: Tensor) -> Tensor:
        """The allowed point that is nearest to the end of an offset."""
        return self.project(self.centre + offset.reshape_as(self.centre))

    def length(self, step: Tensor) -> Tensor:
        """The size of a difference between inputs, in the threat's norm."""
        return row_norms(step, self.order)

    def sample(self, generator: torch.Generator) -> Tensor:
        """A random point for each row."""
        shape = self.centre.shape
        if self.threat.norm == "linf":
            noise = torch.rand(shape, generator=generator).mul_(2).sub_(1)
        else:
            noise = torch.randn(shape, generator=generator)
            noise *= per_row(torch.rand(len(noise), generator=generator) / row_norms(noise, 2), noise)
        return self.project(self.centre.add(sent(noise, self.centre.device), alpha=self.threat.eps))

    def direction(self, gradient: Tensor, x: Tensor) -> Tensor:
        """The step of unit length from `x` that gains most along `gradient`."""
        if self.threat.norm == "linf":
            return gradient.sign()
        # Length spent on features that are pinned at a bound would be projected away.
        gradient = gradient * torch.where(gradient > 0, x < self.upper, x > self.lower)
        gradient = gradient / per_row(row_norms(gradient, torch.inf).clamp_min(TINY), gradient)
        return gradient / per_row(row_norms(gradient, 2).clamp_min(TINY), gradient)

    def slope(self, gradient: Tensor) -> Tensor:
        """How much a linear function with this gradient gains over a step of unit length."""
        return row_norms(gradient, 1 if self.threat.norm == "linf" else 2)

    def project(self, x: Tensor) -> Tensor:
        """The nearest allowed point, leaving the 8-bit grid aside."""
        boxed = x.clamp(self.lower, self.upper)
        if self.threat.norm == "linf":
            return boxed
        # The nearest point is a clamped, shrunken offset. A few rounds find the factor closely enough.
        offset = x - self.centre
        for _ in range(3):
            offset = offset * self._shrinkage(boxed)
            boxed = (self.centre + offset).clamp(self.lower, self.upper)
        return self.centre.lerp(boxed, self._shrinkage(boxed)).clamp(self.lower, self.upper)

    def snap(self, x: Tensor) -> Tensor:
        """Turn a projected point into one that can be sent: on the 8-bit grid, if the threat has one."""
        if not self.threat.eight_bit:
            return x
        levels, offset = (self.centre * 255).round(), (x - self.centre) * 255
        snapped = (levels + offset.trunc()) / 255
        # Rounding can lengthen an L2 offset, so it leans towards the centre as far as each row needs.
        for lean in (0.3, 0.2, 0.1, 0.05, 0.0):
            rounded = (levels + (offset - lean * offset.sign()).round()) / 255
            snapped = torch.where(per_row(self.contains(rounded), x), rounded, snapped)
        return snapped

    def contains(self, x: Tensor) -> Tensor:
        """Which rows are allowed, up to float32 rounding. This does not rely on `project`."""
        low, high = self.threat.limits
        allowed = (x >= low) & (x <= high)
        if self.threat.eight_bit:
            allowed &= ((x * 255).round() - x * 255).abs() < 1e-3
        excess = ((x - self.centre).abs() - _FLOAT32_SLACK * x.abs()).clamp_min(0)
        return allowed.flatten(1).all(1) & (row_norms(excess, self.order) <= self.threat.eps * (1 + 2e-6))

    def _shrinkage(self, x: Tensor) -> Tensor:
        length = row_norms(x - self.centre, 2).clamp_min(TINY)
        return per_row((self.threat.eps / length).clamp_max(1), x)
