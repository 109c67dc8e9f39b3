"""The evaluation jobs of a sweep. Each writes one file, named by everything that decides its content."""

from dataclasses import asdict, dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar

import torch
from torch import Tensor

from advms.attacks.presets import Attack
from advms.attacks.run import attack
from advms.data.dataset import to_model_space
from advms.evaluation.effort import Effort
from advms.evaluation.evidence import Examples
from advms.evaluation.job import Evaluation
from advms.evaluation.journal import Journal
from advms.evaluation.result import Result
from advms.evaluation.sanity import Tally
from advms.evaluation.scoring import share_voting
from advms.models import ModelSpec
from advms.models.compact import COMPACT
from advms.pool import Pool
from advms.progress import Advance
from advms.report.gallery import gallery
from advms.report.numbers import counted
from advms.report.records import Record
from advms.store.config import PoolConfig
from advms.store.files import digest, encode_tensors, read_tensors, write_atomically
from advms.store.folder import read_member
from advms.studies import costs
from advms.threat import Threat, format_radius
from advms.version import __version__


@dataclass(frozen=True, eq=False)
class Bench:
    """What the jobs on the same test rows share."""

    folder: Path
    stored: Tensor
    y: Tensor
    model: ModelSpec
    seed: int
    precision: str

    @property
    def x(self) -> Tensor:
        """Made when needed, so that images travel to workers as bytes."""
        return to_model_space(self.stored)

    @cached_property
    def name(self) -> str:
        return digest([self.stored, self.y], (__version__, self.seed, self.precision))


@dataclass(frozen=True)
class Members:
    """Some members of the pool in `folder`, whose name holds a digest of its training."""

    folder: Path
    numbers: range
    config: PoolConfig = field(compare=False)

    @property
    def name(self) -> tuple[object, ...]:
        """The weights count too, since training again on another machine gives other ones."""
        return self.folder.name, self.numbers, [entry.sha256 for entry in self.config.members[: self.numbers.stop]]

    @property
    def training_radius(self) -> float:
        return self.config.threat.eps if self.config.threat else 0

    def each_alone(self) -> list["Members"]:
        return [replace(self, numbers=range(number, number + 1)) for number in self.numbers]

    def load(self, model: ModelSpec) -> Pool:
        modules = [read_member(self.folder, self.config.members[number], model) for number in self.numbers]
        return Pool(modules, info=self.config.info).eval()

    def __str__(self) -> str:
        which = f"member {self.numbers[0]}" if len(self.numbers) == 1 else counted(len(self.numbers), "member")
        kind = self.folder.name.rpartition("-")[2]
        return f"{which} trained at {format_radius(self.training_radius)}" + f", {kind}" * (kind in COMPACT)


@dataclass(frozen=True)
class _Job:
    """Equal jobs do the same work, so a set of them holds none twice."""

    bench: Bench
    members: Members
    plan: Attack | Effort
    targeted: bool
    threat: Threat

    subfolder: ClassVar[str]

    @cached_property
    def path(self) -> Path:
        name = digest([], (self.bench.name, self.members.name, self.plan, self.targeted, self.threat))
        return self.bench.folder / self.subfolder / f"{name[:24]}.safetensors"

    @property
    def work(self) -> float:
        return len(self.bench.y) * self._gradients_per_row()

    def __call__(self, device: torch.device, advance: Advance) -> None:
        write_atomically(self.path, encode_tensors(*self._run(self.members.load(self.bench.model), device)))
        advance(self.work)

    def _evaluate(
        self, pool: Pool, device: torch.device, earlier: Examples | None = None, tally: Tally | None = None
    ) -> Result:
        bench = self.bench
        evaluation = Evaluation(
            self.plan, self.threat, bench.seed, device, bench.precision, False, self.targeted, done_alone=tally
        )
        return evaluation.run(pool, bench.x, bench.y, Journal(None, pool), earlier)

    def _gradients_per_row(self) -> float:
        raise NotImplementedError

    def _run(self, pool: Pool, device: torch.device) -> tuple[dict[str, Tensor], Any]:
        raise NotImplementedError

    def __str__(self) -> str:
        name = "audit" if isinstance(self.plan, Effort) else str(self.plan)
        return f"{name} at {format_radius(self.threat.eps)}: {self.members}"


