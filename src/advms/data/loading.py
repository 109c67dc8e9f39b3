"""The public ways to load data."""

import warnings
from collections.abc import Mapping
from typing import Any

from torch import nn
from torch.utils.data import DataLoader, Dataset

from advms.data import arrays
from advms.data.dataset import Data, Split
from advms.data.finding import read_source
from advms.data.request import Request
from advms.errors import AdvmsError, AdvmsWarning
from advms.pool import Pool, PoolInfo
from advms.store.files import PathLike


def load_data(
    source: Any,
    *,
    test: Any = None,
    test_share: float | None = None,
    split_seed: int = 0,
    size: int | str | tuple[int, int] | None = None,
    label: str | None = None,
    columns: Mapping[str, str] | PathLike | None = None,
    decimal: str | None = None,
    own_units: bool = False,
) -> Data:
    """Load a data set by name, by path, or from memory.

    Args:
        source: "mnist", "fashion-mnist" or "cifar10", which are downloaded once; "fashion-sample", which is
            built in; the path of image folders, a CSV or parquet table, an npz file, npy files, IDX files or
            CIFAR python batches; a pair (x, y), a PyTorch `Dataset`, a data frame, a dict of columns or a list of
            rows; or "package.module:function" that returns one of these. A name wins over a folder of that name.
        test: The test rows, of the same kind as `source`, if they are kept apart.
        test_share: The share of each class to hold out if there are no test rows. The default is 0.2.
        split_seed: Decides which rows are held out.
        size: For image files: one side, (height, width) or "HEIGHTxWIDTH". The default keeps the size of
            small images that are all alike, and brings others down to 64 pixels.
        label: For a table: the column that holds the class. The default is "label".
        columns: For a table: rules by column name, such as {"port": "fixed", "bytes": "grow, max=1e6"}, or the
            path of a TOML file that holds them.
        decimal: For a table: "." or ",", where its cells leave that open.
        own_units: For a table: give the model its numbers as they are, not with each range mapped to [0, 1].
    """
    return read_source(source, test, Request(label, columns, decimal, own_units, size, test_share, split_seed))


def load_test_split(source: Any, pool: nn.Module, **options: Any) -> Split:
    """The test rows of a data set as a pool takes them: in its image size, its columns and its class numbers.

    From data with no test split, these are the rows that were held out when the pool was trained on it.
    If the pool was trained on other data, they are all rows. `options` are those of `load_data`.
    """
    return load_for_pool(source, pool, **options).test


def load_for_pool(source: Any, pool: nn.Module, *, test: Any = None, **options: Any) -> Data:
    """The same rows as both splits of a `Data`, which also has the reader's notes."""
    info = pool.info if isinstance(pool, Pool) else PoolInfo()
    data = read_source(source, test, Request(**options, pool=info))
    if info.table and not data.table:
        raise AdvmsError("The pool takes the rows of a table by column name. Give it a CSV or parquet file.")
    split = data.test_split_for(info.class_names)
    if info.training and not data.holdout and info.training.get("data") == split.digest():
        message = "These are the rows that the pool was trained on, so its figures on them will be too high."
        warnings.warn(message, AdvmsWarning, stacklevel=3)
    return Data(split, split, notes=data.notes)


def training_data(data: Any) -> Data:
    """What `train` was given. All rows of a pair or a `Dataset` are for training."""
    if isinstance(data, tuple) and len(data) == 2:
        x = arrays.stored_inputs(data[0])
        labels = arrays.read_labels(data[1], len(x))
        return Data(Split(x, labels.numbers), class_names=labels.names)
    if isinstance(data, Dataset | DataLoader):
        return load_data(data, test_share=0)
    if not isinstance(data, Data):
        kind = type(data).__name__
        raise AdvmsError(f"data must come from advms.load_data, or be a pair (x, y) or a Dataset, not {kind}.")
    return data
