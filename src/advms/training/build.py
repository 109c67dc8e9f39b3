"""A pool under construction: the members that it still needs, and its folder kept in step with the work."""

import warnings
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import nn

from advms.columns.moves import moves_of
from advms.errors import AdvmsError, AdvmsWarning
from advms.pool import Pool
from advms.progress import Advance, progress_bar
from advms.store.config import CONFIG_NAME, PoolConfig
from advms.store.files import digest
from advms.store.folder import read_member, replace_config, write_member
from advms.training.checks import Check
from advms.training.job import Training
from advms.training.recipe import DEFAULT_RECIPE, recipe_in
from advms.workers.jobs import Workers

Trained = tuple[nn.Module, dict[str, Any]]

_TOO_LONG_TO_SHOW = {
    "data": "it was trained on other data",
    "holdout": "it held out other rows",
    "table": "it has other columns or column rules",
}


@dataclass(frozen=True, eq=False)
class MemberJob:
    training: Training
    number: int
    checkpoint: Path | None

    @property
    def work(self) -> float:
        return self.training.work_per_member

    def __call__(self, device: torch.device, advance: Advance) -> Trained:
        return replace(self.training, device=device).train_member(self.number, self.checkpoint, advance)


class PoolBuild:
    """The caller holds the folder's lock. Without a folder the members stay in memory."""

    def __init__(self, training: Training, wanted: PoolConfig, folder: Path | None, overwrite: bool = False) -> None:
        self._training, self._folder, self._size = training, folder, wanted.planned_members
        self.config = _adopt(folder, wanted, overwrite) if folder else wanted
        self._unwritten: dict[int, Trained] = {}
        # Reading them now finds a damaged member before the long work.
        finished = sum(1 for _ in map(self._member, range(min(self._size, len(self.config.members)))))
        self.jobs = [MemberJob(training, number, self._checkpoint(number)) for number in range(finished, self._size)]

    def accept(self, number: int, trained: Trained) -> None:
        """The folder lists members in order, so one that ends early waits, with its checkpoint as its record."""
        self._unwritten[number] = trained
        while self._folder and (number := len(self.config.members)) in self._unwritten:
            self.config.members.append(write_member(self._folder, number, *self._unwritten.pop(number)))
            self.config.write(self._folder)
            _checkpoint_path(self._folder, self.config, number).unlink()

    def warn_of_faults(self, of_pool: str = "") -> list[str]:
        threat = self._training.threat
        faults = list(moves_of(threat.table).surprises(threat)) if threat.table else []
        for number, history in enumerate(self._histories):
            if fault := Check(**history["checks"][history["best_epoch"] - 1]).fault:
                faults.append(f"Member {number}{of_pool} {fault}.")
        for fault in faults:
            warnings.warn(fault, AdvmsWarning, stacklevel=3)
        return faults

    def pool(self) -> Pool:
        info = replace(self.config.info, histories=self._histories)
        return Pool(map(self._member, range(self._size)), self.config.probs, info=info).eval()

    @property
    def _histories(self) -> tuple[dict[str, Any], ...]:
        if self._folder:
            return tuple(entry.history or {} for entry in self.config.members[: self._size])
        return tuple(self._unwritten[number][1] for number in range(self._size))

    def _member(self, number: int) -> nn.Module:
        if self._folder:
            return read_member(self._folder, self.config.members[number], self._training.model)
        return self._unwritten[number][0]

    def _checkpoint(self, number: int) -> Path | None:
        return self._folder and _checkpoint_path(self._folder, self.config, number)


def complete(builds: Sequence[PoolBuild], workers: Workers, progress: bool | None) -> None:
    """Train the missing members of all these pools as one queue of jobs."""
    owners = {job: build for build in builds for job in build.jobs}
    with progress_bar("Training", sum(job.work for job in owners), progress) as advance:
        for job, trained in workers.run(list(owners), advance):
            owners[job].accept(job.number, trained)


def recipe_to_continue(folders: Iterable[Path]) -> str:
    """That of the pools in these folders, if they have one in common."""
    found = (PoolConfig.read(folder).training for folder in folders if (folder / CONFIG_NAME).exists())
    recipes = {recipe_in(settings) for settings in found if settings}
    return recipes.pop() if len(recipes) == 1 else DEFAULT_RECIPE


def _adopt(folder: Path, wanted: PoolConfig, overwrite: bool) -> PoolConfig:
    """The folder's config, once it is known to describe this training."""
    if overwrite or not (folder / CONFIG_NAME).exists():
        for checkpoint in folder.glob("checkpoint-*-????????.safetensors") if overwrite else ():
            checkpoint.unlink()
        replace_config(folder, wanted)
        return wanted
    found = PoolConfig.read(folder)
    if differences := _differences(found, wanted):
        raise AdvmsError(
            f"{folder} holds another pool ({'; '.join(differences)}). Choose another folder, or ask to overwrite."
        )
    if found.probs and wanted.planned_members != len(found.members):
        raise AdvmsError(f"The pool in {folder} has probabilities of its own, so its size cannot change.")
    config = replace(found, planned_members=max(wanted.planned_members, len(found.members)))
    if config != found:
        config.write(folder)
    return config


def _differences(found: PoolConfig, wanted: PoolConfig) -> list[str]:
    if not found.training or not all(entry.history for entry in found.members):
        return ["it was saved, not trained here"]
    if any(entry.compact for entry in found.members):
        return ["it is a compact copy"]
    old, new = (
        {
            "threat": config.threat and replace(config.threat, table=None),
            "table": config.table,
            "recipe": recipe_in(config.training or {}),
            **(config.training or {}),
        }
        for config in (found, wanted)
    )
    return [
        _TOO_LONG_TO_SHOW.get(name) or f"its {name} is {old.get(name)}, not {value}"
        for name, value in new.items()
        if old.get(name) != value
    ]


def _checkpoint_path(folder: Path, config: PoolConfig, number: int) -> Path:
    """Named after the settings, so that another training can never pick it up."""
    return folder / f"checkpoint-{number}-{digest([], (config.threat, config.training))[:8]}.safetensors"
