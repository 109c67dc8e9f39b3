"""Training one member. The job is named by its inputs and is safe to repeat."""

from dataclasses import asdict, dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from advms.attacks.courtesy import plain_torch
from advms.attacks.panel import probe_points
from advms.data.augment import augment
from advms.data.dataset import Data, to_model_space
from advms.data.disk import Stored
from advms.errors import AdvmsError
from advms.models import ModelSpec, build_model
from advms.progress import Advance
from advms.seeds import derive_seed, generator_for
from advms.threat import Threat
from advms.training.checkpoint import Checkpoint
from advms.training.checks import run_check
from advms.training.learner import Learner
from advms.training.recipe import Recipe

_MOST_HELD_OUT_ROWS = 500
_SEEN_ROWS = 100
_MOST_DEVICE_BYTES = 2**30
# A weight update costs about as much as this many attack steps.
_UPDATE_COST = 1.5


@dataclass(frozen=True)
class Training:
    """What all members of a pool share."""

    data: Data
    threat: Threat
    model: ModelSpec
    recipe: Recipe
    device: torch.device
    precision: str

    @property
    def input_shape(self) -> tuple[int, ...]:
        return tuple(self.data.train.stored.shape[1:])

    @cached_property
    def work_per_member(self) -> float:
        return sum(self._epoch_work(epoch) for epoch in range(self.recipe.epochs))

    def member_seed(self, number: int) -> int:
        """Independent of the pool's size, so that a smaller pool is a prefix of a larger one."""
        return derive_seed(self.recipe.seed, "member", number)

    def fresh_module(self, number: int) -> nn.Module:
        with plain_torch(self.member_seed(number), self.device):
            return build_model(self.model, self.input_shape, len(self.data.class_names))

    def learner_for(self, module: nn.Module) -> Learner:
        with plain_torch(0, self.device):
            probe = probe_points(to_model_space(self.data.train.stored[self._rows[0]]), self.threat, self.device)
            return Learner(module, probe, len(self.data.class_names), self.precision, self.recipe.uses_muon)

    def train_member(self, number: int, path: Path | None, advance: Advance) -> tuple[nn.Module, dict[str, Any]]:
        """The member's best weights and its history. With `path`, work is saved there after each epoch."""
        seed, learner = self.member_seed(number), self.learner_for(self.fresh_module(number))
        state = Checkpoint.restore(path, learner) if path and path.exists() else Checkpoint()
        advance(sum(map(self._epoch_work, range(len(state.checks)))))
        held_out = self._batch(self._balanced(self._rows[0], generator_for(self.recipe.seed, "check")))
        for epoch in range(len(state.checks), self.recipe.epochs):
            # Each epoch has its own streams, so resuming needs no generator state.
            with plain_torch(derive_seed(seed, "dropout", epoch), self.device):
                self._run_epoch(learner, epoch, generator_for(seed, "epoch", epoch), advance)
                if not all(weight.isfinite().all() for weight in learner.module.parameters()):
                    raise AdvmsError(f"Member {number} diverged in epoch {epoch + 1}. Use a lower learning rate.")
                check = run_check(learner, *held_out, self.threat, self._batch(self._rows[1][:_SEEN_ROWS]))
            # The bar to clear is the best check so far, so small losses cannot add up.
            if all(check.replaces(earlier, self._checked_rows) for earlier in state.checks):
                state.best_epoch = epoch + 1
                state.best_weights = {name: t.clone() for name, t in learner.module.state_dict().items()}
            state.checks.append(check)
            if path:
                state.save(path, learner)
        learner.module.load_state_dict(state.best_weights)
        for weight in learner.module.parameters():
            weight.data = weight.data.contiguous()
        history = {"seed": seed, "best_epoch": state.best_epoch, "checks": [asdict(check) for check in state.checks]}
        return learner.module.eval().cpu(), history

    def _run_epoch(self, learner: Learner, epoch: int, generator: torch.Generator, advance: Advance) -> None:
        rows = self._balanced(self._rows[1], generator)[torch.randperm(len(self._rows[1]), generator=generator)]
        # Equal batches: a last one of a single row would break batch normalisation.
        for batch, done in zip(rows.tensor_split(self._batches), self._schedule(epoch), strict=True):
            x, y = self._batch(batch)
            x = augment(x, self.recipe.augment, generator)
            if self.threat.eps:
                threat = self.threat.shrunk(self.recipe.radius_share(done))
                x = learner.attack(self.recipe.attack(done, threat.eps), x, y, threat, generator)
            learner.learn(x, y, self.recipe.learning_rate_at(done))
            advance(self._batch_work(done))

    @cached_property
    def _rows(self) -> tuple[Tensor, Tensor]:
        """The held-out rows and the rows to learn from, the same for every member."""
        count = len(self.data.train)
        order = torch.randperm(count, generator=generator_for(self.recipe.seed, "held out"))
        held_out = min(_MOST_HELD_OUT_ROWS, max(1, count // 20))
        return order[:held_out], order[held_out:]

    def _balanced(self, rows: Tensor, generator: torch.Generator) -> Tensor:
        """If the recipe asks for it, as many rows with the same number from each class. Rare ones repeat."""
        if not self.recipe.balance:
            return rows
        rows = rows[torch.randperm(len(rows), generator=generator)]
        labels, order = self.data.train.y[rows].sort(stable=True)
        counts, turns = labels.unique_consecutive(return_counts=True)[1], torch.arange(len(rows))
        classes = turns % len(counts)
        return rows[order[(counts.cumsum(0) - counts)[classes] + turns // len(counts) % counts[classes]]]

    @property
    def _checked_rows(self) -> int:
        """How many independent rows a check is worth."""
        counts = self.data.train.y[self._rows[0]].unique(return_counts=True)[1]
        return int(len(counts) ** 2 / (1 / counts).sum()) if self.recipe.balance else len(self._rows[0])

    @property
    def _batches(self) -> int:
        return max(1, len(self._rows[1]) // self.recipe.batch_size)

    @cached_property
    def _inputs(self) -> Stored:
        """On the device, unless they are on disk or would crowd out the work."""
        stored = self.data.train.stored
        return stored.to(self.device) if isinstance(stored, Tensor) and stored.nbytes <= _MOST_DEVICE_BYTES else stored

    def _batch(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        return to_model_space(self._inputs[rows].to(self.device)), self.data.train.y[rows].to(self.device)

    def _schedule(self, epoch: int) -> list[float]:
        """How far through the training each batch of the epoch lies."""
        return [(epoch + (batch + 0.5) / self._batches) / self.recipe.epochs for batch in range(self._batches)]

    def _batch_work(self, done: float) -> float:
        """In gradients of one row, which is also how evaluations are costed."""
        steps = self.recipe.steps_at(done) if self.threat.eps else 0
        return (_UPDATE_COST + steps) * len(self._rows[1]) / self._batches

    def _epoch_work(self, epoch: int) -> float:
        return sum(map(self._batch_work, self._schedule(epoch)))
