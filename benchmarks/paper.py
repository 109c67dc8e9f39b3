"""The paper's protocol on a pool's first members, and untargeted PGD for each kind of knowledge.

python benchmarks/paper.py POOL DATA --eps 8/255
"""

import argparse

import advms

KNOWLEDGE = ("member", "draw", "eot", "exact")

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pool")
    parser.add_argument("data")
    parser.add_argument("--eps", required=True)
    arguments = parser.parse_args()
    pool, test = advms.load_pool(arguments.pool), advms.load_data(arguments.data).test.first(300)
    threat = advms.Threat(arguments.eps)

    for size in sorted({1, min(2, len(pool.members)), len(pool.members)}):
        prefix = advms.Pool(pool.members[:size])
        for knowledge in KNOWLEDGE[: 3 if size > 1 else 1]:
            result = advms.evaluate(prefix, test.x, test.y, threat, "pgd", steps=40, knowledge=knowledge, targeted=True)
            print(f"M = {size}, {result.attack}: targeted success {result.targeted_success_rate:.2%}", flush=True)
    for knowledge in KNOWLEDGE:
        result = advms.evaluate(pool, test.x[:256], test.y[:256], threat, "pgd", steps=20, knowledge=knowledge)
        print(f"{result.attack}: accuracy {result.robust_accuracy:.2%}", flush=True)
