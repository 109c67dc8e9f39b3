"""timm's image classifiers as members."""

from typing import Any

import torch

from advms.errors import AdvmsError, require_choice
from advms.models.named import NamedModel
from advms.models.normalised import Normalised

PREFIX = "timm:"
_UNTRAINED = "untrained"


class TimmModel(NamedModel, Normalised):
    """The model that "timm:ARCHITECTURE[.TAG]" names, with the normalisation of its pretraining inside.

    Nothing is downloaded unless `pretrained` is set.
    """

    def __init__(self, name: str, input_shape: tuple[int, ...], classes: int, pretrained: bool) -> None:
        timm = _import_timm(name)
        architecture, _, tag = name.removeprefix(PREFIX).partition(".")
        pretrained = pretrained and tag != _UNTRAINED
        known_as = architecture if tag in ("", _UNTRAINED) else f"{architecture}.{tag}"
        settings = _settings(timm, known_as)
        if len(input_shape) != 3:
            raise AdvmsError(f"{name} takes images of shape (channels, height, width), not {input_shape}.")
        from_scratch = f"For random weights, use {PREFIX}{architecture}.{_UNTRAINED}."
        if pretrained and not settings.has_weights:
            raise AdvmsError(f"timm has no pretrained weights for {known_as}. {from_scratch}")
        channels, size = input_shape[0], input_shape[1:]
        options = {"img_size": size} if settings.fixed_input_size else {}
        try:
            model = timm.create_model(known_as, pretrained, num_classes=classes, in_chans=channels, **options)
        except Exception as error:  # The hub's client and timm's many models each fail in their own way.
            advice = f" Its pretrained weights come from the Hugging Face Hub. {from_scratch}" * pretrained
            raise AdvmsError(f"Cannot build {name} for inputs of shape {input_shape}: {error}{advice}") from error
        _require_whole_patches(model, name, size)
        super().__init__(model, _per_channel(settings.mean, channels), _per_channel(settings.std, channels))
        self._finish(name, input_shape, classes)


def _import_timm(name: str) -> Any:
    try:
        import timm
    except (ImportError, RuntimeError) as error:  # RuntimeError: torchvision was built for another torch.
        raise AdvmsError(
            f'{name} needs timm, and a torchvision that matches torch: pip install ".[timm]" in advms\'s folder. '
            f"({error})"
        ) from error
    return timm


def _settings(timm: Any, name: str) -> Any:
    """Only names in timm's own registry pass. It would read "hf-hub:" and "local-dir:" names from elsewhere."""
    architecture = name.partition(".")[0]
    if not timm.is_model(architecture):
        near = timm.list_models(f"{architecture.rpartition('/')[2].lower()}*")[:3]
        hint = f"Similar names: {', '.join(near)}" if near else "timm.list_models() lists them"
        raise AdvmsError(
            f"{name!r} is not in timm's registry of models. {hint}. For a model from another place, "
            "pass a function that builds it."
        )
    if name != architecture:
        require_choice("timm model", name, timm.list_models(f"{architecture}.*", include_tags=True))
    return timm.get_pretrained_cfg(name)


def _require_whole_patches(model: Any, name: str, size: tuple[int, ...]) -> None:
    """A vision transformer would silently ignore the pixels that are left over."""
    patch = getattr(getattr(model, "patch_embed", None), "patch_size", None)
    if isinstance(patch, tuple) and any(side % step for side, step in zip(size, patch, strict=False)):
        raise AdvmsError(f"{name} cuts images into patches of {patch} pixels, which do not fill an image of {size}.")


def _per_channel(values: tuple[float, ...], channels: int) -> torch.Tensor:
    given = torch.tensor(values, dtype=torch.float32)
    return given if len(given) == channels else given.mean().expand(channels)
