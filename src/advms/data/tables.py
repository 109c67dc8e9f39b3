"""Table rows as a data set: which column is what, and each cell as a value."""

import math
import re
import tomllib
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow
import torch
from numpy.typing import NDArray
from torch import Tensor

from advms.columns import TableSchema
from advms.columns.column import Column
from advms.columns.origins import encoded
from advms.columns.rules import Rules, listed, name_hint, name_key, rules_by_name
from advms.data.dataset import Data
from advms.data.delimited import read_delimited
from advms.data.parquet import read_shards
from advms.data.partition import Keys, Labels, Partition, content_keys, keys_of, mixed
from advms.data.request import Request
from advms.data.sheets import Sheet, require_size, sheet_of
from advms.errors import AdvmsError
from advms.store.files import PathLike

_ROW_NAMES = ("", "id", "unnamed: 0", "index level 0")
_MAYBE_ROW_NAMES = re.compile(r"index|row|no\.?|.* id")
_MISSING = ("", "?", "-", "na", "n/a", "#n/a", "nan", "null", "none")
_MOST_CATEGORIES = 1000
_FEW_TEXTS = 20


def read_tables(train: Any, test: Any, request: Request) -> Data:
    """Each source is a list of files, or a table in memory."""
    request.allow("label", "columns", "decimal", "own_units")
    known = request.pool.table if request.pool else None
    # A pool with no table of its own still needs the ranges of the training rows.
    if known or not request.pool or test is None:
        train, test, request = request.sources(train, test)
    label = request.label or (known.label if known else "label")
    wanted = [label, *(known.names if known else ())]
    sheets = [open_sheet(source, wanted, request.decimal) for source in (train, test) if source is not None]
    first, *others = labels = [_labels(sheet, label) for sheet in sheets]
    test_labels, notes = next(iter(others), None), [sheet.note for sheet in sheets]
    if request.pool and request.pool.class_names and known:
        _require_known(sheets[0], first, request.pool.class_names)
    if test_labels:
        _require_known(sheets[1], test_labels, first.names)
    names = [name for name in sheets[0].names if name_key(name) != name_key(label)]
    if not (known or request.columns) and (pixels := pixel_rows(sheets, names)) is not None:
        partition = Partition.of(first, test_labels, lambda: content_keys(pixels), request)
        notes.append("The pixel columns are read as grey images.")
        return partition.data(pixels.__getitem__, request, notes, sheets[-1].place)
    stated = read_rules(request.columns)
    rules = rules_by_name(stated, names)
    if known:
        table = known.with_rules({name: str(each) for name, each in rules.items() if known.has(name)})
    else:
        _require_units(request)
        left_out = [name for name in names if _is_row_name(sheets[0], name, stated)]
        used = [name for name in names if name not in left_out and rules[name].kind != "ignore"]
        columns = tuple(_column(sheets[0], name, rules[name]) for name in used)
        table = TableSchema(columns, label, scaled=not request.own_units)
        notes.append(f"Left out, as names of rows: {listed(left_out)}." * bool(left_out))
    values = torch.cat([values_in(sheet, table) for sheet in sheets])
    partition = Partition.of(labels[0], test_labels, lambda: _row_keys(values, table), request)
    table = table if known else _with_ranges(table, values[partition.train])
    notes += _kinds_in_words(table)
    return partition.data(lambda rows: encoded(values[rows], table), request, notes, sheets[-1].place)


def open_sheet(source: Any, wanted: Sequence[str], decimal: str | None) -> Sheet:
    if isinstance(source, list):
        if source[0].suffix.lower() != ".parquet":
            return read_delimited(source[0], wanted, decimal)
        table, place = read_shards(source)
        return sheet_of(table, str(source[0]), place, decimal)
    try:
        table = pyarrow.table({str(k): v for k, v in source.items()} if isinstance(source, Mapping) else source)
    except (pyarrow.ArrowException, TypeError, ValueError) as error:
        raise AdvmsError(f"Cannot read the data as a table: {error}") from error
    return sheet_of(table, "the table", "row {}".format, decimal)


def values_in(sheet: Sheet, table: TableSchema) -> Tensor:
    """The sheet's rows in the table's columns, wherever the sheet has them."""
    require_size(sheet.source, len(sheet), table.width)
    values = torch.from_numpy(np.stack([_read(sheet, column) for column in table.columns], axis=1))
    table.require_valid(values, sheet.place)
    return values


