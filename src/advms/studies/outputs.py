"""The files that people read after a sweep: tables, figures and the report."""

import os
import shlex
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import tomli_w

from advms.errors import AdvmsError
from advms.report.page import REPORT_NAME, render, software
from advms.report.records import Record, as_csv, most_robust, worst_per_pool
from advms.store.files import write_atomically
from advms.studies.results import RESULTS_NAME, StudyResults, load_results
from advms.studies.study import moved_paths

STUDY_NAME = "resolved-study.toml"
_CSV_NAME = "results.csv"
_MARK = Path("work", "study")


def claim(folder: Path) -> None:
    """Refuse a folder in which the outputs would replace files that no sweep wrote."""
    if (folder / _MARK).exists():
        return
    if (folder / RESULTS_NAME).exists():
        load_results(folder)
    elif taken := [name for name in (REPORT_NAME, STUDY_NAME, _CSV_NAME, "figures") if (folder / name).exists()]:
        raise AdvmsError(f"{folder} holds {', '.join(taken)}, which no sweep wrote. Choose another folder.")
    write_atomically(folder / _MARK, b"")


def portable(settings: dict[str, Any], folder: Path) -> dict[str, Any]:
    """The settings as a study file in `folder` would give them."""
    return settings | {"data": moved_paths(settings["data"], lambda path: os.path.relpath(path, folder))}


def write_outputs(folder: Path, results: StudyResults, galleries: Mapping[Record, list[dict[str, Any]]]) -> None:
    content, results_file = results.encoded(), folder / RESULTS_NAME
    unchanged = results_file.exists() and results_file.read_bytes() == content
    if unchanged and all((folder / name).exists() for name in (REPORT_NAME, STUDY_NAME, _CSV_NAME, "figures")):
        return
    from advms.report.figures import CHART_NAMES, charts  # A finished sweep has no use for matplotlib.

    # The results go last, so their presence says that the rest matches them.
    results_file.unlink(missing_ok=True)
    records, settings, figures = results.records, results.settings, []
    for name in CHART_NAMES:
        for kind in ("svg", "png"):
            (folder / "figures" / f"{name}.{kind}").unlink(missing_ok=True)
    (folder / "figures").mkdir(exist_ok=True)
    for chart in charts(records):
        figures.append((chart.name, chart.caption, svg := chart.encoded("svg")))
        write_atomically(folder / "figures" / f"{chart.name}.svg", svg)
        write_atomically(folder / "figures" / f"{chart.name}.png", chart.encoded("png"))
    study_file, command = tomli_w.dumps(settings), shlex.join(["advms", "sweep", STUDY_NAME, "--out", "again"])
    examples = galleries[most_robust(worst_per_pool(records))]
    page = render(records, figures, examples, software(), command, study_file, notes=results.notes)
    write_atomically(folder / STUDY_NAME, study_file.encode())
    write_atomically(folder / REPORT_NAME, page)
    common = {"data": str(settings["data"]["source"]), "model": settings["model"]}
    write_atomically(folder / _CSV_NAME, as_csv(records, common).encode())
    write_atomically(results_file, content)
