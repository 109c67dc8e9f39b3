"""The worst examples so far for a batch of inputs: one for the pool, and one for each member alone."""

import torch
from torch import Tensor

from advms.evaluation.evidence import Examples
from advms.evaluation.scoring import Scorer, share_voting
from advms.region import Region

# Sums of the same probabilities in another order differ by less than this.
TIE = 1e-6


class Ledger:
    """Takes examples only through the scorer, and starts from the inputs themselves.

    Attributes:
        best: The example that leaves the pool least accurate.
        right: (N, M), each member's accuracy on `best`.
        witnesses: (N, M, ...), the example that leaves each member least accurate.
        right_alone: (N, M), each member's accuracy on its witness.
        finds: How many examples have fooled more members at once, or a member for the first time.
    """

    def __init__(self, scorer: Scorer, region: Region, labels: Tensor, earlier: Examples | None = None) -> None:
        self.scorer, self.region, self.labels = scorer, region, labels.to(region.centre.device)
        self.best = region.centre.clone()
        self.right = share_voting(scorer.votes(region, self.best), self.labels)
        self.witnesses = torch.stack([self.best] * self.right.shape[1], dim=1)
        self.right_alone = self.right.clone()
        self.finds = 0
        if earlier:
            self.include(earlier)

    @property
    def accuracy(self) -> Tensor:
        return self.right @ self.scorer.panel.probs

    @property
    def fooled(self) -> Tensor:
        """(N, M): the members that `best` fools."""
        return self.right < 0.5

    @property
    def foolable(self) -> Tensor:
        """(N, M): the members that some example fools."""
        return self.right_alone < 0.5

    def submit(self, rows: Tensor, x: Tensor) -> Tensor:
        """Score one example for each of `rows`, which may repeat. Return each member's accuracy on them."""
        if not len(rows):
            return self.right[:0]
        region = self.region[rows]
        x = region.snap(x)
        right = share_voting(self.scorer.votes(region, x), self.labels[rows])
        news = ((right < 0.5) & ~self.foolable[rows]).any(1)
        won = _improvements(rows, right @ self.scorer.panel.probs, self.accuracy)
        news[won] |= ((right[won] < 0.5) & ~self.fooled[rows[won]]).any(1)
        self.finds += len(rows[news].unique())
        self.best[rows[won]], self.right[rows[won]] = x[won], right[won]
        for member in range(right.shape[1]):
            won = _improvements(rows, right[:, member], self.right_alone[:, member])
            self.witnesses[rows[won], member], self.right_alone[rows[won], member] = (x[won], right[won, member])
        return right

    def include(self, earlier: Examples) -> None:
        device = self.best.device
        self.submit(torch.arange(len(self.best), device=device), earlier.adversarial.to(device))
        self.submit(earlier.witness_pairs[:, 0].to(device), earlier.witnesses.to(device))

    def examples(self) -> Examples:
        needed = self.right_alone < self.right
        return Examples(self.best, self.witnesses[needed], needed.nonzero())


def least_per_group(groups: Tensor, values: Tensor, count: int = 1) -> Tensor:
    """The positions of the `count` least values of each group."""
    order = values.argsort(stable=True)
    order = order[groups[order].argsort(stable=True)]
    ordered = groups[order]
    rank = torch.arange(len(order), device=order.device) - torch.searchsorted(ordered, ordered)
    return order[rank < count]


def _improvements(rows: Tensor, values: Tensor, current: Tensor) -> Tensor:
    least = least_per_group(rows, values)
    return least[values[least] < current[rows[least]] - TIE]
