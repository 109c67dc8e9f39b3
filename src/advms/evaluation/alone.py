"""Which members can be fooled on each input, when each is attacked alone."""

from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from advms.attacks.square import stripes
from advms.evaluation.effort import Effort
from advms.evaluation.rounds import in_waves, play_round, until_dry
from advms.evaluation.trials import Hunt, Trials

_SQUARE_PROBES = 6
# Against sound gradients, a short Square search mostly gains a fraction of what they do. A stricter test would save
# time on some smooth networks, but it also skips Square on partly masked ones.
_CLOSE_BEHIND, _CLEAR_LEAD = 0.8, 1.2
_NOISE = 0.02
# A pair stays in the last push if this many turns at the best gain would carry it over.
_TURNS_AHEAD = 3


class Alone:
    """One trial for each pair of input and member that is not fooled yet."""

    def __init__(self, hunt: Hunt, effort: Effort) -> None:
        self._hunt, self._effort, self._ledger = hunt, effort, hunt.ledger
        members, rows = (~self._ledger.foolable).T.nonzero().unbind(1)
        sets = torch.eye(len(hunt.panel.members), dtype=torch.bool, device=rows.device)[members]
        self._trials = Trials.starting(rows, sets, self._ledger.region.centre[rows])
        inputs = torch.arange(len(self._ledger.best), device=rows.device)
        everyone = Trials.starting(inputs, ~self._ledger.foolable, self._ledger.region.centre)
        self._clean = hunt.logits(everyone)[rows, members]
        self._trials.margins[:] = self._clean.amax(1)

    def screen(self) -> None:
        """A short attack towards any class, then towards each class that looks within reach."""
        hunt, trials, steps = self._hunt, self._trials, self._effort.short_steps
        trials.take_better(
            torch.arange(len(trials), device=trials.rows.device), hunt.ascend(hunt.restarted(trials), steps)
        )
        ranked = self._clean.topk(min(self._effort.rivals, hunt.panel.classes - 1))
        for margins, rivals in zip(ranked.values.T, ranked.indices.T, strict=True):
            within_reach = margins + (1 + self._effort.reach) * self._gains > 0
            chosen = (self._open(trials) & within_reach).nonzero()[:, 0]
            trials.take_better(chosen, hunt.ascend(hunt.restarted(trials[chosen]), steps, rivals[chosen]))

    def press(self) -> int:
        """Long attacks on the nearest pairs. Return the finds of the last round."""
        hunt, effort = self._hunt, self._effort
        return until_dry(hunt, effort, lambda number: play_round(hunt, effort, number, self._trials, self._open))

    def search_blind(self, masked: bool) -> int:
        """Square, for longer and on more pairs while it finds what gradients missed. Return its finds."""
        trials, effort = self._trials, self._effort
        before = int(self._open(trials).sum())
        lead = torch.inf if masked else self._lead_of_square(effort.queries // 25)
        if lead > _CLEAR_LEAD:
            in_waves(trials, self._open, partial(self._square, queries=effort.queries // 25), masked, effort.reach)
        if lead > _CLOSE_BEHIND:
            for queries in (effort.queries // 5, effort.queries):
                finds = self._ledger.finds
                in_waves(trials, self._open, partial(self._square, queries=queries), 0, effort.reach)
                if finds == self._ledger.finds:
                    break
            self._push_nearest()
        return before - int(self._open(trials).sum())

    def _push_nearest(self) -> None:
        """Square and gradients take turns on the nearest pairs: each moves on from points where the other is stuck."""
        hunt, trials, effort = self._hunt, self._trials, self._effort
        waiting = self._open(trials).nonzero()[:, 0]
        near = waiting[trials.margins[waiting].argsort(descending=True, stable=True)[: self._crowd]]
        for _ in range(effort.most_rounds):
            if not len(near):
                break
            outcome = hunt.polish(hunt.grope(trials[near], effort.queries // 10), effort.long_steps // 2)
            gain = (outcome.margins - trials.margins[near]).max()
            trials.take_better(near, outcome)
            near = near[self._open(trials)[near] & (trials.margins[near] > -_TURNS_AHEAD * gain)]

    @property
    def _crowd(self) -> int:
        return max(_SQUARE_PROBES, round(self._effort.breadth / 10 * len(self._trials)))

    def _lead_of_square(self, queries: int) -> float:
        """Its best gain as a multiple of the gradients', on the nearest pairs and where gradients gained least."""
        waiting, gains = self._open(self._trials).nonzero()[:, 0], self._gains
        nearest = self._trials.margins[waiting].argsort(descending=True)[:_SQUARE_PROBES]
        chosen = waiting[torch.cat([nearest, gains[waiting].argsort()[:_SQUARE_PROBES]]).unique()]
        outcome = self._square(self._trials[chosen], queries)
        own_gains = gains[chosen] + outcome.margins - self._trials.margins[chosen]
        self._trials.take_better(chosen, outcome)
        return float((own_gains / (gains[chosen] + _NOISE)).max()) if len(chosen) else 0

    def _square(self, trials: Trials, queries: int) -> Trials:
        if not len(trials):
            return trials
        start = stripes(self._ledger.region[trials.rows], self._hunt.generator)
        return self._hunt.grope(replace(trials, x=start), queries)

    @property
    def _gains(self) -> Tensor:
        return self._trials.margins - self._clean.amax(1)

    def _open(self, trials: Trials) -> Tensor:
        return (trials.sets & ~self._ledger.foolable[trials.rows]).any(1)
