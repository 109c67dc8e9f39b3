"""A trial is one attempt to fool a set of members on one input. The audit is a tournament of them."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, fields, replace

import torch
from torch import Tensor

from advms.attacks.joint import BalancedSteps, JointSource
from advms.attacks.loop import Record, climb
from advms.attacks.losses import aim_away, aim_between, hinge, log_odds
from advms.attacks.rules import AnnealedSteps, AutoSteps, Rule
from advms.attacks.sources import Source
from advms.attacks.square import square_search
from advms.evaluation.ledger import Ledger
from advms.region import Region, per_row

ANY_CLASS = -1
# Most windows bring no gain, so little is lost by trying several at once, and a call on a few rows is mostly overhead.
_FULL_BATCH, _MOST_TRIES, _FEWEST_SQUARE_STEPS = 48, 8, 64


@dataclass(frozen=True)
class Trials:
    """Many trials, one per row of each tensor.

    Attributes:
        rows: Which input.
        sets: (T, M), the members to fool.
        x: The best point so far.
        margins: The lowest margin of the set there. It is positive when all of them are fooled.
        burdens: (T, M), how much each member held the others back in the last joint search.
    """

    rows: Tensor
    sets: Tensor
    x: Tensor
    margins: Tensor
    burdens: Tensor

    @classmethod
    def starting(cls, rows: Tensor, sets: Tensor, x: Tensor) -> "Trials":
        return cls(rows, sets, x, x.new_full((len(x),), -torch.inf), sets.float())

    @classmethod
    def joined(cls, parts: Iterable["Trials"]) -> "Trials":
        return cls(*map(torch.cat, zip(*(part._columns for part in parts), strict=True)))

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, chosen: Tensor | slice) -> "Trials":
        return Trials(*(column[chosen] for column in self._columns))

    @property
    def joint(self) -> bool:
        return bool((self.sets.sum(1) > 1).any())

    def take_better(self, chosen: Tensor, outcome: "Trials") -> None:
        """Keep the points of `outcome`, a later run of the `chosen` trials, that come closer."""
        better = outcome.margins > self.margins[chosen]
        self.x[chosen[better]], self.margins[chosen[better]] = outcome.x[better], outcome.margins[better]

    @property
    def _columns(self) -> list[Tensor]:
        return [getattr(self, field.name) for field in fields(self)]


class Hunt:
    """Runs trials. A trial stops once the ledger confirms it, and the ledger gets every partial success too."""

    def __init__(self, ledger: Ledger, generator: torch.Generator) -> None:
        self.ledger, self.generator, self.panel = ledger, generator, ledger.scorer.panel

    def restarted(self, trials: Trials) -> Trials:
        return replace(trials, x=self.ledger.region[trials.rows].sample(self.generator))

    def logits(self, trials: Trials) -> Tensor:
        """(T, M, classes): each logit minus the label's. The label and members outside the set get minus infinity."""
        logits = trials.x.new_full((*trials.sets.shape, self.panel.classes), -torch.inf)
        for number, member in enumerate(self.panel.members):
            if (chosen := trials.sets[:, number]).any():
                own, labels = member.logits(trials.x[chosen]), self.ledger.labels[trials.rows[chosen], None]
                logits[chosen, number] = (own - own.gather(1, labels)).scatter(1, labels, -torch.inf)
        return logits

    def leading_rivals(self, trials: Trials) -> Tensor:
        return self.logits(trials).argmax(2)

    def ascend(
        self, trials: Trials, steps: int, rivals: Tensor | None = None, size: float = 1, auto: bool = False
    ) -> Trials:
        """Follow gradients towards `rivals`: a class per trial or per member, or any wrong class.

        `size` is the first step, in radii. `auto` takes Auto-PGD's steps, on single members.
        """
        size *= self.ledger.region.threat.eps
        classes = torch.full_like(trials.rows, ANY_CLASS) if rivals is None else rivals
        classes = per_row(classes, trials.sets).expand_as(trials.sets)

        def search(rows: slice, part: Trials, region: Region, goal: Tensor, record: Record) -> None:
            labels = self.ledger.labels[part.rows]
            steer = torch.stack([aim_between(each, labels, self.panel.classes) for each in classes[rows].T], dim=1)
            source = (JointSource if part.joint else Source)(self.panel, log_odds, goal, part.sets.float(), steer)
            rule: Rule
            if part.joint:
                rule = BalancedSteps(region, part.sets, steps, size)
            else:
                rule = AutoSteps(region, steps, 2 * size) if auto else AnnealedSteps(region, steps, size)
            climb(source, region, rule, part.x, steps, record)
            if isinstance(rule, BalancedSteps):
                part.burdens[:] = rule.weights

        return self._run(trials, search)

    def polish(self, trials: Trials, steps: int) -> Trials:
        """Short steps from the best points so far."""
        return self.ascend(trials, steps, self.leading_rivals(trials), size=0.5)

    def grope(self, trials: Trials, queries: int) -> Trials:
        """Search without gradients."""

        def search(rows: slice, part: Trials, region: Region, goal: Tensor, record: Record) -> None:
            source = Source(self.panel, hinge, goal, part.sets * self.panel.probs.clamp_min(1e-6))
            to_fill_a_batch = _FULL_BATCH // int(part.sets.sum(0).max())
            tries = max(1, min(to_fill_a_batch, _MOST_TRIES, queries // _FEWEST_SQUARE_STEPS))
            square_search(source, region, record, queries, self.generator, tries)

        return self._run(trials, search)

    def _run(self, trials: Trials, search: Callable[[slice, Trials, Region, Tensor, Record], None]) -> Trials:
        outcome = replace(trials, x=trials.x.clone(), margins=trials.margins.clone(), burdens=trials.burdens.clone())
        for rows in self.panel.chunks(trials.x):
            part = outcome[rows]

            def confirm(chosen: Tensor, x: Tensor, part: Trials = part) -> Tensor:
                return ((self.ledger.submit(part.rows[chosen], x) < 0.5) | ~part.sets[chosen]).all(1)

            record, goal = (Record(part.x, confirm), aim_away(self.ledger.labels[part.rows], self.panel.classes))
            search(rows, part, self.ledger.region[part.rows], goal, record)
            part.x[:], part.margins[:] = record.x, record.margins.where(part.sets, torch.inf).amin(1)
            # The search's logits may be rounded, so members that are all but fooled are scored too.
            promising = record.active & (part.sets & (record.margins > -0.05)).any(1)
            self.ledger.submit(part.rows[promising], part.x[promising])
        return outcome
