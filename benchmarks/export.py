"""An exported pool beside one exported member in onnxruntime, on both of the paper's networks at M = 5.

python benchmarks/export.py
"""

import argparse
import os
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import torch
from common import alternate, machine

import advms

MEMBERS = 5


def session_for(path):
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    # An idle session's threads would otherwise spin while the other one is timed.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    return onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])


def run_pool(session, x):
    draw = (np.frombuffer(os.urandom(4 * len(x)), "<u4") >> 8).astype("float32") / 2**24
    return session.run(["logits"], {"input": x, "draw": draw})


def compare(shape, folder, runs):
    members = [advms.build_model("paper-cnn", shape, 10).eval() for _ in range(MEMBERS)]
    advms.export_onnx(advms.Pool(members), folder / "pool.onnx", overwrite=True)
    # The baseline is PyTorch's own export, with no routing around it.
    options = {"dynamic_shapes": ({0: torch.export.Dim.DYNAMIC},), "input_names": ["input"], "verbose": False}
    torch.onnx.export(members[0], (torch.rand(3, *shape),), folder / "member.onnx", **options)
    pool, member = session_for(folder / "pool.onnx"), session_for(folder / "member.onnx")
    for rows, repeats in ((256, runs), (1, 50 * runs)):
        x = torch.rand(rows, *shape).numpy()
        contenders = {"pool": partial(run_pool, pool, x), "member": partial(member.run, None, {"input": x})}
        alternate(contenders, 3)
        (ours, _), (one, _) = alternate(contenders, repeats).values()
        print(f"{shape}, {rows:3} images: pool {1e3 * ours:.3f} ms, one member {1e3 * one:.3f} ms, {ours / one:.2f}x")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=21)
    runs = parser.parse_args().runs
    print(machine())
    with tempfile.TemporaryDirectory() as folder:
        for shape in ((1, 28, 28), (3, 32, 32)):
            compare(shape, Path(folder), runs)
