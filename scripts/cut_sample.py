"""Cut the embedded sample from Fashion-MNIST: the first 6,000 training and 1,000 test images.

apt-get install dataset-fashion-mnist
python scripts/cut_sample.py /usr/share/datasets/fashion-mnist
"""

import gzip
import struct
import sys
from pathlib import Path

import advms

SAMPLE = Path(__file__).parents[1] / "src/advms/data/sample"


def write_idx(name, values):
    header = struct.pack(f">{1 + values.ndim}I", 0x800 + values.ndim, *values.shape)
    content = gzip.compress(header + values.byte().numpy().tobytes(), mtime=0)
    (SAMPLE / f"{name}-idx{values.ndim}-ubyte.gz").write_bytes(content)


if __name__ == "__main__":
    data = advms.load_data(sys.argv[1])
    for prefix, split in (("train", data.train.first(6000)), ("t10k", data.test.first(1000))):
        write_idx(f"{prefix}-images", split.stored[:, 0])
        write_idx(f"{prefix}-labels", split.y)
