"""The outcome of an evaluation, and the figures that derive from its evidence."""

from dataclasses import dataclass, field, fields
from statistics import fmean
from typing import Any

import torch
from torch import Tensor

from advms.columns import Row, TableSchema
from advms.columns.moves import moves_of
from advms.errors import AdvmsError
from advms.evaluation.baseline import is_imbalanced
from advms.evaluation.evidence import Evidence
from advms.evaluation.intervals import Interval, mean_and_interval
from advms.evaluation.sanity import Tally
from advms.evaluation.scoring import share_voting
from advms.pool import class_name
from advms.threat import Threat

RETRIES = 10


@dataclass(frozen=True, kw_only=True, eq=False)
class Result:
    """What an evaluation measured.

    Accuracies run from 0 to 1. Each is an exact expectation over the members, averaged over all inputs,
    including those that were wrong before the attack. Intervals are 95% intervals over the inputs.
    Figures that need each member attacked alone are None unless the audit ran.

    Attributes:
        clean_accuracy: On the inputs as they are.
        robust_accuracy: On `adversarial`. A stronger attack could only lower it.
        majority_accuracy: The largest class's share of the inputs, which always answering it would score.
        balanced_robust_accuracy: The mean of the classes' robust accuracies.
        targeted_success_rate: For a targeted attack, how often the pool answers the target.
        floor: The mean robust accuracy of the members, each attacked alone.
        switching_gain: What switching earned: robust accuracy minus the floor, paired by input.
        retry_accuracy: The chance of being right all 10 times that a client sends an example.
        unlimited_retry_accuracy: The share of inputs on which no member could be fooled.
        member_clean_accuracy, member_robust_accuracy: Each member alone.
        class_accuracy: For each class with inputs: its label, name, inputs, clean and robust accuracy.
        gradients, queries: The passes of one input through one member, with and without a gradient.
        gradients_masked: Gradients did not show the way, for at least one member.
        random_members: Members that are themselves random, whose figures are estimates.
        converged: Whether the audit stopped finding examples before its budget ran out.
        warnings: What the evaluation cannot vouch for, in plain words.
        evidence: The examples, and every member's answer to them.
        originals: For a table, the inputs' values in the user's units.
    """

    attack: str
    effort: str | None
    threat: Threat
    seed: int
    inputs: int
    probs: tuple[float, ...]
    clean_accuracy: float
    clean_interval: Interval
    robust_accuracy: float
    robust_interval: Interval
    majority_accuracy: float
    balanced_robust_accuracy: float
    targeted_success_rate: float | None = None
    targeted_success_interval: Interval | None = None
    floor: float | None = None
    floor_interval: Interval | None = None
    switching_gain: float | None = None
    switching_gain_interval: Interval | None = None
    retry_accuracy: float
    retry_interval: Interval
    unlimited_retry_accuracy: float | None = None
    unlimited_retry_interval: Interval | None = None
    member_clean_accuracy: tuple[float, ...]
    member_robust_accuracy: tuple[float, ...] | None = None
    class_accuracy: tuple[dict[str, Any], ...] = field(repr=False)
    gradients: int
    queries: int
    seconds: float
    gradients_masked: bool
    random_members: tuple[int, ...]
    converged: bool | None
    warnings: tuple[str, ...]
    labels: Tensor = field(repr=False)
    targets: Tensor | None = field(repr=False)
    evidence: Evidence = field(repr=False)
    tally: Tally = field(repr=False)
    originals: Tensor | None = field(default=None, repr=False)

    @property
    def adversarial(self) -> Tensor:
        """The inputs that prove `robust_accuracy`, shaped like the inputs."""
        return self.evidence.adversarial

    @property
    def predictions(self) -> Tensor:
        """(N, M): the class that each member answers on `adversarial`."""
        return self.evidence.votes.mode(-1).values

    @property
    def imbalanced(self) -> bool:
        """Whether one class is so large that plain accuracy hides the others."""
        return is_imbalanced(self.majority_accuracy, len(self.class_accuracy))

    def original_rows(self) -> list[Row]:
        """For a table: the inputs, by column name and in the user's units."""
        table, originals = self._table()
        return table.rows_of(originals)

    def adversarial_rows(self) -> list[Row]:
        """For a table: `adversarial`, by column name and in the user's units."""
        return self._moved_rows(slice(None), self.adversarial)

    def witness_rows(self) -> list[Row]:
        """For a table: the evidence's witnesses, by column name and in the user's units."""
        return self._moved_rows(self.evidence.witness_pairs[:, 0], self.evidence.witnesses)

    def to_dict(self) -> dict[str, Any]:
        """Every field but the tensors, ready for JSON."""
        hidden = ("labels", "targets", "evidence", "tally", "originals")
        plain = {item.name: getattr(self, item.name) for item in fields(self) if item.name not in hidden}
        return plain | {"threat": self.threat.to_dict()}

    def _moved_rows(self, rows: Tensor | slice, x: Tensor) -> list[Row]:
        table, originals = self._table()
        return table.rows_of(moves_of(table).moved_values(originals[rows], x, self.threat))

    def _table(self) -> tuple[TableSchema, Tensor]:
        if self.threat.table is None or self.originals is None:
            raise AdvmsError("These inputs are not the rows of a table. The examples are in result.adversarial.")
        return self.threat.table, self.originals


