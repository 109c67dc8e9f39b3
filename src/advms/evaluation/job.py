"""One evaluation: search each run of rows, score what was found, and derive the result."""

import time
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from advms.attacks.panel import Panel, borrow, probe_points, with_column_rules
from advms.attacks.presets import Attack
from advms.attacks.run import choose_targets, run_attack
from advms.columns.moves import moves_of
from advms.columns.origins import original_values
from advms.devices import Device
from advms.evaluation.audit import audit
from advms.evaluation.baseline import Baseline
from advms.evaluation.effort import Effort
from advms.evaluation.evidence import Evidence, Examples
from advms.evaluation.journal import Journal
from advms.evaluation.ledger import Ledger
from advms.evaluation.result import Result, figures
from advms.evaluation.sanity import Doubts, Tally
from advms.evaluation.scoring import Scorer
from advms.pool import Pool, members_and_probs
from advms.progress import Advance, progress_bar
from advms.region import Region
from advms.seeds import derive_seed, generator_for, private_global_generator
from advms.threat import Threat


@dataclass(frozen=True)
class Evaluation:
    """One attack or audit, with its settings.

    Attributes:
        plan: A named attack, or the effort of an audit.
        done_alone: The counts of searches that have attacked the members one by one. With it, those
            searches are not repeated, and `earlier` must hold their examples.
    """

    plan: Attack | Effort
    threat: Threat
    seed: int
    device: Device
    precision: str
    progress: bool | None
    targeted: bool = False
    targets: Any = None
    done_alone: Tally | None = None

    def run(self, model: nn.Module, x: Any, y: Any, journal: Journal, earlier: Examples | None = None) -> Result:
        """`earlier` holds examples from a smaller radius, to start from."""
        return replace(self, threat=with_column_rules(self.threat, model, x))._run(model, x, y, journal, earlier)

    def _run(self, model: nn.Module, x: Any, y: Any, journal: Journal, earlier: Examples | None) -> Result:
        started, audited = time.perf_counter(), isinstance(self.plan, Effort)
        steps = self.plan.gradients if isinstance(self.plan, Attack) else self.plan.long_steps
        lent = borrow(
            model, x, y, self.threat, steps=steps, seed=self.seed, device=self.device, precision=self.precision
        )
        probs, tally = members_and_probs(model)[1], replace(self.done_alone or Tally())
        with lent as (panel, inputs, labels):
            scorer = Scorer.inspecting(panel, probe_points(inputs, self.threat, panel.device))
            targets = choose_targets(labels, panel.classes, self.targeted, self.targets, self.seed)

            def parts(advance: Advance) -> Iterator[tuple[slice, Evidence]]:
                for rows in panel.chunks(inputs):
                    region = panel.region(inputs[rows], self.threat)
                    part = _Part(rows, region, labels[rows], None if targets is None else targets[rows], advance)
                    start = earlier and earlier.of_rows(rows)
                    named_by = [region.centre, part.labels, *([] if part.targets is None else [part.targets])]
                    named_by += [start.adversarial, start.witnesses] if start else []
                    settings = (self.plan, self.threat, self.seed, self.precision, probs, rows)
                    search = partial(self._search, scorer, part, start)
                    found, counts = journal.recall_or_run(named_by, settings, panel.device, search)
                    tally.add(counts)
                    part.finish()
                    yield rows, Evidence.scored(scorer, region, found)

            label = f"{'Audit' if audited else self.plan} at {self.threat}"
            with progress_bar(label, len(inputs), self.progress) as advance:
                evidence = Evidence.joined(parts(advance), like=inputs)

        doubts = Doubts(scorer, tally, len(labels), audited)
        class_names = (model.info.class_names if isinstance(model, Pool) else None) or ()
        measured, table = figures(evidence, labels, targets, probs, class_names, audited), self.threat.table
        warnings = (
            *doubts.in_words(),
            *Baseline(evidence, labels, probs, class_names).in_words(
                measured["clean_accuracy"], measured["robust_accuracy"]
            ),
            *(moves_of(table).surprises(self.threat) if table else ()),
        )
        return Result(
            attack="audit" if audited else str(self.plan),
            effort=self.plan.name if audited else None,
            threat=self.threat,
            seed=int(self.seed),
            inputs=len(labels),
            probs=tuple(probs),
            **measured,
            gradients=tally.gradients,
            queries=tally.queries,
            seconds=time.perf_counter() - started,
            gradients_masked=doubts.gradients_masked,
            random_members=scorer.random_members,
            converged=not tally.late_finds if audited else None,
            warnings=warnings,
            labels=labels,
            targets=targets,
            evidence=evidence,
            tally=tally,
            originals=original_values(x, inputs, table) if table else None,
        )

    def _search(self, scorer: Scorer, part: "_Part", earlier: Examples | None) -> tuple[Examples, Tally]:
        panel, tally = scorer.panel, Tally()
        if self.threat.eps == 0:
            return Examples.without_witnesses(part.region.centre), tally
        before = _work(panel)
        generator = generator_for(self.seed, "attack", part.rows.start)
        with private_global_generator(derive_seed(self.seed, "search", part.rows.start), panel.device):
            if isinstance(self.plan, Attack):
                if self.done_alone and earlier:
                    found = earlier.adversarial.to(panel.device)
                else:
                    found = _attack(self.plan, panel, part, generator)
                examples = _worst_for_the_pool(found, scorer, part, earlier)
            else:
                ledger = Ledger(scorer, part.region, part.labels, earlier)
                audit(ledger, self.plan, generator, tally, part.advance, self.done_alone)
                examples = ledger.examples()
        tally.gradients, tally.queries = (now - then for now, then in zip(_work(panel), before, strict=True))
        return examples, tally


@dataclass
class _Part:
    """A run of rows, and its share of the progress bar."""

    rows: slice
    region: Region
    labels: Tensor
    targets: Tensor | None
    bar: Advance
    left: float = 1.0

    def advance(self, share: float) -> None:
        share = min(share, self.left)
        self.left -= share
        self.bar(share * len(self.labels))

    def finish(self) -> None:
        self.advance(1)


def _attack(plan: Attack, panel: Panel, part: _Part, generator: torch.Generator) -> Tensor:
    ticks = plan.steps * plan.restarts * (len(panel.members) if plan.rule == "arc" else 1)
    panel = replace(panel, tick=partial(part.advance, 1 / ticks))
    return run_attack(plan, panel, part.region, part.labels, part.targets, generator)


def _worst_for_the_pool(found: Tensor, scorer: Scorer, part: _Part, earlier: Examples | None) -> Examples:
    if part.targets is not None:
        return Examples.without_witnesses(found)
    # An attacker can always send the input itself, so each row keeps the worse of the two.
    ledger = Ledger(scorer, part.region, part.labels, earlier)
    ledger.include(Examples.without_witnesses(found))
    return Examples.without_witnesses(ledger.best)


def _work(panel: Panel) -> tuple[int, int]:
    return sum(member.gradients for member in panel.members), sum(member.queries for member in panel.members)
