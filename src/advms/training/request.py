"""Checking a request to train, before any long work."""

import json
from dataclasses import asdict
from typing import Any

import torch
from torch import nn

from advms.attacks.fastpath import PRECISIONS
from advms.attacks.panel import require_threat
from advms.data.augment import choose_augmentation
from advms.data.dataset import Data, Split, to_model_space
from advms.errors import AdvmsError, require_choice, require_count
from advms.inputs import checked_inputs
from advms.models import ModelSpec, describe_model, require_separate
from advms.store.config import PoolConfig
from advms.store.files import digest
from advms.threat import Threat
from advms.training.job import Training
from advms.training.recipe import Recipe, default_epochs


def checked_training(
    data: Data | tuple[Any, Any],
    threat: Threat,
    model: ModelSpec,
    device: torch.device,
    precision: str,
    epochs: int | None = None,
    augment: str = "auto",
    **recipe: Any,
) -> Training:
    """`recipe` holds any other fields of a `Recipe`."""
    require_threat(threat)
    require_choice("precision", precision, PRECISIONS)
    data = _checked_data(data, threat)
    epochs = default_epochs(len(data.train)) if epochs is None else epochs
    require_count("epochs", epochs)
    if augment == "auto":
        augment = choose_augmentation(data.train.stored, data.train.y, epochs)
    elif augment != "none" and data.train.stored.ndim != 4:
        raise AdvmsError(f"The augmentation {augment!r} needs images of shape (N, C, H, W).")
    return Training(data, threat, model, Recipe(epochs=epochs, augment=augment, **recipe), device, precision)


def wanted_config(training: Training, members: int) -> PoolConfig:
    """The pool that the training will give, with no members yet."""
    require_count("members", members)
    return PoolConfig(training.input_shape, training.data.class_names, training.threat, _settings(training), members)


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
