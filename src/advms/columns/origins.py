"""Which table a module or a tensor belongs to, so that a plain threat still finds the column rules.

The records are weak and kept apart from their objects, which stay ordinary modules and tensors.
"""

from collections.abc import Iterable
from typing import Any

from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from advms.columns import TableSchema
from advms.errors import AdvmsError

_TABLES = WeakIdKeyDictionary()
_VALUES = WeakIdKeyDictionary()


def remember(owner: nn.Module | Tensor, table: TableSchema) -> None:
    _TABLES[owner] = table


def encoded(values: Tensor, table: TableSchema) -> Tensor:
    """The inputs for these values. They, and slices of them, can be traced back."""
    x = table.inputs_of(values).contiguous()
    _TABLES[x], _VALUES[x] = table, values
    return x


def table_of(owner: Any) -> TableSchema | None:
    if isinstance(owner, Tensor):
        table = _TABLES.get(_whole_of(owner))
        return table if table and owner.shape[1:] == (table.width,) else None
    return _TABLES.get(owner) if isinstance(owner, nn.Module) else None


def original_values(x: Any, inputs: Tensor, table: TableSchema) -> Tensor:
    """The values behind the caller's `x`, checked as `inputs`: to the last digit, if they can be traced."""
    if table_of(x) and (values := _VALUES.get(_whole_of(x))) is not None:
        values = values[x.storage_offset() // table.width :: max(1, x.stride(0) // table.width)][: len(x)]
        if table.inputs_of(values).equal(inputs.cpu()):
            return values
    return table.short_values_of(inputs)


def joined(tables: Iterable[TableSchema | None]) -> TableSchema | None:
    """One table with the stated rules of all. Later ones win."""
    known = [table for table in tables if table]
    for table in known[1:]:
        if table is known[0]:
            continue
        if not table.encodes_like(known[0]):
            raise AdvmsError(
                "The pool, the rows and the threat do not all encode the table alike: their columns, ranges or "
                "categories differ. Read the rows with advms.load_test_split(source, pool)."
            )
        known[0] = known[0].with_rules({c.name: str(c.rules) for c in table.columns})
    return known[0] if known else None


def _whole_of(x: Tensor) -> Tensor:
    return x if x._base is None or x in _TABLES else x._base