class CleanJob(_Job):
    """Which test rows one member gets right."""

    subfolder = "work/clean"

    @classmethod
    def of(cls, bench: Bench, member: Members, threat: Threat) -> "CleanJob":
        return cls(bench, member, Attack(steps=1), False, replace(threat, eps=0))

    def right(self) -> Tensor:
        return read_tensors(self.path)[0]["right"]

    def _gradients_per_row(self) -> float:
        return costs.SCORING

    def _run(self, pool: Pool, device: torch.device) -> tuple[dict[str, Tensor], Any]:
        result = self._evaluate(pool, device)
        return {"right": share_voting(result.evidence.clean_votes, result.labels)[:, 0]}, None

    def __str__(self) -> str:
        return f"clean accuracy: {self.members}"


class AloneJob(_Job):
    """The examples against one member, which every pool that holds it reuses."""

    subfolder = "work/alone"

    def _gradients_per_row(self) -> float:
        return costs.alone(self.plan)

    def _run(self, pool: Pool, device: torch.device) -> tuple[dict[str, Tensor], Any]:
        bench = self.bench
        if isinstance(self.plan, Effort):
            result = self._evaluate(pool, device)
            return {"examples": result.adversarial}, asdict(result.tally)
        options: dict[str, Any] = {"seed": bench.seed, "device": device, "precision": bench.precision}
        found = attack(pool, bench.x, bench.y, self.threat, self.plan, targeted=self.targeted, **options)
        return {"examples": found}, {}

    def __str__(self) -> str:
        return f"{super().__str__()}, alone"


class CellJob(_Job):
    """One record, and for an audit its gallery."""

    subfolder = "work/cells"

    @classmethod
    def of(cls, bench: Bench, members: Members, plan: Attack | Effort, targeted: bool, threat: Threat) -> "CellJob":
        if isinstance(plan, Attack) and len(members.numbers) == 1:
            # With one member, every kind of knowledge is the same attack.
            plan = replace(plan, knowledge="member", draws=Attack.draws)
        return cls(bench, members, plan, targeted, threat)

    @cached_property
    def needs(self) -> list[AloneJob]:
        count = None if isinstance(self.plan, Effort) else int(self.plan.knowledge == "member")
        return [
            AloneJob(self.bench, m, self.plan, self.targeted, self.threat) for m in self.members.each_alone()[:count]
        ]

    def outcome(self) -> tuple[Record, list[dict[str, Any]]]:
        notes = read_tensors(self.path)[1]
        return Record.from_dict(notes["record"]), notes["gallery"]

    def _gradients_per_row(self) -> float:
        return costs.together(self.plan, len(self.members.numbers))

    def _run(self, pool: Pool, device: torch.device) -> tuple[dict[str, Tensor], Any]:
        result = self._evaluate(pool, device, *self._found_alone())
        record = Record.of(result, pool, self.members.training_radius)
        examples = gallery(result, self.bench.x, pool.info.class_names)
        return {}, {"record": asdict(record), "gallery": examples}

    def _found_alone(self) -> tuple[Examples | None, Tally | None]:
        if not self.needs:
            return None, None
        found, tally = [], Tally()
        for job in self.needs:
            tensors, counts = read_tensors(job.path)
            found.append(tensors["examples"])
            tally.add(Tally(**counts))
        if isinstance(self.plan, Attack):
            return Examples.without_witnesses(found[0]), tally
        x = self.bench.x
        moved = torch.stack([(each != x).flatten(1).any(1) for each in found])
        witnesses = torch.cat([each[rows] for each, rows in zip(found, moved, strict=True)])
        return Examples(x, witnesses, moved.nonzero().flip(1)), tally
