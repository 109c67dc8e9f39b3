"""Which layers are in train mode during a weight update, and how batch normalisation starts."""

from collections.abc import Iterator
from contextlib import contextmanager

from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm

from advms.errors import AdvmsError


class LearningMode:
    """Made from a module as its function returned it, which is when a frozen layer shows itself."""

    def __init__(self, module: nn.Module) -> None:
        self._module = module
        self._frozen = [part for part in module.modules() if _is_frozen(part)]
        kept = {part for frozen in self._frozen for part in frozen.modules()}
        self._norms = [part for part in module.modules() if isinstance(part, _BatchNorm) and part not in kept]
        self._young = {norm: norm.momentum for norm in self._norms if norm.momentum and norm.track_running_stats}

    @contextmanager
    def on(self, rows: int) -> Iterator[None]:
        self._module.train()
        for part in self._frozen:
            part.eval()
        # Running statistics start at a made-up variance of 1, which a short run would never forget.
        # They are a plain mean of the first batches, until the layer's own momentum is the larger step.
        self._young = {norm: own for norm, own in self._young.items() if _next_share(norm) > own}
        for norm in self._young:
            norm.momentum = _next_share(norm)
        try:
            yield
        except ValueError as error:
            if rows > 1 or not self._norms:
                raise
            raise AdvmsError("Batch normalisation needs batches of two rows or more. Raise batch_size.") from error
        finally:
            for norm, own in self._young.items():
                norm.momentum = own


def _is_frozen(part: nn.Module) -> bool:
    """Left in eval mode, with weights that do not learn: a pretrained part whose statistics are to stay."""
    weights = list(part.parameters())
    return bool(weights) and not part.training and not any(weight.requires_grad for weight in weights)


def _next_share(norm: _BatchNorm) -> float:
    assert norm.num_batches_tracked is not None
    return 1 / (1 + int(norm.num_batches_tracked))
