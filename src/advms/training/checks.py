"""The robustness check on held-out training rows, which picks a member's best epoch."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from advms.attacks.presets import Attack
from advms.seeds import generator_for
from advms.threat import Threat
from advms.training.learner import Learner

CHECK_ATTACK = Attack(rule="annealed", steps=10)
# A short attack works worse on some epochs than on others, which can pass for a few points of robustness.
_LEAST_LEAD = 0.03


@dataclass(frozen=True)
class Check:
    clean_accuracy: float
    robust_accuracy: float
    collapsed: bool

    def replaces(self, best: "Check", rows: int) -> bool:
        """A later epoch wins unless it is worse by more than the check's own noise."""
        if self.collapsed != best.collapsed:
            return best.collapsed
        noise = math.sqrt(rows * best.robust_accuracy * (1 - best.robust_accuracy) + 1) / rows
        return self._score >= best._score - max(noise, _LEAST_LEAD)

    @property
    def fault(self) -> str | None:
        if self.collapsed:
            return "collapsed: it answers one class whatever the input. Use more epochs, a smaller radius or balance"
        if self.robust_accuracy < 0.05 * self.clean_accuracy:
            return "has almost no robustness on held-out rows. Use more attack steps or a smaller radius"
        return None

    @property
    def _score(self) -> float:
        # Clean accuracy counts a little, or a nearly constant model would beat a weakly robust one.
        return self.robust_accuracy + self.clean_accuracy / 4


def run_check(learner: Learner, x: Tensor, y: Tensor, threat: Threat, seen: tuple[Tensor, Tensor]) -> Check:
    """`seen` holds some rows that were learnt from, since a small set holds out too few to show a collapse."""
    answers = learner.predict(x)
    attacked = learner.predict(learner.attack(CHECK_ATTACK, x, y, threat, generator_for("check")))
    all_answers, all_labels = torch.cat([answers, learner.predict(seen[0])]), torch.cat([y, seen[1]])
    collapsed = bool(all_answers.bincount().max() >= 0.99 * len(all_labels) > all_labels.bincount().max())
    right = answers == y
    return Check(int(right.sum()) / len(y), int((right & (attacked == y)).sum()) / len(y), collapsed)
