"""A module under adversarial training."""

from dataclasses import replace

import torch
from torch import Tensor, nn
from torch.nn import functional

from advms.attacks.folding import refresh
from advms.attacks.member import Member
from advms.attacks.panel import Panel
from advms.attacks.presets import Attack
from advms.attacks.run import run_attack
from advms.errors import AdvmsError
from advms.region import Region
from advms.threat import Threat
from advms.training.modes import LearningMode
from advms.training.optimiser import Optimiser


class Learner:
    """Holds the weights, their optimiser, and the fast copy that attacks run on."""

    def __init__(self, module: nn.Module, probe: Tensor, classes: int, precision: str, muon: bool = False) -> None:
        self._mode = LearningMode(module)
        self.module = module.to(probe.device, torch.float32).eval()
        self._member = Member(self.module, probe, precision)
        if self._member.classes < classes:
            raise AdvmsError(f"The model has {self._member.classes} outputs, but the data has {classes} classes.")
        self.has_gradients = self._member.has_gradients
        self._member.speed_up()
        self._search = self._member.search
        self._read = replace(
            self._member.exact, layout=self._search.layout, plain_attention=self._search.plain_attention
        )
        self._panel = Panel([self._member], torch.ones(1, device=probe.device))
        weights = [weight for weight in self.module.parameters() if weight.requires_grad]
        if not weights:
            raise AdvmsError("The model has no weights to train.")
        if self._search.layout == torch.channels_last:
            for weight in weights:
                if weight.ndim == 4:
                    weight.data = weight.data.to(memory_format=torch.channels_last)
        self.optimiser = Optimiser(self.module, self._search.dtype if muon else None)
        # Into how many pieces a batch is cut, once the device has run out of memory.
        self._pieces = 1

    def attack(self, plan: Attack, x: Tensor, y: Tensor, threat: Threat, generator: torch.Generator) -> Tensor:
        """Adversarial examples against the current weights, in eval mode."""
        if self._search.module is self.module:
            self.module.eval()
        else:
            refresh(self._search.module, self.module)
        return run_attack(plan, self._panel, Region.around(x, threat), y, None, generator)

    def learn(self, x: Tensor, y: Tensor, learning_rate: float) -> None:
        while True:
            try:
                for rows, labels in zip(x.tensor_split(self._pieces), y.tensor_split(self._pieces), strict=True):
                    self._add_gradients(rows, labels, len(rows) / len(x))
                break
            except torch.OutOfMemoryError:
                # Batch normalisation needs two rows.
                if len(x) < 4 * self._pieces:
                    raise
                self._pieces *= 2
                self.module.zero_grad()
        self.optimiser.step(learning_rate)

    def predict(self, x: Tensor) -> Tensor:
        self.module.eval()
        return self._member.served_logits(x).argmax(1)

    def _add_gradients(self, x: Tensor, y: Tensor, share: float) -> None:
        # Autocast would keep its cast weights until the outermost context ends, which is after many updates.
        halved = self._search.dtype == torch.bfloat16
        with self._mode.on(len(x)), torch.autocast(x.device.type, torch.bfloat16, enabled=halved, cache_enabled=False):
            logits = self._read(x)
        (share * functional.cross_entropy(logits, y)).backward()
