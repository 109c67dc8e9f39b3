"""The set of inputs that an attacker may send."""

import math
from dataclasses import dataclass, replace
from fractions import Fraction
from typing import TYPE_CHECKING, Any

from advms.errors import AdvmsError, require_choice

if TYPE_CHECKING:
    from advms.columns import TableSchema

NORMS = ("linf", "l2")


@dataclass(frozen=True, init=False, repr=False)
class Threat:
    """Inputs within `eps` of the original in the given norm, and inside `bounds`.

    Args:
        eps: The radius in the input's own units, as a number or as text such as "8/255". For a
            table it is a share of each column's range in the training rows.
        norm: "linf" or "l2".
        bounds: The lowest and highest value of any input feature, or None for no limits.
        eight_bit: Allow only multiples of 1/255, which is what an image file can hold.
        table: A table's columns and their rules, which take the place of `bounds`. It is taken from the
            data or the pool where they have one.
    """

    eps: float
    norm: str
    bounds: tuple[float, float] | None
    eight_bit: bool
    table: "TableSchema | None"
    # Only training's ramp lowers this, for one batch at a time. It is no field, and is never saved.
    share_of_own_radii = 1.0

    def __init__(
        self,
        eps: float | str,
        norm: str = "linf",
        bounds: tuple[float, float] | None = (0, 1),
        eight_bit: bool = False,
        table: "TableSchema | dict[str, Any] | None" = None,
    ) -> None:
        object.__setattr__(self, "eps", parse_radius(eps))
        object.__setattr__(self, "norm", str(norm).lower())
        object.__setattr__(self, "bounds", _parse_bounds(bounds))
        object.__setattr__(self, "eight_bit", eight_bit)
        object.__setattr__(self, "table", _parse_table(table))
        require_choice("norm", self.norm, NORMS)
        if table is not None:
            self._fit_table()
        if eight_bit and self.bounds != (0, 1):
            raise AdvmsError("The 8-bit grid is for images with bounds (0, 1).")
        low, high = self.limits
        if self.norm == "linf" and self.eps > high - low:
            raise AdvmsError(
                f"The radius {self.eps:g} is larger than the whole input range [{low:g}, {high:g}]. "
                f"If it counts 8-bit levels, write {self.eps:g}/255. For a table it is a share of each column's range."
            )

    @property
    def limits(self) -> tuple[float, float]:
        """The bounds, infinite where there are none."""
        return self.bounds or (-math.inf, math.inf)

    def to_dict(self) -> dict[str, Any]:
        """Plain values that `Threat(**values)` accepts."""
        return {name: value.to_dict() if name == "table" else value for name, value in self._fields.items()}

    def shrunk(self, share: float) -> "Threat":
        """The same threat with this share of the radius, and of each column's own."""
        threat = replace(self, eps=self.eps * share)
        object.__setattr__(threat, "share_of_own_radii", self.share_of_own_radii * share)
        return threat

    def __repr__(self) -> str:
        return f"Threat({', '.join(f'{name}={value!r}' for name, value in self._fields.items())})"

    def __str__(self) -> str:
        name = "L-infinity" if self.norm == "linf" else "L2"
        if self.table:
            own = any(column.rules.radius for column in self.table.columns)
            return f"{name} radius {100 * self.eps:g}% of each column's range" + ", or its own radius" * own
        return f"{name} radius {format_radius(self.eps)}" + (" on the 8-bit grid" if self.eight_bit else "")

    @property
    def _fields(self) -> dict[str, Any]:
        plain = {"eps": self.eps, "norm": self.norm, "bounds": self.bounds, "eight_bit": self.eight_bit}
        return plain | ({"table": self.table} if self.table else {})

    def _fit_table(self) -> None:
        if self.eight_bit or self.bounds not in (None, (0, 1)):
            raise AdvmsError("A table has no common bounds or 8-bit grid. Give its columns rules such as min=0.")
        if self.norm == "linf" and self.eps > 1:
            raise AdvmsError(f"A table's radius is a share of each column's range, such as 0.05, not {self.eps:g}.")
        object.__setattr__(self, "bounds", None)


def parse_radius(eps: float | str, what: str = "radius") -> float:
    try:
        numerator, slash, denominator = eps.partition("/") if isinstance(eps, str) else (eps, "", "")
        radius = float(numerator) / float(denominator if slash else 1)
    except (TypeError, ValueError, ZeroDivisionError):
        radius = math.nan
    if not 0 <= radius < math.inf:
        raise AdvmsError(f"The {what} must be a finite number of at least 0, such as 0.3 or 8/255, not {eps!r}.")
    return radius


def format_radius(eps: float) -> str:
    levels = eps * 255
    is_short_decimal = Fraction(f"{eps:.12f}").denominator <= 1000
    return f"{round(levels)}/255" if math.isclose(levels, round(levels)) and not is_short_decimal else f"{eps:g}"


def _parse_table(table: "TableSchema | dict[str, Any] | None") -> "TableSchema | None":
    if table is None:
        return None
    from advms.columns import TableSchema

    if isinstance(table, dict) and table.keys() == {"label", "scaled", "columns"}:
        return TableSchema.from_dict(table)
    if not isinstance(table, TableSchema):
        raise AdvmsError("table must be a TableSchema, such as data.table.with_rules({'port': 'fixed'}).")
    return table


def _parse_bounds(bounds: tuple[float, float] | None) -> tuple[float, float] | None:
    if bounds is None:
        return None
    try:
        low, high = map(float, bounds)
    except (TypeError, ValueError):
        low = high = math.nan
    if not -math.inf < low < high < math.inf:
        raise AdvmsError(f"bounds must be two finite numbers (low, high) with low < high, or None, not {bounds!r}.")
    return low, high
