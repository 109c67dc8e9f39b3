from dataclasses import asdict
from pathlib import Path

import click

import advms
from advms.cli import shared


@click.command()
@click.argument("pool", type=Path)
@click.argument("files", type=Path, nargs=-1, required=True)
@shared.decimal_option
@shared.own_model_option
@shared.device_option
@shared.json_option
def predict(
    pool: Path, files: tuple[Path, ...], decimal: str | None, model: str | None, device: str, as_json: bool
) -> None:
    """Classify images, folders of images, arrays and tables, each input with a random member."""
    from advms.report.summary import table

    with shared.working():
        predictions = advms.predict(advms.load_pool(pool, model=model, device=device), files, decimal=decimal)
    batches = {each.file for each in predictions if each.row}
    rows = [(f"{each.file}[{each.row}]" if each.file in batches else each.file, each.name) for each in predictions]
    shared.report(as_json, {"predictions": [asdict(each) for each in predictions]}, table(rows, "<<"))
