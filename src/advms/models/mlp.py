"""A dense network for table rows and other inputs that are not pictures."""

import math
from collections.abc import Mapping

import torch
from torch import Tensor, nn

from advms.models.named import NamedLayers

_UNITS = 256
# A spread this small beside the mean is rounding, in a feature that is constant.
_ROUNDING = 1e-6


class MLP(NamedLayers):
    """Standardised features, then two hidden layers."""

    def __init__(self, input_shape: tuple[int, ...], classes: int) -> None:
        features = math.prod(input_shape)
        super().__init__(
            nn.Flatten(),
            Standardise(features),
            nn.Linear(features, _UNITS),
            nn.ReLU(inplace=True),
            nn.Linear(_UNITS, _UNITS),
            nn.ReLU(inplace=True),
            nn.Linear(_UNITS, classes),
        )
        self._finish("mlp", input_shape, classes)

    @staticmethod
    def input_shape_of(weights: Mapping[str, Tensor]) -> tuple[int, ...] | None:
        return tuple(weights["1.mean"].shape) if "1.mean" in weights else None


class Standardise(nn.Module):
    """Centres and scales each feature by all the rows seen in training so far.

    Batch normalisation would scale a rare category by whatever else is in its batch, and differently when serving.
    """

    rows: Tensor
    mean: Tensor
    variance: Tensor
    scale: Tensor

    def __init__(self, features: int) -> None:
        super().__init__()
        self.register_buffer("rows", torch.tensor(0))
        self.register_buffer("mean", torch.zeros(features))
        self.register_buffer("variance", torch.zeros(features))
        self.register_buffer("scale", torch.ones(features))

    def forward(self, x: Tensor) -> Tensor:
        if self.training and len(x):
            self._observe(x.detach())
        # A copy, because the next batch changes the scale that this one's backward pass needs.
        return (x - self.mean) * (self.scale.clone() if self.training else self.scale)

    def _observe(self, x: Tensor) -> None:
        variance, mean = torch.var_mean(x, dim=0, correction=0)
        self.rows += len(x)
        share = len(x) / self.rows
        self.variance += share * (variance - self.variance + (1 - share) * (mean - self.mean).square())
        self.mean += share * (mean - self.mean)
        spread = self.variance.sqrt()
        self.scale.copy_(spread.reciprocal().where(spread > _ROUNDING * self.mean.abs(), 1))
