"""Loading image folders beside torchvision, the cost of feeding training, and growth with the rows.

    python benchmarks/data.py --data cifar10 --images 50000

It writes the data set's images as PNG or JPEG files to a temporary folder. Each load runs in a process of
its own, and is timed after the imports.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
from common import machine
from PIL import Image

import advms

MEASURE = """
import json, sys, time, torch, warnings
from advms import Threat, load_data, train
warnings.simplefilter("ignore")  # One epoch is too short to learn from.
path = sys.argv[1]
{setup}
started = time.perf_counter()
{work}
seconds = time.perf_counter() - started
peak = next(int(line.split()[1]) for line in open("/proc/self/status") if line.startswith("VmHWM"))
print(json.dumps([seconds, peak / 1024]))
"""
EVERY_BATCH = "for rows in torch.randperm(len(split)).split(64): split.stored[rows].float().div_(255)"
IMAGE_FOLDER = (
    "from torchvision import datasets, transforms",
    "images = datasets.ImageFolder(path, transforms.ToTensor())\n"
    "for batch in torch.utils.data.DataLoader(images, 64, shuffle=True, num_workers=2): pass",
)
OURS = "", f"split = load_data(path, test_share=0).train\n{EVERY_BATCH}"
FEEDING = "split = load_data(path, test_share=0).train", EVERY_BATCH
EPOCH = "data = load_data(path, test_share=0)", "train(data, Threat({eps}), 1, epochs=1, ramp=0, model={model!r})"
TABLE = "import pyarrow.csv", "load_data(path)"


def measure(setup, work, path):
    """Seconds, and the process's peak memory in MB."""
    program = MEASURE.format(setup=setup, work=work)
    return json.loads(subprocess.run([sys.executable, "-c", program, path], check=True, stdout=subprocess.PIPE).stdout)


def epoch(path, model, eps):
    return measure(EPOCH[0], EPOCH[1].format(model=model, eps=eps), path)


def write_images(split, folder, suffix):
    for row, (pixels, label) in enumerate(zip(split.stored[:].numpy(), split.y.tolist(), strict=True)):
        (folder / str(label)).mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels.transpose(1, 2, 0).squeeze()).save(folder / str(label) / f"{row}.{suffix}")
    return folder


def write_table(path, rows):
    values = np.random.default_rng(0).lognormal(size=(rows, 30))
    header = ",".join([*(f"c{number}" for number in range(30)), "label"])
    np.savetxt(path, np.column_stack([values, values[:, 0] > 1]), "%.6g", ",", header=header, comments="")
    return path


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", required=True)
    parser.add_argument("--images", type=int, default=50_000)
    parser.add_argument("--suffix", default="png", choices=["png", "jpg"])
    arguments = parser.parse_args()
    split = advms.load_data(arguments.data).train.first(arguments.images)
    print(machine())
    with tempfile.TemporaryDirectory() as name:
        root = Path(name)
        os.environ["ADVMS_CACHE"] = str(root / "cache")
        large, small, tiny = (
            write_images(split.first(len(split) // part), root / str(part), arguments.suffix) for part in (1, 10, 100)
        )
        theirs, first, later = (measure(*each, large)[0] for each in (IMAGE_FOLDER, OURS, OURS))
        print(f"One pass over {len(split):,} {arguments.suffix} files. ImageFolder, two workers: {theirs:.2f} s")
        print(f"  advms, first: {first:.2f} s ({theirs / first:.1f}x); later: {later:.2f} s ({theirs / later:.1f}x)")

        feeding, whole = measure(*FEEDING, tiny)[0], epoch(tiny, "auto", 8 / 255)[0]
        print(f"Feeding an epoch of the default model: {feeding:.3f} s of {whole:.1f} s ({feeding / whole:.2%})")

        feeding = measure(*FEEDING, small)[0]
        (few, few_mb), (many, many_mb) = (epoch(folder, "mlp", 0) for folder in (small, large))
        print(f"Feeding an epoch of the MLP with no attack: {feeding:.3f} s of {few:.1f} s ({feeding / few:.1%})")
        print(f"  ten times the images: {many / few:.1f}x the time; peak memory {few_mb:.0f} and {many_mb:.0f} MB")

        few, many = (measure(*TABLE, write_table(root / f"{rows}.csv", rows))[0] for rows in (50_000, 500_000))
        print(f"A CSV of 30 columns: 50,000 rows in {few:.2f} s, 500,000 in {many:.2f} s ({many / few:.1f}x)")


if __name__ == "__main__":
    main()
