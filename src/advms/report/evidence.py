"""Saving the examples behind a result, so that others can check it."""

import io
import json
from pathlib import Path

import numpy as np
from torch import Tensor

from advms.data.images import encode_png, is_image_shape
from advms.errors import AdvmsError
from advms.evaluation.result import Result
from advms.store.files import PathLike, require_empty, write_atomically


def save_evidence(result: Result, path: PathLike, *, png: bool = False) -> None:
    """Write `result.json` and `evidence.npz` to a new or empty folder.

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
    write_atomically(folder / "result.json", (json.dumps(result.to_dict(), indent=2) + "\n").encode())


def require_png_shape(shape: tuple[int, ...]) -> None:
    if not is_image_shape(shape):
        raise AdvmsError(f"PNG files need images with 1 or 3 channels, not inputs of shape {shape}.")


def write_pngs(folder: Path, names: list[str], images: Tensor) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    for name, image in zip(names, images, strict=True):
        (folder / name).write_bytes(encode_png((image * 255).round().byte().cpu().numpy()))
