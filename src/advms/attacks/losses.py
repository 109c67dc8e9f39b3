"""What an attack climbs.

An aim of shape (N, 2, classes) splits each row's classes into those to raise and those to lower. It
holds 0 for a class on that side and minus infinity otherwise, so one loss serves untargeted attacks,
targeted attacks, and the margin between two chosen classes.
"""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional

Loss = Callable[[Tensor, Tensor], Tensor]


def aim_away(labels: Tensor, classes: int) -> Tensor:
    """Any other class over the label."""
    return aim_at(labels, classes).flip(1)


def aim_at(targets: Tensor, classes: int) -> Tensor:
    """The target over every other class."""
    chosen = functional.one_hot(targets, classes).bool()
    return torch.where(torch.stack([chosen, ~chosen], dim=1), 0.0, -torch.inf)


def aim_between(rivals: Tensor, labels: Tensor, classes: int) -> Tensor:
    """The rival class over the label, whatever the others do. A rival of -1 stands for any other class."""
    aim = aim_away(labels, classes)
    aim[:, 0] = torch.where(rivals[:, None] < 0, aim[:, 0], aim_at(rivals.clamp_min(0), classes)[:, 0])
    return aim


def margin(logits: Tensor, aim: Tensor) -> Tensor:
    """Positive once the aim is met."""
    raised, lowered = (logits[:, None] + aim).amax(2).unbind(1)
    return raised - lowered


def log_odds(logits: Tensor, aim: Tensor) -> Tensor:
    """A smooth margin. Its gradient points as the cross-entropy's does, but never fades."""
    raised, lowered = (logits[:, None] + aim).logsumexp(2).unbind(1)
    return raised - lowered


def cross_entropy(logits: Tensor, aim: Tensor) -> Tensor:
    # Unlike the usual form, this keeps its gradient after the label's probability has rounded to 1.
    return functional.softplus(log_odds(logits, aim))


def log_probability(logits: Tensor, aim: Tensor) -> Tensor:
    """Minus the cross-entropy of a target."""
    return functional.logsigmoid(log_odds(logits, aim))


def probability(logits: Tensor, aim: Tensor) -> Tensor:
    return log_odds(logits, aim).sigmoid()


def hinge(logits: Tensor, aim: Tensor) -> Tensor:
    """The margin, until the aim is met."""
    return margin(logits, aim).clamp_max(0)


LOSSES = {"cross-entropy": cross_entropy, "margin": margin, "probability": probability, "hinge": hinge}


def loss_named(name: str, targeted: bool) -> Loss:
    return log_probability if targeted and name == "cross-entropy" else LOSSES[name]
