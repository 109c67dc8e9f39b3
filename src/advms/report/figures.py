"""Which figures a set of records allows: those of the AdvMS paper, and the audit's curves."""

from collections.abc import Iterator, Sequence
from typing import TypeVar

from advms.report.drawing import Chart, Lines, curves, trade_off
from advms.report.records import Record, grouped, widest
from advms.threat import format_radius

Part = TypeVar("Part")

CHART_NAMES = ("trade-off", "audit", "defences", "training-radius", "pool-size", "curves")
_BANDS = "Bands are 95% intervals."


def charts(records: Sequence[Record]) -> Iterator[Chart]:
    attacks = grouped(records, lambda record: record.attack)
    if len({record.pool for record in records}) > 1:
        yield _trade_off(attacks)
    # Compact copies would lie on their originals' curves.
    largest = max(records, key=lambda record: record.memory_bytes / record.members).weights
    records = [record for record in records if record.weights == largest]
    attacks = grouped(records, lambda record: record.attack)
    if len(_pools(records)) == 1:
        yield from _one_pool(attacks)
        return
    curving = {attack: kept for attack, group in attacks.items() if (kept := _with_curves(group))}
    yield from _against_parts(curving)
    yield from _one_factor_at_a_time(widest(curving))


def _one_pool(attacks: dict[str, list[Record]]) -> Iterator[Chart]:
    if panels := _filled({attack: _filled({"The pool": _with_curves(group)}) for attack, group in attacks.items()}):
        figure = curves(panels, min(3, len(panels)))
        yield Chart("curves", f"The pool as the attack radius grows. {_BANDS}", figure)


def _trade_off(attacks: dict[str, list[Record]]) -> Chart:
    radius = max(record.attack_radius for records in widest(attacks).values() for record in records)
    at_radius = {attack: [r for r in records if r.attack_radius == radius] for attack, records in attacks.items()}
    caption = (
        f"Robustness at attack radius {format_radius(radius)} against clean accuracy and memory, for M members. "
        "Vertical lines are 95% intervals."
    )
    return Chart("trade-off", caption, trade_off(widest(at_radius)))


def _against_parts(attacks: dict[str, list[Record]]) -> Iterator[Chart]:
    """AdvMS beside adversarial training alone and switching alone."""
    panels = {attack: lines for attack, records in attacks.items() if len(lines := _parts(records)) > 1}
    audits = {attack: lines for attack, lines in panels.items() if attacks[attack][0].audited}
    if audits:
        yield Chart("audit", f"AdvMS and its two parts, by the audit. {_BANDS}", curves(audits, len(audits)))
    if named := {attack: lines for attack, lines in panels.items() if attack not in audits}:
        figure = curves(named, 2 if len(named) == 4 else min(3, len(named)))
        yield Chart("defences", f"AdvMS and its two parts, under each attack. {_BANDS}", figure)


def _parts(records: list[Record]) -> Lines:
    pools = grouped(records, lambda record: record.pool[:2])
    radius, size = min((radius for radius, _ in pools if radius), default=0), max(size for _, size in pools)
    names = {
        (radius, size): f"AdvMS (M = {size}, trained at {format_radius(radius)})",
        (radius, 1): f"Adversarial training (at {format_radius(radius)})",
        (0, size): f"Switching (M = {size})",
    }
    return {name: pools[pool] for pool, name in names.items() if pool in pools and radius and size > 1}


def _one_factor_at_a_time(attacks: dict[str, list[Record]]) -> Iterator[Chart]:
    pools = {pool for records in attacks.values() for pool in _pools(records)}
    radii, sizes = sorted({radius for radius, _ in pools}), sorted({size for _, size in pools})

    def lines(attack: str, names: dict[tuple[float, int], str]) -> Lines:
        found = grouped(attacks[attack], lambda record: record.pool[:2])
        return {name: found[pool] for pool, name in names.items() if pool in found}

    if len(radii) > 1:
        by_radius = {(radius, sizes[-1]): f"Trained at {format_radius(radius)}" for radius in radii}
        if panels := _filled({attack: lines(attack, by_radius) for attack in attacks}):
            caption = f"The effect of the training radius, at M = {sizes[-1]}. {_BANDS}"
            yield Chart("training-radius", caption, curves(panels, min(3, len(panels))))
    if len(sizes) > 1:
        hardened = [radius for radius in radii if radius] or radii
        panels = {
            f"{attack}\ntrained at {format_radius(radius)}": lines(attack, {(radius, m): f"M = {m}" for m in sizes})
            for attack in attacks
            for radius in hardened
        }
        columns = len(hardened if len(hardened) > 1 else attacks)
        yield Chart("pool-size", f"The effect of the pool's size M. {_BANDS}", curves(_filled(panels), min(4, columns)))


def _filled(parts: dict[str, Part]) -> dict[str, Part]:
    return {name: part for name, part in parts.items() if part}


def _with_curves(records: list[Record]) -> list[Record]:
    """The records of pools that were attacked at several radii."""
    return [r for group in grouped(records, lambda record: record.pool).values() if len(group) > 1 for r in group]


def _pools(records: Sequence[Record]) -> set[tuple[float, int]]:
    return {record.pool[:2] for record in records}