def pixel_rows(sheets: Sequence[Sheet], names: Sequence[str]) -> Tensor | None:
    """Square grey images, if the columns are Kaggle's pixel0, pixel1, ... with levels from 0 to 255."""
    names = [name for name in names if name_key(name) not in _ROW_NAMES]
    found = [re.fullmatch(r"pixel ?(\d+)", name_key(name)) for name in names]
    side = math.isqrt(len(names))
    if side < 2 or side**2 != len(names) or not all(found):
        return None
    order = sorted(zip((int(match[1]) for match in found if match), names, strict=True))
    levels = Rules(kind="whole", min=0, max=255)
    table = TableSchema(tuple(Column(name, rules=levels) for _, name in order))
    if (sheets[0].numbers(order[len(order) // 2 + side // 2][1]) % 1 > 0).any():
        return None
    return torch.cat([values_in(sheet, table).byte() for sheet in sheets]).view(-1, 1, side, side)


def read_rules(rules: Mapping[str, str] | PathLike | None) -> Mapping[str, str]:
    """Rules by column name, from a mapping or a TOML file."""
    if rules is None or isinstance(rules, Mapping):
        return rules or {}
    try:
        return tomllib.loads(Path(rules).expanduser().read_text(encoding="utf-8-sig"))
    except (OSError, ValueError, TypeError) as error:
        raise AdvmsError(f'Cannot read {rules} as column rules, with lines such as port = "fixed": {error}') from error


def _read(sheet: Sheet, column: Column) -> NDArray[np.float64]:
    if not column.categories and not np.isnan(numbers := sheet.numbers(column.name)).any():
        return numbers
    codes, texts = sheet.texts(column.name)
    if column.categories:
        numbers = np.array([column.positions.get(text, np.nan) for text in texts], np.float64)[codes]
    if (bad := np.isnan(numbers)).any():
        row, more = int(bad.argmax()), f" It has {bad.sum():,} such cells." * int(bad.sum() > 1)
        raise AdvmsError(f"Column {column.name!r} in {sheet.place(row)} {column.fault(texts[codes[row]])}.{more}")
    return numbers


def _column(sheet: Sheet, name: str, rules: Rules) -> Column:
    """Mostly numbers make a column of numbers, so that a stray word in it is reported and not made a category."""
    if rules.kind != "categorical":
        numbers = sheet.numbers(name)
        readable = ~np.isnan(numbers)
        if rules.kind or readable.all() or 2 * readable.sum() >= _filled_cells(sheet, name):
            return Column(name, seen_whole=bool((numbers == numbers.round()).all()), rules=rules)
    categories = sorted(set(sheet.texts(name)[1]) - {""})
    if rules.kind is None and len(categories) > max(_FEW_TEXTS, min(_MOST_CATEGORIES, len(sheet) / 2)):
        raise AdvmsError(
            f"Column {name!r} of {sheet.source} holds {len(categories):,} different texts, such as "
            f'{categories[0][:60]!r}. Make them numbers, or give the column the rule "ignore" or "categorical".'
        )
    return Column(name, categories=tuple(categories), rules=rules if categories else Rules())


def _filled_cells(sheet: Sheet, name: str) -> int:
    codes, texts = sheet.texts(name)
    return int(np.array([text.lower() not in _MISSING for text in texts])[codes].sum())


def _is_row_name(sheet: Sheet, name: str, stated: Mapping[str, str]) -> bool:
    key = name_key(name)
    if not (key in _ROW_NAMES or _MAYBE_ROW_NAMES.fullmatch(key)) or key in map(name_key, stated):
        return False
    return key in _ROW_NAMES or (len(sheet.texts(name)[1]) == len(sheet) and not (sheet.numbers(name) % 1 > 0).any())


def _labels(sheet: Sheet, label: str) -> Labels:
    if not sheet.has(label):
        raise AdvmsError(
            f"{sheet.source} has no column {label!r}. Name the column that holds the class with label= (--label). "
            + name_hint(label, sheet.names)
        )
    codes, texts = sheet.texts(label)
    spellings: dict[str, str] = {}
    for code, text in enumerate(texts):
        fault = ""
        if text.lower() in ("", "?", "nan"):
            fault = "is empty"
        elif re.fullmatch(r"-?\d*[.,]\d+", text):
            fault = f"is {text}, but a pool needs classes and not amounts"
        elif (other := spellings.setdefault(text.casefold(), text)) != text:
            fault = f"is {text!r}, and in an earlier row {other!r}. Spell each class in one way"
        if fault:
            raise AdvmsError(f"The label in {sheet.place(int((codes == code).argmax()))} {fault}.")
    if len(spellings) > max(_FEW_TEXTS, len(sheet) / 2):
        raise AdvmsError(f"Column {label!r} of {sheet.source} differs in most rows, so it does not hold classes.")
    return Labels.in_order(codes, texts)


def _require_known(sheet: Sheet, labels: Labels, class_names: Sequence[str]) -> None:
    unknown = np.isin(labels.names, class_names, invert=True)[labels.numbers]
    if unknown.any():
        row = int(unknown.argmax())
        name = labels.names[labels.numbers[row]]
        raise AdvmsError(f"The label in {sheet.place(row)} is {name!r}. The training rows have {listed(class_names)}.")


def _require_units(request: Request) -> None:
    if request.pool and not request.own_units:
        raise AdvmsError(
            "The pool does not say how it reads a table. If its members take the columns in the file's order and "
            "own units, set own_units (--own-units). If they were trained on load_data's rows, save the pool with "
            "info=PoolInfo(table=data.table)."
        )


def _with_ranges(table: TableSchema, values: Tensor) -> TableSchema:
    ranges = zip(table.columns, values.amin(0).tolist(), values.amax(0).tolist(), strict=True)
    return replace(table, columns=tuple(c if c.categories else replace(c, low=a, high=b) for c, a, b in ranges))


def _row_keys(values: Tensor, table: TableSchema) -> Keys:
    """Keys that depend on what a row holds, and not on the order of the columns or the file's format."""
    keys = np.zeros(len(values), np.uint64)
    salts = keys_of(name_key(name).encode() for name in table.names)
    for cells, salt in zip(values.T, salts, strict=True):
        keys += mixed((cells.float() + 0.0).numpy().view(np.uint32).astype(np.uint64) ^ salt)
    return keys


def _kinds_in_words(table: TableSchema) -> list[str]:
    kinds = {
        "Categorical, and so fixed": [c.name for c in table.columns if c.categories],
        "Whole numbers, which move in whole steps": [c.name for c in table.columns if c.whole and not c.fixed],
    }
    return [f"{kind}: {listed(names)}." for kind, names in kinds.items() if names]
