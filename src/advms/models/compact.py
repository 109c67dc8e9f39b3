"""Members whose weights stay in 8 or 16 bits, and are widened one layer at a time as they are used."""

import copy
from collections.abc import Callable, Container
from functools import cache
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.nn.modules.conv import _ConvNd
from torch.nn.utils.parametrize import is_parametrized

from advms.errors import AdvmsError, require_choice
from advms.pool import Pool, members_and_probs
from advms.region import TINY, per_row

FULL = "float32"
# The stored type, and the value that a filter's largest weight is scaled to.
COMPACT = {"float16": (torch.float16, 1), "int8": (torch.int8, 127)}

_LAYERS = (nn.Linear, _ConvNd, nn.MultiheadAttention)


def compact(pool: nn.Module, weights: str = "int8") -> Pool:
    """A copy of a pool whose dense, convolution and attention weights take a quarter or a half of the memory.

    It is another classifier, if a very similar one, so audit the copy. Arithmetic keeps the members' own precision.

    Args:
        pool: A pool, or one module. It is left unchanged.
        weights: "int8" or "float16".
    """
    require_choice("weights", weights, COMPACT)
    members, probs = members_and_probs(pool)
    try:
        copies = [make_compact(copy.deepcopy(widened(member)), weights) for member in members]
    except (RuntimeError, TypeError) as error:
        raise AdvmsError(f"The members cannot be copied: {error}") from error
    for number, member in enumerate(copies):
        if not compact_kind(member):
            raise AdvmsError(f"Member {number} has no dense, convolution or attention layer to make compact.")
    return Pool(copies, probs, info=pool.info if isinstance(pool, Pool) else None)


def make_compact(module: nn.Module, kind: str, stored: Container[str] | None = None) -> nn.Module:
    """In place. Given the names in a stored state, only the weights that are compact there.

    Biases and normalisation are a tiny share of a network, and stay as they are.
    """
    narrowed = cache(lambda weight: _narrowed(weight.detach(), kind))  # Tied weights stay tied.
    for path, layer in module.named_modules():
        if not isinstance(layer, _LAYERS) or is_parametrized(layer):
            continue
        for name, weight in list(layer.named_parameters(recurse=False)):
            # Other names, such as weight_orig, belong to hooks that look for them when a state is loaded.
            is_weight = name.endswith("weight") and weight.ndim > 1
            if is_weight and (stored is None or f"{path}.{name}_values".lstrip(".") in stored):
                delattr(layer, name)
                for suffix, tensor in zip(("scale", "values"), narrowed(weight), strict=True):
                    layer.register_buffer(f"{name}_{suffix}", tensor)
                own_class: type = type(layer)
                layer.__class__ = own_class if isinstance(layer, _Compact) else _compact_class(own_class)
    return module


def widened(module: nn.Module) -> nn.Module:
    """The same function with ordinary weights: a copy if the module is compact, and otherwise the module itself."""
    if not compact_kind(module):
        return module
    module = copy.deepcopy(module)
    for layer in module.modules():
        if isinstance(layer, _Compact):
            weights = {name: getattr(layer, name) for name in layer.compact_names}
            layer.__class__ = type(layer).__bases__[1]
            for name, weight in weights.items():
                del layer._buffers[f"{name}_scale"], layer._buffers[f"{name}_values"]
                layer.register_parameter(name, nn.Parameter(weight))
    return module


def is_compact_weight(layer: nn.Module, buffer: str) -> bool:
    return isinstance(layer, _Compact) and layer._is_values(buffer)


def compact_kind(module: nn.Module) -> str | None:
    """A key of `COMPACT`, or None for an ordinary module."""
    for layer in module.modules():
        if isinstance(layer, _Compact):
            return str(layer.get_buffer(f"{layer.compact_names[0]}_values").dtype).removeprefix("torch.")
    return None


def _narrowed(weight: Tensor, kind: str) -> tuple[Tensor, Tensor]:
    """A scale for each filter or output unit, and the values that it multiplies."""
    dtype, largest = COMPACT[kind]
    scale = per_row(weight.abs().flatten(1).amax(1) / largest, weight)
    values = weight.float() / scale.float().clamp_min(TINY)
    return scale, (values if dtype.is_floating_point else values.round().clamp(-largest, largest)).to(dtype)


class _Compact(nn.Module):
    """Mixed into a layer's class, so that all code that reads `weight` gets values times scale."""

    @property
    def compact_names(self) -> list[str]:
        return [name.removesuffix("_values") for name in self._buffers if self._is_values(name)]

    def __getattr__(self, name: str) -> Any:
        buffers = self.__dict__.get("_buffers", {})
        if f"{name}_values" not in buffers:
            return super().__getattr__(name)
        scale = buffers[f"{name}_scale"]
        return buffers[f"{name}_values"].to(scale.dtype, copy=True).mul_(scale)

    def _is_values(self, name: str) -> bool:
        return name.endswith("_values") and f"{name.removesuffix('_values')}_scale" in self._buffers

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """`.float()` and the like change the arithmetic, and leave the stored values as narrow as they are."""
        kept = {name: values for name, values in self.named_buffers(recurse=False) if self._is_values(name)}
        super()._apply(fn, recurse)
        self._buffers.update({name: values.to(self.get_buffer(name).device) for name, values in kept.items()})
        return self

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        # The mixed class cannot be found by name.
        return _blank, (type(self).__bases__[1],), self.__getstate__()


@cache
def _compact_class(layer_class: type) -> type[Any]:
    return type(layer_class.__name__, (_Compact, layer_class), {})


def _blank(layer_class: type) -> nn.Module:
    return object.__new__(_compact_class(layer_class))
