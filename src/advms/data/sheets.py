"""A table's cells as they were saved, before any column has a meaning."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow
import pyarrow.compute as compute
from numpy.typing import NDArray

from advms.columns.column import cell_text
from advms.columns.rules import name_hint, name_key
from advms.errors import AdvmsError, require_choice

MOST_VALUES = 500_000_000

_SPACES = " '\u00a0\u202f"
_OTHER_MARK = {".": ",", ",": "."}
# 1,234 is a little over one in some countries, and over a thousand in others.
_EITHER = r"^[+-]?[1-9]\d{0,2}[.,]\d{3}$"


@dataclass(frozen=True)
class Sheet:
    """Named Arrow columns.

    Attributes:
        place: Says where a row is, as in "row 7 of flows.csv".
        decimal: The decimal mark, if the user gave it.
        semicolons: They separate the cells, as is usual where a comma is the decimal mark.
    """

    source: str
    names: Sequence[str]
    cells: Sequence[Any]
    place: Callable[[int], str]
    decimal: str | None = None
    semicolons: bool = False
    note: str = ""

    def __post_init__(self) -> None:
        require_choice("decimal mark", self.decimal or ".", _OTHER_MARK)
        if not self.cells or not len(self):
            raise AdvmsError(f"{self.source} has no rows.")
        for number, name in enumerate(self.names):
            if self._numbers[name_key(name)] != number:
                raise AdvmsError(f"{self.source} has two columns that are both named {name!r}, case and spaces aside.")

    def __len__(self) -> int:
        return len(self.cells[0])

    def has(self, name: str) -> bool:
        return name_key(name) in self._numbers

    def column(self, name: str) -> Any:
        if not self.has(name):
            raise AdvmsError(f"{self.source} has no column {name!r}. {name_hint(name, self.names)}")
        return self.cells[self._numbers[name_key(name)]]

    def texts(self, name: str) -> tuple[NDArray[np.int64], list[str]]:
        """Each cell as a position in a list of texts, which may repeat."""
        try:
            coded = self.column(name).cast(pyarrow.large_string()).fill_null("").combine_chunks().dictionary_encode()
        except pyarrow.ArrowException as error:
            raise AdvmsError(
                f"Column {name!r} of {self.source} holds {self.column(name).type}, not numbers or text. "
                'Give it the rule "ignore" to leave it out.'
            ) from error
        return coded.indices.to_numpy().astype(np.int64), [cell_text(text) for text in coded.dictionary.to_pylist()]

    def numbers(self, name: str) -> NDArray[np.float64]:
        """Each cell as a number, or NaN. True and false are 1 and 0."""
        cells = self.column(name)
        if pyarrow.types.is_dictionary(cells.type):
            cells = cells.cast(cells.type.value_type)
        if not _is_text(cells):
            with suppress(pyarrow.ArrowException):
                return _floats(cells)
            return np.full(len(self), np.nan)
        if not (self.semicolons or self.decimal == "," or self._has_commas):
            with suppress(pyarrow.ArrowInvalid):
                return _floats(cells)
        mark, lower = self.decimal or self._mark_of(name, cells), compute.utf8_lower(cells)
        plain = compute.replace_substring_regex(cells, f"[{_OTHER_MARK[mark]}{_SPACES}]", "")
        plain = compute.if_else(_matches(cells, mark), compute.replace_substring(plain, mark, "."), None)
        return np.select([_flags(compute.equal(lower, word)) for word in ("false", "true")], [0, 1], _floats(plain))

    def _mark_of(self, name: str, cells: Any) -> str:
        """The column's own cells decide, then those of the other columns, and then the separator."""
        if marks := _evident_marks(cells):
            return marks[0]
        unclear = _flags(compute.match_substring_regex(cells, _EITHER))
        if not unclear.any():
            return "."
        example, usual = cells[int(unclear.argmax())].as_py(), "," if self.semicolons else "."
        if len(self._marks) == 1 or (not self._marks and usual in example):
            return next(iter(self._marks), usual)
        raise AdvmsError(
            f"Column {name!r} in {self.place(int(unclear.argmax()))} holds {example}, which may have decimals or "
            'thousands. Give the decimal mark: decimal="," or decimal="." (--decimal).'
        )

    @cached_property
    def _numbers(self) -> dict[str, int]:
        return {name_key(name): number for number, name in enumerate(self.names)}

    @cached_property
    def _has_commas(self) -> bool:
        return any(_flags(compute.match_substring(cells, ",")).any() for cells in filter(_is_text, self.cells))

    @cached_property
    def _marks(self) -> set[str]:
        return {mark for cells in filter(_is_text, self.cells) for mark in _evident_marks(cells)}


def sheet_of(table: Any, source: str, place: Callable[[int], str], decimal: str | None) -> Sheet:
    """From an Arrow table."""
    cells = [compute.utf8_trim_whitespace(each) if _is_text(each) else each for each in table.columns]
    return Sheet(source, [name.strip() for name in table.column_names], cells, place, decimal)


def require_size(source: str, rows: int, columns: int) -> None:
    if rows * columns > MOST_VALUES:
        raise AdvmsError(f"{source} has {rows:,} rows of {columns:,} values. The limit is {MOST_VALUES:,} values.")


def _evident_marks(cells: Any) -> list[str]:
    """The decimal marks that some cell needs, the most needed first."""
    point, comma = _flags(_matches(cells, ".")), _flags(_matches(cells, ","))
    counts = {".": (point & ~comma).sum(), ",": (comma & ~point).sum()}
    return sorted(filter(counts.__getitem__, counts), key=lambda mark: -counts[mark])


def _matches(cells: Any, mark: str) -> Any:
    whole = rf"(\d+|[1-9]\d{{0,2}}([{_OTHER_MARK[mark]}{_SPACES}]\d{{3}})+)"
    return compute.match_substring_regex(cells, rf"^[+-]?({whole}([{mark}]\d*)?|[{mark}]\d+)([eE][+-]?\d+)?$")


def _is_text(cells: Any) -> bool:
    return pyarrow.types.is_string(cells.type) or pyarrow.types.is_large_string(cells.type)


def _floats(cells: Any) -> NDArray[np.float64]:
    return cells.cast(pyarrow.float64(), safe=False).to_numpy()


def _flags(cells: Any) -> NDArray[np.bool_]:
    return cells.fill_null(False).to_numpy()
