"""Spending long searches only on the trials that they might win."""

from collections.abc import Callable

from torch import Tensor

from advms.evaluation.effort import Effort
from advms.evaluation.trials import Hunt, Trials

Search = Callable[[Trials], Trials]
StillOpen = Callable[[Trials], Tensor]

_SMALLEST_FIRST_WAVE = 12
# A trial stops when it succeeds, so it could have gained more than it shows.
_UNSEEN_GAIN = 1.3


def in_waves(trials: Trials, still_open: StillOpen, search: Search, share: float, reach: float) -> None:
    """Run `search` on the nearest `share` of the trials, then on all that its gains put within reach."""
    waiting = still_open(trials).nonzero()[:, 0]
    waiting = waiting[trials.margins[waiting].argsort(descending=True, stable=True)]
    count, gain = max(_SMALLEST_FIRST_WAVE, round(share * len(waiting))), 0.0
    while len(wave := waiting[:count]):
        outcome = search(trials[wave])
        gains = (outcome.margins - trials.margins[wave]).nan_to_num(0)
        gain = max(gain, float(gains.where(outcome.margins <= 0, _UNSEEN_GAIN * gains).max()))
        trials.take_better(wave, outcome)
        waiting = waiting[count:]
        waiting = waiting[still_open(trials)[waiting]]
        count = int((trials.margins[waiting] > -reach * gain).sum())


def play_round(hunt: Hunt, effort: Effort, number: int, trials: Trials, still_open: StillOpen) -> None:
    """The kinds of search take turns, since which one wins differs from model to model."""
    # A joint step costs several gradients, and starts from members that are known to be foolable.
    steps = effort.long_steps // 2 if trials.joint else effort.long_steps
    kinds: list[Search] = [
        lambda wave: hunt.polish(wave, steps // 3),
        lambda wave: hunt.ascend(hunt.restarted(wave), steps, auto=True),
        lambda wave: hunt.ascend(wave, steps, hunt.leading_rivals(wave)),
        lambda wave: hunt.ascend(hunt.restarted(wave), steps, hunt.leading_rivals(wave)),
    ]
    in_waves(trials, still_open, kinds[number % len(kinds)], effort.breadth / 2**number, effort.reach)


def until_dry(hunt: Hunt, effort: Effort, play: Callable[[int], None]) -> int:
    """Play rounds while they find examples. Return the finds of the last one."""
    for number in range(effort.most_rounds):
        before = hunt.ledger.finds
        play(number)
        finds = hunt.ledger.finds - before
        if not finds and number + 1 >= effort.least_rounds:
            break
    return finds
