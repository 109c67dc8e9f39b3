from pathlib import Path
from typing import Any

import click

import advms
from advms.cli import shared


@click.command()
@shared.data_options
@click.option(
    "--eps",
    required=True,
    help="The training radius, with pixels in [0, 1]: 0.3 or 8/255. For a table, a share of each column's range.",
)
@click.option("--out", required=True, type=Path, metavar="DIR", help="The folder for the pool.")
@click.option("--norm", default="linf", help="linf or l2.")
@shared.bounds_option
@click.option("--members", default=3, help="How many members the pool has.")
@shared.model_option(
    "auto (by the inputs' shape), paper-cnn, quicknet, mlp, preact-resnet, preact-resnet18, timm:NAME, or "
    "package.module:function.",
    "auto",
)
@click.option(
    "--recipe",
    show_default="default, or that of the pool in the folder",
    help="fast, default or strong; or paper, for plain PGD training with Adam.",
)
@click.option("--epochs", type=int, show_default="the recipe's", help="Passes over the data.")
@click.option("--steps", type=int, show_default="the recipe's", help="PGD steps per batch.")
@click.option("--batch-size", type=int, show_default="64", help="Rows per weight update.")
@click.option("--learning-rate", type=float, show_default="0.002", help="The peak learning rate.")
@click.option("--ramp", type=float, show_default="0.33", help="The share of training over which the radius grows.")
@click.option("--augment", default="auto", help="auto, none, flip, shift or flip-shift.")
@click.option("--balance", is_flag=True, help="Draw every class equally often, so that a rare one is not given up.")
@click.option("--seed", default=0, help="Decides the weights.")
@click.option("--overwrite", is_flag=True, help="Discard the pool in the folder and start again.")
@shared.worker_options
@shared.precision_option
@shared.json_option
@shared.quiet_option
def train(data: str, eps: str, norm: str, out: Path, as_json: bool, quiet: bool, **options: Any) -> None:
    """Train a pool. Run it again to resume, or with more members to grow the pool."""
    from advms.report.summary import training_table

    threat = advms.Threat(eps, norm, **shared.bounds_from(options.pop("bounds")))
    reading = shared.reading(options)
    with shared.working():
        loaded = advms.load_data(data, **reading)
        shared.tell(loaded.notes, quiet)
        pool = advms.train(loaded, threat, out=out, progress=not quiet, **shared.given(options))

    own_model = shared.own_model(options["model"])
    # The pool remembers all else about reading its data.
    kept = {"decimal"} if pool.info.table else {"decimal", "label"}
    flags = [word for name in sorted(kept & reading.keys()) for word in (f"--{name}", reading[name])]
    lines = [
        f"The pool is in {out}.\n",
        training_table(pool),
        "\nThose checks are short. To learn how robust the pool is:",
        shared.command("evaluate", out, "--data", data, *flags, "--limit", 1000, *own_model),
    ]
    record = {
        "pool": str(out),
        "members": len(pool.members),
        "threat": (pool.info.threat or threat).to_dict(),
        "notes": loaded.notes,
        "training": pool.info.training,
        "histories": pool.info.histories,
    }
    shared.report(as_json, record, "\n".join(lines))
