import runpy
from pathlib import Path


def test_existing_checkpoints_are_audited(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    result = runpy.run_path(str(Path(__file__).parents[1] / "examples" / "audit_checkpoints.py"))["result"]
    assert result.clean_accuracy > 0.7 and 0.2 < result.robust_accuracy < result.clean_accuracy
    assert f"{result.robust_accuracy:.1%}" in capsys.readouterr().out
