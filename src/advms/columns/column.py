"""One column of a table: what its training rows held, and the rules that follow."""

import math
import re
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from advms.columns.rules import Rules, listed
from advms.errors import AdvmsError

_FLAGS = {"false": 0, "true": 1}
_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")


@dataclass(frozen=True)
class Column:
    """A column of numbers or, with `categories`, of text.

    Attributes:
        low, high: The least and greatest value in the training rows.
        seen_whole: The training file held only whole numbers here.
    """

    name: str
    low: float = 0.0
    high: float = 1.0
    seen_whole: bool = False
    categories: tuple[str, ...] = ()
    rules: Rules = field(default_factory=Rules)

    def __post_init__(self) -> None:
        if not -math.inf < self.low <= self.high < math.inf:
            raise AdvmsError(f"Column {self.name!r} needs a finite range, not [{self.low}, {self.high}].")
        if self.categories and Rules("fixed", "categorical").under(self.rules) != Rules("fixed", "categorical"):
            raise AdvmsError(f"Column {self.name!r} is categorical, so it stays fixed and cannot be {self.rules}.")
        if not self.categories and self.rules.kind in ("categorical", "ignore"):
            raise AdvmsError(
                f"The pool reads column {self.name!r} as a number. Only a new pool can make it {self.rules.kind}."
            )
        if self.limits[0] > self.limits[1]:
            raise AdvmsError(f"The min of column {self.name!r} is above its max.")

    @property
    def whole(self) -> bool:
        return self.rules.kind == "whole" or (self.seen_whole and self.rules.kind != "real")

    @property
    def fixed(self) -> bool:
        return bool(self.categories) or self.rules.change == "fixed" or self.rules.radius == 0

    @property
    def limits(self) -> tuple[float, float]:
        """Unless the rules say otherwise, what was never negative stays so, and a flag stays 0 or 1."""
        least = 0 if self.low >= 0 else -math.inf
        most = 1 if self.seen_whole and (self.low, self.high) == (0, 1) else math.inf
        return least if self.rules.min is None else self.rules.min, most if self.rules.max is None else self.rules.max

    def read(self, cell: Any) -> float:
        """A cell as a number, or as the position of its category. A ValueError says what is wrong with it."""
        text = cell_text(cell)
        try:
            return self.positions[text] if self.categories else float(_FLAGS.get(text, text))
        except (KeyError, ValueError):
            raise ValueError(self.fault(text)) from None

    def fault(self, text: str) -> str:
        """What is wrong with a cell that cannot be read."""
        if not text:
            return "is empty"
        if self.categories:
            return f"has the unknown category {text[:60]!r}. The known ones are {listed(self.categories)}"
        return f"holds {text[:60]!r}, which is not a number"

    def write(self, value: float) -> str | int | float:
        if self.categories:
            return self.categories[int(value)]
        return int(value) if self.whole and value.is_integer() else value

    def to_dict(self) -> dict[str, Any]:
        numbers = {"low": self.low, "high": self.high, "seen_whole": self.seen_whole}
        held = {"categories": list(self.categories)} if self.categories else numbers
        return {"name": self.name, **held, "rules": str(self.rules)}

    @classmethod
    def from_dict(cls, values: dict[str, Any]) -> "Column":
        name, categories = str(values["name"]), tuple(map(str, values.get("categories", ())))
        return cls(**{**values, "name": name, "categories": categories, "rules": Rules.parse(values["rules"], name)})

    @cached_property
    def positions(self) -> dict[str, int]:
        return {category: position for position, category in enumerate(self.categories)}


def cell_text(cell: Any) -> str:
    """One spelling for a category or label, however a spreadsheet, a data frame or JSON wrote it."""
    cell = cell.item() if getattr(cell, "ndim", None) == 0 else cell
    text = "" if cell is None or (isinstance(cell, float) and math.isnan(cell)) else str(cell).strip()
    if text.lower() in _FLAGS:
        return text.lower()
    if whole := re.fullmatch(r"(-?\d+)[.,]0", text):
        return whole[1]
    return text[1:] if text.startswith("'") and text[1:].startswith(_FORMULA_STARTS) else text


def spreadsheet_text(text: str) -> str:
    """Text that a spreadsheet will not run as a formula. `cell_text` undoes it."""
    return "'" + text if text.startswith(_FORMULA_STARTS) and not re.fullmatch(r"-\d+", text) else text
