"""Finished parts of a long evaluation, kept on disk so that it can resume."""

import os
import warnings
from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path

import torch
from torch import Tensor, nn

from advms.errors import AdvmsError, AdvmsWarning
from advms.evaluation.evidence import Examples
from advms.evaluation.sanity import Tally
from advms.store.files import PathLike, digest, encode_tensors, read_tensors, write_atomically
from advms.version import __version__


class Journal:
    """Each part is named by the weights, rows and settings behind it, so a stale one is never read.

    Only examples are kept. They are checked and scored again when they are read.
    """

    def __init__(self, folder: PathLike | None, model: nn.Module) -> None:
        self._folder = None if folder is None else Path(folder).expanduser()
        if self._folder:
            self._model = digest([*model.parameters(), *model.buffers()], (__version__, str(model)))

    def recall_or_run(
        self, tensors: list[Tensor], settings: object, device: torch.device, run: Callable[[], tuple[Examples, Tally]]
    ) -> tuple[Examples, Tally]:
        if self._folder is None:
            return run()
        path = self._folder / f"part-{digest(tensors, (self._model, settings))[:32]}.safetensors"
        if os.path.isfile(path):  # noqa: PTH113 (Path.is_file raises where the folder is closed to us.)
            stored, counts = read_tensors(path)
            return Examples(**{name: tensor.to(device) for name, tensor in stored.items()}), Tally(**counts)
        examples, tally = run()
        try:
            write_atomically(path, encode_tensors(examples.tensors(), asdict(tally)))
        except AdvmsError as error:
            warnings.warn(f"{error} The evaluation goes on, but could not resume.", AdvmsWarning, stacklevel=1)
            self._folder = None
        return examples, tally
