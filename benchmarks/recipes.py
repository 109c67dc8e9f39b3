"""Train one member by a recipe, and audit it on the first 1,000 test images.

    python benchmarks/recipes.py DATA OUT --eps 0.3 [--recipe fast] [--model quicknet] [--epochs 30] [--steps 2]

`audit.py OUT DATA --eps E --member 0` then confirms the figure with standard AutoAttack.
"""

import argparse
import time
from functools import partial

from common import machine, timed

import advms

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data")
    parser.add_argument("out")
    parser.add_argument("--eps", required=True)
    parser.add_argument("--recipe", default="default")
    parser.add_argument("--model", default="paper-cnn")
    parser.add_argument("--epochs", type=int)
    parser.add_argument("--steps", type=int)
    options = vars(parser.parse_args())
    data, threat, started = advms.load_data(options.pop("data")), advms.Threat(options.pop("eps")), time.process_time()
    seconds, pool = timed(partial(advms.train, data, threat, 1, **options))
    print(
        f"{machine()}: {seconds / 60:.1f} minutes, {(time.process_time() - started) / 60:.1f} of CPU time", flush=True
    )
    test = data.test.first(1000)
    result = advms.evaluate(pool, test.x, test.y, threat)
    print(f"Clean {result.clean_accuracy:.1%}, audited {result.robust_accuracy:.1%}", *result.warnings)
