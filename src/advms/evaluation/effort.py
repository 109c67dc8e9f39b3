"""How hard the audit tries."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Effort:
    """The audit's budgets.

    Attributes:
        short_steps: Steps of the first look at each trial.
        long_steps: Steps of each later round.
        rivals: The most wrong classes that are tried one by one.
        breadth: The share of the open trials that the first round starts with. It halves with each round.
        reach: A trial goes on if this many times the best gain seen would carry it over the boundary.
        least_rounds, most_rounds: Between these, rounds go on while they find examples.
        guesses: Random sets of members that are tried per input and round.
        queries: Of the longest gradient-free search.
    """

    name: str
    short_steps: int
    long_steps: int
    rivals: int
    breadth: float
    reach: float
    least_rounds: int
    most_rounds: int
    guesses: int
    queries: int


EFFORTS = {
    effort.name: effort
    for effort in (
        Effort(
            "quick", 5, 40, rivals=2, breadth=0.1, reach=1.0, least_rounds=1, most_rounds=3, guesses=0, queries=1000
        ),
        Effort(
            "default", 8, 64, rivals=4, breadth=0.3, reach=1.5, least_rounds=3, most_rounds=7, guesses=1, queries=5000
        ),
        Effort(
            "thorough",
            14,
            160,
            rivals=9,
            breadth=0.6,
            reach=2.0,
            least_rounds=5,
            most_rounds=12,
            guesses=3,
            queries=10000,
        ),
    )
}
