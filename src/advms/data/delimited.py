"""CSV files as people save them: any usual separator and encoding, with blank rows and a title."""

import codecs
import csv
import gzip
import io
import re
import zlib
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice, pairwise
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow
import pyarrow.compute as compute
import pyarrow.csv

from advms.columns.rules import name_key
from advms.data.sheets import Sheet, require_size
from advms.errors import AdvmsError

_LARGEST_BYTES = 2 * 2**30
_BLOCK_BYTES = 2**24
_HEAD_BYTES = 2**22
_HEAD_ROWS = 50


@dataclass(frozen=True)
class _Record:
    """A row near the top, as one separator splits it. `end` is the position in the text after it."""

    separator: str
    number: int
    cells: list[str]
    end: int


def read_delimited(path: Path, wanted: Sequence[str], decimal: str | None) -> Sheet:
    """The header is the row with most of the `wanted` names. Rows are numbered as a spreadsheet shows them."""
    content, note = _as_utf8(_unpacked(path), path)
    head = content[:_HEAD_BYTES].decode(errors="ignore")
    header = _header(head, wanted, path)
    require_size(str(path), content.count(b"\n"), len(header.cells))
    table, numbers = _body(memoryview(content)[len(head[: header.end].encode()) :], header, path)
    columns = [compute.utf8_trim_whitespace(cells) for cells in table.columns]
    names, kept, filled = [], [], np.zeros(len(numbers), bool)
    for position, (name, cells) in enumerate(zip(header.cells, columns, strict=True)):
        used = compute.not_equal(cells, "").to_numpy()
        # pandas and R leave the first column, which holds the row's name, without a name of its own.
        if position and used.any() and not name:
            raise AdvmsError(
                f"Column {position + 1} of {path} has no name in the header, which is row {header.number}."
            )
        if name or used.any():
            names.append(name)
            kept.append(cells)
            filled |= used
    kept, numbers = kept if filled.all() else [cells.filter(filled) for cells in kept], numbers[filled]
    return Sheet(
        str(path), names, kept, lambda row: f"row {numbers[row]} of {path}", decimal, header.separator == ";", note
    )


def _unpacked(path: Path) -> bytes:
    too_large = AdvmsError(f"{path} holds more than the limit of 2 GiB. Save it as parquet, or use fewer rows.")
    if path.stat().st_size > _LARGEST_BYTES:
        raise too_large
    try:
        if path.suffix.lower() != ".gz":
            return path.read_bytes()
        with gzip.open(path) as file:
            # Seeking unpacks without keeping anything, so a file past the limit never fills the memory.
            if file.seek(_LARGEST_BYTES + 1) > _LARGEST_BYTES:
                raise too_large
            file.seek(0)
            return file.read()
    except (OSError, EOFError, zlib.error) as error:
        raise AdvmsError(f"Cannot read {path}: {error}") from error


def _as_utf8(content: bytes, path: Path) -> tuple[bytes, str]:
    wide = content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    if wide or b"\0" not in content[:_HEAD_BYTES]:
        with suppress(UnicodeDecodeError):
            return content if content.isascii() else content.decode("utf-16" if wide else "utf-8-sig").encode(), ""
        with suppress(UnicodeDecodeError):
            return content.decode("cp1252").encode(), f"{path} is not UTF-8, and was read as Windows-1252."
    raise AdvmsError(f"{path} is not text in a known encoding. Save it as CSV in UTF-8.")


def _header(head: str, wanted: Sequence[str], path: Path) -> _Record:
    keys = set(map(name_key, wanted))

    def likeness(pair: tuple[_Record, _Record]) -> tuple[int, int, bool]:
        record, following = pair
        words = sum(cell[:1].isalpha() for cell in record.cells)
        return len(keys.intersection(map(name_key, record.cells))), words, len(record.cells) == len(following.cells)

    pairs: list[tuple[_Record, _Record]] = []
    for separator in ",;\t|":
        records = [record for record in islice(_records(head, separator), _HEAD_ROWS) if any(record.cells)]
        pairs += pairwise([*records, *records[-1:]])
    if not pairs:
        raise AdvmsError(f"{path} is empty.")
    header = max(pairs, key=likeness)[0]
    if keys.isdisjoint(map(name_key, header.cells)) and any(re.fullmatch(r"-?[\d.,]+", cell) for cell in header.cells):
        raise AdvmsError(
            f"{path} has no header that names {wanted[0]!r} in its first {_HEAD_ROWS} rows. A table needs a row of "
            "column names, and label= (--label) says which column holds the class."
        )
    return header


def _records(head: str, separator: str) -> Iterator[_Record]:
    lines = io.StringIO(head, newline="")
    with suppress(csv.Error):  # The wrong separator can make a cell too long.
        for number, cells in enumerate(csv.reader(lines, delimiter=separator, skipinitialspace=True), start=1):
            yield _Record(separator, number, [cell.strip() for cell in cells], lines.tell())


def _body(content: memoryview, header: _Record, path: Path) -> tuple[Any, Any]:
    """Every cell below the header as text, and each row's number."""
    if not content.nbytes:
        raise AdvmsError(f"{path} has no rows below its header.")
    names, blank, ragged = list(map(str, range(len(header.cells)))), list[Any](), list[Any]()

    def judge(row: Any) -> str:
        is_blank = not row.text.replace(header.separator, "").strip()
        (blank if is_blank else ragged).append(row)
        return "skip" if is_blank else "error"

    try:
        table = pyarrow.csv.read_csv(
            pyarrow.BufferReader(content),
            # Only one thread knows the number of a row.
            pyarrow.csv.ReadOptions(column_names=names, use_threads=False, block_size=_BLOCK_BYTES),
            pyarrow.csv.ParseOptions(
                delimiter=header.separator, newlines_in_values=True, ignore_empty_lines=False, invalid_row_handler=judge
            ),
            pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(names, pyarrow.string())),
        )
    except pyarrow.ArrowException as error:
        if not ragged:
            raise AdvmsError(f"Cannot read {path} as a table: {error}") from error
        raise AdvmsError(
            f"Row {header.number + ragged[0].number} of {path} has {ragged[0].actual_columns} cells, but the header in "
            f"row {header.number} has {len(names)}. A cell that holds {header.separator!r} needs quotes around it."
        ) from error
    numbers = np.delete(np.arange(len(table) + len(blank)), [row.number - 1 for row in blank])
    return table, header.number + 1 + numbers
