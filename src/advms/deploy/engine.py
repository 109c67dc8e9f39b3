"""A pool made ready to answer, with its members read as evaluation reads them."""

from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray

from advms.attacks.batches import Batches
from advms.attacks.logits import exact_reader
from advms.deploy.probe import probe_inputs
from advms.deploy.runtimes import Rows, choose_runtime, in_onnxruntime, in_torch
from advms.devices import device_of
from advms.errors import AdvmsError
from advms.pool import Pool, PoolInfo, common_classes, members_and_probs


@dataclass(frozen=True)
class Answers:
    """A class number for each row and, if the operator has chosen so, each class's probability."""

    labels: NDArray[np.int64]
    scores: NDArray[np.float32] | None


class Engine:
    """Wraps a pool that is in eval mode. Making one runs every member, so a broken pool fails at once.

    Attributes:
        logits: Gives each row's logits from the member drawn for it.
        batch_rows: The most rows that are worth running at once.
    """

    def __init__(self, pool: Pool, info: PoolInfo, gives_scores: bool, runtime: str) -> None:
        assert info.input_shape
        self.info, self.input_shape, self.gives_scores = info, info.input_shape, gives_scores
        device = device_of(pool) or torch.device("cpu")
        members, probs = members_and_probs(pool)
        probe = probe_inputs(info, self.input_shape).to(device)
        readings = [exact_reader(member, probe) for member in members]
        self.classes = common_classes(logits.shape[1] for _, logits, _ in readings)
        self.batch_rows = len(members) * min(Batches(seen, probe).best_rows(4) for _, _, seen in readings)
        self.runtime = choose_runtime(runtime, members, device)
        self.logits = (
            in_onnxruntime(members, probs, info)
            if self.runtime == "onnx"
            else in_torch([reader for reader, _, _ in readings], probs, device)
        )

    def answers(self, logits: Rows) -> Answers:
        if np.isnan(logits).any():
            raise AdvmsError(f"The model has no answer for row {np.isnan(logits).any(1).argmax()}: it computes NaN.")
        scores = torch.from_numpy(logits).nan_to_num().softmax(1).numpy() if self.gives_scores else None
        return Answers(logits.argmax(1), scores)
