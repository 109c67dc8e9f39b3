"""The audit beside AutoAttack, on the CPU: `rand` for a pool, and `standard` for one member.

    python benchmarks/audit.py POOL DATA --eps 8/255 [--member 0] [--rows 256 512] [--no-peer]

AutoAttack's examples are scored exactly, as the audit's are.
"""

import argparse
from functools import partial

from common import OneDrawPerBatch, accuracy, machine, ordinary, timed

import advms


def autoattack(members, x, y, threat):
    from pyautoattack import AutoAttack

    model = OneDrawPerBatch(members).eval().requires_grad_(False)
    version = "rand" if len(members) > 1 else "standard"
    attack = AutoAttack(model, eps=threat.eps, norm=threat.norm.capitalize(), seed=0, version=version)
    return attack.run_standard_evaluation(x, y, batch_size=64)[0]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pool")
    parser.add_argument("data")
    parser.add_argument("--eps", required=True)
    parser.add_argument("--norm", default="linf")
    parser.add_argument("--model", help="package.module:function, for an architecture of your own")
    parser.add_argument("--member", type=int, help="audit this member alone")
    parser.add_argument("--rows", type=int, nargs=2, default=(0, 256), metavar=("FIRST", "END"))
    parser.add_argument("--effort", nargs="+", default=["default"])
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--no-peer", action="store_true")
    arguments = parser.parse_args()

    members = [ordinary(member) for member in advms.load_pool(arguments.pool, model=arguments.model).members]
    members = members if arguments.member is None else [members[arguments.member]]
    test, rows = advms.load_data(arguments.data).test, slice(*arguments.rows)
    x, y, threat = test.x[rows], test.y[rows], advms.Threat(arguments.eps, arguments.norm)
    print(machine())
    for effort in arguments.effort:
        options = {"effort": effort, "seed": arguments.seed, "device": "cpu", "progress": False}
        seconds, result = timed(partial(advms.evaluate, advms.Pool(members), x, y, threat, **options))
        print(
            f"audit, {effort}: {accuracy(members, result.adversarial, y):.2f} in {seconds:.1f} s; "
            f"clean {100 * result.clean_accuracy:.2f}, floor {100 * result.floor:.2f}, "
            f"unlimited retries {100 * result.unlimited_retry_accuracy:.2f}, "
            f"{result.gradients:,} gradients, {result.queries:,} queries",
            *result.warnings,
            flush=True,
        )
    if not arguments.no_peer:
        seconds, found = timed(partial(autoattack, members, x, y, threat))
        print(f"AutoAttack: {accuracy(members, found, y):.2f} in {seconds:.1f} s")
