"""Normalisation inside a member, so that radii and bounds stay in the units of the inputs."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor, nn

from advms.errors import AdvmsError

Statistic = float | Sequence[float] | Tensor


class Normalised(nn.Module):
    """`model((x - mean) / std)`, for a model that was trained on normalised inputs.

    Args:
        model: The module to wrap.
        mean: One number, or one for each channel or feature. It is saved with the weights.
        std: Likewise, above zero.
    """

    input_mean: Tensor
    input_std: Tensor

    def __init__(self, model: nn.Module, mean: Statistic, std: Statistic) -> None:
        super().__init__()
        self.model = model
        self.training = model.training
        self.use(mean, std)

    def use(self, mean: Statistic, std: Statistic) -> None:
        """Replace the mean and the standard deviation."""
        try:
            pair = torch.stack(torch.broadcast_tensors(*(torch.as_tensor(v).float().flatten() for v in (mean, std))))
        except (TypeError, ValueError, RuntimeError):
            pair = torch.empty(2, 0)
        if not (pair.numel() and pair.isfinite().all() and (pair[1] > 0).all()):
            raise AdvmsError(f"mean and std must be equally many numbers, with std above 0, not {mean} and {std}.")
        self.register_buffer("input_mean", pair[0].clone())
        self.register_buffer("input_std", pair[1].clone())

    def forward(self, x: Tensor) -> Tensor:
        per_channel = (-1,) + (1,) * (x.ndim - 2)
        return self.model((x - self.input_mean.view(per_channel)) / self.input_std.view(per_channel))


def normalised(model: nn.Module, mean: Statistic, std: Statistic) -> Normalised:
    """`model` with this normalisation, in place of any that it has."""
    if not isinstance(model, Normalised):
        return Normalised(model, mean, std)
    model.use(mean, std)
    return model


def with_stored_normalisation(model: nn.Module, weights: Mapping[str, Tensor]) -> nn.Module:
    """`model`, wrapped if the weights were saved from a `Normalised` around it."""
    is_stored = {name for name in weights if not name.startswith("model.")} == {"input_mean", "input_std"}
    has_its_own = hasattr(model, "input_mean") and not isinstance(model, Normalised)
    return normalised(model, weights["input_mean"], weights["input_std"]) if is_stored and not has_its_own else model
