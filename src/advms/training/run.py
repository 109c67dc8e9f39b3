"""The public way to train a pool."""

from contextlib import nullcontext
from pathlib import Path
from typing import Any

from torch.utils.data import Dataset

from advms.data.dataset import Data
from advms.devices import Device
from advms.models import DEFAULT_MODEL, ModelSpec
from advms.pool import Pool
from advms.store.files import PathLike
from advms.store.folder import locked
from advms.threat import Threat
from advms.training.build import PoolBuild, complete, recipe_to_continue
from advms.training.recipe import Recipe
from advms.training.request import checked_training, wanted_config
from advms.workers.choose import choose_devices, open_workers


def train(
    data: Data | tuple[Any, Any] | Dataset[Any],
    threat: Threat,
    members: int = 3,
    *,
    model: ModelSpec = DEFAULT_MODEL,
    recipe: str | None = None,
    epochs: int | None = None,
    steps: int | None = None,
    batch_size: int = Recipe.batch_size,
    learning_rate: float = Recipe.learning_rate,
    ramp: float = Recipe.ramp,
    augment: str = "auto",
    balance: bool = False,
    seed: int = Recipe.seed,
    out: PathLike | None = None,
    overwrite: bool = False,
    device: Device = None,
    cluster: str | None = None,
    precision: str = "auto",
    progress: bool | None = None,
) -> Pool:
    """Train independent members with PGD, and return them as a pool on the CPU, in eval mode.

    Args:
        data: From `load_data`, of which only the training split is used; or a pair (x, y), or a `Dataset`.
        threat: What to train against. A radius of 0 gives ordinary training. A table's column rules apply.
        members: How many members. The first members of a larger pool are the same.
        model: A built-in name, a function that returns a fresh module, or "package.module:function".
        recipe: "fast", "default" or "strong", or "paper" for plain PGD training with Adam. Left out, it is
            "default", or that of the pool that `out` already holds.
        epochs: Passes over the data, in place of the recipe's.
        steps: PGD steps per batch once the radius is at its full size, in place of the recipe's.
        batch_size: Rows per weight update.
        learning_rate: The peak learning rate.
        ramp: The share of the training over which the radius grows from zero.
        augment: "auto", "none", "flip", "shift" or "flip-shift".
        balance: Draw every class equally often, so that a rare one is not given up.
        seed: Decides the weights. It does not affect the pool's draws.
        out: A folder to keep the pool in. The same call then resumes a killed run, and a larger
            `members` grows the pool.
        overwrite: Discard whatever pool `out` holds, and start again.
        device: Where to compute. The default is the best device. "all", or a list such as
            "cuda:0,cuda:1", trains members side by side, in one process per device.
        cluster: The address of a running Ray cluster to train on. Its nodes must share `out`.
        precision: Of the gradients: "auto", "float32" or "bfloat16".
        progress: Show a progress bar. The default shows it on a terminal.
    """
    if recipe is None:
        recipe = recipe_to_continue([] if out is None or overwrite else [Path(out).expanduser()])
    settings: dict[str, Any] = {"recipe": recipe, "epochs": epochs, "steps": steps, "batch_size": batch_size}
    settings |= {"learning_rate": learning_rate, "ramp": ramp, "augment": augment, "balance": bool(balance)}
    training = checked_training(data, threat, model, choose_devices(device)[0], precision, seed=seed, **settings)
    wanted = wanted_config(training, members)
    with nullcontext() if out is None else locked(out) as folder:
        folder = folder and folder.resolve()
        with open_workers(device, cluster, folder) as workers:
            build = PoolBuild(training, wanted, folder, overwrite)
            complete([build], workers, progress)
        build.warn_of_faults()
        return build.pool()
