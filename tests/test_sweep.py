import csv
import json
import os
import shutil
import tomllib

import numpy as np
import pytest
import torch
from click.testing import CliRunner
from parts import linear_robust, true_accuracy, write_idx
from studies import SMALL, STUDY, linear_model, points

import advms
from advms import AdvmsError, Threat
from advms.cli import main
from advms.store.folder import locked
from advms.studies import jobs
from advms.studies.presets import PRESETS
from advms.studies.study import Study


def sweep(study, out, **options):
    return advms.sweep(study, out, **{"data": points(), "model": linear_model} | options)


def pending(study, out, **options):
    return [job.name for job in advms.estimate_sweep(study, out, **{"data": points(), "model": linear_model} | options)]


def work_files(folder):
    return {path: path.stat().st_mtime_ns for path in folder.rglob("*.safetensors")}


def pretrained():
    model = linear_model()
    model.bias.data += 1
    return model


def members_of(folder, results, record):
    pool = next(pool for pool in results.pools if pool.training_radius == record.training_radius)
    return advms.load_pool(folder / pool.folder, model=linear_model).members[: record.members]


def test_audited_cells_give_the_true_answer_for_linear_members(finished_sweep):
    folder, results = finished_sweep
    test = points().test.first(STUDY["limit"])
    audits = [record for record in results.records if record.audited]
    assert len(audits) == 2 * 3 * 2
    for record in audits:
        members, threat = members_of(folder, results, record), Threat(record.attack_radius)
        truth = true_accuracy(members, [1 / len(members)] * len(members), test.x, test.y, threat)
        alone = torch.stack([linear_robust(member, test.x, test.y, threat) for member in members])
        assert record.robust_accuracy == pytest.approx(truth.mean().item(), abs=0.01)
        assert record.floor == pytest.approx(alone.double().mean().item())
        assert record.memory_bytes == record.members * 4 * (3 * 8 + 3)
    assert any(record.switching_gain for record in audits)


def test_shared_and_unshared_attacks_agree_with_evaluate(finished_sweep):
    folder, results = finished_sweep
    whole, test = points().test, points().test.first(STUDY["limit"])
    options = {"One member": {"knowledge": "member"}, "White-box": {"knowledge": "draw", "targeted": True}}
    for record in (record for record in results.records if not record.audited):
        pool, threat = advms.Pool(members_of(folder, results, record)), Threat(record.attack_radius)
        direct = advms.evaluate(pool, test.x, test.y, threat, "pgd", steps=1, **options[record.attack])
        assert (record.robust_accuracy, record.targeted_success_rate) == (
            direct.robust_accuracy,
            direct.targeted_success_rate,
        )
        assert record.clean_inputs == len(whole)
        assert record.clean_accuracy == pytest.approx(advms.evaluate(pool, whole.x, whole.y, Threat(0)).clean_accuracy)


def test_the_members_are_those_that_train_gives(finished_sweep):
    folder, results = finished_sweep
    pool = advms.train(points(), Threat(0.02), 2, model=linear_model, **STUDY["training"])
    record = next(record for record in results.records if record.pool[:2] == (0.02, 2))
    assert torch.equal(pool.members[1].weight, members_of(folder, results, record)[1].weight)


def test_the_tables_hold_the_records(finished_sweep):
    folder, results = finished_sweep
    assert advms.load_results(folder) == results
    rows = list(csv.DictReader((folder / "results.csv").read_text().splitlines()))
    assert [(row["attack"], int(row["members"]), float(row["robust_low"])) for row in rows] == [
        (record.attack, record.members, record.robust_interval[0]) for record in results.records
    ]


def test_a_finished_sweep_runs_and_rewrites_nothing(finished_sweep):
    folder, results = finished_sweep
    before, report = work_files(folder), (folder / "report.html").stat().st_mtime_ns
    assert pending(STUDY, folder) == []
    assert sweep(STUDY, folder) == results
    assert (work_files(folder), (folder / "report.html").stat().st_mtime_ns) == (before, report)


def test_a_widened_sweep_runs_only_what_is_new_and_a_changed_one_reuses_nothing_stale(tmp_path):
    sweep(SMALL, tmp_path)
    before, wider = work_files(tmp_path), SMALL | {"members": [1, 2, 3]}
    assert pending(wider, tmp_path) == [
        "train member 2 at 0.02",
        "clean accuracy: member 2 trained at 0.02",
        "audit at 0.05: member 2 trained at 0.02, alone",
        "audit at 0.05: 3 members trained at 0.02",
    ]
    everything = pending(SMALL, tmp_path / "new")
    assert not (tmp_path / "new").exists()
    data, edited = points(), points()
    edited.train.stored[0, 0] += 0.01
    relabelled = advms.Data(data.train, advms.Split(data.test.x, data.test.y.roll(1)))
    for change in (
        {"seed": 1},
        {"norm": "l2"},
        {"precision": "float32"},
        {"training": {"epochs": 1}},
    ):
        assert pending(SMALL | change, tmp_path) == everything
    assert pending(SMALL, tmp_path, model=pretrained) == everything
    assert pending(SMALL, tmp_path, data=edited) == everything
    assert pending(SMALL, tmp_path, data=relabelled) == everything[2:]
    assert pending(SMALL | {"attacks": [{"name": "audit", "effort": "quick"}]}, tmp_path) == everything[4:]
    assert len(sweep(wider, tmp_path).records) == 3
    assert before.items() < work_files(tmp_path).items() and len(work_files(tmp_path)) == len(before) + 4


