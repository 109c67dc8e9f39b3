"""Saving and loading a pool folder.

Weight files are named after their content and `config.json` is replaced last, so at every moment
the folder holds one whole pool.
"""

import hashlib
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import filelock
import safetensors.torch
import torch
from torch import nn

from advms.devices import Device, choose_device
from advms.errors import AdvmsError, AdvmsWarning
from advms.models import (
    ModelSpec,
    build_model,
    describe_model,
    is_named,
    one_per_member,
    rebuild_model,
    require_separate,
)
from advms.models.compact import compact_kind, make_compact
from advms.models.normalised import Normalised, with_stored_normalisation
from advms.pool import Pool, PoolInfo, members_and_probs
from advms.seeds import private_global_generator
from advms.store.config import CONFIG_NAME, MemberEntry, PoolConfig
from advms.store.files import PathLike, encode_tensors, output_folder, write_atomically
from advms.store.weights import fill, require_sound, unwrapped


def save_pool(pool: nn.Module, path: PathLike, *, overwrite: bool = False) -> None:
    """Write a pool, or one module as a pool of one, to a folder.

    Args:
        pool: The pool to save.
        path: The folder, which is made if needed.
        overwrite: Replace a pool that is already there. Without it that is an error.
    """
    modules, probs = members_and_probs(pool)
    info = pool.info if isinstance(pool, Pool) else PoolInfo()
    histories = info.histories if len(info.histories) == len(modules) else [None] * len(modules)
    for number, module in enumerate(modules):
        require_sound(module, f"Member {number}")
    with locked(path) as folder:
        if (folder / CONFIG_NAME).exists() and not overwrite:
            raise AdvmsError(f"{folder} already holds a {CONFIG_NAME}. Choose another folder, or ask to overwrite.")
        entries = [write_member(folder, n, module, histories[n]) for n, module in enumerate(modules)]
        unequal = tuple(probs) if len(set(probs)) > 1 else None
        config = PoolConfig(
            info.input_shape, info.class_names, info.threat, info.training, len(entries), unequal, entries, info.table
        )
        replace_config(folder, config)


def load_pool(
    path: PathLike,
    *,
    model: ModelSpec | Sequence[ModelSpec] | None = None,
    seed: int | None = None,
    device: Device = "cpu",
) -> Pool:
    """Read a pool folder, checking every file. The pool is in eval mode.

    Args:
        path: The folder.
        model: For an architecture of your own, a function that returns a fresh module, or
            "package.module:function"; or a list with one per member. A folder never names code to run,
            and loading one downloads nothing.
        seed: Makes the pool's draws repeatable, for experiments only.
        device: Where to put the members; "auto" picks the best device.
    """
    folder = Path(path).expanduser()
    config = PoolConfig.read(folder)
    if len(config.members) < config.planned_members:
        message = (
            f"Training in {folder} is unfinished: {len(config.members)} of {config.planned_members} members "
            "are done. Run the same training command again to finish it."
        )
        if not config.members:
            raise AdvmsError(message)
        warnings.warn(message, AdvmsWarning, stacklevel=2)
    models = [None] * len(config.members) if model is None else one_per_member(model, len(config.members))
    members = [read_member(folder, entry, each) for entry, each in zip(config.members, models, strict=True)]
    require_separate(members)
    info = replace(config.info, input_shape=config.input_shape or getattr(members[0], "input_shape", None))
    return Pool(members, config.probs, seed=seed, info=info).eval().to(choose_device(device))


@contextmanager
def locked(path: PathLike) -> Iterator[Path]:
    """Make the folder and keep other writers out of it."""
    folder = output_folder(path)
    lock = filelock.FileLock(folder / ".lock", blocking=False)
    try:
        lock.acquire()
    except filelock.Timeout as error:
        raise AdvmsError(f"Another run is writing to {folder}. Wait for it, or choose another folder.") from error
    try:
        yield folder
    finally:
        lock.release()


def replace_config(folder: Path, config: PoolConfig) -> None:
    """Switch the folder to `config`, then delete the weights that only the former pool used."""
    former: list[MemberEntry] = []
    with suppress(AdvmsError):
        former = PoolConfig.read(folder).members
    config.write(folder)
    for name in {entry.file for entry in former} - {entry.file for entry in config.members}:
        (folder / name).unlink(missing_ok=True)


def write_member(folder: Path, number: int, module: nn.Module, history: dict[str, Any] | None) -> MemberEntry:
    module = unwrapped(module)
    content = encode_tensors(module.state_dict())
    sha256 = hashlib.sha256(content).hexdigest()
    name = f"member-{number}-{sha256[:8]}.safetensors"
    write_atomically(folder / name, content)
    architecture = describe_model(module.model if type(module) is Normalised else module)
    return MemberEntry(name, sha256, architecture, history, compact_kind(module))


def verified_content(folder: Path, entry: MemberEntry) -> bytes:
    path = folder / entry.file
    try:
        content = path.read_bytes()
    except OSError as error:
        raise AdvmsError(f"Cannot read the weights in {path}: {error}") from error
    if hashlib.sha256(content).hexdigest() != entry.sha256:
        raise AdvmsError(f"{path} is damaged or is another file: its SHA-256 is not the one in {CONFIG_NAME}.")
    return content


def read_member(folder: Path, entry: MemberEntry, model: ModelSpec | None) -> nn.Module:
    path = folder / entry.file
    try:
        weights = safetensors.torch.load(verified_content(folder, entry))
    except safetensors.SafetensorError as error:
        raise AdvmsError(f"Cannot read the weights in {path}: {error}") from error
    with private_global_generator(0, torch.device("cpu")):
        module = with_stored_normalisation(_build(path, entry.architecture, model), weights)
    return fill(
        make_compact(module, entry.compact, weights) if entry.compact else module, weights, path, keep_dtypes=True
    )


def _build(path: Path, architecture: dict[str, Any] | None, model: ModelSpec | None) -> nn.Module:
    if architecture is None:
        if model is None or is_named(model):
            raise AdvmsError(
                f"{path} holds an architecture of your own. Pass model= (or --model package.module:function) "
                "with the function that builds it."
            )
        return build_model(model)
    try:
        return rebuild_model(architecture)
    except (AdvmsError, KeyError, TypeError, RuntimeError) as error:
        raise AdvmsError(f"Cannot build the architecture that {CONFIG_NAME} gives {path}: {error}") from error
