"""Saving the examples behind a result, so that others can check it."""

import csv
import io
import json
from collections.abc import Iterable
from pathlib import Path

import numpy as np
from torch import Tensor

from advms.columns import Row
from advms.columns.column import spreadsheet_text
from advms.data.images import encode_png, is_image_shape
from advms.errors import AdvmsError
from advms.evaluation.result import Result
from advms.store.files import PathLike, require_empty, write_atomically


def save_evidence(result: Result, path: PathLike, *, png: bool = False) -> None:
    """Write `result.json` and `evidence.npz` to a new or empty folder.

    For a table, `original.csv`, `adversarial.csv` and `witnesses.csv` hold the rows in its own columns and units.

    Args:
        result: From `evaluate`.
        path: The folder.
        png: Also write each example as a PNG file. The result must come from a threat with
            `eight_bit=True`, so that its figures are those of the files.
    """
    if png:
        require_png_shape(tuple(result.adversarial.shape[1:]))
        if not result.threat.eight_bit:
            raise AdvmsError(
                "PNG files would round these examples and change their score. Evaluate with "
                "Threat(..., eight_bit=True) to search on the 8-bit grid."
            )
    folder, evidence = require_empty(path), result.evidence
    tensors = evidence.tensors() | {"labels": result.labels, "targets": result.targets}
    content = io.BytesIO()
    arrays = {name: tensor.cpu().numpy() for name, tensor in tensors.items() if tensor is not None}
    np.savez(content, **arrays)  # type: ignore[arg-type]
    write_atomically(folder / "evidence.npz", content.getvalue())
    if png:
        names = [f"{row:05}.png" for row in range(result.inputs)]
        write_pngs(folder / "adversarial", names, evidence.adversarial)
        names = [f"{row:05}-member-{member}.png" for row, member in evidence.witness_pairs.tolist()]
        write_pngs(folder / "witnesses", names, evidence.witnesses)
    if result.threat.table:
        _write_tables(folder, result, result.threat.table.label)
    write_atomically(folder / "result.json", (json.dumps(result.to_dict(), indent=2) + "\n").encode())


def _write_tables(folder: Path, result: Result, label: str) -> None:
    names = {entry["label"]: entry["name"] for entry in result.class_accuracy}
    labels = [{label: names[number]} for number in result.labels.tolist()]
    originals = result.original_rows()
    header = [*originals[0], label]
    for name, rows in (("original", originals), ("adversarial", result.adversarial_rows())):
        _write_csv(folder / f"{name}.csv", header, (row | own for row, own in zip(rows, labels, strict=True)))
    witnesses = (
        row | labels[number] | {"witness of row": number, "witness for member": member}
        for row, (number, member) in zip(result.witness_rows(), result.evidence.witness_pairs.tolist(), strict=True)
    )
    _write_csv(folder / "witnesses.csv", [*header, "witness of row", "witness for member"], witnesses)


def _write_csv(path: Path, header: list[str], rows: Iterable[Row]) -> None:
    content = io.StringIO()
    csv.writer(content).writerows(
        [spreadsheet_text(cell) if isinstance(cell, str) else cell for cell in cells]
        for cells in (header, *(row.values() for row in rows))
    )
    write_atomically(path, content.getvalue().encode())


def require_png_shape(shape: tuple[int, ...]) -> None:
    if not is_image_shape(shape):
        raise AdvmsError(f"PNG files need images with 1 or 3 channels, not inputs of shape {shape}.")


def write_pngs(folder: Path, names: list[str], images: Tensor) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    for name, image in zip(names, images, strict=True):
        (folder / name).write_bytes(encode_png((image * 255).round().byte().cpu().numpy()))
