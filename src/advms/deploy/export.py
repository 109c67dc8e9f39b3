"""Writing a pool as one ONNX file, which is checked in onnxruntime before it is kept."""

import json
import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from advms.columns import TableSchema
from advms.deploy.export_member import PlainMember, Traced
from advms.deploy.probe import probe_inputs, settled_shape
from advms.errors import AdvmsError
from advms.models.compact import compact_kind
from advms.pool import Pool, PoolInfo, class_name, common_classes, members_and_probs, memory_bytes
from advms.progress import progress_bar
from advms.seeds import private_global_generator
from advms.store.files import PathLike, write_atomically

# As a share of the largest logit. Float32 kernels differ by about a millionth.
_TOLERANCE = 1e-3
# Protocol Buffers allow 2 GiB, and the graph needs some of that.
_MOST_WEIGHT_BYTES = 2_000_000_000


@dataclass(frozen=True)
class Export:
    """A pool in ONNX's format.

    Attributes:
        content: The bytes of the file.
        members: How many are in the file. A member with probability 0 is left out.
        largest_difference: Between the file's outputs in onnxruntime and the members' in PyTorch.
    """

    content: bytes = field(repr=False)
    members: int
    input_shape: tuple[int, ...]
    classes: int
    largest_difference: float


def export_onnx(
    pool: nn.Module,
    path: PathLike,
    *,
    input_shape: Sequence[int] | None = None,
    overwrite: bool = False,
    progress: bool | None = None,
) -> Export:
    """Write a pool as one ONNX file with the inputs `input` and `draw`, and the output `logits`.

    The file computes in float32, and a compact pool's weights stay compact in it.
    `draw` holds one number in [0, 1) per row, which picks the row's member. The caller must make it
    afresh from the operating system's randomness. Nothing is written unless onnxruntime agrees with every member.

    Args:
        pool: A pool, or one module. It is left unchanged.
        path: The file to write.
        input_shape: The shape of one input, if the pool does not know it.
        overwrite: Replace a file that is already there. Without it that is an error.
        progress: Show a progress bar. The default shows it on a terminal.
    """
    path = Path(path).expanduser()
    if path.is_dir():
        raise AdvmsError(f"{path} is a folder. Name the file to write, such as {path / 'pool.onnx'}.")
    if path.exists() and not overwrite:
        raise AdvmsError(f"{path} exists. Choose another file, or ask to overwrite.")
    done = checked_onnx(pool, input_shape, progress)
    write_atomically(path, done.content)
    return done


def checked_onnx(pool: nn.Module, input_shape: Sequence[int] | None = None, progress: bool | None = None) -> Export:
    """What `export_onnx` writes, in memory."""
    modules, probs = members_and_probs(pool)
    info = pool.info if isinstance(pool, Pool) else PoolInfo()
    shape = settled_shape(info, modules[0], input_shape)
    numbers, edges = _intervals(probs)
    _require_one_file([modules[number] for number in numbers])
    runtime = load_onnxruntime()
    from onnx.helper import set_model_props

    from advms.deploy.export_graph import pool_model

    with torch.inference_mode(False), torch.no_grad(), private_global_generator(0, torch.device("cpu")):
        probe = probe_inputs(info, shape)
        members = [PlainMember(modules[number], probe, number) for number in numbers]
        classes, graphs, traced = common_classes(member.classes for member in members), [], Traced()
        with progress_bar("Exporting", len(members), progress) as advance:
            for member in members:
                graphs.append(member.to_onnx(probe, traced))
                advance(1)
        model = pool_model(graphs, edges, shape, classes)
        set_model_props(model, _metadata(info, shape, classes, [probs[number] for number in numbers]))
        content = model.SerializeToString()
        difference = _check(runtime, content, members, edges, probe)
    return Export(content, len(members), shape, classes, difference)


def _intervals(probs: list[float]) -> tuple[list[int], list[float]]:
    """The members that a float32 draw can pick, and the edges of their intervals."""
    edges = np.cumsum([0, *probs]).astype(np.float32)
    numbers = np.flatnonzero(np.diff(edges))
    return numbers.tolist(), [*edges[numbers].tolist(), np.inf]


