"""Training settings, and the schedules that follow from them."""

import math
from dataclasses import dataclass

from advms.attacks.presets import Attack
from advms.data.augment import AUGMENTATIONS
from advms.errors import AdvmsError, require_choice, require_count

_IMAGES_PER_RUN = 250_000
_WARM_UP_SHARE = 0.1


@dataclass(frozen=True, kw_only=True)
class Recipe:
    """Everything that decides a member's weights, beside the data, the threat and the model."""

    epochs: int
    steps: int = 5
    batch_size: int = 64
    learning_rate: float = 2e-3
    ramp: float = 1 / 3
    augment: str
    seed: int = 0
    balance: bool = False

    def __post_init__(self) -> None:
        for count in ("epochs", "steps", "batch_size"):
            require_count(count, getattr(self, count))
        require_count("seed", self.seed, least=0)
        require_choice("augmentation", self.augment, AUGMENTATIONS)
        if not 0 < self.learning_rate < math.inf:
            raise AdvmsError(f"learning_rate must be a positive number, not {self.learning_rate!r}.")
        if not 0 <= self.ramp <= 1:
            raise AdvmsError(f"ramp is a share of the training, from 0 to 1, not {self.ramp!r}.")

    def radius_share(self, done: float) -> float:
        """The radius grows from zero, because a full attack on an untrained network can collapse it."""
        return min(1, done / self.ramp) if self.ramp else 1

    def attack(self, done: float) -> Attack:
        """Small radii need few steps, and a few shrinking steps climb higher than as many equal ones."""
        return Attack(rule="annealed", steps=max(1, int(self.steps * self.radius_share(done) ** 2)))

    def learning_rate_at(self, done: float) -> float:
        return self.learning_rate * min(done / _WARM_UP_SHARE, 1, 2 * (1 - done))


def default_epochs(rows: int) -> int:
    return min(40, max(4, round(_IMAGES_PER_RUN / rows)))
