"""Borrowing a caller's model for an attack, and giving it back unchanged."""

import copy
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from advms.attacks.courtesy import evaluating, plain_torch
from advms.attacks.fastpath import PRECISIONS
from advms.attacks.member import Member
from advms.columns import TableSchema
from advms.columns.origins import joined, table_of
from advms.devices import Device, choose_device, device_of
from advms.errors import AdvmsError, require_choice, require_count
from advms.inputs import checked_inputs, checked_labels
from advms.pool import Pool, common_classes, members_and_probs
from advms.region import Region
from advms.seeds import derive_seed, generator_for
from advms.threat import Threat

_PROBE_ROWS = 8
# A small attack gets a smaller probe, which would otherwise cost more than the job.
_GRADIENTS_PER_PROBE_ROW = 16
_BFLOAT16_ROUNDING = 2**-9
_CHUNK_ROWS = 256
_CHUNK_VALUES = 2**23


@dataclass(frozen=True)
class Panel:
    """A pool's members, ready to be attacked.

    Attributes:
        probs: Float32 and on the device, for searching.
        tick: Called once per attack step, to show progress.
        table: The columns and rules of the table that the pool classifies, if it does.
    """

    members: list[Member]
    probs: Tensor
    tick: Callable[[], object] = lambda: None
    table: TableSchema | None = None

    @property
    def classes(self) -> int:
        return self.members[0].classes

    @property
    def device(self) -> torch.device:
        return self.probs.device

    def chunks(self, x: Tensor) -> list[slice]:
        """Runs of rows that are small enough to keep working memory flat, whatever N and M are."""
        size = max(_PROBE_ROWS, min(_CHUNK_ROWS, _CHUNK_VALUES // (x.shape[1:].numel() * len(self.members))))
        return [slice(start, min(start + size, len(x))) for start in range(0, len(x), size)]

    def region(self, x: Tensor, threat: Threat) -> Region:
        centre = x.to(self.device, memory_format=torch.contiguous_format, copy=True)
        return Region.around(centre, replace(threat, table=self.table) if self.table else threat)


@contextmanager
def borrow(
    model: nn.Module,
    x: Any,
    y: Any,
    threat: Threat,
    *,
    steps: int,
    seed: int,
    device: Device,
    precision: str,
    judging: bool = True,
) -> Iterator[tuple[Panel, Tensor, Tensor]]:
    """Check a caller's arguments, and yield the panel with the checked inputs and labels.

    `steps` is roughly how many gradients each row will take. `judging` says that warnings will rest on the probe.
    """
    modules, probs = members_and_probs(model)
    threat = with_column_rules(threat, model, x)
    require_choice("precision", precision, PRECISIONS)
    require_count("seed", seed, least=0)
    target = choose_device(device, model)
    with plain_torch(derive_seed(seed, "members"), target), evaluating(model):
        x = checked_inputs(x, threat)
        checked_labels(y, len(x))
        expected = model.info.input_shape if isinstance(model, Pool) else None
        if expected and x.shape[1:] != expected:
            raise AdvmsError(f"The pool takes inputs of shape {expected}, but these have shape {tuple(x.shape[1:])}.")
        affordable = max(2, len(x) * steps // _GRADIENTS_PER_PROBE_ROW)
        probe = probe_points(x, threat, target, _PROBE_ROWS if judging else min(_PROBE_ROWS, affordable))
        precision = _fine_enough(precision, probe, threat)
        members = [Member(_placed(module, target), probe, precision, steps) for module in modules]
        panel = Panel(members, torch.tensor(probs, dtype=torch.float32, device=target), table=threat.table)
        labels = checked_labels(y, len(x), common_classes(member.classes for member in members)).clone()
        for member in members if judging else ():
            member.prepare(len(x))
        yield panel, x, labels


def _fine_enough(precision: str, probe: Tensor, threat: Threat) -> str:
    """Rounding an input to bfloat16 would hide most of a tiny perturbation from the search."""
    per_feature = threat.eps / (1 if threat.norm == "linf" else math.sqrt(probe[0].numel()))
    return "float32" if precision == "auto" and per_feature < _BFLOAT16_ROUNDING * probe.abs().max() else precision


def with_column_rules(threat: Threat, model: nn.Module, x: Any) -> Threat:
    """The threat, with the rules of the table that the model or the inputs belong to, if there is one."""
    require_threat(threat)
    of_pool = model.info.table if isinstance(model, Pool) else None
    of_members = [] if of_pool else map(table_of, members_and_probs(model)[0])
    return replace(threat, table=joined([of_pool, *of_members, table_of(x), threat.table]))


def require_threat(threat: object) -> None:
    if not isinstance(threat, Threat):
        raise AdvmsError(f"threat must be a Threat, as in advms.Threat(eps=0.3), not {threat!r}.")


def probe_points(x: Tensor, threat: Threat, device: torch.device, rows: int = _PROBE_ROWS) -> Tensor:
    """A few points like those that an attack visits. Flat backgrounds would tie in max-pooling."""
    centres = x[:: -(-len(x) // rows)].to(device, memory_format=torch.contiguous_format, copy=True)
    return Region.around(centres, threat).sample(generator_for("probe"))


def _placed(module: nn.Module, device: torch.device) -> nn.Module:
    # Autograd refuses weights that were made in inference mode, but not copies of them.
    tensors = (*module.parameters(), *module.buffers())
    if device_of(module) in (None, device) and not any(t.is_inference() for t in tensors):
        return module
    return copy.deepcopy(module).to(device)