def _require_one_file(modules: list[nn.Module]) -> None:
    size = sum(
        memory_bytes(module) if compact_kind(module) else 4 * sum(t.numel() for t in module.state_dict().values())
        for module in modules
    )
    if size > _MOST_WEIGHT_BYTES:
        raise AdvmsError(
            f"The members' weights take {size / 1e9:.1f} GB, and one ONNX file holds {_MOST_WEIGHT_BYTES / 1e9:g} GB. "
            "Export fewer members."
        )


def load_onnxruntime() -> Any:
    """The onnxruntime module, with its telemetry off."""
    # onnxruntime reads this once, when it is imported.
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    try:
        import_module("onnxscript")
        return import_module("onnxruntime")
    except ImportError as error:
        raise AdvmsError(f'Export needs the onnx extra: pip install ".[onnx]" in advms\'s folder. ({error})') from error


def _metadata(info: PoolInfo, shape: tuple[int, ...], classes: int, probs: list[float]) -> dict[str, str]:
    facts = {
        "class_names": [class_name(info.class_names, label) for label in range(classes)],
        "input_shape": shape,
        "preprocessing": _preprocessing(info, shape),
        "probs": probs,
        "threat": info.threat and info.threat.to_dict(),
    }
    return {name: json.dumps(value) for name, value in facts.items()}


def _preprocessing(info: PoolInfo, shape: tuple[int, ...]) -> dict[str, Any]:
    """What a caller does to raw data to get `input`. Normalisation is inside the graph."""
    from advms.data.images import is_image_shape

    if info.table:
        return {"kind": "table", "features": _features(info.table)}
    if is_image_shape(shape):
        return {
            "kind": "image",
            "mode": "L" if shape[0] == 1 else "RGB",
            "apply_exif_orientation": True,
            "height": shape[1],
            "width": shape[2],
            "resample": "bilinear",
            "divide_by": 255,
            "layout": "NCHW",
        }
    return {"kind": "array"}


def _features(table: TableSchema) -> list[dict[str, Any]]:
    """For each input feature, its column, and either `(value - subtract) / divide_by` or `value == equals`."""
    features: list[dict[str, Any]] = []
    for column, shift, scale in zip(table.columns, table.shift.tolist(), table.scale.tolist(), strict=True):
        features += [{"column": column.name, "equals": category} for category in column.categories]
        if not column.categories:
            features.append({"column": column.name, "subtract": shift, "divide_by": scale})
    return features


def _check(runtime: Any, content: bytes, members: list[PlainMember], edges: list[float], probe: Tensor) -> float:
    """Run each member on one row, on a batch, and beside the others. Return the largest difference from PyTorch."""
    count, rows = len(members), len(probe)
    batches = [np.full(size, at) for at in range(count) for size in (1, rows)] + [np.arange(2 * count) % count]
    inputs = [probe[np.arange(len(drawn)) % rows].numpy() for drawn in batches]
    try:
        session = runtime.InferenceSession(content, providers=["CPUExecutionProvider"])
        outputs = [
            session.run(["logits"], {"input": x, "draw": np.asarray(edges, np.float32)[drawn]})[0]
            for x, drawn in zip(inputs, batches, strict=True)
        ]
    except Exception as error:  # onnxruntime's errors share no other base.
        raise AdvmsError(f"onnxruntime cannot run the exported pool: {error}") from error
    drawn, row = np.concatenate(batches), np.concatenate([np.arange(len(each)) % rows for each in batches])
    found = np.concatenate(outputs)
    return max(
        _difference(member, torch.from_numpy(found[drawn == at]), member(probe)[row[drawn == at]])
        for at, member in enumerate(members)
    )


def _difference(member: PlainMember, found: Tensor, expected: Tensor) -> float:
    # The logarithm of a tiny probability is mostly rounding.
    if member.gives_probabilities:
        found, expected = found.exp(), expected.exp()
    # A class that is masked with minus infinity has no size to compare with.
    difference = float((found - expected).where(found != expected, 0).abs().max())
    if not difference <= _TOLERANCE * float(expected.nan_to_num(0, 0, 0).abs().max()):
        raise AdvmsError(
            f"In onnxruntime, member {member.number}'s outputs differ from PyTorch's by {difference:.3g}. "
            "Its forward pass may keep state, or mix the rows of a batch."
        )
    return difference
