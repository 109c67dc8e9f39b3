from pathlib import Path

import click

import advms
from advms.cli import shared


@click.command()
@click.option("--out", type=Path, default="runs/demo", metavar="DIR", help="The folder for the pool.")
@shared.device_option
@shared.json_option
@shared.quiet_option
def demo(out: Path, device: str, as_json: bool, quiet: bool) -> None:
    """Train and audit a small pool on built-in data, offline."""
    from advms.data.finding import SAMPLE
    from advms.demonstration import DEMO_IMAGES
    from advms.report.page import REPORT_NAME

    with shared.working():
        result = advms.demo(out, device=device, progress=not quiet)
    lines = [
        advms.summary(result, brief=True),
        f"\nThe report is in {out / REPORT_NAME}. Next, try:",
        shared.command("predict", out, *(out / "images" / name for name in DEMO_IMAGES)),
        shared.command("evaluate", out, "--data", SAMPLE, "--eps", "0.05,0.1,0.15", "--limit", 100),
        shared.command("train", "--data", "mnist", "--eps", 0.3, "--members", 3, "--out", "runs/mnist"),
    ]
    shared.report(as_json, {"pool": str(out), "report": str(out / REPORT_NAME), **result.to_dict()}, "\n".join(lines))
