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


class Learner:
    """Holds the weights, their optimiser, and the fast copy that attacks run on."""

    def __init__(self, module: nn.Module, probe: Tensor, classes: int, precision: str) -> None:
        self._mode = LearningMode(module)
        self.module = module.to(probe.device, torch.float32).eval()
        self._member = Member(self.module, probe)
        if self._member.classes < classes:
            raise AdvmsError(f"The model has {self._member.classes} outputs, but the data has {classes} classes.")
        self.has_gradients = self._member.has_gradients
        self._member.speed_up(precision)
        self._search = self._member.search
        self._read = replace(self._member.exact, layout=self._search.layout)
        self._panel = Panel([self._member], torch.ones(1, device=probe.device))
        weights = [weight for weight in self.module.parameters() if weight.requires_grad]
        if not weights:
            raise AdvmsError("The model has no weights to train.")
        if self._search.layout == torch.channels_last:
            for weight in weights:
                if weight.ndim == 4:
                    weight.data = weight.data.to(memory_format=torch.channels_last)
        self.optimizer = torch.optim.Adam(weights, betas=(0.9, 0.99), fused=True)

    def attack(self, plan: Attack, x: Tensor, y: Tensor, threat: Threat, generator: torch.Generator) -> Tensor:
        """Adversarial examples against the current weights, in eval mode."""
        if self._search.module is self.module:
            self.module.eval()
        else:
            refresh(self._search.module, self.module)
        return run_attack(plan, self._panel, Region.around(x, threat), y, None, generator)

    def learn(self, x: Tensor, y: Tensor, learning_rate: float) -> None:
        # Autocast would keep its cast weights until the outermost context ends, which is after many updates.
        halved = self._search.dtype == torch.bfloat16
        with self._mode.on(len(x)), torch.autocast(x.device.type, torch.bfloat16, enabled=halved, cache_enabled=False):
            logits = self._read(x)
        functional.cross_entropy(logits, y).backward()
        self.optimizer.param_groups[0]["lr"] = learning_rate
        self.optimizer.step()
        self.optimizer.zero_grad()

    def predict(self, x: Tensor) -> Tensor:
        self.module.eval()
        return self._member.served_logits(x).argmax(1)
