"""A classifier that answers each row with a member drawn at random."""

import math
import os
import sys
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NoReturn

import numpy as np
import torch
from torch import Tensor, nn

from advms.columns import TableSchema
from advms.columns.origins import remember
from advms.errors import AdvmsError, require_count
from advms.threat import Threat

_CANNOT_CAPTURE = (
    "A Pool cannot be traced, scripted or exported as one graph: that would freeze one draw of the members. "
    "Capture each of pool.members, and make a Pool of the results."
)


@dataclass(frozen=True)
class PoolInfo:
    """What is known about a pool beside its weights. It is saved and loaded with the pool.

    Attributes:
        input_shape: The shape of one input.
        class_names: A name for each class number.
        threat: The threat that the members were trained against.
        training: The training settings, and a digest of the data.
        histories: For each member, its seed and its checks on held-out training rows.
        table: For a pool that classifies table rows, its columns and their rules.
    """

    input_shape: tuple[int, ...] | None = None
    class_names: tuple[str, ...] | None = None
    threat: Threat | None = None
    training: dict[str, Any] | None = None
    histories: tuple[dict[str, Any], ...] = ()
    table: TableSchema | None = None


class Pool(nn.Module):
    """Send every row of a batch to its own freshly drawn member.

    Args:
        members: Modules that map a batch to logits. They are used as they are, not copied.
        probs: The probability of each member. The default is equal probabilities.
        seed: Makes the draws repeatable, for experiments only. Without it they come from the
            operating system, and no seed that the application sets affects them.
        info: Class names and other facts to keep with the pool.
    """

    def __init__(
        self,
        members: Iterable[nn.Module],
        probs: Iterable[float] | None = None,
        *,
        seed: int | None = None,
        info: PoolInfo | None = None,
    ) -> None:
        super().__init__()
        # A Sequential is iterable, and would silently become a pool of its layers.
        is_one_module = isinstance(members, nn.Module) and not isinstance(members, nn.ModuleList)
        modules = [] if is_one_module else list(members)
        if not modules or not all(isinstance(module, nn.Module) for module in modules):
            raise AdvmsError("A pool needs a list of one or more torch.nn.Module members, as in Pool([net]).")
        if seed is not None:
            require_count("seed", seed, least=0)
        self.members = nn.ModuleList(modules)
        self.probs = probs
        self.info = info or PoolInfo()
        if self.info.table:
            for module in modules:
                remember(module, self.info.table)
        # Attack libraries restore this flag with train(), which would reach members that were in eval mode.
        self.training = self.members.training = any(module.training for module in modules)
        self._seeded = None if seed is None else np.random.default_rng(seed)

    @property
    def probs(self) -> tuple[float, ...]:
        """The probability of each member."""
        return self._probs

    @probs.setter
    def probs(self, probs: Iterable[float] | None) -> None:
        count = len(self.members)
        values = [1 / count] * count if probs is None else [float(prob) for prob in probs]
        total = math.fsum(values)
        if len(values) != count or min(values) < 0 or not math.isclose(total, 1, abs_tol=1e-4):
            raise AdvmsError(f"probs must be {count} numbers of at least 0 that sum to 1, not {values}.")
        self._probs = tuple(values if math.isclose(total, 1, abs_tol=1e-12) else [v / total for v in values])

    def draw(self, rows: int) -> Tensor:
        """Draw a member number for each of `rows` rows."""
        bits = os.urandom(8 * rows) if self._seeded is None else self._seeded.bytes(8 * rows)
        uniform = (np.frombuffer(bits, np.uint64) >> 11) / 2**53
        edges = np.cumsum(self.probs)
        return torch.from_numpy(np.searchsorted(edges / edges[-1], uniform, side="right"))

    def forward(self, x: Tensor) -> Tensor:
        """Each row's output from the member drawn for it."""
        tracing = torch.jit.is_tracing()  # type: ignore[attr-defined]
        if tracing or torch.compiler.is_exporting() or isinstance(x, torch.fx.Proxy):
            raise AdvmsError(_CANNOT_CAPTURE)
        # Not is_compiling(): torch 2.11 runs this frame uncompiled, and then compiles those that it calls.
        if "torch._dynamo" in sys.modules:
            return torch.compiler.disable(self._route)(x)
        return self._route(x)

    def _route(self, x: Tensor) -> Tensor:
        if len(x) <= 1 or len(self.members) == 1:
            # Through a flat view the gradient comes back contiguous, which other libraries' attacks take for granted.
            return self.members[int(self.draw(1))](x.flatten().view_as(x) if x.requires_grad else x)
        drawn = self.draw(len(x))
        order = drawn.argsort(stable=True).to(x.device)
        groups = order.split(drawn.bincount(minlength=len(self.members)).tolist())
        outputs = [
            with_batch_axis(member(x.index_select(0, rows)), len(rows))
            for member, rows in zip(self.members, groups, strict=True)
            if len(rows)
        ]
        return torch.cat(outputs).index_select(0, order.argsort())

    def __prepare_scriptable__(self) -> NoReturn:
        raise AdvmsError(_CANNOT_CAPTURE)


def with_batch_axis(output: Any, rows: int) -> Any:
    """A model that ends in `.squeeze()` drops the batch axis when it is given one row."""
    return output[None] if rows == 1 and isinstance(output, Tensor) and output.shape[:1] != (1,) else output


def class_name(names: Sequence[str] | None, label: int) -> str:
    return names[label] if names and label < len(names) else str(label)


def memory_bytes(module: nn.Module) -> int:
    """What its weights and buffers take."""
    return sum(tensor.nbytes for tensor in (*module.parameters(), *module.buffers()))


def common_classes(counts: Iterable[int]) -> int:
    """The number of classes, given each member's."""
    if len(found := sorted(set(counts))) > 1:
        raise AdvmsError(f"The members disagree on the number of classes: {found}.")
    return found[0]


def members_and_probs(model: nn.Module) -> tuple[list[nn.Module], list[float]]:
    """Any model as a flat mixture: a plain module is a pool of one, and pools of pools are opened up."""
    if not isinstance(model, nn.Module):
        raise AdvmsError(f"Expected a Pool or a torch.nn.Module, not {type(model).__name__}.")
    if not isinstance(model, Pool):
        return [model], [1.0]
    members, probs = [], []
    for member, prob in zip(model.members, model.probs, strict=True):
        inner_members, inner_probs = members_and_probs(member)
        members += inner_members
        probs += [prob * inner for inner in inner_probs]
    return members, probs
