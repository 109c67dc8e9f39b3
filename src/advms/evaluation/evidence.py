"""The examples and verdicts from which every figure derives."""

from collections.abc import Iterable
from dataclasses import dataclass, fields

import torch
from torch import Tensor

from advms.evaluation.scoring import Scorer
from advms.region import Region


@dataclass(frozen=True)
class Examples:
    """What a search found.

    Attributes:
        adversarial: For each input, the example on which the pool does worst.
        witnesses: Further examples, each of which fools a member that `adversarial` does not.
        witness_pairs: (W, 2), the row and the member that each witness is for.
    """

    adversarial: Tensor
    witnesses: Tensor
    witness_pairs: Tensor

    @classmethod
    def without_witnesses(cls, adversarial: Tensor) -> "Examples":
        return cls(adversarial, adversarial[:0].clone(), adversarial.new_empty(0, 2, dtype=torch.long))

    def of_rows(self, rows: slice) -> "Examples":
        kept = (self.witness_pairs[:, 0] >= rows.start) & (self.witness_pairs[:, 0] < rows.stop)
        pairs = self.witness_pairs[kept]
        return Examples(self.adversarial[rows], self.witnesses[kept], pairs - pairs.new_tensor([rows.start, 0]))

    def tensors(self) -> dict[str, Tensor]:
        return {field.name: getattr(self, field.name) for field in fields(self)}


@dataclass(frozen=True)
class Evidence(Examples):
    """Examples, with the classes that the members answer.

    The last axis of each table has length 1, unless a member is itself random and was run repeatedly.

    Attributes:
        clean_votes, votes: (N, M, runs), on the inputs and on `adversarial`.
        witness_votes: (W, runs), from each witness's own member.
    """

    clean_votes: Tensor
    votes: Tensor
    witness_votes: Tensor

    @classmethod
    def scored(cls, scorer: Scorer, region: Region, found: Examples) -> "Evidence":
        rows, members = found.witness_pairs.unbind(1)
        clean_votes = scorer.votes(region, region.centre)
        unmoved = torch.equal(found.adversarial, region.centre)
        return cls(
            **found.tensors(),
            clean_votes=clean_votes,
            votes=clean_votes if unmoved else scorer.votes(region, found.adversarial),
            witness_votes=scorer.own_votes(region[rows], found.witnesses, members),
        )

    @classmethod
    def joined(cls, parts: Iterable[tuple[slice, "Evidence"]], like: Tensor) -> "Evidence":
        """One whole from runs of rows, without a second copy of the adversarial inputs."""
        adversarial = torch.empty_like(like)
        columns: dict[str, list[Tensor]] = {}
        for rows, part in parts:
            tensors = part.tensors()
            adversarial[rows] = tensors.pop("adversarial")
            tensors["witness_pairs"] = part.witness_pairs + part.witness_pairs.new_tensor([rows.start, 0])
            for name, tensor in tensors.items():
                columns.setdefault(name, []).append(tensor.cpu())
        return cls(adversarial=adversarial, **{name: torch.cat(column) for name, column in columns.items()})
