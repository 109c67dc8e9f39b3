"""Running a sweep, or estimating what it would take."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch

from advms.data.dataset import Data
from advms.data.loading import load_data
from advms.devices import Device
from advms.errors import require_choice
from advms.models import ModelSpec
from advms.progress import progress_bar
from advms.store.files import PathLike
from advms.store.folder import locked
from advms.studies.costs import seconds_per_gradient
from advms.studies.grid import Grid
from advms.studies.outputs import claim, portable, write_outputs
from advms.studies.presets import BUDGETS
from advms.studies.results import StudyResults, TrainedPool
from advms.studies.study import Study
from advms.threat import format_radius
from advms.training.build import PoolBuild, complete, recipe_to_continue
from advms.workers.choose import choose_devices, open_workers


@dataclass(frozen=True)
class PendingJob:
    """A job that a sweep has yet to run, and the time that it should take on one device of this machine."""

    name: str
    seconds: float


def sweep(
    study: PathLike | Mapping[str, Any],
    out: PathLike,
    *,
    data: Any = None,
    model: ModelSpec | None = None,
    budget: str = "auto",
    device: Device = None,
    cluster: str | None = None,
    progress: bool | None = None,
) -> StudyResults:
    """Train and evaluate a grid of pools, and write tables, figures and a report. Finished work is never repeated.

    Args:
        study: A TOML file, a dict with the same keys, or a preset: "demo", "paper-mnist" or "paper-cifar10".
        out: The folder for the pools and the results.
        data: A `Data`, or anything that `load_data` takes, in place of the study's own.
        model: A name or a function, in place of the study's own.
        budget: Of the paper's presets: "reduced", "full", or "auto", which is full on a CUDA device.
        device: Where to compute. "all", or a list such as "cuda:0,cuda:1", runs one worker per device.
        cluster: The address of a running Ray cluster to work on. Its nodes must share `out`.
        progress: Show progress bars. The default shows them on a terminal.
    """
    folder = Path(out).expanduser().resolve()
    grid = _grid(study, folder, data, model, budget, choose_devices(device)[0])
    with locked(folder), open_workers(device, cluster, folder) as workers:
        claim(folder)
        builds = {r: PoolBuild(grid.trainings[r], grid.wanted[r], path) for r, path in grid.folders.items()}
        complete(list(builds.values()), workers, progress)
        faults = [fault for r, build in builds.items() for fault in build.warn_of_faults(f" at {format_radius(r)}")]
        grid.write_compact_copies()
        configs = grid.configs()
        stages = grid.stages(configs)
        with progress_bar("Evaluating", sum(job.work for stage in stages for job in stage), progress) as advance:
            for stage in stages:
                list(workers.run(stage, advance))
        pools = tuple(
            TrainedPool(radius, f"pools/{path.name}", [entry.sha256 for entry in configs[radius, kind].members], kind)
            for (radius, kind), path in grid.variants.items()
        )
        outcomes = grid.outcomes(configs)
        results = StudyResults(portable(grid.study.settings, folder), pools, tuple(outcomes), (*grid.notes, *faults))
        write_outputs(folder, results, outcomes)
    return results


def estimate_sweep(
    study: PathLike | Mapping[str, Any],
    out: PathLike,
    *,
    data: Any = None,
    model: ModelSpec | None = None,
    budget: str = "auto",
    device: Device = None,
) -> list[PendingJob]:
    """Check a study and list the jobs that `sweep` would run, with the same arguments. Nothing is written to `out`."""
    grid = _grid(study, Path(out).expanduser().resolve(), data, model, budget, choose_devices(device)[0])
    work = [
        (f"train member {number} at {format_radius(radius)}", training.work_per_member)
        for radius, training in grid.trainings.items()
        for number in range(len(grid.config_in(grid.folders[radius], radius).members), grid.study.pool_sizes[radius])
    ]
    work += [(str(job), job.work) for stage in grid.stages(grid.configs()) for job in stage]
    rate = seconds_per_gradient(replace(next(iter(grid.trainings.values())), threat=grid.hardest)) if work else 0
    return [PendingJob(name, gradients * rate) for name, gradients in work]


def _grid(
    source: PathLike | Mapping[str, Any],
    folder: Path,
    data: Any,
    model: ModelSpec | None,
    budget: str,
    device: torch.device,
) -> Grid:
    require_choice("budget", budget, ("auto", *BUDGETS))
    if budget == "auto":
        budget = "full" if device.type == "cuda" else "reduced"
    overrides = {
        key: os.fspath(value) if isinstance(value, str | os.PathLike) else "(given in Python)"
        for key, value in (("data", data), ("model", model))
        if value is not None
    }
    study = Study.read(source, budget, overrides)
    study.settings["training"].setdefault("recipe", recipe_to_continue(folder.glob("pools/*")))
    if not isinstance(data, Data):
        data = load_data(**study.settings["data"] | ({} if data is None else {"source": data}))
    return Grid(study, data, model or study.settings["model"], folder, device)
