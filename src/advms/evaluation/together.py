"""The heaviest set of members that one example can fool on each input."""

from dataclasses import replace

import torch
from torch import Tensor

from advms.evaluation.effort import Effort
from advms.evaluation.ledger import TIE, least_per_group
from advms.evaluation.rounds import play_round, until_dry
from advms.evaluation.trials import Hunt, Trials
from advms.region import per_row

_FINALISTS_PER_INPUT = 2


class Together:
    """Trials on sets of members. Only sets that would beat an input's best example are worth gradients."""

    def __init__(self, hunt: Hunt, effort: Effort) -> None:
        self._hunt, self._effort, self._ledger, self._probs = hunt, effort, hunt.ledger, hunt.panel.probs
        self._grown_from = torch.zeros_like(self._ledger.foolable)
        self._finalists = self._from_best(torch.zeros_like(self._grown_from))

    def rush(self) -> None:
        """A short attack on all members at once settles the easy inputs."""
        everyone = (self._probs > 0).expand_as(self._grown_from)
        self._hunt.ascend(self._from_best(everyone), self._effort.short_steps // 2)

    def whittle(self) -> None:
        """Attack all foolable members, towards any class and each likely one, and drop the hardest in turn."""
        trials = self._from_best(self._foolable)
        self._descend(trials, None)
        trials = trials[self._open(trials)]
        for rivals in self._likely_classes(trials).T:
            still = self._open(trials)
            self._descend(self._hunt.restarted(trials[still]), rivals[still])

    def press(self) -> int:
        """Rounds of new sets, and long attacks on the nearest. Return the finds of the last round."""

        def play(number: int) -> None:
            self._grow()
            for _ in range(self._effort.guesses):
                self._guess()
            play_round(self._hunt, self._effort, number, self._finalists, self._open)

        return until_dry(self._hunt, self._effort, play)

    def search_blind(self, masked: bool) -> None:
        """Where gradients are only partly masked, a short search must first show that Square finds something."""
        finds = self._ledger.finds
        if not masked:
            self._hunt.grope(self._from_best(self._foolable), self._effort.queries // 25)
        if masked or self._ledger.finds > finds:
            self._hunt.grope(self._from_best(self._foolable), self._effort.queries // 5)

    def _descend(self, trials: Trials, rivals: Tensor | None) -> None:
        size = 1.0
        while len(trials):
            trials = self._hunt.ascend(trials, self._effort.short_steps, rivals, size)
            self._nominate(trials)
            hardest = (trials.burdens / self._probs).where(trials.sets, -1).argmax(1, keepdim=True)
            trials = replace(trials, sets=trials.sets.scatter(1, hardest, False))
            still = self._open(trials)
            trials, rivals, size = trials[still], None if rivals is None else rivals[still], 0.5

    def _grow(self) -> None:
        """Add each other foolable member to those that the best example fools, until that stops paying."""
        while (changed := (self._ledger.fooled != self._grown_from).any(1)).any():
            self._grown_from = fooled = self._ledger.fooled
            rows, members = (self._foolable & ~fooled & changed[:, None]).nonzero().unbind(1)
            sets = (fooled[rows] & (self._probs > 0)).scatter(1, members[:, None], True)
            self._nominate(
                self._hunt.ascend(Trials.starting(rows, sets, self._ledger.best[rows]), self._effort.short_steps)
            )

    def _guess(self) -> None:
        """A random set that is just heavy enough, from a random blend of its members' own examples."""
        rows = self._from_best(self._foolable).rows
        lots = torch.rand(len(rows), len(self._probs), generator=self._hunt.generator).to(rows.device)
        order = lots.where(self._foolable[rows], 2).argsort(1)
        weight_before = self._probs[order].cumsum(1) - self._probs[order]
        needed = weight_before <= 1 - self._ledger.accuracy[rows, None] + TIE
        sets = torch.zeros_like(needed).scatter(1, order, needed) & self._foolable[rows]
        blend = (lots + 1e-3) * sets
        witnesses = self._ledger.witnesses[rows]
        x = (witnesses * per_row(blend / blend.sum(1, keepdim=True), witnesses)).sum(1)
        trials = Trials.starting(rows, sets, self._ledger.region[rows].project(x))
        self._nominate(self._hunt.ascend(trials, self._effort.short_steps))

    def _nominate(self, trials: Trials) -> None:
        finalists = Trials.joined([self._finalists, trials])
        finalists = finalists[self._open(finalists)]
        self._finalists = finalists[least_per_group(finalists.rows, -finalists.margins, _FINALISTS_PER_INPUT)]

    def _likely_classes(self, trials: Trials) -> Tensor:
        """The wrong classes that the set's members lean to on their own examples, likeliest first."""
        votes = trials.x.new_zeros(len(trials), self._hunt.panel.classes)
        for number, own in enumerate(torch.eye(len(self._probs), dtype=torch.bool, device=votes.device)):
            alone = replace(trials, sets=trials.sets & own, x=self._ledger.witnesses[trials.rows, number])
            votes += self._hunt.logits(alone)[:, number].softmax(1).nan_to_num(0)
        votes.scatter_(1, self._ledger.labels[trials.rows, None], -1)
        return votes.topk(min((self._effort.rivals + 2) // 2, votes.shape[1] - 1)).indices

    def _from_best(self, sets: Tensor) -> Trials:
        trials = Trials.starting(torch.arange(len(sets), device=sets.device), sets, self._ledger.best)
        return trials[self._open(trials)]

    @property
    def _foolable(self) -> Tensor:
        return self._ledger.foolable & (self._probs > 0)

    def _open(self, trials: Trials) -> Tensor:
        return trials.sets.float() @ self._probs > self._ledger.fooled[trials.rows].float() @ self._probs + TIE
