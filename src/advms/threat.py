"""The set of inputs that an attacker may send."""

import math
from dataclasses import asdict, dataclass
from fractions import Fraction
from typing import Any

from advms.errors import AdvmsError, require_choice

NORMS = ("linf", "l2")


@dataclass(frozen=True, init=False)
class Threat:
    """Inputs within `eps` of the original in the given norm, and inside `bounds`.

    Args:
        eps: The radius in the input's own units, as a number or as text such as "8/255".
        norm: "linf" or "l2".
        bounds: The lowest and highest value of any input feature, or None for no limits.
        eight_bit: Allow only multiples of 1/255, which is what an image file can hold.
    """

    eps: float
    norm: str
    bounds: tuple[float, float] | None
    eight_bit: bool

    def __init__(
        self, eps: float | str, norm: str = "linf", bounds: tuple[float, float] | None = (0, 1), eight_bit: bool = False
    ) -> None:
        object.__setattr__(self, "eps", parse_radius(eps))
        object.__setattr__(self, "norm", str(norm).lower())
        object.__setattr__(self, "bounds", _parse_bounds(bounds))
        object.__setattr__(self, "eight_bit", eight_bit)
        require_choice("norm", self.norm, NORMS)
        if eight_bit and self.bounds != (0, 1):
            raise AdvmsError("The 8-bit grid is for images with bounds (0, 1).")
        low, high = self.limits
        if self.norm == "linf" and self.eps > high - low:
            raise AdvmsError(
                f"The radius {self.eps:g} is larger than the whole input range [{low:g}, {high:g}]. "
                f"If it counts 8-bit levels, write {self.eps:g}/255."
            )

    @property
    def limits(self) -> tuple[float, float]:
        """The bounds, infinite where there are none."""
        return self.bounds or (-math.inf, math.inf)

    def to_dict(self) -> dict[str, Any]:
        """Plain values that `Threat(**values)` accepts."""
        return asdict(self)

    def __str__(self) -> str:
        name = "L-infinity" if self.norm == "linf" else "L2"
        return f"{name} radius {format_radius(self.eps)}" + (" on the 8-bit grid" if self.eight_bit else "")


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
