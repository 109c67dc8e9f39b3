"""A sweep's pools as a table for a terminal."""

from collections.abc import Sequence

from advms.report.numbers import memory, percent, points, span
from advms.report.records import Record
from advms.report.summary import table
from advms.threat import format_radius


def pools_table(pools: Sequence[Record], marked: Record) -> str:
    heading = ("", "Members", "Trained at", "Memory", "Clean", "Robust", "95% interval", "Switching earned")
    rows = [
        (
            "*" * (r == marked),
            r.size_name,
            format_radius(r.pool[0]),
            memory(r.memory_bytes),
            percent(r.clean_accuracy),
            percent(r.robust_accuracy),
            span(r.robust_interval),
            points(r.switching_gain if r.members > 1 else None),
        )
        for r in pools
    ]
    baseline = f"\nAlways answering the largest class would score {percent(marked.majority_accuracy)}."
    return table([heading, *rows], "<>>>>>>>") + baseline * marked.imbalanced


def verdict(record: Record) -> str:
    attack = "the audit" if record.audited else record.attack
    return (
        f"{record.pool_name}: {percent(record.robust_accuracy)} robust by {attack} at "
        f"{record.threat}; {percent(record.clean_accuracy)} clean, {memory(record.memory_bytes)}"
    )
