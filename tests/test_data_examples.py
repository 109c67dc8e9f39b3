import runpy
from pathlib import Path

import pytest


@pytest.mark.parametrize("name", ["image_folder", "table"])
def test_the_example_learns_a_robust_pool(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    result = runpy.run_path(str(Path(__file__).parents[1] / "examples" / f"{name}.py"))["result"]
    assert result.clean_accuracy >= result.robust_accuracy > result.majority_accuracy + 0.2
