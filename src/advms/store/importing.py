"""Making a pool from weights that were trained elsewhere."""

import os
from collections.abc import Iterable, Sequence
from pathlib import Path

import torch
from torch import Tensor, nn

from advms.errors import AdvmsError
from advms.models import (
    BUILT_IN,
    DEFAULT_MODEL,
    ModelSpec,
    build_model,
    checked_shape,
    is_named,
    one_per_member,
    require_separate,
)
from advms.models.named import NamedModel
from advms.models.normalised import Statistic, normalised
from advms.pool import Pool, PoolInfo
from advms.seeds import private_global_generator
from advms.store.checkpoints import Weights, read_checkpoint
from advms.store.files import PathLike, digest
from advms.store.folder import save_pool
from advms.store.weights import fill_matching, matched
from advms.threat import Threat

# A model is first built with this unlikely number of classes, which shows the weight that counts them.
_TRIAL_CLASSES = 997
_TRIAL_SHAPE = (3, 224, 224)
_TRIAL_ROWS = 2


def import_pool(
    checkpoints: PathLike | Iterable[PathLike],
    model: ModelSpec | Sequence[ModelSpec],
    *,
    input_shape: Sequence[int] | None = None,
    class_names: Sequence[str] | None = None,
    mean: Statistic | None = None,
    std: Statistic | None = None,
    threat: Threat | None = None,
    probs: Iterable[float] | None = None,
    key: str | None = None,
    out: PathLike | None = None,
    overwrite: bool = False,
) -> Pool:
    """Make a pool with one member per checkpoint, on the CPU and in eval mode. No code in the files is run.

    Args:
        checkpoints: Safetensors files or PyTorch state dicts, read as `load_checkpoint` reads them.
        model: A built-in name, "timm:NAME", a function that returns a fresh module, or
            "package.module:function"; or a list with one per checkpoint. Nothing is downloaded.
        input_shape: The shape of one input. The weights of paper-cnn and mlp tell it, and a model of
            your own can do without.
        class_names: A name for each class number.
        mean: With `std`, the normalisation that the models expect, per channel. It goes inside each member.
            For a timm model the default is that of its pretraining, and for any other, none.
        std: See `mean`.
        threat: What the models were trained against. It gives the pool's bounds and its default radius.
        probs: The probability of each member. The default is equal probabilities.
        key: The entry that holds the weights, if the files have several sets.
        out: A folder to save the pool in.
        overwrite: Replace a pool that is already in `out`.
    """
    files = [checkpoints] if isinstance(checkpoints, str | os.PathLike) else checkpoints
    paths = [Path(file).expanduser() for file in files]
    if not paths:
        raise AdvmsError("Give at least one checkpoint.")
    if (mean is None) != (std is None):
        raise AdvmsError("Give mean and std together.")
    models = one_per_member(model, len(paths))
    if DEFAULT_MODEL in models:
        raise AdvmsError(f"Name the checkpoints' architecture, such as {', '.join(BUILT_IN)} or timm:NAME.")
    weights = [read_checkpoint(path, key) for path in paths]
    _require_different(paths, weights)
    with private_global_generator(0, torch.device("cpu")), torch.inference_mode(False):
        shape = _input_shape(paths, models, weights) if input_shape is None else checked_shape(input_shape)
        members = [_member(*each, shape) for each in zip(paths, models, weights, strict=True)]
        require_separate(members)
        if mean is not None and std is not None:
            members = [normalised(member, mean, std) for member in members]
        names = None if class_names is None else _checked_names(class_names)
        if shape:
            _require_same_classes(paths, members, shape, names)
    pool = Pool(members, probs, info=PoolInfo(shape, names, threat)).eval()
    if out is not None:
        save_pool(pool, out, overwrite=overwrite)
    return pool


def _member(path: Path, model: ModelSpec, weights: Weights, shape: tuple[int, ...] | None) -> nn.Module:
    module = build_model(model, shape or (), _TRIAL_CLASSES, pretrained=False)
    if is_named(model):
        module = build_model(model, shape or (), _classes(module, weights), pretrained=False)
    return fill_matching(module, weights, path)


def _classes(trial: nn.Module, weights: Weights) -> int:
    """How many classes the weights have. If they do not fit at all, loading them will say so."""
    part, renamed = matched(trial, weights)
    heads = [name for name, tensor in part.state_dict().items() if tensor.shape[:1] == (_TRIAL_CLASSES,)]
    return next((len(renamed[name]) for name in reversed(heads) if name in renamed), _TRIAL_CLASSES)


def _input_shape(paths: list[Path], models: list[ModelSpec], weights: list[Weights]) -> tuple[int, ...] | None:
    told = [_shape_in(model, each) for model, each in zip(models, weights, strict=True)]
    # An MLP flattens its input, so an image's shape suits it too.
    if shape := max(filter(None, told), key=len, default=None):
        return shape
    for path, model in zip(paths, models, strict=True):
        if is_named(model):
            raise AdvmsError(
                f"{path} does not tell the size of the inputs of {model}. If that is its model, give the shape that "
                "it was trained on, as in input_shape=(3, 32, 32) or --input-shape 3,32,32."
            )
    return None


def _shape_in(model: ModelSpec, weights: Weights) -> tuple[int, ...] | None:
    if not isinstance(model, str) or ":" in model:
        return None
    with torch.device("meta"):
        trial = build_model(model, _TRIAL_SHAPE, _TRIAL_CLASSES)
    renamed = matched(trial, weights)[1]
    return trial.input_shape_of(renamed) if isinstance(trial, NamedModel) else None


def _require_different(paths: list[Path], weights: list[Weights]) -> None:
    seen: dict[str, Path] = {}
    for path, each in zip(paths, weights, strict=True):
        name = digest(tensor for _, tensor in sorted(each.items()))
        if name in seen:
            raise AdvmsError(
                f"{seen[name]} and {path} hold the same weights, and switching between them would gain nothing."
            )
        seen[name] = path


def _checked_names(class_names: Sequence[str]) -> tuple[str, ...]:
    names = tuple(map(str, class_names))
    if isinstance(class_names, str) or not all(names) or len(set(names)) < max(2, len(names)):
        raise AdvmsError(f"class_names must list two or more different names, not {class_names!r}.")
    return names


@torch.no_grad()
def _require_same_classes(
    paths: list[Path], members: list[nn.Module], shape: tuple[int, ...], names: tuple[str, ...] | None
) -> None:
    counts = {"class_names": len(names)} if names else {}
    for path, member in zip(paths, members, strict=True):
        try:
            output = member(torch.zeros(_TRIAL_ROWS, *shape))
        except Exception as error:  # Layers refuse a shape with all kinds of errors.
            raise AdvmsError(f"The model of {path} cannot take inputs of shape {shape}: {error}") from error
        if not isinstance(output, Tensor) or output.ndim not in (1, 2) or len(output) != _TRIAL_ROWS:
            raise AdvmsError(f"The model of {path} must return a tensor of logits with one row per input.")
        counts[str(path)] = max(2, output[0].numel())
    if len(set(counts.values())) > 1:
        listed = ", ".join(f"{owner} has {count}" for owner, count in counts.items())
        raise AdvmsError(f"The numbers of classes differ: {listed}.")
