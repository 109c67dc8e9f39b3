"""Training settings, the named sets of them, and the schedules that follow from them."""

import math
from dataclasses import asdict, dataclass
from typing import Any, NamedTuple

from advms.attacks.presets import Attack
from advms.data.augment import AUGMENTATIONS
from advms.errors import AdvmsError, require_choice, require_count

_WARM_UP_SHARE = 0.1


class Budget(NamedTuple):
    """How many rows a recipe shows, within what numbers of epochs, and how many attack steps each row gets.

    `stride` is the first step's length in radii, if it is not the attack's own.
    """

    rows: int
    least_epochs: int
    most_epochs: int
    steps: int
    stride: float | None = None

    def epochs(self, rows: int) -> int:
        return min(self.most_epochs, max(self.least_epochs, round(self.rows / rows)))


DEFAULT_RECIPE, PAPER_RECIPE = "default", "paper"
RECIPES = {
    "fast": Budget(170_000, 2, 20, steps=4, stride=1.25),
    DEFAULT_RECIPE: Budget(400_000, 4, 40, steps=5, stride=1.25),
    "strong": Budget(1_000_000, 8, 80, steps=8),
    PAPER_RECIPE: Budget(250_000, 4, 40, steps=5),
}


@dataclass(frozen=True, kw_only=True)
class Recipe:
    """Everything that decides a member's weights, beside the data, the threat and the model."""

    recipe: str
    epochs: int
    steps: int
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

    @property
    def uses_muon(self) -> bool:
        return self.recipe != PAPER_RECIPE

    def stored(self) -> dict[str, Any]:
        """A pool that names no recipe has the paper's."""
        return {name: value for name, value in asdict(self).items() if (name, value) != ("recipe", PAPER_RECIPE)}

    def radius_share(self, done: float) -> float:
        """The radius grows from zero, because a full attack on an untrained network can collapse it."""
        return min(1, done / self.ramp) if self.ramp else 1

    def steps_at(self, done: float) -> int:
        """Small radii need few steps."""
        return max(1, int(self.steps * self.radius_share(done) ** 2))

    def attack(self, done: float, eps: float) -> Attack:
        """A few shrinking steps climb higher than as many equal ones. Runs of one or two keep their own length."""
        stride = RECIPES[self.recipe].stride if self.steps > 2 else None
        return Attack(rule="annealed", steps=self.steps_at(done), step_size=stride and stride * eps)

    def learning_rate_at(self, done: float) -> float:
        return self.learning_rate * min(done / _WARM_UP_SHARE, 1, 2 * (1 - done))


def recipe_in(settings: dict[str, Any]) -> str:
    """The recipe's name, from a pool's training settings."""
    return str(settings.get("recipe", PAPER_RECIPE))
