"""One self-contained HTML report, for a study or for a single pool."""

import base64
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import jinja2
import torch
from torch import nn

from advms.errors import AdvmsError
from advms.evaluation.result import RETRIES, Result
from advms.inputs import as_tensor
from advms.pool import Pool, PoolInfo
from advms.report import numbers
from advms.report.gallery import gallery
from advms.report.records import Record, grouped, most_robust, pareto_front, worst_per_pool
from advms.store.files import PathLike, write_atomically
from advms.threat import format_radius
from advms.version import __version__

REPORT_NAME = "report.html"


def write_report(
    path: PathLike, results: Result | Sequence[Result], pool: nn.Module, x: Any, *, command: str | None = None
) -> None:
    """Write one pool's results as an HTML file that opens offline.

    Args:
        path: The file, which is replaced if it exists.
        results: From `evaluate`, or a list that may join `robustness_curve` and `paper_attacks`.
        pool: The pool or module that was evaluated.
        x: The inputs that it was evaluated on, for the gallery.
        command: A command that repeats the run, to show with the settings.
    """
    results, x = [results] if isinstance(results, Result) else list(results), as_tensor(x, "inputs").float()
    if not results or any(result.adversarial.shape != x.shape for result in results):
        raise AdvmsError("A report needs one or more results, and the inputs that they were measured on.")
    info = pool.info if isinstance(pool, Pool) else PoolInfo()
    records = [Record.of(result, pool, info.threat.eps if info.threat else None) for result in results]
    records = [replace(record, attack="Audit") if record.audited else record for record in records]
    main = results[records.index(worst_per_pool(records)[0])]
    figures = []
    if len({record.attack_radius for record in records}) > 1:
        from advms.report.figures import charts  # matplotlib takes half a second to load.

        figures = [(chart.name, chart.caption, chart.encoded("svg")) for chart in charts(records)]
    facts = {
        "Attack": f"audit, {main.effort} effort" if main.effort else main.attack,
        "Threat": main.threat,
        "Seed": main.seed,
        "Work": f"{main.gradients:,} gradients and {main.queries:,} queries in {numbers.duration(main.seconds)}",
        **{f"Training: {name}": value for name, value in (info.training or {}).items()},
        **software(),
    }
    page = render(records, figures, gallery(main, x, info.class_names), facts, command, result=main)
    write_atomically(Path(path).expanduser(), page)


def software() -> dict[str, str]:
    return {"advms": __version__, "torch": str(torch.__version__)}


def render(
    records: Sequence[Record],
    figures: Sequence[tuple[str, str, bytes]],
    examples: list[dict[str, Any]],
    facts: dict[str, Any],
    command: str | None,
    study_file: str | None = None,
    result: Result | None = None,
    notes: Sequence[str] = (),
) -> bytes:
    """`figures` holds each one's name, caption and SVG. `examples` is the gallery of the most robust pool."""
    pools = worst_per_pool(records)
    best = most_robust(pools)
    targeted = [record for record in records if record.targeted and record.attack_radius == best.attack_radius]
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("advms.report", ""),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    formats = (numbers.percent, numbers.span, numbers.points, numbers.memory, numbers.counted)
    environment.filters |= {each.__name__: each for each in formats} | {"radius": format_radius}
    page = environment.get_template("page.html").render(
        best=best,
        pools=pools,
        front=pareto_front(pools),
        targeted={name: {r.pool: r for r in group} for name, group in grouped(targeted, lambda r: r.attack).items()},
        warnings=grouped(
            (replace(record, warnings=(warning,)) for record in records for warning in record.warnings),
            lambda record: record.warnings[0],
        ),
        figures=[(name, caption, base64.b64encode(svg).decode()) for name, caption, svg in figures],
        examples=examples,
        facts=facts,
        command=command,
        study_file=study_file,
        result=result,
        notes=notes,
        retries=RETRIES,
    )
    return page.encode(errors="replace")
