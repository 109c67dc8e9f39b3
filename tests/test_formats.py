"""What a release wrote must open whole in every later one. The stored files are never rewritten."""

from pathlib import Path

import pytest
import torch

import advms

STORED = Path(__file__).with_name("stored")
ROWS = [{"bytes": 12, "proto": "udp"}, {"bytes": 95, "proto": "tcp"}]


def two_classes():
    return torch.nn.Linear(3, 2)


def test_a_pool_of_format_1_opens_whole():
    results = advms.load_results(STORED / "study-1")
    pool = advms.load_pool(STORED / "study-1" / results.pools[0].folder, model=two_classes)
    assert (pool.info.class_names, pool.info.threat.eps, len(pool.info.histories)) == (("large", "small"), 0.05, 2)
    assert str(pool.info.table.columns[0].rules) == "grow"
    for member in pool.members:
        assert member(pool.info.table.encode(ROWS)).argmax(1).tolist() == [1, 0]


def test_a_study_of_format_1_can_be_planned(tmp_path):
    plan = advms.plan(STORED / "study-1", max_memory=32, out=tmp_path)
    assert (plan.chosen.members, plan.chosen.training_radius) == (1, 0.05)
    assert plan.chosen.robust_accuracy == pytest.approx(0.975)
    assert len(advms.load_pool(tmp_path, model=two_classes).members) == 1


def test_a_study_of_format_2_gives_its_compact_pool(tmp_path):
    plan = advms.plan(STORED / "study-2", out=tmp_path)
    assert (plan.chosen.weights, plan.chosen.robust_accuracy) == ("int8", pytest.approx(0.95))
    pool = advms.load_pool(tmp_path, model=two_classes)
    assert pool.info.training["recipe"] == "fast"
    for member in pool.members:
        assert member.weight_values.dtype == torch.int8
        assert member(pool.info.table.encode(ROWS)).argmax(1).tolist() == [1, 0]
