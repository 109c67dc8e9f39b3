"""A progress bar with the time left, on standard error."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib.util import find_spec

Advance = Callable[[float], object]


@contextmanager
def progress_bar(label: str, total: float, show: bool | None) -> Iterator[Advance]:
    """Yield a function that reports work done. With `show=None` the bar appears on a terminal only."""
    terminal = sys.stderr is not None and sys.stderr.isatty()
    if show is None:
        # The core also runs where only torch, NumPy and safetensors are installed.
        show = terminal and find_spec("tqdm") is not None
    if not show or total <= 0:
        yield lambda amount: None
        return
    from tqdm.auto import tqdm

    layout = "{desc} {percentage:3.0f}%|{bar}| {elapsed} spent, {remaining} left"
    interval = 0.2 if terminal else 20
    with tqdm(desc=label, total=total, bar_format=layout, mininterval=interval, maxinterval=60, smoothing=0.02) as bar:
        yield lambda amount: bar.update(min(amount, total - bar.n))
