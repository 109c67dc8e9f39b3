"""What a member's training has reached after a whole epoch."""

from dataclasses import asdict, dataclass, field
from pathlib import Path

from torch import Tensor

from advms.store.files import encode_tensors, read_tensors, write_atomically
from advms.training.checks import Check
from advms.training.learner import Learner


@dataclass
class Checkpoint:
    checks: list[Check] = field(default_factory=list)
    best_epoch: int = 0
    best_weights: dict[str, Tensor] = field(default_factory=dict)

    def save(self, path: Path, learner: Learner) -> None:
        groups = {"best": self.best_weights, "weights": learner.module.state_dict()}
        groups |= {str(number): state for number, state in enumerate(learner.optimiser.states)}
        tensors = {f"{group}/{name}": tensor for group, part in groups.items() for name, tensor in part.items()}
        notes = {"checks": [asdict(check) for check in self.checks], "best_epoch": self.best_epoch}
        write_atomically(path, encode_tensors(tensors, notes))

    @classmethod
    def restore(cls, path: Path, learner: Learner) -> "Checkpoint":
        tensors, notes = read_tensors(path)
        groups: dict[str, dict[str, Tensor]] = {}
        for key, tensor in tensors.items():
            group, name = key.split("/", 1)
            groups.setdefault(group, {})[name] = tensor
        best = groups.pop("best")
        learner.module.load_state_dict(groups.pop("weights"))
        for number, state in groups.items():
            for name, tensor in state.items():
                learner.optimiser.states[int(number)][name].copy_(tensor)
        return cls([Check(**check) for check in notes["checks"]], notes["best_epoch"], best)
