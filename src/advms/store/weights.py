"""Putting stored weights into a module, strictly."""

import re
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import TypeVar

from torch import Tensor, nn

from advms.errors import AdvmsError
from advms.models.normalised import Normalised
from advms.store.checkpoints import Weights, read_checkpoint, without_wrappers
from advms.store.files import PathLike

Module = TypeVar("Module", bound=nn.Module)

_MOST_NAMES_SHOWN = 3


def load_checkpoint(module: Module, path: PathLike, *, key: str | None = None) -> Module:
    """Load a safetensors file or a PyTorch state dict into `module`, and return it in eval mode.

    The weights may be nested in a training checkpoint, and may carry the prefixes of DataParallel,
    `torch.compile` or a Lightning module. Every weight must match, and no code in the file is run.

    Args:
        module: The module to fill.
        path: The file.
        key: The entry that holds the weights, such as "state_dict_ema", if the file has several sets.
    """
    path = Path(path).expanduser()
    return fill_matching(module, read_checkpoint(path, key), path)


def fill_matching(module: Module, weights: Weights, path: Path) -> Module:
    fill(*matched(module, weights), path)
    return module.eval()


def matched(module: nn.Module, weights: Weights) -> tuple[nn.Module, Weights]:
    """The part of `module` that a checkpoint's weights are for, and the weights under that part's names."""
    options: list[tuple[int, nn.Module, Weights]] = []
    for part in [module.model, module] if isinstance(module, Normalised) else [module]:
        own = part.state_dict().keys()
        names = {without_wrappers(name): name for name in own}
        for each in _without_shared_prefixes(weights):
            renamed = {name if name in own else names.get(without_wrappers(name), name): t for name, t in each.items()}
            # Two names that became one would hide a weight that does not belong.
            renamed = renamed if len(renamed) == len(each) else each
            options.append((len(renamed.keys() & own), part, renamed))
    return max(options, key=lambda option: option[0])[1:]


def fill(module: Module, weights: Weights, path: Path, keep_dtypes: bool = False) -> Module:
    try:
        outcome = module.load_state_dict(weights, strict=False, assign=keep_dtypes)
        faults = _listed("Missing:", outcome.missing_keys) + _listed("Left over:", outcome.unexpected_keys)
    except RuntimeError as error:
        lines = [re.sub(r"torch\.Size\((.*?)\)", r"\1", line.strip()) for line in str(error).splitlines()[1:]]
        faults = lines[:_MOST_NAMES_SHOWN] or [str(error)]
    if faults:
        raise AdvmsError(f"The weights in {path} do not fit the model. {' '.join(faults)}")
    require_sound(module, str(path))
    return module.eval()


def unwrapped(module: nn.Module) -> nn.Module:
    """The module inside torch.compile's or DataParallel's wrapper, which would prefix every key."""
    if isinstance(module, nn.DataParallel | nn.parallel.DistributedDataParallel):
        return unwrapped(module.module)
    inner = getattr(module, "_orig_mod", None)
    return module if inner is None else unwrapped(inner)


def require_sound(module: nn.Module, owner: str) -> None:
    for name, tensor in module.state_dict(keep_vars=True).items():
        if not isinstance(tensor, Tensor):
            raise AdvmsError(f"{owner} keeps {name}, which is not a tensor, in its state. A pool stores only tensors.")
        # A sum is ten times quicker than the test, and is finite only if every term is. Float8 has no sum.
        if tensor.itemsize > 1 and tensor.detach().sum().isfinite():
            continue
        # Infinity is legitimate in buffers such as attention masks.
        if tensor.isnan().any() or (isinstance(tensor, nn.Parameter) and tensor.isinf().any()):
            raise AdvmsError(f"{owner} holds NaN or infinity in {name}.")


def _without_shared_prefixes(weights: Weights) -> Iterator[Weights]:
    """The weights as they are, then with one more level cut from the front while all names share it."""
    yield weights
    if len({name.partition(".")[0] for name in weights}) == 1 and all("." in name for name in weights):
        yield from _without_shared_prefixes({name.partition(".")[2]: t for name, t in weights.items()})


def _listed(fault: str, names: Collection[str]) -> list[str]:
    shown = ", ".join(list(names)[:_MOST_NAMES_SHOWN])
    more = f" and {len(names) - _MOST_NAMES_SHOWN} more" * (len(names) > _MOST_NAMES_SHOWN)
    return [f"{fault} {shown}{more}."] if names else []
