"""From a model's name to a fresh module."""

import pkgutil
from collections.abc import Callable, Sequence

import torch
from torch import nn

from advms.errors import AdvmsError, require_choice
from advms.models.paper import PaperCNN

ModelSpec = str | Callable[[], nn.Module]

BUILT_IN = {"paper-cnn": PaperCNN}
DEFAULT_MODEL = "paper-cnn"


def build_model(model: ModelSpec, input_shape: Sequence[int] = (), classes: int = 0) -> nn.Module:
    """Make a module with fresh weights.

    Args:
        model: A built-in name, a function that takes no arguments, or "package.module:function".
        input_shape: The shape of one input, for a built-in model.
        classes: The number of classes, for a built-in model.
    """
    if isinstance(model, str) and ":" not in model:
        require_choice("model", model, BUILT_IN)
        return BUILT_IN[model](tuple(input_shape), classes)
    try:
        factory = pkgutil.resolve_name(model) if isinstance(model, str) else model
    except (ImportError, AttributeError, ValueError) as error:
        raise AdvmsError(f"Cannot import the model {model!r}: {error}") from error
    try:
        module = factory() if callable(factory) and not isinstance(factory, nn.Module) else None
    except TypeError as error:
        raise AdvmsError(f"The model function must work without arguments: {error}") from error
    if not isinstance(module, nn.Module):
        raise AdvmsError("model must be a name, or a function that returns a fresh torch.nn.Module on each call.")
    return module


def require_separate(modules: list[nn.Module]) -> None:
    weights = [id(weight) for module in modules for weight in module.parameters()]
    if len(set(weights)) < len(weights):
        raise AdvmsError("The model function must return a fresh module on each call, but two calls share weights.")


def describe_model(module: nn.Module) -> dict[str, object] | None:
    """The arguments with which `build_model` rebuilds a built-in module, or None for any other."""
    for name, kind in BUILT_IN.items():
        if type(module) is kind and _is_unedited(module):
            return {"model": name, "input_shape": module.input_shape, "classes": module.classes}
    return None


def _is_unedited(module: PaperCNN) -> bool:
    with torch.device("meta"):
        return repr(module) == repr(type(module)(module.input_shape, module.classes))
