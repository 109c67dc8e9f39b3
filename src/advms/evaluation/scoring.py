"""Verdicts. Nothing here trusts an attack: examples are checked, then run through the members as served."""

from dataclasses import dataclass

import torch
from torch import Tensor

from advms.attacks.panel import Panel
from advms.region import Region

SCORING_DRAWS = 32
_SEARCH_DRAWS = 4
_RANDOMNESS_ROWS = 16


@dataclass(frozen=True)
class Scorer:
    """Runs every member once or, if it is itself random, `SCORING_DRAWS` times."""

    panel: Panel
    random_members: tuple[int, ...]

    @classmethod
    def inspecting(cls, panel: Panel, probe: Tensor) -> "Scorer":
        """Find the members that answer the same input in different ways, and average their gradients too."""
        probe = probe[torch.arange(_RANDOMNESS_ROWS) % len(probe)]
        random = []
        for number, member in enumerate(panel.members):
            first, second = member.served_logits(probe), member.served_logits(probe)
            if (first - second).abs().max() > 1e-4 * first.abs().max():
                member.draws = _SEARCH_DRAWS
                random.append(number)
        return cls(panel, tuple(random))

    def votes(self, region: Region, x: Tensor) -> Tensor:
        """The class that each member answers, as (N, M, draws)."""
        _require_inside(region, x)
        return torch.stack([self._member_votes(number, x) for number in range(len(self.panel.members))], dim=1)

    def own_votes(self, region: Region, x: Tensor, members: Tensor) -> Tensor:
        """The class that one named member answers for each row, as (N, draws)."""
        _require_inside(region, x)
        votes = members.new_empty(len(x), self._draws)
        for number in members.unique().tolist():
            votes[members == number] = self._member_votes(number, x[members == number])
        return votes

    @property
    def _draws(self) -> int:
        return SCORING_DRAWS if self.random_members else 1

    def _member_votes(self, number: int, x: Tensor) -> Tensor:
        runs = self._draws if number in self.random_members else 1
        votes = [self.panel.members[number].served_logits(x).argmax(1) for _ in range(runs)]
        return torch.stack(votes, dim=1).expand(-1, self._draws)


def share_voting(votes: Tensor, classes: Tensor) -> Tensor:
    """How often each member answers the row's class: 0 or 1, unless the member is random."""
    return (votes == classes.reshape(-1, *[1] * (votes.ndim - 1))).float().mean(-1)


def _require_inside(region: Region, x: Tensor) -> None:
    if not region.contains(x).all():
        raise RuntimeError("An example lies outside the threat. This is a fault in advms; please report it.")
