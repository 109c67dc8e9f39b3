"""Choosing the most robust pool of a sweep that fits budgets for memory and clean accuracy."""

import math
import re
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from advms.errors import AdvmsError
from advms.report.numbers import memory
from advms.report.records import Record, most_robust, pareto_front, worst_per_pool
from advms.store.config import CONFIG_NAME, PoolConfig
from advms.store.files import PathLike, digest, write_atomically
from advms.store.folder import locked, replace_config, verified_content
from advms.studies.results import TrainedPool, load_results
from advms.threat import format_radius, parse_radius

_UNITS = {"": 1} | {prefix + i: base**n for n, prefix in enumerate("kmgt", 1) for i, base in (("", 1000), ("i", 1024))}
_ROUNDING = 1e-9


@dataclass(frozen=True)
class Plan:
    """A choice among a sweep's audited pools.

    Attributes:
        pool: The folder that the chosen pool was written to.
        chosen: The most robust pool within the budgets.
        smaller: The smallest pool within the budgets whose robust accuracy lies in the chosen one's interval.
        front: The Pareto front of all pools over memory, clean accuracy and robust accuracy.
        unaudited: How many of the sweep's pools were not audited at this radius, and so were not compared.
        model: The sweep's model, which a pool of your own architecture needs when it is loaded.
    """

    pool: str
    chosen: Record
    smaller: Record | None
    front: tuple[Record, ...]
    unaudited: int
    model: str

    def to_dict(self) -> dict[str, Any]:
        """Plain values, ready for JSON, with the chosen pool's fields at the top too."""
        return asdict(self.chosen) | asdict(self)


def plan(
    study: PathLike,
    *,
    max_memory: int | str | None = None,
    min_accuracy: float = 0,
    eps: float | str | None = None,
    out: PathLike | None = None,
    overwrite: bool = False,
) -> Plan:
    """Choose the most robust pool of a finished sweep within budgets, and write it to a folder of its own.

    Args:
        study: The sweep's folder.
        max_memory: For the members' weights: bytes, or text such as "10MB" or "1.5GiB".
        min_accuracy: The least clean accuracy, from 0 to 1.
        eps: The attack radius to judge by. The default is the largest that was audited.
        out: Where to write the pool. The default is under `chosen/` in the sweep's folder.
        overwrite: Replace another pool that `out` holds.
    """
    most_bytes = math.inf if max_memory is None else _parse_memory(max_memory)
    if not 0 <= min_accuracy <= 1:
        raise AdvmsError(f"The least accuracy is a share from 0 to 1, such as 0.8, not {min_accuracy:g}.")
    folder = Path(study).expanduser()
    results = load_results(folder)
    pools = _audited(results.records, eps)
    fitting = [r for r in pools if r.memory_bytes <= most_bytes and r.clean_accuracy >= min_accuracy - _ROUNDING]
    if not fitting:
        raise AdvmsError(_nearest_budget(pools, most_bytes, min_accuracy))
    chosen = most_robust(fitting)
    lighter = [r for r in fitting if r.has_learnt and r.memory_bytes < chosen.memory_bytes]
    alike = [r for r in lighter if r.robust_accuracy >= chosen.robust_interval[0]]
    smaller = min(alike, key=lambda r: (r.memory_bytes, -r.robust_accuracy), default=None)
    source = next(
        p for p in results.pools if (p.training_radius, p.weights) == (chosen.training_radius, chosen.weights)
    )
    source = replace(source, sha256=source.sha256[: chosen.members])
    name = f"eps-{source.training_radius:.4g}-members-{chosen.members}-{digest([], source.sha256)[:6]}"
    target = Path(out).expanduser() if out else folder / "chosen" / name
    _copy_members(folder, source, target, overwrite)
    front = sorted(pareto_front(pools), key=lambda r: (r.memory_bytes, -r.clean_accuracy))
    unaudited = len({record.pool for record in results.records}) - len(pools)
    return Plan(str(target), chosen, smaller, tuple(front), unaudited, results.settings["model"])


def _parse_memory(value: int | str) -> float:
    if not (match := re.fullmatch(r"(\d+\.?\d*|\.\d+) *([kmgt]i?)?b?", str(value).strip().lower())):
        raise AdvmsError(f"The memory budget must be bytes, or a size such as 10MB or 1.5GiB, not {value!r}.")
    return round(float(match[1]) * _UNITS[match[2] or ""])


def _audited(records: tuple[Record, ...], eps: float | str | None) -> list[Record]:
    audits = [record for record in records if record.audited]
    if not audits:
        raise AdvmsError(
            'The sweep ran no audit, and one attack can mislead. Add "audit" to its attacks, and rerun it.'
        )
    if eps is None:
        return worst_per_pool(audits)
    if at_radius := [record for record in audits if math.isclose(record.attack_radius, parse_radius(eps))]:
        return worst_per_pool(at_radius)
    radii = ", ".join(map(format_radius, sorted({record.attack_radius for record in audits})))
    raise AdvmsError(f"The sweep did not audit at radius {eps}. It audited at {radii}.")


def _nearest_budget(pools: list[Record], most_bytes: float, least_accuracy: float) -> str:
    """The pool that needs the least change to the budgets, counted as shares of each."""

    def shortfalls(record: Record) -> tuple[float, float]:
        accuracy = 1 - record.clean_accuracy / least_accuracy if least_accuracy else 0
        return max(0, record.memory_bytes / max(1, most_bytes) - 1), max(0, accuracy)

    nearest = min(pools, key=lambda record: (sum(shortfalls(record)), -record.robust_accuracy))
    accuracy = math.floor(1000 * nearest.clean_accuracy + _ROUNDING) / 1000
    changes = (
        f"raise the memory budget to {memory(nearest.memory_bytes)}",
        f"lower the least accuracy to {accuracy:g}",
    )
    needed = " and ".join(change for change, lack in zip(changes, shortfalls(nearest), strict=True) if lack)
    return f"No audited pool fits these budgets. The nearest has {nearest.pool_name}: {needed}."


def _copy_members(study: Path, source: TrainedPool, target: Path, overwrite: bool) -> None:
    """Files are copied as they are, so an architecture of the user's own needs no code here."""
    config = PoolConfig.read(study / source.folder)
    config = replace(config, planned_members=len(source.sha256), members=config.members[: len(source.sha256)])
    if [entry.sha256 for entry in config.members] != source.sha256:
        raise AdvmsError(f"{study / source.folder} no longer holds the members that were audited. Rerun the sweep.")
    with locked(target):
        if (target / CONFIG_NAME).exists() and not overwrite and PoolConfig.read(target) != config:
            raise AdvmsError(f"{target} holds another pool. Choose another folder, or ask to overwrite.")
        for entry in config.members:
            write_atomically(target / entry.file, verified_content(study / source.folder, entry))
        replace_config(target, config)