@pytest.mark.parametrize("good_writes", [3, 9, 13, 16])
def test_a_sweep_stopped_at_any_write_resumes_to_the_same_records(finished_sweep, good_writes, tmp_path, monkeypatch):
    writes, runs, run = iter(range(good_writes)), [], jobs.AloneJob._run

    def fsync(_):
        if next(writes, None) is None:
            raise OSError(28, "No space left on device")

    monkeypatch.setattr(jobs.AloneJob, "_run", lambda job, *rest: runs.append(job) or run(job, *rest))
    with monkeypatch.context() as full_disk:
        full_disk.setattr(os, "fsync", fsync)
        with pytest.raises(AdvmsError, match="No space left"):
            sweep(SMALL, tmp_path)
    assert set(sweep(SMALL, tmp_path).records) < set(finished_sweep[1].records)
    assert len(runs) <= 3


def test_worker_processes_give_the_same_records(finished_sweep, tmp_path):
    results = sweep(SMALL, tmp_path, device="cpu,cpu", model=lambda: torch.nn.Linear(8, 3))
    assert set(results.records) < set(finished_sweep[1].records)


def test_arrays_with_no_bounds_and_no_test_split_can_be_swept(tmp_path):
    rows, study = points().train, SMALL | {"bounds": "none", "members": np.arange(1, 3), "clean_limit": 1000}
    results = sweep(study, tmp_path, data=(4 * rows.x.numpy() - 2, rows.y.numpy()))
    assert [record.members for record in results.records] == [1, 2]
    assert results.records[0].clean_inputs == pytest.approx(len(rows) / 5, abs=2)
    assert results.notes and advms.load_results(tmp_path) == results


def test_a_second_sweep_and_other_peoples_files_are_kept_out(tmp_path):
    with locked(tmp_path), pytest.raises(AdvmsError, match="Another run"):
        sweep(SMALL, tmp_path)
    (tmp_path / "results.csv").write_text("mine")
    with pytest.raises(AdvmsError, match=r"results\.csv, which no sweep wrote"):
        sweep(SMALL, tmp_path)
    assert (tmp_path / "results.csv").read_text() == "mine"


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"attack_radi": [0.1]}, "'attack_radi'.*Did you mean 'attack_radii'"),
        ({"training": {"epoch": 1}}, r"\[training\].*'epoch'"),
        ({"training": {"learning_rate": "fast"}}, "learning_rate must be a number"),
        ({"data": {"source": "x", "lable": "y"}}, r"\[data\].*'lable'"),
        ({"attacks": ["audit", {"name": "pgd", "step": 3}]}, "Attack 2.*'step'"),
        ({"attacks": [{"name": "pgd", "targeted": "no"}]}, "targeted must be true or false"),
        ({"attacks": [{"name": "pgd", "members": [7]}]}, "only narrow"),
        ({"attacks": ["pgd", {"name": "pgd", "step_size": 0.01}]}, "its own label"),
        ({"attacks": [{"name": "arc", "targeted": True}]}, "no targeted form"),
        ({"members": 3}, "members must be a list"),
        ({"members": [0]}, "members"),
        ({"training_radii": []}, "training_radii is an empty list"),
        ({"attack_radii": [8]}, "attack_radii.*8/255"),
        ({"attack_radii": ["big"]}, "attack_radii"),
    ],
)
def test_a_mistake_names_its_key_before_anything_is_written(change, message, tmp_path):
    with pytest.raises(AdvmsError, match=message):
        sweep(SMALL | change, tmp_path / "out")
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("budget", ["reduced", "full"])
@pytest.mark.parametrize("name", PRESETS)
def test_every_preset_audits_all_of_its_pools(name, budget):
    cells = Study.read(name, budget, {}).cells
    audited = {(cell.training_radius, cell.members) for cell in cells if cell.label == "Audit"}
    assert audited == {(cell.training_radius, cell.members) for cell in cells}


def test_the_command_reads_a_file_as_windows_saves_it_and_its_record_repeats_the_run(sample, tmp_path, monkeypatch):
    write_idx(tmp_path / "project" / "=images", [sample.train.first(200), sample.test.first(8)])
    text = 'data = "=images"\nmodel = "parts:small_cnn"\ntraining_radii = ["8/255"]\nmembers = [1]\n'
    text += 'attack_radii = ["8/255"]\nattacks = [{name = "fgsm", label = "@SUM(1)"}]\n[training]\nepochs = 1\n'
    (tmp_path / "project" / "study.toml").write_text(text, encoding="utf-8-sig", newline="\r\n")
    monkeypatch.chdir(tmp_path)

    def run(*words):
        outcome = CliRunner().invoke(main, ["sweep", *words], catch_exceptions=False)
        assert outcome.exit_code == 0, outcome.output
        return outcome.stdout

    assert "4 jobs to run" in (listed := run("project/study.toml", "--out", "project", "--dry-run"))
    assert "train member 0 at 8/255" in listed
    assert "The report is in project/report.html" in run("project/study.toml", "--out", "project")
    assert tomllib.loads((tmp_path / "project" / "resolved-study.toml").read_text())["data"] == {"source": "=images"}
    (row,) = csv.DictReader((tmp_path / "project" / "results.csv").read_text().splitlines())
    assert (row["data"], row["attack"]) == ("'=images", "'@SUM(1)")
    shutil.move("project", "moved")
    again = json.loads(run("moved/resolved-study.toml", "--out", "again", "--json"))
    assert again["records"] == json.loads((tmp_path / "moved" / "results.json").read_text())["records"]
