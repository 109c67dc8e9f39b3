"""Public data sets, fetched once and checked."""

from dataclasses import dataclass
from pathlib import Path

from advms.data.cifar import ARCHIVE_NAME
from advms.errors import AdvmsError
from advms.store.cache import cache_folder


@dataclass(frozen=True)
class Source:
    url: str
    md5: dict[str, str]


SOURCES = {
    "mnist": Source(
        "https://ossci-datasets.s3.amazonaws.com/mnist/",
        {
            "train-images-idx3-ubyte.gz": "f68b3c2dcbeaaa9fbdd348bbdeb94873",
            "train-labels-idx1-ubyte.gz": "d53e105ee54ea40749a09fcbcd1e9432",
            "t10k-images-idx3-ubyte.gz": "9fb629c4189551a2d022fa330f9573f3",
            "t10k-labels-idx1-ubyte.gz": "ec29112dd5afa0611ce80d1b7f02629c",
        },
    ),
    "fashion-mnist": Source(
        "http://fashion-mnist.s3-website.eu-central-1.amazonaws.com/",
        {
            "train-images-idx3-ubyte.gz": "8d4fb7e6c68d591d4c3dfef9ec88bf0d",
            "train-labels-idx1-ubyte.gz": "25c81989df183df01b3e8a0aad5dffbe",
            "t10k-images-idx3-ubyte.gz": "bef4ecab320f06d8554ea6380940ec79",
            "t10k-labels-idx1-ubyte.gz": "bb300cfdad3c16e7a12a480ee83cd310",
        },
    ),
    "cifar10": Source("https://www.cs.toronto.edu/~kriz/", {ARCHIVE_NAME: "c58f30108f718f92721af3b95e74349a"}),
}


def fetch(name: str) -> Path:
    """The cache folder that holds the data set's published files."""
    import pooch

    source, folder = SOURCES[name], cache_folder() / "data" / name
    for file, md5 in source.md5.items():
        try:
            pooch.retrieve(source.url + file, f"md5:{md5}", file, folder, downloader=pooch.HTTPDownloader(timeout=30))
        except (OSError, ValueError) as error:
            cause = "its checksum is wrong" if type(error) is ValueError else type(error).__name__
            raise AdvmsError(
                f"Cannot download {source.url}{file} ({cause}). Put {', '.join(source.md5)} into {folder} "
                "yourself, or give the path of a folder that holds the data in place of its name."
            ) from error
    return folder
