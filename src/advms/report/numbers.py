"""Numbers as people read them."""

from advms.evaluation.intervals import Interval


def percent(value: float | None) -> str:
    return "-" if value is None else f"{value:.1%}"


def span(interval: Interval | None) -> str:
    return "-" if interval is None else f"{100 * interval[0]:.1f} to {100 * interval[1]:.1f}"


def points(value: float | None) -> str:
    return "-" if value is None else f"{100 * value:.1f}"


def memory(count: float) -> str:
    """Three figures, rounded up so that the text can be given back as a budget that fits."""
    unit, size = next(((u, s) for u, s in (("GB", 10**9), ("MB", 10**6)) if count >= s), ("kB", 10**3))
    step = 10 ** max(0, len(str(int(count))) - 3)
    return f"{-(-count // step) * step / size:g} {unit}"


def duration(seconds: float) -> str:
    if seconds < 100:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 6000 else f"{seconds / 3600:.1f} h"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"
