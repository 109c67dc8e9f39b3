"""What a user does on a cluster of two worker nodes. test_cluster.py runs it, sealed, and checks what it leaves."""

import itertools
import os
import shlex
import subprocess
import sys
import time
from pathlib import Path

import torch
from sealed import add_worker, ray_cluster, unshared
from studies import SMALL, linear_model, points

import advms

TRAIN = ("-m", "advms", "train", "--data", "fashion-sample", "--eps", "0.1", "--members", "2", "--epochs", "3")
TRAIN += ("--steps", "1", "--batch-size", "500", "--model", "cluster_scenario:Gated", "--quiet")
_PASSES = itertools.count()


class Gated(torch.nn.Linear):
    """In the second epoch, waits while the gate exists. So a node can be killed in the middle of a job."""

    def __init__(self):
        super().__init__(784, 10)

    def forward(self, x):
        gate = Path(os.environ["SCENARIO"], "gate")
        if self.training and next(_PASSES) == 15 and gate.exists():
            gate.with_name(f"waiting-{os.getpid()}").touch()
            while gate.exists():
                time.sleep(0.05)
        return super().forward(x.flatten(1))


def main(folder):
    os.environ["SCENARIO"] = str(folder)
    with ray_cluster() as cluster:
        doomed, _ = add_worker(cluster), add_worker(cluster)
        on_cluster = [sys.executable, *TRAIN, "--cluster", cluster.address, "--out"]

        (folder / "gate").touch()
        training = subprocess.Popen([*on_cluster, folder / "cluster"])
        while len(list(folder.glob("waiting-*"))) < 2:
            assert training.poll() is None
            time.sleep(0.05)
        assert len(list((folder / "cluster").glob("checkpoint-*"))) == 2
        cluster.remove_node(doomed, allow_graceful=False)
        (folder / "gate").unlink()
        # At once, while Ray still lists the lost node as alive.
        advms.sweep(SMALL, folder / "sweep", data=points(), model=linear_model, cluster=cluster.address)
        assert training.wait() == 0
        subprocess.run([sys.executable, *TRAIN, "--out", folder / "local"], check=True)

        (private := folder / "private").mkdir()
        mount = f"mount -t tmpfs none {shlex.quote(str(private))}"
        refused = subprocess.run(unshared("--mount", mount, *on_cluster, private), capture_output=True, text=True)
        (folder / "refusal").write_text(f"{refused.returncode} {refused.stderr}")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
