"""Roughly how many gradients a job takes for each test row, and how long a gradient takes."""

import time

from advms.attacks.presets import Attack
from advms.attacks.run import attack
from advms.data.dataset import to_model_space
from advms.evaluation.effort import Effort
from advms.training.job import Training

# A float32 forward pass, which costs about as much as a fast gradient.
SCORING = 1.0
# The audit's cost depends on the model. These are usual for the paper's networks, small batches included.
_AUDIT_ALONE, _AUDIT_PER_JOINT_MEMBER = 0.8, 0.4
_ARC_GRADIENTS_PER_MEMBER = 5
_TIMED_ROWS, _TIMED_STEPS = 64, 4


def alone(plan: Attack | Effort) -> float:
    return _AUDIT_ALONE * plan.long_steps if isinstance(plan, Effort) else _search(plan, 1)


def together(plan: Attack | Effort, members: int) -> float:
    if isinstance(plan, Effort):
        return members * (members * SCORING + _AUDIT_PER_JOINT_MEMBER * plan.long_steps * (members > 1))
    return 2 * members * SCORING + (0 if plan.knowledge == "member" else _search(plan, members))


def seconds_per_gradient(training: Training) -> float:
    module, rows = training.fresh_module(0), training.data.train.first(_TIMED_ROWS)
    x, threat = to_model_space(rows.stored[:]), training.threat

    def timed(steps: int) -> float:
        started = time.perf_counter()
        attack(module, x, rows.y, threat, steps=steps, device=training.device, precision=training.precision).cpu()
        return time.perf_counter() - started

    timed(1)
    return timed(_TIMED_STEPS) / (_TIMED_STEPS * len(x))


def _search(plan: Attack, members: int) -> float:
    draws = {"draw": 1, "eot": plan.draws}.get(plan.knowledge)
    asked = members * (1 - (1 - 1 / members) ** draws) if draws else members
    return plan.steps * plan.restarts * asked * (_ARC_GRADIENTS_PER_MEMBER if plan.rule == "arc" else 1)
