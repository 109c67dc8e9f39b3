"""Finding the weights in a file that another program saved, without running anything in it."""

import pickle
import re
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor

from advms.errors import AdvmsError, require_choice

Weights = dict[str, Tensor]

_USUAL_KEYS = ("state_dict", "model_state_dict", "model_state", "model", "net")
# What DataParallel and torch.compile add to names, at any depth.
_WRAPPERS = re.compile(r"(?<![^.])(module|_orig_mod)\.")
_DEEPEST_NESTING = 3
_OLD_FORMAT = ", or has the format from before PyTorch 1.6, which PyTorch 2.16 cannot read safely"


def read_checkpoint(path: Path, key: str | None = None) -> Weights:
    """The model's weights, or those under `key`, whose levels are joined by "/"."""
    content = _read(path)
    found = dict(_state_dicts(content))
    if not found:
        kind = "a whole pickled model or other object" if isinstance(content, _Inert) else "no state dict"
        raise AdvmsError(f"{path} holds {kind}. Save the model's state_dict().")
    if key is not None:
        if "" in found:
            raise AdvmsError(f"{path} holds one set of weights and no entry {key!r}.")
        require_choice(f"entry of {path}:", key, found)
        return found[key]
    largest = max(found, key=lambda name: sum(tensor.numel() for tensor in found[name].values()))
    chosen = found[next((name for name in _USUAL_KEYS if name in found), largest)]
    if len(rivals := [name for name in found if found[name] is chosen or _is_rival(found[name], chosen)]) > 1:
        raise AdvmsError(f"{path} holds several sets of weights: {', '.join(rivals)}. Choose one with key= or --key.")
    return chosen


def without_wrappers(name: str) -> str:
    return _WRAPPERS.sub("", name)


class _Inert:
    """Stands in for every class and function that a file names, such as its training arguments' type."""

    def __init__(self, *arguments: object) -> None:
        pass

    def __setstate__(self, state: object) -> None:
        pass


def _read(path: Path) -> Any:
    try:
        if path.suffix.lower() == ".safetensors":
            return safetensors.torch.load(path.read_bytes())
        named = torch.serialization.get_unsafe_globals_in_checkpoint(path) if zipfile.is_zipfile(path) else []
        with torch.serialization.safe_globals([(_Inert, name) for name in named]):
            return torch.load(path, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError as error:
        causes = "it is damaged, or holds more than weights" + ("" if zipfile.is_zipfile(path) else _OLD_FORMAT)
        raise AdvmsError(f"Cannot read the weights in {path}: {causes}. Save the model's state_dict().") from error
    except Exception as error:  # A damaged file can raise anything, most often with no useful text.
        is_explained = isinstance(error, OSError | RuntimeError | ValueError | safetensors.SafetensorError)
        cause = error if is_explained else "it is damaged, or was not written by torch.save."
        raise AdvmsError(f"Cannot read the weights in {path}: {cause}") from error


def _state_dicts(content: Any, place: tuple[str, ...] = ()) -> Iterator[tuple[str, Weights]]:
    # An optimiser's state is keyed by numbers.
    if not isinstance(content, dict) or not content or not all(isinstance(name, str) for name in content):
        return
    if all(isinstance(value, Tensor) for value in content.values()):
        yield "/".join(place), dict(content)
    elif len(place) < _DEEPEST_NESTING:
        for name, value in content.items():
            yield from _state_dicts(value, (*place, name))


def _is_rival(other: Weights, chosen: Weights) -> bool:
    """Whether `other` is different weights for the same model, such as their moving average."""
    plain = {without_wrappers(name): tensor for name, tensor in other.items()}
    pairs = [(tensor, plain.get(without_wrappers(name))) for name, tensor in chosen.items()]
    shared = [(a, b) for a, b in pairs if b is not None and a.shape == b.shape]
    return 2 * len(shared) > len(pairs) and not all(torch.equal(a, b) for a, b in shared)
