"""The tests and benchmarks of the best device in this machine. They need no download.

python benchmarks/device.py
"""

import subprocess
import sys
import tempfile
from pathlib import Path

from advms.devices import choose_device

HERE = Path(__file__).parent

if __name__ == "__main__":
    subprocess.run([sys.executable, "-m", "pytest", HERE.parent / "tests" / "test_devices.py"], check=True)
    features = ["--features", "fgsm", "pgd", "eot", "audit", "train", "pool(x)", "--device", str(choose_device())]
    with tempfile.TemporaryDirectory() as work:
        subprocess.run(
            [sys.executable, HERE / "survey.py", "fashion-sample", work, *features, *sys.argv[1:]], check=True
        )
