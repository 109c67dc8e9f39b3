"""Training a pool: checking the request, and keeping its folder in step with the work."""

import json
import warnings
from contextlib import nullcontext
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import torch
from torch import nn

from advms.attacks.fastpath import PRECISIONS
from advms.attacks.panel import require_threat
from advms.data.augment import choose_augmentation
from advms.data.dataset import Data, Split, to_model_space
from advms.devices import Device, choose_device
from advms.errors import AdvmsError, AdvmsWarning, require_choice, require_count
from advms.inputs import checked_inputs
from advms.models import DEFAULT_MODEL, ModelSpec, describe_model, require_separate
from advms.pool import Pool, PoolInfo
from advms.progress import progress_bar
from advms.store.config import CONFIG_NAME, PoolConfig
from advms.store.files import PathLike, digest
from advms.store.folder import locked, read_member, replace_config, write_member
from advms.threat import Threat
from advms.training.checks import Check
from advms.training.job import Training
from advms.training.recipe import Recipe, default_epochs


def train(
    data: Data | tuple[Any, Any],
    threat: Threat,
    members: int = 3,
    *,
    model: ModelSpec = DEFAULT_MODEL,
    epochs: int | None = None,
    steps: int = 5,
    batch_size: int = 64,
    learning_rate: float = 2e-3,
    ramp: float = 1 / 3,
    augment: str = "auto",
    seed: int = 0,
    out: PathLike | None = None,
    overwrite: bool = False,
    device: Device = None,
    precision: str = "auto",
    progress: bool | None = None,
) -> Pool:
    """Train independent members with PGD, and return them as a pool on the CPU, in eval mode.

    Args:
        data: From `load_data`, or a pair (x, y). Only the training split is used.
        threat: What to train against. A radius of 0 gives ordinary training.
        members: How many members. The first members of a larger pool are the same.
        model: A built-in name, a function that returns a fresh module, or "package.module:function".
        epochs: Passes over the data. The default shows about 250,000 rows, in 4 to 40 epochs.
        steps: PGD steps per batch, once the radius is at its full size.
        batch_size: Rows per weight update.
        learning_rate: Adam's peak learning rate.
        ramp: The share of the training over which the radius grows from zero.
        augment: "auto", "none", "flip", "shift" or "flip-shift".
        seed: Decides the weights. It does not affect the pool's draws.
        out: A folder to keep the pool in. The same call then resumes a killed run, and a larger
            `members` grows the pool.
        overwrite: Discard whatever pool `out` holds, and start again.
        device: Where to compute. The default is the best device.
        precision: Of the gradients: "auto", "float32" or "bfloat16".
        progress: Show a progress bar. The default shows it on a terminal.
    """
    require_threat(threat)
    require_count("members", members)
    require_choice("precision", precision, PRECISIONS)
    data = _checked_data(data, threat)
    epochs = default_epochs(len(data.train)) if epochs is None else epochs
    require_count("epochs", epochs)
    if augment == "auto":
        augment = choose_augmentation(data.train.stored, data.train.y, epochs)
    elif augment != "none" and data.train.stored.ndim != 4:
        raise AdvmsError(f"The augmentation {augment!r} needs images of shape (N, C, H, W).")
    recipe = Recipe(epochs, steps, batch_size, learning_rate, ramp, augment, seed)
    training = Training(data, threat, model, recipe, choose_device(device), precision)
    wanted = PoolConfig(training.input_shape, data.class_names, threat, _settings(training), members)

    with nullcontext() if out is None else locked(out) as folder:
        config = _adopt(folder, wanted, overwrite) if folder else wanted
        finished = config.members[:members]
        modules = [read_member(folder, entry, model) for entry in finished] if folder else []
        histories = [entry.history or {} for entry in finished]
        with progress_bar("Training", (members - len(modules)) * training.work_per_member, progress) as advance:
            for number in range(len(modules), members):
                checkpoint = folder and _checkpoint_path(folder, config, number)
                module, history = training.train_member(number, checkpoint, advance)
                modules.append(module)
                histories.append(history)
                if folder and checkpoint:
                    config.members.append(write_member(folder, number, module, history))
                    config.write(folder)
                    checkpoint.unlink()
    for number, history in enumerate(histories):
        if fault := Check(**history["checks"][history["best_epoch"] - 1]).fault:
            warnings.warn(f"Member {number} {fault}.", AdvmsWarning, stacklevel=2)
    info = PoolInfo(training.input_shape, data.class_names, threat, config.training, tuple(histories))
    return Pool(modules, config.probs, info=info).eval()


