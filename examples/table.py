"""Train on a table with column rules, audit the pool, and read its adversarial rows.

    pip install scikit-learn && python examples/table.py

The rows are the Wisconsin diagnostic breast cancer data (Wolberg, Street and Mangasarian), which ships with
scikit-learn. The first part saves them as runs/tumours.csv, to stand in for your own file.
"""

import csv
from pathlib import Path

from sklearn.datasets import load_breast_cancer

import advms

table = Path("runs/tumours.csv")
table.parent.mkdir(exist_ok=True)
tumours = load_breast_cancer()
with table.open("w", newline="") as file:
    rows = [[*row, tumours.target_names[label]] for row, label in zip(tumours.data, tumours.target, strict=True)]
    csv.writer(file).writerows([[*tumours.feature_names, "diagnosis"], *rows])

# A measurement may be off by 5% of its column's range, except where a rule says otherwise.
rules = {"* error": "fixed", "worst *": "grow", "mean radius": "radius=0.5"}
data = advms.load_data(table, label="diagnosis", columns=rules)
threat = advms.Threat(0.05)
pool = advms.train(data, threat, members=3, epochs=15)

result = advms.evaluate(pool, data.test.x, data.test.y, threat)
print(advms.summary(result))

row = int((result.adversarial != data.test.x).any(1).nonzero()[0])
before, after = result.original_rows()[row], result.adversarial_rows()[row]
print(f"\nThe attack on {data.test.origins[row]}:")
for name in before:
    if after[name] != before[name]:
        print(f"  {name}: {before[name]:g} -> {after[name]:g}")
