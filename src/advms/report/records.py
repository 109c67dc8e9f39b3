"""Tidy records: one for each pool, attack and attack radius. Figures, reports and plans are made from them."""

import csv
import io
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import asdict, dataclass, fields
from typing import Any, TypeVar

from torch import nn

from advms.columns.column import spreadsheet_text
from advms.evaluation.intervals import Interval
from advms.evaluation.result import Result
from advms.models.compact import FULL, compact_kind
from advms.pool import memory_bytes
from advms.report.numbers import counted
from advms.threat import format_radius

Key = TypeVar("Key", bound=Hashable)


@dataclass(frozen=True, kw_only=True)
class Record:
    """One evaluation of one pool. Fields that a `Result` also has mean the same.

    Attributes:
        training_radius: None if the pool was trained elsewhere.
        weights: "int8" or "float16" for a compact pool, and "float32" for any other.
        memory_bytes: Of all members' weights and buffers.
        threat: The norm and the attack radius in words, with a table's unit.
        clean_inputs: The rows behind `clean_accuracy` and `majority_accuracy`. They may be more than the `inputs`.
    """

    training_radius: float | None
    members: int
    weights: str = FULL
    memory_bytes: int
    attack: str
    norm: str
    attack_radius: float
    threat: str
    inputs: int
    clean_inputs: int
    clean_accuracy: float
    clean_interval: Interval
    robust_accuracy: float
    robust_interval: Interval
    targeted_success_rate: float | None
    targeted_success_interval: Interval | None
    floor: float | None
    switching_gain: float | None
    switching_gain_interval: Interval | None
    retry_accuracy: float
    unlimited_retry_accuracy: float | None
    majority_accuracy: float
    balanced_robust_accuracy: float
    imbalanced: bool
    warnings: tuple[str, ...]

    @classmethod
    def of(cls, result: Result, pool: nn.Module, training_radius: float | None) -> "Record":
        own = {
            "training_radius": training_radius,
            "members": len(result.probs),
            "weights": compact_kind(pool) or FULL,
            "memory_bytes": memory_bytes(pool),
            "norm": result.threat.norm,
            "attack_radius": result.threat.eps,
            "threat": str(result.threat),
            "clean_inputs": result.inputs,
            "imbalanced": result.imbalanced,
        }
        return cls.from_dict(result.to_dict() | own)

    @classmethod
    def from_dict(cls, values: dict[str, Any]) -> "Record":
        own = {field.name: values[field.name] for field in fields(cls) if field.name in values}
        restored: dict[str, Any] = {name: tuple(v) if isinstance(v, list) else v for name, v in own.items()}
        return cls(**restored)

    @property
    def audited(self) -> bool:
        return self.floor is not None

    @property
    def targeted(self) -> bool:
        return self.targeted_success_rate is not None

    @property
    def has_learnt(self) -> bool:
        return self.clean_accuracy > self.majority_accuracy + 1e-9

    @property
    def pool(self) -> tuple[float, int, str]:
        return self.training_radius or 0, self.members, self.weights

    @property
    def size_name(self) -> str:
        """The number of members, and their weights if they are compact."""
        return f"{self.members}, {self.weights}".removesuffix(f", {FULL}")

    @property
    def pool_name(self) -> str:
        trained = "" if self.training_radius is None else f" trained at {format_radius(self.training_radius)}"
        return counted(self.members, "member" if self.weights == FULL else f"{self.weights} member") + trained

    @property
    def measure(self) -> tuple[float, Interval]:
        """What the attack is judged by: its success rate if it is targeted, and otherwise robust accuracy."""
        if self.targeted_success_rate is not None and self.targeted_success_interval:
            return self.targeted_success_rate, self.targeted_success_interval
        return self.robust_accuracy, self.robust_interval


def grouped(records: Iterable[Record], key: Callable[[Record], Key]) -> dict[Key, list[Record]]:
    groups: dict[Key, list[Record]] = {}
    for record in records:
        groups.setdefault(key(record), []).append(record)
    return groups


def widest(attacks: dict[str, list[Record]]) -> dict[str, list[Record]]:
    """The attacks that cover the most pools."""
    covered = {attack: len({record.pool for record in records}) for attack, records in attacks.items()}
    return {attack: records for attack, records in attacks.items() if covered[attack] == max(covered.values())}


def worst_per_pool(records: Sequence[Record]) -> list[Record]:
    """Each pool's lowest robust accuracy at the largest radius: by the audit, if there was one.

    An attack that covers fewer pools than another is left out, or it would count against those alone.
    """
    strongest = [r for r in records if r.audited] or [r for r in records if not r.targeted] or records
    radius = max(record.attack_radius for record in strongest)
    attacks = widest(grouped((r for r in strongest if r.attack_radius == radius), lambda record: record.attack))
    pools = grouped((record for group in attacks.values() for record in group), lambda record: record.pool)
    return [min(pools[pool], key=lambda record: record.robust_accuracy) for pool in sorted(pools)]


def most_robust(records: Iterable[Record]) -> Record:
    """A pool that always gives one answer cannot be attacked, so it wins only if no other has learnt anything."""
    return max(records, key=lambda r: (r.has_learnt, round(r.robust_accuracy, 9), -r.memory_bytes, r.clean_accuracy))


def pareto_front(records: Sequence[Record]) -> list[Record]:
    """Those that no other matches on memory, clean and robust accuracy while beating it on one."""
    merits = [(-r.memory_bytes, round(r.clean_accuracy, 9), round(r.robust_accuracy, 9)) for r in records]
    return [
        record
        for record, own in zip(records, merits, strict=True)
        if not any(other != own and all(a >= b for a, b in zip(other, own, strict=True)) for other in merits)
    ]


def as_csv(records: Iterable[Record], common: dict[str, str]) -> str:
    """`common` holds columns that are the same in every row."""
    rows = [{name: _inert(value) for name, value in (common | _flat(record)).items()} for record in records]
    text = io.StringIO()
    writer = csv.DictWriter(text, list(rows[0]))
    writer.writeheader()
    writer.writerows(rows)
    return text.getvalue()


def _flat(record: Record) -> dict[str, Any]:
    columns: dict[str, Any] = {}
    for name, value in asdict(record).items():
        if name.endswith("_interval"):
            stem = name.removesuffix("interval")
            columns[f"{stem}low"], columns[f"{stem}high"] = value or (None, None)
        else:
            columns[name] = " ".join(value) if name == "warnings" else value
    return columns


def _inert(value: object) -> object:
    return spreadsheet_text(value) if isinstance(value, str) else value
