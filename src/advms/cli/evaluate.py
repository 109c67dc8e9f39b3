import shutil
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

import advms
from advms.cli import shared
from advms.errors import AdvmsError

if TYPE_CHECKING:
    from advms import Pool, Threat

GATE_STATUS = 3


@click.command()
@click.argument("pool", type=Path)
@shared.data_options
@click.option(
    "--eps",
    "radii",
    multiple=True,
    show_default="the pool's training radius",
    help="The radius, with pixels in [0, 1]: 0.3 or 8/255. For a table, a share of each column's range. "
    "Several, as in 2/255,4/255, give a curve.",
)
@click.option("--norm", show_default="the pool's training norm, or linf", help="linf or l2.")
@shared.bounds_option
@click.option(
    "--limit",
    type=click.IntRange(min=1),
    show_default="all",
    help="Use only the first test rows, or each class's if they are sorted.",
)
@click.option("--effort", default="default", help="Of the audit: quick, default or thorough.")
@click.option("--attack", default="audit", help="audit, fgsm, pgd, cw-pgd, apgd, square or arc.")
@click.option("--knowledge", show_default="exact", help="Of a named attack: member, draw, eot or exact.")
@click.option(
    "--steps",
    type=click.IntRange(min=1),
    show_default="100; square 5000; arc 20",
    help="Of a named attack, or of --paper.",
)
@click.option("--step-size", show_default="follows the radius", help="Of a named attack, in the units of --eps.")
@click.option("--restarts", type=int, show_default="1", help="Of a named attack.")
@click.option("--draws", type=int, show_default="10", help="Draws per step, with --knowledge eot.")
@click.option("--member", type=int, show_default="0", help="The member attacked, with --knowledge member.")
@click.option("--targeted", is_flag=True, help="Aim a named attack at random wrong classes.")
@click.option("--paper", is_flag=True, help="Also run the AdvMS paper's six attacks.")
@click.option(
    "--min-robust-accuracy",
    "minimum",
    show_default="no gate",
    type=float,
    help=f"Exit with status {GATE_STATUS} if robust accuracy is below this share, from 0 to 1.",
)
@click.option(
    "--save",
    type=Path,
    metavar="DIR",
    show_default="nothing is saved",
    help="Save the result and its examples in this new folder.",
)
@click.option("--png", is_flag=True, help="With --save: search on the 8-bit grid, and save PNG files too.")
@click.option("--report", type=Path, metavar="FILE", show_default="a file in POOL/reports", help="The HTML report.")
@click.option("--no-report", is_flag=True, help="Write no HTML report.")
@click.option("--seed", default=0, help="Decides the search's random choices.")
@shared.own_model_option
@shared.device_option
@shared.precision_option
@shared.json_option
@shared.quiet_option
def evaluate(
    pool: Path,
    data: str,
    radii: tuple[str, ...],
    norm: str | None,
    limit: int | None,
    targeted: bool,
    paper: bool,
    minimum: float | None,
    save: Path | None,
    png: bool,
    report: Path | None,
    no_report: bool,
    model: str | None,
    as_json: bool,
    quiet: bool,
    **options: Any,
) -> None:
    """Audit a pool on test rows, or run one named attack. Run it again to resume after a kill."""
    from advms.data.loading import load_for_pool
    from advms.report.evidence import require_png_shape
    from advms.report.summary import curve_table, paper_table
    from advms.store.cache import cache_folder
    from advms.store.files import digest, require_empty

    if minimum is not None and not 0 <= minimum <= 1:
        raise AdvmsError(f"--min-robust-accuracy is a share from 0 to 1, such as 0.85, not {minimum:g}.")
    if png and not save:
        raise AdvmsError("--png needs --save DIR.")
    if report and report.suffix.lower() not in (".html", ".htm"):
        raise AdvmsError(f"--report names the HTML file to write, as in report.html, not {report}.")
    run_name = digest([], sorted(click.get_current_context().params.items()))[:16]
    unfinished = cache_folder() / "unfinished" / run_name
    reading, bounds = shared.reading(options), shared.bounds_from(options.pop("bounds"))
    options = shared.given(options)
    common = {name: options.pop(name) for name in ("seed", "device", "precision")}
    common |= {"resume": unfinished, "progress": not quiet}
    paper_steps = shared.given({"steps": options.get("steps")})
    if paper and options["attack"] == "audit":
        options.pop("steps", None)

    with shared.working():
        loaded = advms.load_pool(pool, model=model)
        threats = _threats(loaded, radii, norm, png, bounds)
        if targeted and len(threats) > 1:
            raise AdvmsError("--targeted takes one radius.")
        rows = load_for_pool(data, loaded, **reading)
        shared.tell(rows.notes, quiet)
        test = rows.test.first(limit)
        if png:
            require_png_shape(tuple(test.x.shape[1:]))
        if save:
            require_empty(save)
        common |= {"model": loaded, "x": test.x, "y": test.y, "threat": threats[-1]}
        if len(threats) > 1:
            curve = advms.robustness_curve(radii=[threat.eps for threat in threats], **common, **options)
        else:
            curve = [advms.evaluate(targeted=targeted, **common, **options)]
        result = curve[-1]
        beside = advms.paper_attacks(**paper_steps, **common) if paper else []
        if save:
            advms.save_evidence(result, save, png=png)
    shutil.rmtree(unfinished, ignore_errors=True)

    record, sections = result.to_dict(), [advms.summary(result)]
    for name, results, layout in (("curve", curve, curve_table), ("paper_attacks", beside, paper_table)):
        if len(results) > 1:
            record[name] = [each.to_dict() for each in results]
            sections.append(layout(results))
    if not no_report:
        report = report or pool.expanduser() / "reports" / f"{run_name[:8]}.html"
        try:
            advms.write_report(report, [*curve, *beside], loaded, test.x, command=shared.this_command())
            record["report"] = str(report)
            sections.append(f"The report is in {report}.")
        except AdvmsError as error:  # A read-only pool must not cost the user the figures.
            click.echo(f"Warning: {error} Choose another place with --report FILE.", err=True)
    shared.report(as_json, record, "\n\n".join(sections))
    if minimum is not None and result.robust_accuracy < minimum - 1e-12:
        click.echo(f"Robust accuracy is {result.robust_accuracy:.2%}, below the required {minimum:.2%}.", err=True)
        raise SystemExit(GATE_STATUS)


def _threats(
    pool: "Pool", radii: tuple[str, ...], norm: str | None, eight_bit: bool, bounds: dict[str, Any]
) -> list["Threat"]:
    """The threats asked for, smallest first. What is not given comes from the pool's training.

    Column rules come with the rows, which have the command's rules over the pool's.
    """
    trained = pool.info.threat or advms.Threat(0)
    base = replace(trained, eps=0, norm=norm or trained.norm, eight_bit=eight_bit, table=None, **bounds)
    if radii:
        threats = {replace(base, eps=eps) for listed in radii for eps in listed.split(",")}  # type: ignore[arg-type]
        return sorted(threats, key=lambda threat: threat.eps)
    if not trained.eps or base.norm != trained.norm:
        raise AdvmsError(f"Give the radius with --eps: the pool has no {base.norm} training radius to use instead.")
    return [replace(base, eps=trained.eps)]
