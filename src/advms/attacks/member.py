"""One module as an attacker sees it: logits and input gradients, by the fastest route that is faithful."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import cached_property, partial

import torch
from torch import Tensor, nn

from advms.attacks import fastpath
from advms.attacks.batches import Batches, Piece
from advms.attacks.logits import LogitReader, exact_reader
from advms.attacks.losses import Loss, aim_between, margin
from advms.models.compact import widened
from advms.region import TINY

_USUAL_SPREAD = 3.0
_LARGEST_USUAL_SPREAD = 10.0
# Below these, making and checking a fast copy costs more than it saves.
_FEWEST_QUERIES_TO_SPEED_UP, _FEWEST_GRADIENTS_TO_SPEED_UP = 128, 64


class Member:
    """Wraps a module that is in eval mode and on the probe's device.

    Checks and copies would cost a small attack more than its own work, so each waits until it is needed.

    Args:
        precision: Of the fast copy.
        steps: Roughly how many gradients each row will take.

    Attributes:
        may_be_probability: Its one output, which is read as a logit, stayed between 0 and 1.
        draws: How many passes each search query averages; more than one for a random module.
        gradients, queries: The rows run so far, with and without a backward pass.
    """

    def __init__(self, module: nn.Module, probe: Tensor, precision: str, steps: int = 1) -> None:
        self._probe, self._precision, self._steps = probe, precision, steps
        self.exact, logits, self._seen = exact_reader(module, probe)
        self.classes, self._batches = logits.shape[1], Batches(self._seen, probe)
        self.may_be_probability = not logits[:, 0].any() and bool(logits.min() >= 0 and logits.max() <= 1)
        self._probe_logits = logits.detach().clone()
        self._spread = float(self._probe_logits.std(dim=1).mean())
        self._gain = 1.0
        if self._spread > _LARGEST_USUAL_SPREAD:
            self.ignore_logit_scale()
        self._differentiable, self.draws = True, 1
        self._fast: LogitReader | None = None
        self._is_known_to_work = False
        self.gradients = self.queries = self._compared = 0

    @property
    def search(self) -> LogitReader:
        return self._fast or self.exact

    @property
    def masked(self) -> bool:
        """Whether the module's own gradients are zero, NaN or absent on most of the probe."""
        return not self.has_gradients or self.exact.through_rounding

    @property
    def has_gradients(self) -> bool:
        """Whether searches get a gradient on most of the probe, if only by passing through rounding."""
        return _is_mostly_sloped(self._expected[1])

    def ignore_logit_scale(self) -> None:
        """Search on logits of a standard size, so that scaling a model's output changes nothing."""
        self._gain = _USUAL_SPREAD / self._spread if self._spread > TINY else 1.0

    def prepare(self, rows: int) -> None:
        """Settle now how gradients are taken, for a search on so many rows."""
        self._is_known_to_work = bool(self._expected)
        if self._is_worth_a_copy(rows):
            self.speed_up()

    def speed_up(self) -> None:
        """Search on the fastest copy that gives the same answers on the probe, if there is one."""
        self._fast, self._is_known_to_work = self._fastest(self._precision), True

    @torch.no_grad()
    def served_logits(self, x: Tensor) -> Tensor:
        """Logits from the module itself, at its own precision."""
        self.queries += len(x)
        return torch.cat(self._in_batches(self.exact, self.exact, x))

    @torch.no_grad()
    def logits(self, x: Tensor) -> Tensor:
        """Logits for comparing points. Rounding would hide small gains, so they keep the module's precision."""
        self.queries += len(x) * self.draws
        self._compared += len(x)
        reader = self.search if self.search.dtype == self.exact.dtype else self.exact
        if reader is self.exact and reader.dtype == torch.float32 and self._compared > _FEWEST_QUERIES_TO_SPEED_UP:
            reader = self._unrounded
        return torch.cat(self._in_batches(reader, partial(self._mean, reader), x))

    def gradient(self, x: Tensor, loss: Loss, aim: Tensor) -> tuple[Tensor, Tensor]:
        """Logits for searching, and the gradient of each row's loss."""
        if self._is_worth_a_copy(len(x)):
            self.speed_up()
        self.gradients += len(x) * self.draws
        if not self._is_known_to_work:
            # A first answer with gradients in it shows as much as the probe would.
            with suppress(RuntimeError):
                if _is_mostly_sloped((found := self._gradient(x, loss, aim))[1]):
                    self._is_known_to_work = True
                    return found
            self.prepare(len(x))
        return self._gradient(x, loss, aim)

    def _gradient(self, x: Tensor, loss: Loss, aim: Tensor) -> tuple[Tensor, Tensor]:
        pieces = self._in_batches(self.search, partial(self._differentiate, self.search, loss), x, aim)
        logits, gradients = zip(*pieces, strict=True)
        return pieces[0] if len(pieces) == 1 else (torch.cat(logits), torch.cat(gradients))

    def _is_worth_a_copy(self, rows: int) -> bool:
        return not self._fast and max(rows * self._steps, self.gradients) >= _FEWEST_GRADIENTS_TO_SPEED_UP

    @cached_property
    def _unrounded(self) -> LogitReader:
        return self._fastest("float32")

    def _fastest(self, precision: str) -> LogitReader:
        fastpath.keep_freed_memory()
        # This comes first, since it can change `exact`.
        expected = self._expected
        plain = replace(self.exact, module=widened(self.exact.module))
        for form in fastpath.candidates(plain, self._seen, self._probe.device, precision):
            try:
                reader = fastpath.converted(plain, form, self._probe, self._seen)
                if fastpath.agrees(self._probe_with(reader), expected):
                    return reader
            except Exception:  # The model may refuse a copy, a dtype or a layout in any way it likes.
                continue
        return plain

    @cached_property
    def _expected(self) -> tuple[Tensor, Tensor]:
        """The probe's logits and gradient. Getting them shows whether gradients need a way round."""
        try:
            found = self._probe_with(self.exact)
        except torch.OutOfMemoryError:
            raise
        except RuntimeError:  # The forward pass worked, so it is the backward pass that is missing.
            self._differentiable = False
            return self._probe_with(self.exact)
        if _is_mostly_sloped(found[1]):
            return found
        self.exact = replace(self.exact, through_rounding=True)
        return self._probe_with(self.exact)

    def _probe_with(self, reader: LogitReader) -> tuple[Tensor, Tensor]:
        # Two fixed classes: the runner-up itself can change with rounding, and its gradient with it.
        first, second = self._probe_logits.topk(2).indices.T
        logits, gradient = self._differentiate(reader, margin, self._probe, aim_between(second, first, self.classes))
        return logits / self._gain, gradient

    def _differentiate(self, reader: LogitReader, loss: Loss, x: Tensor, aim: Tensor) -> tuple[Tensor, Tensor]:
        x = x.detach().requires_grad_(self._differentiable)
        with torch.set_grad_enabled(self._differentiable):
            logits = self._mean(reader, x)
            if not logits.requires_grad:
                return logits, torch.zeros_like(x)
            # Asking for the input's gradient alone skips every weight gradient.
            (gradient,) = torch.autograd.grad(loss(logits, aim).sum(), x, materialize_grads=True)
        return logits.detach(), gradient.detach().contiguous().nan_to_num(0, 0, 0)

    def _mean(self, reader: LogitReader, x: Tensor) -> Tensor:
        logits = reader(x) if self.draws == 1 else torch.stack([reader(x) for _ in range(self.draws)]).mean(0)
        return logits if self._gain == 1 else logits * self._gain

    def _in_batches(self, reader: LogitReader, work: Callable[..., Piece], *columns: Tensor) -> list[Piece]:
        return self._batches.run(work, reader.dtype.itemsize * self.draws, *columns)


def _is_mostly_sloped(gradient: Tensor) -> bool:
    return bool(gradient.flatten(1).any(1).float().mean() > 0.5)
