"""How far a mean over these inputs may lie from the mean over all inputs like them."""

import math

from torch import Tensor

Interval = tuple[float, float]

_Z_95 = 1.959964


def mean_and_interval(values: Tensor) -> tuple[float, Interval]:
    """The mean of one value in [0, 1] per input, and its 95% interval.

    This is Wilson's interval. Values between 0 and 1 vary less than right-or-wrong ones, so they count
    as a larger sample; the 1 added to both variances keeps a few equal values from looking certain.
    """
    count, mean = len(values), float(values.mean())
    size = count * (count * mean * (1 - mean) + 1) / (float((values - mean).square().sum()) + 1)
    pull = _Z_95**2 / size
    centre = (mean + pull / 2) / (1 + pull)
    reach = math.sqrt(pull * mean * (1 - mean) + pull**2 / 4) / (1 + pull)
    return mean, (max(0.0, min(mean, centre - reach)), min(1.0, max(mean, centre + reach)))
