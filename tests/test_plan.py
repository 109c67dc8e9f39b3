import json
import random
import shutil
from dataclasses import replace

import pytest
import torch
from click.testing import CliRunner
from studies import STUDY, linear_model, points

import advms
from advms import AdvmsError
from advms.cli import main
from advms.report.numbers import memory
from advms.report.records import pareto_front
from advms.studies.planner import _parse_memory

# Training radius and members: clean and robust accuracy.
FIGURES = {
    (0, 1): (0.90, 0.00),
    (0, 2): (0.90, 0.10),
    (0, 3): (0.89, 0.09),
    (0.02, 1): (0.80, 0.40),
    (0.02, 2): (0.80, 0.47),
    (0.02, 3): (0.80, 0.50),
}


@pytest.fixture
def study(finished_sweep, tmp_path):
    """Real pools, with figures that make each choice plain."""

    def restated(record):
        clean, robust = FIGURES[record.pool[:2]]
        figures = {"clean_accuracy": clean, "robust_accuracy": robust, "memory_bytes": record.members * 10**6}
        return replace(record, **figures, robust_interval=(robust - 0.05, robust + 0.05))

    folder, results = shutil.copytree(finished_sweep[0], tmp_path / "study"), finished_sweep[1]
    records = [restated(r) if r.audited and r.attack_radius == 0.05 else r for r in results.records]
    (folder / "results.json").write_bytes(replace(results, records=records).encoded())
    return folder


@pytest.mark.parametrize(
    ("budgets", "chosen", "smaller"),
    [
        ({}, (0.02, 3), (0.02, 2)),
        ({"max_memory": "2MB"}, (0.02, 2), None),
        ({"max_memory": "1.99 mb"}, (0.02, 1), None),
        ({"min_accuracy": 0.85}, (0, 2), None),
        ({"min_accuracy": 0.9, "max_memory": 10**6}, (0, 1), None),
    ],
)
def test_the_most_robust_pool_within_the_budgets_is_chosen(study, budgets, chosen, smaller):
    plan = advms.plan(study, **budgets)
    assert (plan.chosen.pool[:2], plan.smaller and plan.smaller.pool[:2]) == (chosen, smaller)
    assert {record.pool[:2] for record in plan.front} == set(FIGURES) - {(0, 3)}


@pytest.mark.parametrize(
    ("budgets", "message"),
    [
        ({"max_memory": "900kB"}, "1 member trained at 0.02: raise the memory budget to 1 MB[.]"),
        ({"min_accuracy": 0.95}, "2 members trained at 0: lower the least accuracy to 0.9[.]"),
        ({"max_memory": "0.5MB", "min_accuracy": 0.95}, "to 1 MB and lower the least accuracy to 0.9"),
        ({"max_memory": "lots"}, "such as 10MB"),
        ({"min_accuracy": 80}, "such as 0.8"),
        ({"eps": 0.3}, "audited at 0.02, 0.05"),
    ],
)
def test_budgets_that_cannot_be_met_say_what_would(study, budgets, message):
    with pytest.raises(AdvmsError, match=message):
        advms.plan(study, **budgets)


def test_a_pool_that_always_answers_the_largest_class_is_not_chosen(study):
    results = advms.load_results(study)
    records = [replace(record, majority_accuracy=0.8) for record in results.records]
    (study / "results.json").write_bytes(replace(results, records=records).encoded())
    plan = advms.plan(study)
    assert (plan.chosen.pool[:2], plan.smaller) == ((0, 2), None)


def test_the_written_pool_has_the_planned_figures(finished_sweep, tmp_path):
    plan, test = advms.plan(finished_sweep[0], max_memory=250, eps=0.02, out=tmp_path), points().test
    pool = advms.load_pool(tmp_path, model=linear_model)
    assert len(pool.members) == plan.chosen.members <= 2
    result = advms.evaluate(pool, test.x[: STUDY["limit"]], test.y[: STUDY["limit"]], advms.Threat(0.02))
    assert result.robust_accuracy == pytest.approx(plan.chosen.robust_accuracy)


def test_no_other_pool_is_replaced_or_passed_off_as_the_audited_one(study, tmp_path):
    advms.plan(study, out=tmp_path / "pool")
    advms.plan(study, out=tmp_path / "pool")
    with pytest.raises(AdvmsError, match="holds another pool"):
        advms.plan(study, max_memory="1MB", out=tmp_path / "pool")
    advms.plan(study, max_memory="1MB", out=tmp_path / "pool", overwrite=True)
    assert len(list((tmp_path / "pool").glob("*.safetensors"))) == 1
    other = advms.Pool([torch.nn.Linear(8, 3) for _ in range(3)])
    advms.save_pool(other, study / advms.load_results(study).pools[1].folder, overwrite=True)
    with pytest.raises(AdvmsError, match="no longer holds"):
        advms.plan(study)


def test_the_command_shows_the_front_and_the_smaller_pool(study):
    text = CliRunner().invoke(main, ["plan", str(study), "--max-memory", "10MB", "--min-accuracy", "0.8"]).stdout
    assert "Chosen: 3 members" in text and "smaller pool is as good within the 95% interval: 2 members" in text
    printed = json.loads(CliRunner().invoke(main, ["plan", str(study), "--json"]).stdout)
    assert (printed["members"], printed["robust_accuracy"], len(printed["front"])) == (3, 0.5, 5)
    assert len(advms.load_pool(printed["pool"], model=linear_model).members) == 3


def test_every_pool_is_on_the_front_or_beaten_by_one_that_is(finished_sweep):
    draw, template = random.Random(0).randrange, finished_sweep[1].records[0]
    pools = [
        replace(template, memory_bytes=draw(4), clean_accuracy=draw(4), robust_accuracy=draw(4)) for _ in range(30)
    ]
    for count in range(1, len(pools)):
        front = pareto_front(pools[:count])
        for pool in pools[:count]:
            rivals = [r for r in front if r != pool and r.memory_bytes <= pool.memory_bytes]
            beaten = any(
                r.clean_accuracy >= pool.clean_accuracy and r.robust_accuracy >= pool.robust_accuracy for r in rivals
            )
            assert beaten != (pool in front)


def test_a_printed_size_is_a_budget_that_fits():
    draw = random.Random(0).uniform
    for count in (int(10 ** draw(0, 11)) for _ in range(200)):
        assert count <= _parse_memory(memory(count)) <= 1.01 * count
    assert _parse_memory("1.5GiB") == 3 * 2**29
