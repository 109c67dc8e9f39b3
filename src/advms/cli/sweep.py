import os
import sys
from dataclasses import asdict
from pathlib import Path
from typing import Any

import click

import advms
from advms.cli import shared


@click.command()
@click.argument("study")
@click.option("--out", required=True, type=Path, metavar="DIR", help="The folder for the pools and the results.")
@click.option("--data", show_default="the study's own", help="A data set's name or path.")
@shared.model_option("A model's name, or package.module:function.", shown="the study's own")
@click.option("--budget", default="auto", help="Of the paper's presets: reduced, full, or auto (full with CUDA).")
@click.option("--dry-run", is_flag=True, help="List the jobs that are left, and estimate their time.")
@shared.worker_options
@shared.json_option
@shared.quiet_option
def sweep(
    study: str, out: Path, dry_run: bool, cluster: str | None, as_json: bool, quiet: bool, **options: Any
) -> None:
    """Train and evaluate a grid of pools. Run it again to resume or to widen it.

    STUDY is a TOML file, or one of the presets demo, paper-mnist and paper-cifar10.
    """
    from advms.report.numbers import counted, duration, memory
    from advms.report.page import REPORT_NAME
    from advms.report.records import most_robust, worst_per_pool
    from advms.report.study_summary import pools_table, verdict
    from advms.report.summary import printable, table

    # A study may name a model or data in a module that lies beside it, or here.
    sys.path += [str(Path(study).expanduser().parent), os.curdir]
    if dry_run:
        with shared.working():
            jobs = advms.estimate_sweep(study, out, **options)
        seconds = sum(job.seconds for job in jobs)
        lines = [table([(job.name, duration(job.seconds)) for job in jobs], "<>")] if jobs else []
        lines.append(f"{counted(len(jobs), 'job')} to run: about {duration(seconds)} on one device of this machine.")
        shared.report(as_json, {"jobs": list(map(asdict, jobs)), "seconds": seconds}, "\n\n".join(lines))
        return

    with shared.working():
        results = advms.sweep(study, out, cluster=cluster, progress=not quiet, **options)
    shared.tell(results.notes, quiet)
    pools = worst_per_pool(results.records)
    best = most_robust(pools)
    lines = [pools_table(pools, best), f"\n* The most robust is {printable(verdict(best))}."]
    if any(record.warnings for record in results.records):
        lines.append("Some evaluations have warnings, which the report lists.")
    lines.append(f"The report is in {out / REPORT_NAME}.")
    if best.audited:
        size, accuracy = memory(best.memory_bytes).replace(" ", ""), int(100 * best.clean_accuracy) / 100
        lines.append("To choose a pool for a budget:")
        lines.append(shared.command("plan", out, "--max-memory", size, "--min-accuracy", accuracy))
    shared.report(as_json, {"report": str(out / REPORT_NAME), **results.to_dict()}, "\n".join(lines))
