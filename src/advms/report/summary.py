"""Results in plain words, for a terminal."""

import textwrap
from collections.abc import Sequence

from advms.evaluation.result import RETRIES, Result
from advms.pool import Pool
from advms.report.numbers import counted, percent, span
from advms.threat import format_radius
from advms.training.checks import CHECK_ATTACK

_MOST_CLASSES = 20
_WIDTH = 100


def summary(result: Result, *, brief: bool = False) -> str:
    """A result as a table that explains each figure. `brief` leaves out the members and the classes."""
    name = f"Audit ({result.effort} effort)" if result.effort else result.attack
    members = len(result.probs)
    heading = f"{name}: {counted(members, 'member')}, {counted(result.inputs, 'input')}, {result.threat}"
    sections = [heading, _figures(result)]
    if not brief:
        sections += [_members(result)] * (members > 1) + [_classes(result)]
    footer = (
        f"Every rate is out of all {result.inputs:,} inputs, including those that were wrong before the attack. "
        f"Seed {result.seed}; {result.gradients:,} gradients and {result.queries:,} queries in {result.seconds:.1f} s."
    )
    if not result.effort:
        footer += " One attack can overstate robustness; the audit is stronger."
    notes = [footer, *(f"Warning: {warning}" for warning in result.warnings)]
    return "\n\n".join(sections + [textwrap.fill(note, _WIDTH) for note in notes])


def curve_table(results: Sequence[Result]) -> str:
    rows = [
        (format_radius(r.threat.eps), percent(r.robust_accuracy), span(r.robust_interval), percent(r.floor))
        for r in results
    ]
    return table([("Radius", "Robust accuracy", "95% interval", "Floor"), *rows], "<>>>")


def paper_table(results: Sequence[Result]) -> str:
    rows = [(r.attack, percent(r.targeted_success_rate), span(r.targeted_success_interval)) for r in results]
    note = "Success means answering one chosen wrong class, so it is not 100% minus accuracy."
    return table([("The paper's attacks", "Targeted success", "95% interval"), *rows], "<>>") + "\n" + note


def training_table(pool: Pool) -> str:
    rows = []
    for number, history in enumerate(pool.info.histories):
        epoch, checks = history["best_epoch"], history["checks"]
        clean, robust = (percent(checks[epoch - 1][name]) for name in ("clean_accuracy", "robust_accuracy"))
        rows.append((str(number), f"{epoch} of {len(checks)}", clean, robust))
    return table([("Member", "Epoch kept", "Held-out clean", f"Held-out PGD-{CHECK_ATTACK.steps}"), *rows], "<>>>")


def table(rows: Sequence[Sequence[str]], alignments: str) -> str:
    cells = [[printable(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join(
        "  ".join(f"{cell:{align}{width}}" for cell, align, width in zip(row, alignments, widths, strict=True)).rstrip()
        for row in cells
    )


def printable(text: str) -> str:
    """Class and file names must not be able to steer the terminal."""
    return text if text.isprintable() else repr(text)[1:-1]


def _figures(r: Result) -> str:
    figures = [
        ("Clean accuracy", r.clean_accuracy, r.clean_interval, "right answers with no attack"),
        ("Robust accuracy", r.robust_accuracy, r.robust_interval, "right answers on the worst examples found"),
        ("Targeted success", r.targeted_success_rate, r.targeted_success_interval, "answers with the attacker's class"),
    ]
    if r.threat.table or r.imbalanced:
        figures += [
            ("Majority class", r.majority_accuracy, None, "what always answering the largest class would score"),
            ("Balanced robust", r.balanced_robust_accuracy, None, "robust accuracy if each class counts the same"),
        ]
    if len(r.probs) > 1:
        figures += [
            ("Floor", r.floor, r.floor_interval, "the same, if the attacker knew which member answers"),
            ("Switching earned", r.switching_gain, r.switching_gain_interval, "robust accuracy above the floor"),
            (
                f"{RETRIES} tries",
                r.retry_accuracy,
                r.retry_interval,
                f"right all {RETRIES} times that a client resends",
            ),
            ("Unlimited tries", r.unlimited_retry_accuracy, r.unlimited_retry_interval, "no member could be fooled"),
        ]
    rows = [
        (name, percent(value), span(interval), meaning)
        for name, value, interval, meaning in figures
        if value is not None
    ]
    return table([("", "", "95% interval", ""), *rows], "<>><")


def _members(result: Result) -> str:
    alone = result.member_robust_accuracy or [None] * len(result.probs)
    rows = [
        (str(number), *map(percent, values))
        for number, values in enumerate(zip(result.probs, result.member_clean_accuracy, alone, strict=True))
    ]
    return table([("Member", "Drawn", "Clean", "Attacked alone"), *rows], "<>>>")


def _classes(result: Result) -> str:
    classes, heading = list(result.class_accuracy), "Class"
    if len(classes) > _MOST_CLASSES:
        classes = sorted(classes, key=lambda entry: entry["robust_accuracy"])[:_MOST_CLASSES]
        heading = f"The {_MOST_CLASSES} weakest classes"
    rows = [(c["name"], str(c["inputs"]), percent(c["clean_accuracy"]), percent(c["robust_accuracy"])) for c in classes]
    return table([(heading, "Inputs", "Clean", "Robust"), *rows], "<>>>")