def _checked_data(data: Data | tuple[Any, Any], threat: Threat) -> Data:
    if isinstance(data, tuple) and len(data) == 2:
        data = Data(Split(*data))
    if not isinstance(data, Data):
        raise AdvmsError(f"data must come from advms.load_data, or be a pair (x, y), not {type(data).__name__}.")
    if len(data.train.y.unique()) < 2:
        raise AdvmsError("The training rows all have one class, so there is nothing to learn.")
    stored = data.train.stored
    # The extremes stand for the whole of a uint8 set, which would be four times the size as floats.
    extremes = stored if stored.is_floating_point() else torch.stack(stored.aminmax(dim=0))
    checked_inputs(to_model_space(extremes), threat)
    return data


def _settings(training: Training) -> dict[str, Any]:
    """What must match for two runs to be the same. Finding it also tries the model, before any long work."""
    module, other = training.fresh_module(0), training.fresh_module(1)
    require_separate([module, other])
    if not training.learner_for(module).has_gradients and training.threat.eps:
        raise AdvmsError("The model gives no gradient for its input, so it cannot be trained against PGD.")
    split = training.data.train
    settings = {**asdict(training.recipe), "model": _model_name(module), "data": digest([split.stored, split.y])}
    return json.loads(json.dumps(settings, default=lambda number: number.item()))


def _model_name(module: nn.Module) -> str:
    if built_in := describe_model(module):
        return str(built_in["model"])
    layers = [f"{type(part).__name__}({part.extra_repr()})" for part in module.modules()]
    shapes = [(name, tuple(tensor.shape)) for name, tensor in module.state_dict().items()]
    return f"custom-{digest([], (layers, shapes))[:12]}"


def _adopt(folder: Path, wanted: PoolConfig, overwrite: bool) -> PoolConfig:
    """The folder's config, once it is known to describe this training."""
    if overwrite or not (folder / CONFIG_NAME).exists():
        for checkpoint in folder.glob("checkpoint-*-????????.safetensors") if overwrite else ():
            checkpoint.unlink()
        replace_config(folder, wanted)
        return wanted
    found = PoolConfig.read(folder)
    if differences := _differences(found, wanted):
        raise AdvmsError(
            f"{folder} holds another pool ({'; '.join(differences)}). Choose another folder, or ask to overwrite."
        )
    if found.probs and wanted.planned_members != len(found.members):
        raise AdvmsError(f"The pool in {folder} has probabilities of its own, so its size cannot change.")
    config = replace(found, planned_members=max(wanted.planned_members, len(found.members)))
    if config != found:
        config.write(folder)
    return config


def _differences(found: PoolConfig, wanted: PoolConfig) -> list[str]:
    if not found.training or not all(entry.history for entry in found.members):
        return ["it was saved, not trained here"]
    old, new = ({"threat": config.threat, **(config.training or {})} for config in (found, wanted))
    return [
        "it was trained on other data" if name == "data" else f"its {name} is {old.get(name)}, not {value}"
        for name, value in new.items()
        if old.get(name) != value
    ]


def _checkpoint_path(folder: Path, config: PoolConfig, number: int) -> Path:
    """Named after the settings, so that another training can never pick it up."""
    return folder / f"checkpoint-{number}-{digest([], (config.threat, config.training))[:8]}.safetensors"