def figures(
    evidence: Evidence,
    labels: Tensor,
    targets: Tensor | None,
    probs: list[float],
    class_names: tuple[str, ...],
    audited: bool,
) -> dict[str, Any]:
    """The accuracy fields of a `Result`."""
    weights = torch.tensor(probs, dtype=torch.float64)

    def expected(table: Tensor) -> Tensor:
        # Rounded, so that all members being right gives exactly 1.
        return (table.double() @ weights).round(decimals=14)

    clean_table, table = share_voting(evidence.clean_votes, labels), share_voting(evidence.votes, labels)
    clean, robust = expected(clean_table), expected(table)
    found: dict[str, Any] = {"member_clean_accuracy": tuple(clean_table.double().mean(0).tolist())}
    found["clean_accuracy"], found["clean_interval"] = mean_and_interval(clean)
    found["robust_accuracy"], found["robust_interval"] = mean_and_interval(robust)
    found["retry_accuracy"], found["retry_interval"] = mean_and_interval(robust**RETRIES)
    found["class_accuracy"] = tuple(
        {
            "label": label,
            "name": class_name(class_names, label),
            "inputs": int((labels == label).sum()),
            "clean_accuracy": float(clean[labels == label].mean()),
            "robust_accuracy": float(robust[labels == label].mean()),
        }
        for label in labels.unique().tolist()
    )
    found["majority_accuracy"] = int(labels.bincount().max()) / len(labels)
    found["balanced_robust_accuracy"] = fmean(entry["robust_accuracy"] for entry in found["class_accuracy"])
    if targets is not None:
        hits = expected(share_voting(evidence.votes, targets))
        found["targeted_success_rate"], found["targeted_success_interval"] = mean_and_interval(hits)
    if audited:
        rows, members = evidence.witness_pairs.unbind(1)
        alone = table.clone()
        alone[rows, members] = share_voting(evidence.witness_votes, labels[rows]).minimum(table[rows, members])
        never_fooled = (alone[:, weights > 0] == 1).all(1).double()
        found["member_robust_accuracy"] = tuple(alone.double().mean(0).tolist())
        found["floor"], found["floor_interval"] = mean_and_interval(expected(alone))
        found["unlimited_retry_accuracy"], found["unlimited_retry_interval"] = mean_and_interval(never_fooled)
        found["switching_gain"], interval = mean_and_interval(expected(table - alone))
        found["switching_gain_interval"] = interval if (weights > 0).sum() > 1 else (0.0, 0.0)
    return found
