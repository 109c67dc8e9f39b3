from pathlib import Path

import click

import advms
from advms.cli import shared


@click.command()
@click.argument("pool", type=Path)
@click.option("--out", required=True, type=Path, metavar="FILE", help="The ONNX file to write.")
@shared.input_shape_option("the pool's")
@click.option("--overwrite", is_flag=True, help="Replace the file.")
@shared.own_model_option
@shared.json_option
@shared.quiet_option
def export(
    pool: Path,
    out: Path,
    input_shape: tuple[int, ...] | None,
    overwrite: bool,
    model: str | None,
    as_json: bool,
    quiet: bool,
) -> None:
    """Write a pool as one ONNX file, checked in onnxruntime against every member."""
    with shared.working():
        loaded = advms.load_pool(pool, model=model)
        done = advms.export_onnx(loaded, out, input_shape=input_shape, overwrite=overwrite, progress=not quiet)
    lines = [
        f"Wrote {out} ({len(done.content) / 1e6:.1f} MB). In onnxruntime, its {done.members} members' logits are "
        f"within {done.largest_difference:.1g} of PyTorch's.\n",
        f"  input   float32 (N, {', '.join(map(str, done.input_shape))})",
        "  draw    float32 (N), in [0, 1)",
        f"  logits  float32 (N, {done.classes})\n",
        "Make draw afresh for every row from the operating system's randomness, and never let a client set it:",
        '  draw = (np.frombuffer(os.urandom(4 * len(x)), "<u4") >> 8).astype("float32") / 2**24',
    ]
    facts = {name: value for name, value in vars(done).items() if name != "content"}
    shared.report(as_json, {"file": str(out), "bytes": len(done.content), **facts}, "\n".join(lines))
