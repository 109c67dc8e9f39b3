"""A pool beside one that always answers the largest class, which no attack can move."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from advms.evaluation.evidence import Evidence
from advms.evaluation.scoring import share_voting

_NEARLY_ALWAYS = 0.95


def is_imbalanced(majority: float, classes: int) -> bool:
    return classes > 1 and majority >= min(0.6, 3 / classes)


@dataclass(frozen=True)
class Baseline:
    evidence: Evidence
    labels: Tensor
    probs: list[float]
    class_names: tuple[str, ...]

    def in_words(self, clean_accuracy: float, robust_accuracy: float) -> Iterator[str]:
        counts = self.labels.bincount()
        largest, classes = int(counts.argmax()), int(counts.count_nonzero())
        majority = int(counts[largest]) / len(self.labels)
        if classes < 2:
            return
        baseline = f"Always answering {self._name(largest)} would score {majority:.1%}, with or without an attack."
        answers = self._answers(self.evidence.clean_votes)
        usual = int(answers.argmax())
        # A rare class makes rare answers right, so the rows of the other classes must get this answer too.
        elsewhere = self._answers(self.evidence.clean_votes[self.labels != usual])[usual]
        if min(answers[usual], elsewhere) >= _NEARLY_ALWAYS:
            yield (
                f"The pool answers {self._name(usual)} for {answers[usual]:.1%} of the inputs, so its accuracy says "
                f"little about what it has learnt. {baseline}"
            )
        elif clean_accuracy <= majority + 1e-9:
            yield f"Clean accuracy is no better than the largest class's share of the inputs. {baseline}"
        elif robust_accuracy <= majority + 1e-9 and is_imbalanced(majority, classes):
            others = self.labels != largest
            kept = share_voting(self.evidence.votes[others], self.labels[others]).double() @ self._weights
            yield (
                f"Robust accuracy is no better than the largest class's share of the inputs, and on the other "
                f"classes it is {kept.mean():.1%}. {baseline}"
            )

    @property
    def _weights(self) -> Tensor:
        return torch.tensor(self.probs, dtype=torch.float64)

    def _answers(self, votes: Tensor) -> Tensor:
        """The share of the pool's answers that each class gets."""
        weights = self._weights[:, None].expand_as(votes).flatten()
        return votes.flatten().bincount(weights, minlength=int(self.evidence.clean_votes.max()) + 1) / weights.sum()

    def _name(self, label: int) -> str:
        return repr(self.class_names[label]) if label < len(self.class_names) else f"class {label}"
