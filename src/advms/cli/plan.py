from pathlib import Path
from typing import Any

import click

import advms
from advms.cli import shared


@click.command()
@click.argument("study", type=Path, metavar="DIR")
@click.option("--max-memory", show_default="no limit", help="For the weights: bytes, or a size such as 10MB or 1GiB.")
@click.option("--min-accuracy", default=0.0, help="The least clean accuracy, from 0 to 1.")
@click.option("--eps", show_default="the largest audited", help="The attack radius to judge by: 0.3 or 8/255.")
@click.option("--out", type=Path, metavar="DIR", show_default="under DIR/chosen", help="The folder for the pool.")
@click.option("--overwrite", is_flag=True, help="Replace another pool in --out.")
@shared.json_option
def plan(study: Path, as_json: bool, **options: Any) -> None:
    """Choose the most robust pool of a sweep within budgets."""
    from advms.report.study_summary import pools_table, verdict

    chosen = advms.plan(study, **options)
    lines = ["The Pareto front:\n", pools_table(chosen.front, chosen.chosen), f"\n* Chosen: {verdict(chosen.chosen)}."]
    if chosen.smaller:
        lines.append(f"A smaller pool is as good within the 95% interval: {verdict(chosen.smaller)}.")
    if chosen.unaudited:
        lines.append(f"{chosen.unaudited} of the sweep's pools were not audited at this radius, and are left out.")
    lines += [f"Warning: {warning}" for warning in chosen.chosen.warnings]
    serve = shared.command("serve", chosen.pool, *shared.own_model(chosen.model))
    lines += [f"The chosen pool is in {chosen.pool}. To serve it:", serve]
    shared.report(as_json, chosen.to_dict(), "\n".join(lines))
