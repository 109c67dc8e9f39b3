"""ARC (Dbouk and Shanbhag, 2022): visit the members in turn, and step towards each one's nearest boundary."""

import torch
from torch import Tensor

from advms.attacks.losses import aim_between, margin
from advms.attacks.member import Member
from advms.attacks.sources import Source
from advms.region import TINY, Region, per_row

# Each class considered costs one gradient.
_NEAREST_CLASSES = 4
_OVERSHOOT = 0.05


def arc_search(source: Source, region: Region, labels: Tensor, steps: int, size: float) -> Tensor:
    """Keep each step that does not raise the pool's accuracy."""
    best = region.centre.clone()
    reading = source.read(best, gradient=False)
    fooled, rows = reading.fooled.clone(), (~reading.complete).nonzero()[:, 0]
    order = [n for n in source.weights[0].argsort(descending=True, stable=True).tolist() if source.weights[0, n]]
    for _ in range(steps):
        if not len(rows):
            break
        x, local, step = best[rows], region[rows], torch.zeros_like(best[rows])
        judge = source.of_rows(rows)
        finished = torch.zeros_like(rows, dtype=torch.bool)
        for number in order:
            normal, distance = _nearest_boundary(source.panel.members[number], x, labels[rows], local)
            # The length that crosses this boundary even after the sum is scaled back to `size`.
            along = (normal * step).flatten(1).sum(1)
            length = size / (size - distance) * (distance - along).abs() + _OVERSHOOT * size
            length = length.where((distance < size) & (number != order[0]), size)
            trial = step + per_row(length, x) * local.direction(normal, x)
            trial *= per_row(size / local.length(trial).clamp_min(TINY), x)
            point = local.project(x + trial)
            reading = judge.read(point, gradient=False)
            kept = reading.fooled >= fooled[rows]
            step = trial.where(per_row(kept, x), step)
            best[rows[kept]], fooled[rows[kept]] = point[kept], reading.fooled[kept]
            finished |= reading.complete
        rows = rows[~finished]
    return best


def _nearest_boundary(member: Member, x: Tensor, labels: Tensor, region: Region) -> tuple[Tensor, Tensor]:
    """The normal of the nearest linearised boundary, of slope 1, and the signed distance to it."""
    others = member.logits(x).scatter(1, labels[:, None], -torch.inf)
    normal, distance = torch.zeros_like(x), x.new_full((len(x),), torch.inf)
    for rivals in others.topk(min(_NEAREST_CLASSES, member.classes - 1)).indices.T:
        aim = aim_between(rivals, labels, member.classes)
        logits, gradient = member.gradient(x, margin, aim)
        slope = region.slope(gradient).clamp_min(TINY)
        gap = -margin(logits, aim) / slope
        normal = (gradient / per_row(slope, x)).where(per_row(gap < distance, x), normal)
        distance = gap.minimum(distance)
    return normal, distance
