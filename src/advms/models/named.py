"""What the models that go by a name share."""

from collections import OrderedDict
from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn


class NamedModel(nn.Module):
    """A model that its name, input shape and number of classes describe fully, so a pool needs no code for it."""

    name: str
    input_shape: tuple[int, ...]
    classes: int

    def _finish(self, name: str, input_shape: tuple[int, ...], classes: int) -> None:
        self.name, self.input_shape, self.classes = name, input_shape, classes
        self._as_built = repr(self)

    @property
    def is_edited(self) -> bool:
        return repr(self) != self._as_built

    @staticmethod
    def input_shape_of(weights: Mapping[str, Tensor]) -> tuple[int, ...] | None:
        """The input shape that these weights were made for, if they tell."""
        return None


class NamedLayers(NamedModel, nn.Sequential):
    def __getitem__(self, index: int | slice) -> Any:
        # Sequential would pass the layers to the subclass's constructor.
        return nn.Sequential(OrderedDict(self._modules))[index]
