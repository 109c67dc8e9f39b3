"""The Square attack (Andriushchenko et al., 2020): a random search that needs no gradients.

Inputs that are not images are treated as one line of features, and a square as a stretch of it.
"""

import math
from bisect import bisect_left

import torch
from torch import Tensor

from advms.attacks.loop import Record
from advms.attacks.sources import Source
from advms.devices import sent
from advms.region import TINY, Region, per_row, row_norms

_FIRST_SHARE = 0.8
# The window's share of the input halves at each of these fractions of the budget.
_HALVINGS = (0.001, 0.005, 0.02, 0.05, 0.1, 0.2, 0.4, 0.6, 0.8)


def stripes(region: Region, generator: torch.Generator) -> Tensor:
    """The attack's own start: vertical stripes on the edge of the region."""
    rows, channels, height, width = _as_images(region.offset(region.centre)).shape
    signs = _signs((rows, channels, 1, width), generator, region).expand(-1, -1, height, -1).flatten(1)
    return region.moved(region.threat.eps * signs / per_row(row_norms(signs, region.order), signs))


def square_search(
    source: Source, region: Region, record: Record, queries: int, generator: torch.Generator, tries: int = 1
) -> Tensor:
    """Improve on `record.x` one window at a time, each the best of `tries` that are run as one batch."""
    propose = _flip_window if region.threat.norm == "linf" else _move_between_windows
    record.x = _valid(region, record.x)
    record.see(record.x, source.read(record.x, gradient=False))
    rows = torch.arange(len(region), device=record.x.device)
    each = rows.repeat(tries) if tries > 1 else slice(None)
    source, region, active, each_active = source.of_rows(each), region[each], None, None
    for query in range(0, queries, tries):
        if record.finished:
            break
        if record.active is not active:
            active, each_active = record.active, record.active[each]
        share = _FIRST_SHARE / 2 ** bisect_left(_HALVINGS, query / queries)
        offset = _as_images(region.offset(record.x[each]))
        x = _valid(region, region.moved(propose(offset, region, share, generator)))
        reading = source.read(x, each_active, gradient=False)
        if tries > 1:
            fooled, value = reading.fooled.view(tries, -1), reading.value.view(tries, -1)
            best = rows + len(rows) * value.where(fooled == fooled.amax(0), -torch.inf).argmax(0)
            x, reading = x[best], reading[best]
        record.see(x, reading)
    return record.x


def _valid(region: Region, x: Tensor) -> Tensor:
    """Whole steps can be coarse, so a point between them says little about any row that can be sent."""
    return region.snap(x) if region.has_whole_steps else x


def _flip_window(offset: Tensor, region: Region, share: float, generator: torch.Generator) -> Tensor:
    window = _window(offset, _phases(offset, share, generator))
    fill = region.threat.eps * _signs((*offset.shape[:2], 1, 1), generator, region)
    # A window that already has these signs would waste the query, so it takes the opposite ones.
    changes = ((offset * fill < 0) | (offset == 0) & _has_room(region, fill)) & window
    return torch.where(window, fill.where(per_row(changes.flatten(1).any(1), fill), -fill), offset)


def _move_between_windows(offset: Tensor, region: Region, share: float, generator: torch.Generator) -> Tensor:
    """Empty one window, and spend its length and any that is unused on a new pattern in another."""
    phases = _phases(offset, share, generator)
    window = _window(offset, phases)
    # One bump or two opposed ones, each way.
    tall, wide = (
        torch.sin(math.pi * each * torch.randint(1, 3, (len(each), 1, 1, 1), generator=generator)) for each in phases
    )
    pattern = sent(tall * wide, offset.device) * window
    kept = offset * ~(window | _window(offset, _phases(offset, share, generator)))
    fill = _unit(offset * window) + _unit(pattern * _signs((*offset.shape[:2], 1, 1), generator, region))
    spare = (region.threat.eps**2 - row_norms(kept, 2) ** 2).clamp_min(0).sqrt()
    return kept + _unit(fill) * per_row(spare, fill)


def _phases(images: Tensor, share: float, generator: torch.Generator) -> tuple[Tensor, Tensor]:
    """For a random window in each image, how far down it each line lies, and how far across it each column."""
    rows, _, height, width = images.shape
    area = share * height * width
    tall = max(1, min(height, round(math.sqrt(area))))
    down, across = (
        (torch.arange(0.5, length) - torch.randint(length - size + 1, (rows, 1, 1, 1), generator=generator)) / size
        for length, size in ((height, tall), (width, max(1, min(width, round(area / tall)))))
    )
    return down.mT, across


def _window(images: Tensor, phases: tuple[Tensor, Tensor]) -> Tensor:
    down, across = (sent(each.floor() == 0, images.device) for each in phases)
    return down & across


def _has_room(region: Region, fill: Tensor) -> Tensor:
    return _as_images(region.offset(region.upper)).where(fill > 0, _as_images(region.offset(region.lower))) != 0


def _as_images(x: Tensor) -> Tensor:
    return x if x.ndim == 4 else x.reshape(len(x), 1, 1, -1)


def _signs(shape: tuple[int, ...], generator: torch.Generator, region: Region) -> Tensor:
    return sent(torch.randint(2, shape, generator=generator) * 2.0 - 1, region.centre.device)


def _unit(x: Tensor) -> Tensor:
    return x / per_row(row_norms(x, 2).clamp_min(TINY), x)
