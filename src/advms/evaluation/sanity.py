"""What an evaluation noticed about its own reliability, and how to say it."""

from dataclasses import dataclass

from advms.evaluation.scoring import SCORING_DRAWS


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

    def shows_masking(self, pairs: int) -> bool:
        """A stray find is normal. Beating gradients on 1% of all pairs, and on several, is not."""
        return self.missed_by_gradients >= max(3, pairs / 100)


def caveats(tally: Tally, pairs: int, masked: list[int], random: tuple[int, ...], audited: bool) -> tuple[str, ...]:
    notes = []
    if masked:
        action = "A gradient-free search took over" if audited else "The audit adds a gradient-free search"
        notes.append(
            f"Gradients are masked: they are zero, NaN or absent for {_members(masked)}. {action}, but an attack "
            "written for this model may find more."
        )
    elif tally.shows_masking(pairs):
        notes.append(
            f"Gradients are partly masked: a gradient-free search fooled a member {tally.missed_by_gradients} times "
            "where gradients had failed. It was given more budget, but a longer search may find more."
        )
    if random:
        notes.append(
            f"The answers of {_members(list(random))} vary for one input. Gradients were averaged, and the "
            f"figures are estimates from {SCORING_DRAWS} runs per input, not exact expectations."
        )
    if tally.late_finds:
        notes.append(
            f"The search was still finding examples when its budget ran out ({tally.late_finds} in the last round), "
            "so the true figures may be lower. A higher effort searches longer."
        )
    return tuple(notes)


def _members(numbers: list[int]) -> str:
    return f"member{'s' * (len(numbers) > 1)} {', '.join(map(str, numbers))}"
