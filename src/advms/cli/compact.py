from pathlib import Path

import click

import advms
from advms.cli import shared


@click.command()
@click.argument("pool", type=Path)
@click.option("--out", required=True, type=Path, metavar="DIR", help="The folder for the compact pool.")
@click.option("--weights", default="int8", help="int8, for a quarter of the memory, or float16, for half.")
@click.option("--overwrite", is_flag=True, help="Replace the pool in --out.")
@shared.own_model_option
@shared.json_option
def compact(pool: Path, out: Path, weights: str, overwrite: bool, model: str | None, as_json: bool) -> None:
    """Copy a pool with 8-bit or 16-bit weights, which stay that small in memory."""
    from advms.pool import memory_bytes
    from advms.report.numbers import memory

    with shared.working():
        loaded = advms.load_pool(pool, model=model)
        smaller = advms.compact(loaded, weights)
        advms.save_pool(smaller, out, overwrite=overwrite)
    before, after = memory_bytes(loaded), memory_bytes(smaller)
    lines = [
        f"The pool in {out} takes {memory(after)} with {weights} weights, in place of {memory(before)}.",
        "Rounding changes some answers, so audit it before you serve it:",
        shared.command("evaluate", out, "--data", "DATA", "--limit", 1000, *shared.own_model(model or "auto")),
    ]
    record = {"pool": str(out), "weights": weights, "memory_bytes": after, "original_memory_bytes": before}
    shared.report(as_json, record, "\n".join(lines))
