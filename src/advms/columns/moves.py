"""How far an attacker may move each column, in the user's units."""

from collections.abc import Iterator
from functools import lru_cache

from torch import Tensor

from advms.columns import TableSchema
from advms.columns.rules import listed
from advms.threat import Threat

# 0.07 * 100 must count as seven whole steps, and so must 0.29 * 100 as twenty-nine.
_STEP_SLACK = 1e-9


class Moves:
    """A table's rules as one float64 or flag per column."""

    def __init__(self, table: TableSchema) -> None:
        self.table = table
        self.whole = table.each(lambda column: column.whole).bool()
        self._fixed = table.each(lambda column: column.fixed).bool()
        self._range = table.each(lambda column: column.high - column.low)
        self._radius = table.each(lambda column: column.rules.radius or 0)
        self._least = table.each(lambda column: column.limits[0])
        self._most = table.each(lambda column: column.limits[1])
        self._falls = table.each(lambda column: column.rules.change != "grow")
        self._rises = table.each(lambda column: column.rules.change != "shrink")

    def reach(self, threat: Threat) -> Tensor:
        """How far each column may move if no other does. It is 0 for those that cannot move."""
        own = self._radius * (threat.share_of_own_radii if threat.eps else 0)
        reach = own.where(self._radius > 0, threat.eps * self._range)
        return reach.where(~self._fixed & (self._in_steps(reach) > 0), 0)

    def box(self, values: Tensor, threat: Threat) -> tuple[Tensor, Tensor]:
        """The least and greatest allowed values. A value that is past a limit may stay where it is."""
        reach = self.reach(threat)
        down = (values - self._least).clamp_min(0).minimum(reach) * self._falls
        up = (self._most - values).clamp_min(0).minimum(reach) * self._rises
        lower, upper = values - self._in_steps(down), values + self._in_steps(up)
        return lower.maximum(self._least.minimum(values)), upper.minimum(self._most.maximum(values))

    def moved_values(self, originals: Tensor, x: Tensor, threat: Threat) -> Tensor:
        """The values of adversarial inputs, with every digit of the originals that float32 could not hold."""
        table = self.table
        values = table.short_values_of(x)
        values = (originals + (values - originals).round()).where(self.whole, values)
        unmoved = (x.cpu() == table.inputs_of(originals))[:, table.features]
        return originals.where(unmoved, values).clamp(*self.box(originals, threat))

    def surprises(self, threat: Threat) -> Iterator[str]:
        """Columns that the user did not fix, and that stay put all the same."""
        reach = self.reach(threat)
        stuck = ((reach == 0) & ~self._fixed).nonzero()[:, 0].tolist()
        if threat.eps and (stuck or not reach.any()):
            names = listed(self.table.columns[number].name for number in stuck)
            cause = f"the radius is less than one whole step, or the training rows never vary, in {names}"
            yield (
                f"{len(stuck):,} of the columns that are not fixed cannot move: {cause}."
                if reach.any()
                else f"No column can move, so nothing is attacked: {cause if stuck else 'all of them are fixed'}."
            ) + " To let a column move, give it a radius of its own." * bool(stuck)

    def _in_steps(self, lengths: Tensor) -> Tensor:
        return (lengths + _STEP_SLACK).floor().where(self.whole, lengths)


@lru_cache(maxsize=8)
def moves_of(table: TableSchema) -> Moves:
    return Moves(table)
