"""A pool made ready to answer, with its members read as evaluation reads them."""

from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from advms.attacks.fastpath import batch_rows, keep_freed_memory
from advms.attacks.logits import LogitReader, exact_reader
from advms.deploy.probe import probe_inputs
from advms.devices import device_of
from advms.errors import AdvmsError
from advms.pool import Pool, PoolInfo, members_and_probs


@dataclass(frozen=True)
class Answers:
    """A class number for each row and, if the operator has chosen so, each class's probability."""

    labels: NDArray[np.int64]
    scores: NDArray[np.float32] | None


class Engine:
    """Wraps a pool that is in eval mode. Making one runs every member, so a broken pool fails at once."""

    def __init__(self, pool: Pool, info: PoolInfo, gives_scores: bool) -> None:
        if info.input_shape is None:
            raise AdvmsError("The pool does not record its input shape. Give it, as in --input-shape 3,32,32.")
        self.info, self.input_shape, self.gives_scores = info, info.input_shape, gives_scores
        self._device = device_of(pool) or torch.device("cpu")
        members, probs = members_and_probs(pool)
        probe = probe_inputs(info, self.input_shape).to(self._device)
        readings = [exact_reader(member, probe) for member in members]
        if len(counts := {logits.shape[1] for _, logits, _ in readings}) > 1:
            raise AdvmsError(f"The members disagree on the number of classes: {sorted(counts)}.")
        self.classes = counts.pop()
        widest = max(probe[0].numel(), *(seen.widest for _, _, seen in readings))
        self.batch_rows = len(members) * batch_rows(widest, torch.float32, self._device)
        # A new pool, which draws from the operating system even if the caller's has a seed.
        self._pool = Pool([_Read(reader) for reader, _, _ in readings], probs)
        keep_freed_memory()

    @torch.no_grad()
    def logits(self, x: NDArray[np.float32]) -> NDArray[np.float32]:
        """Each row's logits from the member drawn for it."""
        return self._pool(torch.from_numpy(x).to(self._device)).cpu().numpy()

    def answers(self, logits: NDArray[np.float32]) -> Answers:
        if np.isnan(logits).any():
            raise AdvmsError(f"The model has no answer for row {np.isnan(logits).any(1).argmax()}: it computes NaN.")
        scores = torch.from_numpy(logits).nan_to_num().softmax(1).numpy() if self.gives_scores else None
        return Answers(logits.argmax(1), scores)


class _Read(nn.Module):
    def __init__(self, reader: LogitReader) -> None:
        super().__init__()
        self.reader = reader

    def forward(self, x: Tensor) -> Tensor:
        return self.reader(x)
