"""From a name or a path to the reader for it."""

from collections.abc import Callable
from pathlib import Path

from advms.data import cifar, idx, parquet
from advms.data.dataset import Data
from advms.data.downloads import SOURCES, fetch
from advms.errors import AdvmsError
from advms.store.files import PathLike

SAMPLE = "fashion-sample"

_LAYOUTS: list[tuple[Callable[[Path], bool], Callable[[Path], Data]]] = [
    (idx.holds_idx, idx.read_idx),
    (cifar.holds_cifar, cifar.read_cifar),
    (
        lambda folder: (folder / cifar.ARCHIVE_NAME).is_file(),
        lambda folder: cifar.read_cifar_archive(folder / cifar.ARCHIVE_NAME),
    ),
    (parquet.holds_parquet, parquet.read_parquet),
]


def load_data(source: PathLike) -> Data:
    """Load a data set by name or by path.

    Args:
        source: "mnist", "fashion-mnist" or "cifar10", which are downloaded once; "fashion-sample",
            which is built in; or the path of IDX files, CIFAR python batches or Hugging Face parquet
            files. A name wins over a folder of that name: write "./mnist" for the folder.
    """
    if source == SAMPLE:
        return idx.read_idx(Path(__file__).with_name("sample"), idx.FASHION_CLASSES)
    path = fetch(source) if isinstance(source, str) and source in SOURCES else Path(source).expanduser()
    if not path.exists():
        raise AdvmsError(f"{path} is neither a path that exists nor one of: {', '.join([*SOURCES, SAMPLE])}.")
    if path.is_file():
        if path.name.endswith((".tar.gz", ".tgz", ".tar")):
            return cifar.read_cifar_archive(path)
        raise AdvmsError(f"{path} is one file. Give the folder that holds the training and test files.")
    # torchvision and Hugging Face keep the files one or two folders down.
    for folders in ([path], path.glob("*/"), path.glob("*/*/")):
        found = {folder: read for folder in sorted(folders) if (read := _reader_for(folder))}
        if len(found) > 1:
            raise AdvmsError(f"{path} holds several data sets. Give one of: {', '.join(map(str, found))}.")
        for folder, read in found.items():
            return read(folder)
    raise AdvmsError(
        f"Found no data set in {path}. Expected IDX files (train-images-idx3-ubyte), CIFAR python batches "
        "(data_batch_1) or Hugging Face parquet files (train-*.parquet)."
    )


def _reader_for(folder: Path) -> Callable[[Path], Data] | None:
    return next((read for holds, read in _LAYOUTS if holds(folder)), None)
