"""Adam and, for convolution filters, Muon (Jordan et al., 2024), which makes every direction of an update equally long.

Torch's optimiser classes import its compiler, which takes over a second. Its Muon takes matrices only, and always
works in bfloat16, which is slow where that is emulated.
"""

import torch
from torch import Tensor, nn
from torch.optim.adam import adam

_MOMENTUM = 0.95
# Per unit of the learning rate: the root mean square of Muon's update, and the share by which a filter shrinks.
_UPDATE_SIZE = 0.6
_DECAY = 0.5
_NEWTON_SCHULZ = (3.4445, -4.775, 2.0315)
# Filters that read the image, or one channel each, have too few directions to even out.
_FEWEST_CHANNELS = 8
# The cost per weight grows with the filters that are evened out together, so wide layers go in groups.
_MOST_FILTERS = 192


class Optimiser:
    """With `muon_dtype`, filters take Muon's steps, which are worked out in that type.

    Attributes:
        states: What is remembered about each weight, in that weight's layout.
    """

    def __init__(self, module: nn.Module, muon_dtype: torch.dtype | None) -> None:
        self._weights = [weight for weight in module.parameters() if weight.requires_grad]
        self._muon_dtype = muon_dtype
        convolutions = [part for part in module.modules() if muon_dtype and isinstance(part, nn.Conv2d)]
        mixing = [part for part in convolutions if part.in_channels // part.groups >= _FEWEST_CHANNELS]
        filters = {id(dict(part.named_parameters()).get("weight")) for part in mixing}
        self.states = [_blank_state(weight, id(weight) in filters) for weight in self._weights]

    @torch.no_grad()
    def step(self, learning_rate: float) -> None:
        """Follow the weights' gradients, and clear them."""
        for_adam = []
        for weight, state in zip(self._weights, self.states, strict=True):
            gradient, weight.grad = weight.grad, None
            if gradient is not None and "momentum" in state:
                self._muon_step(weight, gradient, state["momentum"], learning_rate)
            elif gradient is not None:
                for_adam.append((weight, gradient, state["exp_avg"], state["exp_avg_sq"], state["step"]))
        if for_adam:
            weights, gradients, means, squares, steps = map(list, zip(*for_adam, strict=True))
            adam(
                weights, gradients, means, squares, [], steps, fused=True,
                lr=learning_rate, beta1=0.9, beta2=0.99, eps=1e-8, weight_decay=0, amsgrad=False, maximize=False,
            )  # fmt: skip

    def _muon_step(self, weight: Tensor, gradient: Tensor, momentum: Tensor, learning_rate: float) -> None:
        assert self._muon_dtype
        # With channels last, this is how the filters lie in memory.
        filters = gradient.lerp(momentum.lerp_(gradient, 1 - _MOMENTUM), _MOMENTUM).permute(0, 2, 3, 1)
        groups = filters.flatten(1)[None]
        while groups.shape[1] > _MOST_FILTERS and groups.shape[1] % 2 == 0:
            groups = groups.reshape(2 * len(groups), -1, groups.shape[2])
        update = orthogonalised(groups, self._muon_dtype)
        length = learning_rate * _UPDATE_SIZE * max(update.shape[1:]) ** 0.5
        weight.mul_(1 - learning_rate * _DECAY).permute(0, 2, 3, 1).sub_(update.reshape(filters.shape), alpha=length)


def _blank_state(weight: Tensor, for_muon: bool) -> dict[str, Tensor]:
    if for_muon:
        return {"momentum": torch.zeros_like(weight)}
    return {"step": weight.new_zeros(()), "exp_avg": torch.zeros_like(weight), "exp_avg_sq": torch.zeros_like(weight)}


def orthogonalised(matrices: Tensor, dtype: torch.dtype) -> Tensor:
    """Each matrix with its singular values brought near 1, by five Newton-Schulz steps."""
    if matrices.shape[1] > matrices.shape[2]:
        return orthogonalised(matrices.mT, dtype).mT
    first, third, fifth = _NEWTON_SCHULZ
    matrices = (matrices / matrices.norm(dim=(1, 2), keepdim=True).clamp_min(1e-20)).to(dtype)
    for _ in range(5):
        gram = matrices @ matrices.mT
        matrices = matrices.baddbmm(gram.baddbmm(gram, gram, beta=third, alpha=fifth), matrices, beta=first)
    return matrices
