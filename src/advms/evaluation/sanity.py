"""What an evaluation noticed about its own reliability, and how to say it."""

from collections.abc import Iterator
from dataclasses import dataclass

from advms.evaluation.scoring import SCORING_DRAWS, Scorer


@dataclass
class Tally:
    """Counts from a search, added up over its runs of rows.

    Attributes:
        missed_by_gradients: Pairs of input and member that only the gradient-free search fooled.
        late_finds: Examples from a last round, after which the budget allowed no other.
    """

    gradients: int = 0
    queries: int = 0
    missed_by_gradients: int = 0
    late_finds: int = 0

    def add(self, other: "Tally") -> None:
        for name, count in vars(other).items():
            setattr(self, name, getattr(self, name) + count)


@dataclass(frozen=True)
class Doubts:
    """Reasons not to take a finished evaluation at its word."""

    scorer: Scorer
    tally: Tally
    inputs: int
    audited: bool

    @property
    def gradients_masked(self) -> bool:
        """A stray find without gradients is normal. Finds on 1% of all pairs, and on several, are not."""
        members = self.scorer.panel.members
        many = max(3, self.inputs * len(members) / 100)
        return any(member.masked for member in members) or self.tally.missed_by_gradients >= many

    def in_words(self) -> Iterator[str]:
        members = list(enumerate(self.scorer.panel.members))
        if masked := [number for number, member in members if member.masked]:
            action = "A gradient-free search took over" if self.audited else "The audit adds a gradient-free search"
            yield (
                f"Gradients are masked: they are zero, NaN or absent for {_members(masked)}. {action}, but an "
                "attack written for this model may find more."
            )
        elif self.gradients_masked:
            yield (
                f"Gradients are partly masked: a gradient-free search fooled a member {self.tally.missed_by_gradients} "
                "times where gradients had failed. It was given more budget, but a longer search may find more."
            )
        if random := list(self.scorer.random_members):
            yield (
                f"The answers of {_members(random)} vary for one input. Gradients were averaged, and the figures "
                f"are estimates from {SCORING_DRAWS} runs per input, not exact expectations."
            )
        if unclear := [number for number, member in members if member.may_be_probability]:
            yield (
                f"The one output of {_members(unclear)} stayed between 0 and 1, and was read as a logit. If it is a "
                "probability these figures are wrong: return the logit instead."
            )
        if self.tally.late_finds:
            yield (
                f"The search was still finding examples when its budget ran out ({self.tally.late_finds} in the last "
                "round), so the true figures may be lower. A higher effort searches longer."
            )


def _members(numbers: list[int]) -> str:
    return f"member{'s' * (len(numbers) > 1)} {', '.join(map(str, numbers))}"
