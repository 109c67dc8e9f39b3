"""A study laid out in a folder: its trainings, and the jobs behind each cell."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from advms.data.dataset import Data
from advms.evaluation.intervals import mean_and_interval
from advms.inputs import checked_inputs
from advms.models import ModelSpec
from advms.models.compact import FULL, compact
from advms.report.records import Record
from advms.store.config import CONFIG_NAME, PoolConfig
from advms.store.files import digest
from advms.store.folder import save_pool
from advms.studies.jobs import AloneJob, Bench, CellJob, CleanJob, Members
from advms.studies.study import Study
from advms.studies.tables import within
from advms.threat import Threat
from advms.training.request import checked_training, wanted_config

EvaluationJob = CleanJob | AloneJob | CellJob
# A training radius and a kind of weights.
Variant = tuple[float, str]


class Grid:
    """Making one checks the whole study against the data and the model, and writes nothing."""

    def __init__(self, study: Study, data: Data, model: ModelSpec, folder: Path, device: torch.device) -> None:
        self.study, settings = study, study.settings
        seed, precision, test = settings["seed"], settings["precision"], data.test_split_for(data.class_names)
        self._attacked, self._clean = (
            Bench(folder, rows.stored[:].clone(), rows.y.clone(), model, seed, precision)
            for rows in (test.first(settings["limit"]), test.first(settings["clean_limit"]))
        )
        self._threat = Threat(0, settings["norm"], None if settings["bounds"] == "none" else settings["bounds"])
        with within("training_radii"):
            threats = {radius: replace(self._threat, eps=radius) for radius in study.pool_sizes}
        options = {"seed": seed, **settings["training"]}
        self.trainings = {
            radius: checked_training(data, threat, model, device, precision, **options)
            for radius, threat in threats.items()
        }
        self.wanted = {radius: wanted_config(each, study.pool_sizes[radius]) for radius, each in self.trainings.items()}
        self.folders = {
            radius: folder / "pools" / _pool_name(radius, each, precision) for radius, each in self.wanted.items()
        }
        self.variants = {
            (radius, kind): self.folders[radius].with_name(
                f"{self.folders[radius].name}-{kind}".removesuffix(f"-{FULL}")
            )
            for radius, kind in sorted({(cell.training_radius, cell.weights) for cell in study.cells})
        }
        if any(kind != FULL for _, kind in self.variants):
            with within("weights"):
                compact(next(iter(self.trainings.values())).fresh_module(0))
        self.notes = data.notes
        with within("attack_radii"):
            self.hardest = replace(
                next(iter(self.trainings.values())).threat, eps=max(cell.attack_radius for cell in study.cells)
            )
            for bench in (self._attacked, self._clean):
                checked_inputs(bench.x, self.hardest)

    def write_compact_copies(self) -> None:
        """From the trained pools as they are now. The same members give the same files, so no job is repeated."""
        for (radius, kind), path in self.variants.items():
            if kind != FULL:
                config = PoolConfig.read(self.folders[radius])
                members = Members(self.folders[radius], range(len(config.members)), config)
                save_pool(compact(members.load(self._clean.model), kind), path, overwrite=True)

    def configs(self) -> dict[Variant, PoolConfig]:
        return {(radius, kind): self.config_in(path, radius) for (radius, kind), path in self.variants.items()}

    def config_in(self, folder: Path, radius: float) -> PoolConfig:
        """What the folder holds, or is to hold."""
        return PoolConfig.read(folder) if (folder / CONFIG_NAME).exists() else self.wanted[radius]

    def stages(self, configs: Mapping[Variant, PoolConfig]) -> list[list[EvaluationJob]]:
        """The jobs that have no file yet. The second stage reads the first's examples."""
        pairs = self._jobs(configs)
        cells = [cell for cell, _ in pairs]
        first: list[EvaluationJob] = [job for _, cleans in pairs for job in cleans]
        first += [job for cell in cells if not cell.path.exists() for job in cell.needs]
        first += [cell for cell in cells if not cell.needs]
        second: list[EvaluationJob] = [cell for cell in cells if cell.needs]
        return [[job for job in dict.fromkeys(stage) if not job.path.exists()] for stage in (first, second)]

    def outcomes(self, configs: Mapping[Variant, PoolConfig]) -> dict[Record, list[dict[str, Any]]]:
        """Each cell's record and gallery."""
        pairs, labels, outcomes = self._jobs(configs), self._clean.y, {}
        majority = int(labels.bincount().max()) / len(labels)
        right = {job: job.right().double() for job in {job for _, cleans in pairs for job in cleans}}
        for cell, (job, cleans) in zip(self.study.cells, pairs, strict=True):
            record, examples = job.outcome()
            accuracy, interval = mean_and_interval(torch.stack([right[each] for each in cleans]).mean(0))
            record = replace(record, attack=cell.label, clean_accuracy=accuracy, clean_interval=interval)
            outcomes[replace(record, clean_inputs=len(labels), majority_accuracy=majority)] = examples
        return {_with_doubts(record, outcomes): examples for record, examples in outcomes.items()}

    def _jobs(self, configs: Mapping[Variant, PoolConfig]) -> list[tuple[CellJob, list[CleanJob]]]:
        pairs = []
        for cell in self.study.cells:
            variant = cell.training_radius, cell.weights
            members = Members(self.variants[variant], range(cell.members), configs[variant])
            threat = replace(self._threat, eps=cell.attack_radius)
            cleans = [CleanJob.of(self._clean, member, threat) for member in members.each_alone()]
            pairs.append((CellJob.of(self._attacked, members, cell.plan, cell.targeted, threat), cleans))
        return pairs


def _with_doubts(record: Record, others: Iterable[Record]) -> Record:
    """An audit that a named attack has beaten says so."""
    cell = (record.pool, record.attack_radius)
    least = min((r for r in others if (r.pool, r.attack_radius) == cell), key=lambda r: r.robust_accuracy)
    if not record.audited or least.robust_accuracy > record.robust_accuracy - 1e-9:
        return record
    doubt = f"{least.attack} left only {least.robust_accuracy:.1%}, less than this audit. Use a higher effort."
    return replace(record, warnings=(*record.warnings, doubt))


def _pool_name(radius: float, config: PoolConfig, precision: str) -> str:
    return f"eps-{radius:.4g}-{digest([], (config.threat, config.training, config.class_names, precision))[:12]}"
