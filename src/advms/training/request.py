"""Checking a request to train, before any long work."""

import json
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from advms.attacks.courtesy import plain_torch
from advms.attacks.fastpath import PRECISIONS
from advms.attacks.logits import exact_reader
from advms.attacks.panel import require_threat
from advms.columns.origins import joined
from advms.data.augment import choose_augmentation
from advms.data.dataset import Data, to_model_space
from advms.data.disk import Stored, pieces
from advms.data.loading import training_data
from advms.errors import AdvmsError, require_choice, require_count
from advms.inputs import checked_inputs
from advms.models import ModelSpec, describe_model, require_separate
from advms.store.config import PoolConfig
from advms.store.files import digest
from advms.threat import Threat
from advms.training.job import Training
from advms.training.recipe import DEFAULT_RECIPE, RECIPES, Recipe

_RESPONSE_ROWS = 8


def checked_training(
    data: Any,
    threat: Threat,
    model: ModelSpec,
    device: torch.device,
    precision: str,
    *,
    recipe: str = DEFAULT_RECIPE,
    epochs: int | None = None,
    steps: int | None = None,
    augment: str = "auto",
    **settings: Any,
) -> Training:
    """`settings` holds any other fields of a `Recipe`."""
    require_threat(threat)
    require_choice("precision", precision, PRECISIONS)
    require_choice("recipe", recipe, RECIPES)
    data = training_data(data)
    threat = replace(threat, table=joined([data.table, threat.table]))
    _check_data(data, threat)
    epochs = RECIPES[recipe].epochs(len(data.train)) if epochs is None else epochs
    steps = RECIPES[recipe].steps if steps is None else steps
    require_count("epochs", epochs)
    if augment == "auto":
        augment = choose_augmentation(data.train.stored, data.train.y, epochs)
    elif augment != "none" and data.train.stored.ndim != 4:
        raise AdvmsError(f"The augmentation {augment!r} needs images of shape (N, C, H, W).")
    # Jobs travel to workers with their data, and never read test rows.
    data = Data(data.train, None, data.class_names, holdout=data.holdout)
    chosen = Recipe(recipe=recipe, epochs=epochs, steps=steps, augment=augment, **settings)
    return Training(data, threat, model, chosen, device, precision)


def wanted_config(training: Training, members: int) -> PoolConfig:
    """The pool that the training will give, with no members yet."""
    require_count("members", members)
    return PoolConfig(training.input_shape, training.data.class_names, training.threat, _settings(training), members)


def _check_data(data: Data, threat: Threat) -> None:
    if len(data.train.y.unique()) < 2:
        raise AdvmsError("The training rows all have one class, so there is nothing to learn.")
    stored = data.train.stored
    if stored.dtype == torch.uint8 and threat.limits[1] == 255:
        raise AdvmsError("The model sees pixels in [0, 1]. Leave the bounds at that, and give a radius such as 8/255.")
    if stored.dtype == torch.uint8:
        checked_inputs(to_model_space(_extremes(stored)), threat)
        return
    done = 0
    for piece in [stored] if isinstance(stored, Tensor) else pieces(stored):
        checked_inputs(piece, threat, first_row=done)
        done += len(piece)


def _extremes(stored: Stored) -> Tensor:
    """Two rows that stand for the whole of a uint8 set, which would be four times the size as floats."""
    least = most = stored[:1][0]
    for piece in pieces(stored):
        least, most = least.minimum(piece.amin(0)), most.maximum(piece.amax(0))
    return torch.stack([least, most])


def _settings(training: Training) -> dict[str, Any]:
    """What must match for two runs to be the same. Finding it also tries the model, before any long work."""
    module, other = training.fresh_module(0), training.fresh_module(1)
    require_separate([module, other])
    if not training.learner_for(module).has_gradients and training.threat.eps:
        raise AdvmsError("The model gives no gradient for its input, so it cannot be trained against PGD.")
    data = training.data
    settings = {**training.recipe.stored(), "model": _model_name(training, module), "data": data.train.digest()}
    if data.holdout:
        settings["holdout"] = data.holdout
    return json.loads(json.dumps(settings, default=lambda number: number.item()))


def _model_name(training: Training, module: nn.Module) -> str:
    if built_in := describe_model(module):
        return str(built_in["model"])
    layers = [f"{type(part).__name__}({part.extra_repr()})" for part in module.modules()]
    shapes = [(name, tuple(tensor.shape)) for name, tensor in module.state_dict().items()]
    # A function that draws on randomness of its own responds differently each time, which says nothing.
    first, again = _response(training), _response(training)
    return f"custom-{digest([], (layers, shapes, first == again and first))[:12]}"


def _response(training: Training) -> str:
    """Shows a changed `forward` or other starting weights. It has few digits, so that machines agree on it."""
    x = to_model_space(training.data.train.stored[:_RESPONSE_ROWS]).to(training.device)
    module = training.fresh_module(0).to(training.device, torch.float32).eval()
    with plain_torch(0, training.device):
        return f"{exact_reader(module, x)[1].norm():.3g}"
