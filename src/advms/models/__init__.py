"""From a model's name to a fresh module."""

import pkgutil
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from torch import nn

from advms.errors import AdvmsError, require_choice, require_count
from advms.models import from_timm, paper, resnet
from advms.models.mlp import MLP
from advms.models.named import NamedModel
from advms.models.quicknet import QuickNet

ModelSpec = str | Callable[[], nn.Module]

BUILT_IN: dict[str, Callable[[tuple[int, ...], int], NamedModel]] = {
    "paper-cnn": paper.PaperCNN,
    "quicknet": QuickNet,
    "mlp": MLP,
    **{name: partial(resnet.PreActResNet, name) for name in resnet.SIZES},
}
DEFAULT_MODEL = "auto"

_NAMED_KINDS = (paper.PaperCNN, QuickNet, MLP, resnet.PreActResNet, from_timm.TimmModel)
# Past this, nearly all of paper-cnn's weights are in its first dense layer.
_LARGEST_PAPER_SIDE = 48


def build_model(
    model: ModelSpec, input_shape: Sequence[int] = (), classes: int = 0, *, pretrained: bool = True
) -> nn.Module:
    """Make a module, ready to train.

    Args:
        model: "auto", which suits the input shape; "paper-cnn", "quicknet", "mlp", "preact-resnet" or
            "preact-resnet18"; "timm:NAME"; a function that takes no arguments; or "package.module:function".
        input_shape: The shape of one input, for a model given by name.
        classes: The number of classes, for a model given by name.
        pretrained: Whether a timm model starts from its pretrained weights, which timm downloads once.
    """
    if isinstance(model, str) and is_named(model):
        return _build_named(model, input_shape, classes, pretrained)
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


def is_named(model: ModelSpec) -> bool:
    """Whether this is a built-in or timm model, and not code of the user's own."""
    return isinstance(model, str) and (":" not in model or model.startswith(from_timm.PREFIX))


def one_per_member(model: ModelSpec | Sequence[ModelSpec], members: int) -> list[ModelSpec]:
    """From one model for all members, a list, or the command line's form of a list, which has commas."""
    listed = [part.strip() for part in model.split(",")] if isinstance(model, str) else model
    models: list[Any] = list(listed) if isinstance(listed, list | tuple) else [listed]
    if len(models) not in (1, members):
        raise AdvmsError(f"There are {len(models)} models for {members} members. Give one, or one per member.")
    return models * (members // len(models))


def default_model(input_shape: Sequence[int]) -> str:
    if len(input_shape) != 3 or min(input_shape[1:]) < paper.SMALLEST_SIDE:
        return "mlp"
    return "paper-cnn" if max(input_shape[1:]) <= _LARGEST_PAPER_SIDE else "preact-resnet"


def require_separate(modules: list[nn.Module]) -> None:
    weights = [id(weight) for module in modules for weight in module.parameters()]
    if len(set(weights)) < len(weights):
        raise AdvmsError("The model function must return a fresh module on each call, but two calls share weights.")


def describe_model(module: nn.Module) -> dict[str, object] | None:
    """What `rebuild_model` needs to make a named module again, or None for any other."""
    if isinstance(module, NamedModel) and type(module) in _NAMED_KINDS and not module.is_edited:
        return {"model": module.name, "input_shape": module.input_shape, "classes": module.classes}
    return None


def rebuild_model(description: dict[str, Any]) -> nn.Module:
    """The description may come from a stranger, so this imports nothing that it names and downloads nothing."""
    return _build_named(str(description["model"]), description["input_shape"], description["classes"], False)


def _build_named(name: str, input_shape: Sequence[int], classes: int, pretrained: bool) -> NamedModel:
    if not name.startswith(from_timm.PREFIX):
        require_choice("model", name, [DEFAULT_MODEL, *BUILT_IN, f"{from_timm.PREFIX}NAME"])
    shape = checked_shape(input_shape)
    require_count("classes", classes)
    if name.startswith(from_timm.PREFIX):
        return from_timm.TimmModel(name, shape, int(classes), pretrained)
    return BUILT_IN[default_model(shape) if name == DEFAULT_MODEL else name](shape, int(classes))


def checked_shape(input_shape: Sequence[int]) -> tuple[int, ...]:
    if not isinstance(input_shape, Sequence) or not input_shape:
        raise AdvmsError(f"input_shape must be the shape of one input, such as (3, 32, 32), not {input_shape!r}.")
    for size in input_shape:
        require_count("Each size in input_shape", size)
    return tuple(map(int, input_shape))
