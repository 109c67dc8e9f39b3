"""Five compact members beside five in float32: memory, throughput, and clean and audited accuracy.

    python benchmarks/compact.py POOL DATA --eps 8/255 [--limit 256]

Memory in use is how much a fresh Linux process grows from loading the pool and answering one input with each member,
once torch has prepared its kernels.
"""

import argparse
import ctypes
import multiprocessing
import tempfile
from functools import partial
from pathlib import Path

import psutil
import torch
from common import alternate, machine

import advms
from advms.pool import memory_bytes


def resident_bytes():
    ctypes.CDLL("libc.so.6").malloc_trim(0)
    return psutil.Process().memory_info().rss


@torch.no_grad()
def bytes_in_use(folder, x):
    sizes, pools = [], []
    for _ in range(2):
        pools.append(advms.load_pool(folder))
        for member in pools[-1].members:
            member(x)
        sizes.append(resident_bytes())
    return sizes[1] - sizes[0]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pool")
    parser.add_argument("data")
    parser.add_argument("--eps", required=True)
    parser.add_argument("--limit", type=int, default=256, help="rows to audit; 0 for none")
    arguments = parser.parse_args()
    full, test = advms.load_pool(arguments.pool), advms.load_data(arguments.data).test
    pools = {"one member": advms.Pool(full.members[:1]), "float32": full}
    pools |= {weights: advms.compact(full, weights) for weights in ("float16", "int8")}
    print(machine())
    with torch.no_grad():
        large, small = (
            alternate({name: partial(pool, test.x[:rows]) for name, pool in pools.items()}, runs)
            for rows, runs in ((256, 21), (1, 301))
        )
    for name, pool in pools.items():
        with tempfile.TemporaryDirectory() as folder, multiprocessing.get_context("spawn").Pool(1) as fresh:
            advms.save_pool(pool, Path(folder))
            in_use = fresh.apply(bytes_in_use, (folder, test.x[:1].clone()))
        print(
            f"{name}: weights {memory_bytes(pool) / 1e6:.2f} MB, in use {in_use / 1e6:.2f} MB, "
            f"{256 / large[name][0]:,.0f} images/s in batches of 256, {1e3 * small[name][0]:.2f} ms for one"
        )
        if arguments.limit and name != "one member":
            rows, threat = test.first(arguments.limit), advms.Threat(arguments.eps)
            clean = advms.evaluate(pool, test.x[:2000], test.y[:2000], advms.Threat(0)).clean_accuracy
            robust = advms.evaluate(pool, rows.x, rows.y, threat).robust_accuracy
            print(f"  clean {clean:.2%} on 2,000 rows, audited {robust:.2%} on {len(rows):,}", flush=True)
