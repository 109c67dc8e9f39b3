import json
import sys
from pathlib import Path
from typing import Any

import click

import advms
from advms.cli import shared
from advms.deploy.limits import ServerLimits

_LIMITS = ServerLimits()


@click.command()
@click.argument("pool", type=Path)
@click.option("--host", default="127.0.0.1", help="Address to listen on. Any but loopback needs ADVMS_TOKEN.")
@click.option("--port", default=8000, help="Port to listen on; 0 takes a free one.")
@click.option("--scores", is_flag=True, help="Also return probabilities, which reveal the member that answered.")
@click.option("--runtime", default="auto", help="torch, onnx, or auto: onnx for built-in float32 models on the CPU.")
@click.option("--allow-anonymous", is_flag=True, help="Listen beyond loopback without a token.")
@click.option(
    "--allow-host",
    "allowed_hosts",
    metavar="NAME",
    multiple=True,
    show_default="--host and localhost",
    help="A name that clients without a token may use.",
)
@shared.input_shape_option("the pool's")
@click.option(
    "--bounds",
    type=(float, float),
    metavar="LOW HIGH",
    show_default="the pool's, or 0 1 for images",
    help="The least and greatest input value.",
)
@click.option("--max-body-mb", type=float, default=_LIMITS.max_body_mb, help="MB per body, as sent and decompressed.")
@click.option("--max-rows", default=_LIMITS.max_rows, help="Rows per request.")
@click.option("--max-megapixels", type=float, default=_LIMITS.max_megapixels, help="Megapixels per image file.")
@click.option("--max-queue", default=_LIMITS.max_queue, help="Requests that may await an answer.")
@click.option(
    "--client-timeout",
    type=float,
    default=_LIMITS.client_timeout,
    help="Seconds for a client to stay idle, to send a request, or to read a reply.",
)
@shared.own_model_option
@shared.device_option
@shared.json_option
def serve(pool: Path, model: str | None, device: str, as_json: bool, **options: Any) -> None:
    """Answer over the Open Inference Protocol, each row with a random member.

    Try it with: curl --data-binary @photo.png http://127.0.0.1:8000/predict

    If ADVMS_TOKEN is set, clients must send it as a bearer token.
    """
    limits, stdout = ServerLimits(**{name: options.pop(name) for name in vars(_LIMITS)}), sys.stdout

    def announce(url: str) -> None:
        # One line, so that a script can read it while the server runs.
        click.echo(json.dumps({"url": url}) if as_json else f"Serving {pool} at {url}. Ctrl-C stops it.", stdout)

    with shared.working():
        advms.serve(advms.load_pool(pool, model=model, device=device), limits=limits, on_ready=announce, **options)
