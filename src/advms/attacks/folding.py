"""Folding eval-mode batch normalisation into the convolution before it, in a frozen private copy.

The products are taken from the original's weights, so a bfloat16 copy is rounded once and not at every factor.
"""

from collections import Counter
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from advms.attacks.logits import LogitReader


class Folded(nn.Identity):
    """Takes the place of a normalisation that the named convolution now does."""

    def __init__(self, convolution: str) -> None:
        super().__init__()
        self.convolution = convolution


def fold(copy: LogitReader, original: nn.Module, x: Tensor) -> None:
    if not any(type(part) is nn.BatchNorm2d for part in original.modules()):
        return
    for first, second in _chains(copy, x):
        convolution, norm = copy.module.get_submodule(first), copy.module.get_submodule(second)
        if isinstance(convolution, nn.Conv2d) and isinstance(norm, nn.BatchNorm2d) and norm.running_var is not None:
            # New tensors, since the copy's weights may be the original's own.
            convolution.weight = nn.Parameter(torch.empty_like(convolution.weight), requires_grad=False)
            convolution.bias = nn.Parameter(convolution.weight.new_empty(norm.num_features), requires_grad=False)
            copy.module.set_submodule(second, Folded(first))
    _fill_folded(copy.module, original)


@torch.no_grad()
def refresh(copy: nn.Module, original: nn.Module) -> None:
    """Bring a copy, folded or not, up to date with an original that has learnt since."""
    folded, sources = _fill_folded(copy, original), _tensors(original)
    for name, tensor in _tensors(copy).items():
        if name.rpartition(".")[0] not in folded and tensor.data_ptr() != sources[name].data_ptr():
            tensor.copy_(sources[name])


@torch.no_grad()
def _fill_folded(copy: nn.Module, original: nn.Module) -> set[str]:
    """Compute the folded convolutions' weights, and return those layers' names."""
    norms = {part.convolution: name for name, part in copy.named_modules() if isinstance(part, Folded)}
    for name, norm_name in norms.items():
        source: Any = original.get_submodule(name)
        norm: Any = original.get_submodule(norm_name)
        weight, bias = nn.utils.fuse_conv_bn_weights(
            source.weight, source.bias, norm.running_mean, norm.running_var, norm.eps, norm.weight, norm.bias
        )
        copy.get_parameter(f"{name}.weight").copy_(weight)
        copy.get_parameter(f"{name}.bias").copy_(bias)
    return set(norms)


def _tensors(module: nn.Module) -> dict[str, Tensor]:
    return dict([*module.named_parameters(remove_duplicate=False), *module.named_buffers(remove_duplicate=False)])


def _chains(reader: LogitReader, x: Tensor) -> list[tuple[str, str]]:
    """The names of each pair of layers that run once, where nothing but the second reads the first one's output.

    Only a forward pass can show that: in a pre-activation block, a shortcut reads the same output.
    """
    calls: list[tuple[str, Any, Any]] = []

    def note(name: str, layer: nn.Module, inputs: tuple[Tensor, ...], output: Tensor) -> None:
        calls.append((name, inputs[0].grad_fn, output.grad_fn))

    hooks = [layer.register_forward_hook(partial(note, name)) for name, layer in _plain_layers(reader.module)]
    with torch.enable_grad():
        readers = _count_readers(reader(x.detach().requires_grad_()).grad_fn)
    for hook in hooks:
        hook.remove()
    counts = Counter(name for name, _, _ in calls)
    makers = {made: name for name, _, made in calls if made and readers[made] == counts[name] == 1}
    return [(makers[read], name) for name, read, _ in calls if read in makers and counts[name] == 1]


def _plain_layers(module: nn.Module) -> list[tuple[str, nn.Module]]:
    """A subclass or a hook may do anything, and a layer with two names may be called by the other."""
    named = list(module.named_modules(remove_duplicate=False))
    names = Counter(id(layer) for _, layer in named)
    return [
        (name, layer)
        for name, layer in named
        if type(layer) in (nn.Conv2d, nn.BatchNorm2d) and names[id(layer)] == 1
        if not (layer._forward_hooks or layer._forward_pre_hooks)
    ]


def _count_readers(last: Any) -> Counter[Any]:
    """For each operation in the autograd graph, how many others take its result."""
    readers: Counter[Any] = Counter()
    waiting = [last] if last else []
    while waiting:
        for node, _ in waiting.pop().next_functions:
            readers[node] += 1
            if node is not None and readers[node] == 1:
                waiting.append(node)
    return readers
