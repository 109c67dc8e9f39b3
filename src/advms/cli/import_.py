from pathlib import Path
from typing import Any

import click

import advms
from advms.cli import shared
from advms.cli.shared import CommaList


@click.command("import")
@click.argument("checkpoints", type=Path, nargs=-1, required=True)
@shared.model_option(
    "paper-cnn, quicknet, mlp, preact-resnet, preact-resnet18, timm:NAME or package.module:function. "
    "Repeat it per checkpoint if they differ.",
)
@click.option("--out", required=True, type=Path, metavar="DIR", help="The folder for the pool.")
@shared.input_shape_option("read from paper-cnn and mlp weights")
@click.option("--class-names", type=CommaList(str), show_default="numbers", help="In the order of the outputs.")
@click.option(
    "--mean",
    type=CommaList(float),
    show_default="timm's own, or none",
    help="The normalisation that the models expect, per channel, with pixels in [0, 1].",
)
@click.option("--std", type=CommaList(float), show_default="timm's own, or none", help="Goes with --mean.")
@click.option("--eps", default="0", help="The radius that the models were trained at: 0.3 or 8/255.")
@click.option("--norm", default="linf", help="Of that radius: linf or l2.")
@click.option("--bounds", type=CommaList(float), default="0,1", help="The lowest and highest input value.")
@click.option("--probs", type=CommaList(float), show_default="equal", help="Each member's share of the rows.")
@click.option("--key", show_default="the only set", help="The entry that holds the weights, such as state_dict_ema.")
@click.option("--overwrite", is_flag=True, help="Replace the pool in the folder.")
@shared.json_option
def import_(
    checkpoints: tuple[Path, ...],
    model: str,
    out: Path,
    eps: str,
    norm: str,
    bounds: tuple[float, float],
    as_json: bool,
    **options: Any,
) -> None:
    """Make a pool from safetensors files or PyTorch state dicts, one per member. No code in them is run."""
    from advms.models import one_per_member
    from advms.report.summary import table

    with shared.working():
        pool = advms.import_pool(checkpoints, model, threat=advms.Threat(eps, norm, bounds), out=out, **options)

    models = one_per_member(model, len(checkpoints))
    sizes = [sum(weight.numel() for weight in member.parameters()) for member in pool.members]
    rows = list(zip(map(str, checkpoints), map(str, models), sizes, strict=True))
    shape = pool.info.input_shape
    radius = [] if pool.info.threat and pool.info.threat.eps else ["--eps", "RADIUS"]
    own_model = shared.own_model(model)
    lines = [
        f"The pool is in {out}.\n",
        table([(file, name, f"{size:,} parameters") for file, name, size in rows], "<<>"),
        f"\nIt takes inputs of shape {shape}." if shape else "\nIt has no input shape, so it will not resize images.",
        *dict.fromkeys(map(_normalisation, pool.members)),
        "\nTo learn how robust it is:",
        shared.command("evaluate", out, "--data", "DATA", *radius, "--limit", 1000, *own_model),
    ]
    record = {
        "pool": str(out),
        "members": len(rows),
        "checkpoints": [{"file": file, "model": name, "parameters": size} for file, name, size in rows],
        "input_shape": shape,
        "class_names": pool.info.class_names,
        "probs": pool.probs,
    }
    shared.report(as_json, record, "\n".join(lines))


def _normalisation(member: object) -> str:
    """Weights do not record it, and the wrong one would spoil every figure, so the user should see it."""
    if not isinstance(member, advms.Normalised):
        return "No normalisation was added. If your data loader applied one, import again with --mean and --std."
    mean, std = (",".join(f"{value:g}" for value in each.tolist()) for each in (member.input_mean, member.input_std))
    return f"Inputs are normalised with --mean {mean} --std {std}."
