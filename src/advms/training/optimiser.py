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


class Optimiser:
    """With `muon_dtype`, filters take Muon's steps, which are worked out in that type.

    Attributes:
        states: What is remembered about each weight, in that weight's layout.
    """

    def __init__(self, weights: list[nn.Parameter], muon_dtype: torch.dtype | None) -> None:
        self._weights, self._muon_dtype = weights, muon_dtype
        self.states: list[dict[str, Tensor]] = [
            {"momentum": torch.zeros_like(weight)}
            if muon_dtype and weight.ndim == 4 and weight.shape[1] >= _FEWEST_CHANNELS
            else {
                "step": weight.new_zeros(()),
                **{name: torch.zeros_like(weight) for name in ("exp_avg", "exp_avg_sq")},
            }
            for weight in weights
        ]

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
        update = orthogonalised(filters.flatten(1), self._muon_dtype)
        length = learning_rate * _UPDATE_SIZE * max(update.shape) ** 0.5
        weight.mul_(1 - learning_rate * _DECAY).permute(0, 2, 3, 1).sub_(update.reshape(filters.shape), alpha=length)


def orthogonalised(matrix: Tensor, dtype: torch.dtype) -> Tensor:
    """The matrix with its singular values brought near 1, by five Newton-Schulz steps."""
    if len(matrix) > matrix.shape[1]:
        return orthogonalised(matrix.T, dtype).T
    first, third, fifth = _NEWTON_SCHULZ
    matrix = (matrix / matrix.norm().clamp_min(1e-20)).to(dtype)
    for _ in range(5):
        gram = matrix @ matrix.T
        matrix = torch.addmm(matrix, torch.addmm(gram, gram, gram, beta=third, alpha=fifth), matrix, beta=first)
    return matrix
