"""Putting stored weights into a module, strictly."""

import pickle
import re
from pathlib import Path
from typing import Any, TypeVar

import safetensors.torch
import torch
from torch import Tensor, nn

from advms.errors import AdvmsError
from advms.store.files import PathLike

Module = TypeVar("Module", bound=nn.Module)

_NESTINGS = ("state_dict", "model_state_dict", "model", "net")
# What DataParallel and torch.compile put before every name.
_WRAPPERS = re.compile(r"^(module\.|_orig_mod\.)+")


def load_checkpoint(module: Module, path: PathLike) -> Module:
    """Load a safetensors file or a PyTorch state dict into `module`, and return it in eval mode.

    The weights may be nested under "state_dict", and may carry the prefixes of DataParallel and
    `torch.compile`. Every weight must match, and no code in the file is run.
    """
    path = Path(path).expanduser()
    try:
        if path.suffix.lower() == ".safetensors":
            content: Any = safetensors.torch.load(path.read_bytes())
        else:
            content = torch.load(path, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError as error:
        raise AdvmsError(f"{path} holds more than weights, or is damaged. Save the model's state_dict().") from error
    except Exception as error:  # A damaged file can raise anything.
        raise AdvmsError(f"Cannot read the weights in {path}: {error}") from error
    if isinstance(content, dict):
        content = next((content[key] for key in _NESTINGS if isinstance(content.get(key), dict)), content)
    if not isinstance(content, dict) or not all(isinstance(value, Tensor) for value in content.values()):
        raise AdvmsError(f"{path} holds no state dict, at its top or under {', '.join(_NESTINGS)}.")
    names = {_WRAPPERS.sub("", name): name for name in module.state_dict()}
    return fill(module, {names.get(_WRAPPERS.sub("", name), str(name)): t for name, t in content.items()}, path)


def fill(module: Module, weights: dict[str, Tensor], path: Path, keep_dtypes: bool = False) -> Module:
    try:
        module.load_state_dict(weights, assign=keep_dtypes)
    except RuntimeError as error:
        raise AdvmsError(f"The weights in {path} do not fit the model. {' '.join(str(error).split())}") from error
    require_sound(module, str(path))
    return module.eval()


def require_sound(module: nn.Module, owner: str) -> None:
    for name, tensor in module.state_dict(keep_vars=True).items():
        if not isinstance(tensor, Tensor):
            raise AdvmsError(f"{owner} keeps {name}, which is not a tensor, in its state. A pool stores only tensors.")
        # Infinity is legitimate in buffers such as attention masks.
        if tensor.isnan().any() or (isinstance(tensor, nn.Parameter) and tensor.isinf().any()):
            raise AdvmsError(f"{owner} holds NaN or infinity in {name}.")
