"""The allowed rows around each row of a table."""

from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from advms.columns import TableSchema
from advms.columns.moves import Moves, moves_of
from advms.region import TINY, Region
from advms.threat import Threat

_ROUNDING_PASSES = 3
_NORM_SLACK = 1e-5


@dataclass(frozen=True)
class TableRegion(Region):
    """Offsets cover only the columns that can move, each in a unit that makes the threat an ordinary ball.

    Attributes:
        reach: For each column, how far it may move in the user's units.
        features, units: For each column that can move, its feature and the size of its unit there.
    """

    moves: Moves
    reach: Tensor
    features: Tensor
    units: Tensor

    @classmethod
    def of_table(cls, centre: Tensor, threat: Threat, table: TableSchema) -> "TableRegion":
        moves, values = moves_of(table), table.values_of(centre)
        reach = moves.reach(threat)
        lower, upper = (_inputs(table, edge, values, centre) for edge in moves.box(values, threat))
        # Searches need a column to work on, even if its box leaves it no room.
        moving = reach.nonzero()[:, 0] if reach.any() else torch.zeros(1, dtype=torch.long)
        units = (reach / table.scale / threat.eps).where(reach > 0, 1)[moving].float().to(centre.device)
        features = table.features[moving].to(centre.device)
        return cls(threat, centre, lower.minimum(centre), upper.maximum(centre), moves, reach, features, units)

    @property
    def has_whole_steps(self) -> bool:
        return bool(self.reach[self.moves.whole].any())

    def offset(self, x: Tensor) -> Tensor:
        return (x - self.centre)[:, self.features] / self.units

    def moved(self, offset: Tensor) -> Tensor:
        offset = offset.reshape(len(self), len(self.features))
        return (self.centre + self._spread(self._ball.project(offset))).clamp(self.lower, self.upper)

    def length(self, step: Tensor) -> Tensor:
        return self._ball.length(step[:, self.features] / self.units)

    def sample(self, generator: torch.Generator) -> Tensor:
        return self.moved(self._ball.sample(generator))

    def direction(self, gradient: Tensor, x: Tensor) -> Tensor:
        return self._spread(self._ball.direction(gradient[:, self.features] * self.units, self.offset(x)))

    def slope(self, gradient: Tensor) -> Tensor:
        return self._ball.slope(gradient[:, self.features] * self.units)

    def project(self, x: Tensor) -> Tensor:
        if self.threat.norm == "linf":
            return x.clamp(self.lower, self.upper)
        return self.moved(self.offset(x))

    def snap(self, x: Tensor) -> Tensor:
        """Move whole-number columns by whole steps."""
        if not self.has_whole_steps:
            return x
        table, whole = self.moves.table, self.moves.whole
        values = table.values_of(self.centre)
        change = table.values_of(x) - values
        change = change.round().where(whole, change) if self.threat.norm == "linf" else self._rounded_in_ball(change)
        moved = (values + change).clamp(*self.moves.box(values, self.threat))
        return _inputs(table, moved, values, self.centre).clamp(self.lower, self.upper)

    def contains(self, x: Tensor) -> Tensor:
        table = self.moves.table
        values, moved = table.values_of(self.centre), table.values_of(x)
        (lower, upper), change = self.moves.box(values, self.threat), moved - values
        slack = 2 * (table.slack(values) + table.slack(moved))
        allowed = (moved >= lower - slack) & (moved <= upper + slack)
        allowed &= ~self.moves.whole | ((change - change.round()).abs() <= slack)
        shares = (change.abs() - slack).clamp_min(0) / self.reach.clamp_min(TINY)
        inside = allowed.all(1) & (torch.linalg.vector_norm(shares, self.order, dim=1) <= 1 + _NORM_SLACK)
        return inside.to(x.device) & ((x == self.centre) | (self.lower < self.upper)).all(1)

    @cached_property
    def _ball(self) -> Region:
        lower = self.offset(self.lower)
        return Region(self.threat, torch.zeros_like(lower), lower, self.offset(self.upper))

    def _spread(self, offset: Tensor) -> Tensor:
        return torch.zeros_like(self.centre).index_copy_(1, self.features, offset * self.units)

    def _rounded_in_ball(self, change: Tensor) -> Tensor:
        """Whole steps of about the same L2 length. Rounding each on its own would lose many small moves."""
        whole, weights = self.moves.whole, (self.reach**-2).where(self.reach > 0, 0)
        wanted, real = change.abs() * whole, change * ~whole
        goal, real_cost = wanted.square() @ weights, real.square() @ weights
        steps = wanted.floor()
        for _ in range(_ROUNDING_PASSES):
            spent = (steps.square() @ weights)[:, None]
            costs = (2 * steps + 1) * weights
            open_ = (wanted > steps) & (spent + costs <= 1 + _NORM_SLACK / 2)
            # A step gains in proportion to the column's offset, so this ranks by gain over cost.
            order = (wanted / (2 * steps + 1)).where(open_, -1).argsort(dim=1, descending=True, stable=True)
            costs = costs.where(open_, torch.inf).gather(1, order)
            totals = spent + costs.cumsum(1)
            taken = (totals <= 1 + _NORM_SLACK / 2) & (totals - costs / 2 <= goal[:, None])
            steps = steps.scatter_add(1, order, taken.double())
        left = (goal + real_cost).clamp_max(1) - steps.square() @ weights
        return steps * change.sign() + real * (left.clamp_min(0) / real_cost.clamp_min(TINY)).sqrt()[:, None]


def _inputs(table: TableSchema, moved: Tensor, values: Tensor, centre: Tensor) -> Tensor:
    """The inputs for `moved`, which keep the centre's own bits wherever a value is unchanged."""
    after, before = (table.inputs_of(each).to(centre.device) for each in (moved, values))
    return centre.where(after == before, after)
