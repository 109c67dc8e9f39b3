"""An attack as a value, and the attacks that have names."""

from dataclasses import dataclass, fields, replace
from typing import Any

from advms.attacks.losses import LOSSES
from advms.errors import AdvmsError, require_choice, require_count
from advms.threat import parse_radius

KNOWLEDGE = ("member", "draw", "eot", "exact")
RULES = ("fixed", "annealed", "auto", "square", "arc")


@dataclass(frozen=True)
class Attack:
    """How to search for adversarial inputs.

    Attributes:
        name: What results call it.
        loss: "cross-entropy", "margin", "probability" or "hinge".
        rule: "fixed" steps, "annealed" steps that shrink to zero, Auto-PGD's "auto" steps,
            or the "square" or "arc" search.
        steps: Steps per restart; for "square", queries.
        step_size: In the input's units, as a number or text such as "2/255". The default follows the radius.
        restarts: Runs from different random starts, of which each input keeps the worst.
        random_start: Start at a random allowed point instead of the input itself.
        knowledge: Whose gradient each step follows: one fixed "member", a fresh "draw", the mean of
            `draws` draws ("eot"), or the "exact" expectation.
        draws: Draws per step for "eot".
        member: The member's number for "member".
    """

    name: str = "pgd"
    loss: str = "cross-entropy"
    rule: str = "fixed"
    steps: int = 100
    step_size: float | str | None = None
    restarts: int = 1
    random_start: bool = True
    knowledge: str = "exact"
    draws: int = 10
    member: int = 0

    def __post_init__(self) -> None:
        require_choice("loss", self.loss, LOSSES)
        require_choice("rule", self.rule, RULES)
        require_choice("knowledge", self.knowledge, KNOWLEDGE)
        for count in ("steps", "restarts", "draws"):
            require_count(count, getattr(self, count))
        require_count("member", self.member, least=0)
        if self.step_size is not None:
            object.__setattr__(self, "step_size", parse_radius(self.step_size, "step size"))
        if self.rule not in ("fixed", "annealed") and self.knowledge in ("draw", "eot"):
            raise AdvmsError(f"{self.name} compares points exactly, so its knowledge must be exact or member.")

    @property
    def gradients(self) -> int:
        """Roughly how many each row takes from a member."""
        return 0 if self.rule == "square" else self.steps * self.restarts

    def step_length(self, eps: float, norm: str) -> float:
        if self.step_size is not None:
            return float(self.step_size)
        if self.rule == "auto":
            return 2 * eps
        if self.rule == "annealed":
            return eps * min(2, (1 + self.steps) / 2)
        if self.rule == "arc":
            return eps if norm == "linf" else eps / 4
        # Short attacks need longer steps to cross the region from a random start.
        return eps * min(1, max(0.25, 2.5 / self.steps))

    def __str__(self) -> str:
        knowledge = {
            "member": f"member {self.member} alone",
            "draw": "one draw per step",
            "eot": f"EOT with {self.draws} draws",
            "exact": "exact expectation",
        }[self.knowledge]
        restarts = f", {self.restarts} restarts" if self.restarts > 1 else ""
        return f"{self.name.upper()}{f'-{self.steps}' if self.steps > 1 else ''}, {knowledge}{restarts}"


PRESETS = {
    attack.name: attack
    for attack in (
        Attack("fgsm", steps=1, random_start=False),
        Attack("pgd"),
        Attack("cw-pgd", loss="margin"),
        Attack("apgd", loss="probability", rule="auto"),
        Attack("square", loss="hinge", rule="square", steps=5000),
        Attack("arc", loss="margin", rule="arc", steps=20, random_start=False),
    )
}


# The AdvMS paper's six, each as a preset and a kind of knowledge. All are targeted.
PAPER_ATTACKS = [(name, knowledge) for knowledge in ("draw", "eot") for name in ("fgsm", "pgd", "cw-pgd")]


def resolve_attack(attack: str | Attack, options: dict[str, Any], targeted: bool) -> Attack:
    """A preset or an `Attack`, with some of its fields replaced."""
    if not isinstance(attack, Attack):
        require_choice("attack", attack, PRESETS)
        attack = PRESETS[attack]
    for option in options:
        require_choice("attack option", option, (field.name for field in fields(Attack)))
    attack = replace(attack, **options)
    for option, knowledge in (("draws", "eot"), ("member", "member")):
        if option in options and attack.knowledge != knowledge:
            raise AdvmsError(f"{option} has no effect unless knowledge is {knowledge!r}.")
    if targeted and attack.rule == "arc":
        raise AdvmsError("ARC has no targeted form.")
    return attack
