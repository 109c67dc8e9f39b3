"""A table's columns, and the way from its rows to a model's inputs and back.

*Values* are float64 of shape (N, columns) in the user's units, with a category as its position.
*Inputs* are float32 of shape (N, features), with one feature per number and one per category.
"""

import hashlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from advms.columns.column import Column
from advms.columns.rules import listed, name_key, rules_by_name
from advms.errors import AdvmsError

Row = dict[str, str | int | float]

# Twice the rounding error of a float32, as a share of its size.
FLOAT32_SLACK = 2.0**-23
_FLOAT64_DIGITS = 16


@dataclass(frozen=True, repr=False)
class TableSchema:
    """How a pool reads table rows, and the rules that an attacker's rows keep to.

    Attributes:
        columns: The columns that the model sees, in its order.
        label: The name of the column that holds the class.
        scaled: The model sees each number with its training range mapped to [0, 1], not in its own units.
    """

    columns: tuple[Column, ...]
    label: str = "label"
    scaled: bool = True

    def __post_init__(self) -> None:
        object.__setattr__(self, "columns", tuple(self.columns))
        if not self.columns or len(self._keys) < len(self.columns):
            raise AdvmsError("A table needs one or more columns beside its label, each with a name of its own.")

    @property
    def names(self) -> list[str]:
        return [column.name for column in self.columns]

    @cached_property
    def width(self) -> int:
        """The number of features in one input."""
        return sum(len(column.categories) or 1 for column in self.columns)

    def has(self, name: str) -> bool:
        return name_key(name) in self._keys

    def encode(self, rows: Sequence[Mapping[str, Any]]) -> Tensor:
        """The model's inputs for rows of named values in the user's units. Other names are passed over."""
        values = [self._read(row, number) for number, row in enumerate(rows)]
        table = torch.tensor(values, dtype=torch.float64).reshape(len(values), len(self.columns))
        self.require_valid(table, "row {}".format)
        return self.inputs_of(table)

    def decode(self, x: Tensor) -> list[Row]:
        """Rows of named values for the model's inputs. A number gets as few digits as give the same input."""
        return self.rows_of(self.short_values_of(x))

    def with_rules(self, rules: Mapping[str, str]) -> "TableSchema":
        """The same table with more rules, such as {"port": "fixed"}. They win over earlier ones."""
        stated = rules_by_name(rules, self.names)
        return replace(self, columns=tuple(replace(c, rules=c.rules.under(stated[c.name])) for c in self.columns))

    def to_dict(self) -> dict[str, Any]:
        """Plain values that `from_dict` accepts."""
        return {"label": self.label, "scaled": self.scaled, "columns": [column.to_dict() for column in self.columns]}

    @classmethod
    def from_dict(cls, values: Mapping[str, Any]) -> "TableSchema":
        return cls(tuple(map(Column.from_dict, values["columns"])), str(values["label"]), bool(values["scaled"]))

    def __repr__(self) -> str:
        # Resumable work is named after a threat's repr, so this must differ whenever the content does.
        content = hashlib.sha256(repr(self.to_dict()).encode()).hexdigest()[:16]
        return f"TableSchema({len(self.columns)} columns, {content})"

    def __hash__(self) -> int:
        return hash((self.label, len(self.columns), self.columns[0], self.columns[-1]))

    def encodes_like(self, other: "TableSchema") -> bool:
        return (
            [(key, self.columns[n].categories) for key, n in self._keys.items()]
            == [(key, other.columns[n].categories) for key, n in other._keys.items()]
            and torch.equal(self.shift, other.shift)
            and torch.equal(self.scale, other.scale)
        )

    def each(self, measure: Callable[[Column], Any]) -> Tensor:
        """One float64 per column."""
        return torch.tensor([float(measure(c)) for c in self.columns], dtype=torch.float64, device="cpu")

    @cached_property
    def features(self) -> Tensor:
        """Each column's first feature."""
        return torch.tensor([0, *accumulate(len(c.categories) or 1 for c in self.columns[:-1])], device="cpu")

    @cached_property
    def shift(self) -> Tensor:
        return self.each(lambda column: column.low if self.scaled else 0)

    @cached_property
    def scale(self) -> Tensor:
        return self.each(lambda column: (self.scaled and column.high - column.low) or 1)

    def inputs_of(self, values: Tensor) -> Tensor:
        numbers = self._numbers_of(values)
        if not self._categorical:
            return numbers
        x = numbers.new_zeros(len(values), self.width)
        x[:, self.features] = numbers
        x[:, self.features[self._categorical]] = 0
        return x.scatter_(1, self.features[self._categorical] + values[:, self._categorical].long(), 1)

    def values_of(self, x: Tensor) -> Tensor:
        """The values behind inputs, to float32's precision. What was a whole number is one again."""
        x = x.detach().cpu()
        values = x[:, self.features].double() * self.scale + self.shift
        values = values.round().where((values - values.round()).abs() <= self.slack(values), values)
        for number in self._categorical:
            values[:, number] = self._one_hot(x, number).argmax(1)
        return values

    def short_values_of(self, x: Tensor) -> Tensor:
        values = short = self.values_of(x)
        wanted = self._numbers_of(values)
        magnitude = values.abs().maximum(self.shift.abs()).clamp_min(1e-200).log10().floor()
        for digits in range(_FLOAT64_DIGITS, -2, -1):
            # Powers of ten are exact only from 1 upwards.
            up, down = 10 ** (digits - magnitude).clamp_min(0), 10 ** (magnitude - digits).clamp_min(0)
            rounded = (values * up / down).round() * down / up
            short = rounded.where(self._numbers_of(rounded) == wanted, short)
        return short + 0.0

    def rows_of(self, values: Tensor) -> list[Row]:
        return [{c.name: c.write(value) for c, value in zip(self.columns, row, strict=True)} for row in values.tolist()]

    def slack(self, values: Tensor) -> Tensor:
        """How far float32 inputs can be from these values."""
        return FLOAT32_SLACK * (values - self.shift).abs() + 2.0**-51 * self.shift.abs()

    def require_valid(self, values: Tensor, place: Callable[[int], str], slack: Tensor | float = 0) -> None:
        """Hold values to the stated rules. `place` names a row, as in "row 7 of flows.csv"."""
        least, most, whole = self._stated
        faults = {
            "is not a finite number of a size that a model can take": ~self._numbers_of(values).isfinite(),
            "is below the column's min": values < least - slack,
            "is above the column's max": values > most + slack,
            "is not a whole number": (values != values.round()) & whole.bool(),
        }
        for fault, found in faults.items():
            if found.any():
                row, number = found.nonzero()[0].tolist()
                name, value = self.columns[number].name, float(values[row, number])
                raise AdvmsError(f"Column {name!r} in {place(row)} holds {value:.15g}, which {fault}.")

    def require_inputs(self, x: Tensor) -> None:
        """Refuse inputs that stand for no valid row."""
        if x.shape[1:] != (self.width,):
            raise AdvmsError(
                f"The table's rows have {self.width} features once encoded, but the inputs have shape "
                f"{tuple(x.shape)}. Encode named rows with pool.info.table.encode."
            )
        for number in self._categorical:
            block = self._one_hot(x, number)
            if (bad := (block.amax(1) != 1) | (block.count_nonzero(1) != 1)).any():
                name = self.columns[number].name
                raise AdvmsError(f"Column {name!r} in input row {int(bad.nonzero()[0])} is not exactly one category.")
        size = max(1, 2**20 // self.width)
        for start in range(0, len(x), size):
            values = self.values_of(x[start : start + size])
            self.require_valid(values, lambda row, start=start: f"input row {start + row}", self.slack(values))  # type: ignore[misc]

    def _read(self, row: Mapping[str, Any], number: int) -> list[float]:
        if not isinstance(row, Mapping):
            raise AdvmsError(f"Row {number} must map column names to values, but is a {type(row).__name__}.")
        cells: dict[int, Any] = {}
        for name, cell in row.items():
            position = self._keys.get(name_key(name))
            if position in cells:
                raise AdvmsError(f"Row {number} gives column {name!r} twice.")
            if position is not None:
                cells[position] = cell
        if missing := [column.name for position, column in enumerate(self.columns) if position not in cells]:
            raise AdvmsError(f"Row {number} lacks {listed(missing)}.")
        values = []
        for position, column in enumerate(self.columns):
            try:
                values.append(column.read(cells[position]))
            except ValueError as error:
                raise AdvmsError(f"Column {column.name!r} in row {number} {error}.") from None
        return values

    def _numbers_of(self, values: Tensor) -> Tensor:
        return (values - self.shift).div_(self.scale).float()

    def _one_hot(self, x: Tensor, number: int) -> Tensor:
        return x.narrow(1, int(self.features[number]), len(self.columns[number].categories))

    @cached_property
    def _keys(self) -> dict[str, int]:
        return {name_key(column.name): number for number, column in enumerate(self.columns)}

    @cached_property
    def _categorical(self) -> list[int]:
        return [number for number, column in enumerate(self.columns) if column.categories]

    @cached_property
    def _stated(self) -> tuple[Tensor, Tensor, Tensor]:
        return (
            self.each(lambda column: -torch.inf if column.rules.min is None else column.rules.min),
            self.each(lambda column: torch.inf if column.rules.max is None else column.rules.max),
            self.each(lambda column: column.rules.kind == "whole"),
        )
