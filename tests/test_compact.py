import copy
import json
import pickle

import pytest
import torch
from click.testing import CliRunner
from parts import Constant, linear, linear_problem, linear_robust, same_weights, small_cnn
from studies import SMALL, linear_model, points
from torch import nn

import advms
from advms import AdvmsError, Pool, Threat
from advms.cli import main
from advms.models.compact import widened
from advms.pool import memory_bytes

KINDS = ["int8", "float16"]


def transformer():
    layer = nn.TransformerEncoderLayer(28, 2, 32, batch_first=True)
    return nn.Sequential(nn.Flatten(1, 2), layer, nn.Flatten(), nn.Linear(784, 10))


MODELS = {"cnn": small_cnn, "transformer": transformer, "normalised": lambda: advms.Normalised(small_cnn(), 0.3, 0.4)}


def test_each_unit_is_rounded_on_its_own_scale():
    member = advms.compact(linear([[127, 1.4, -2.6], [0.254, 0.0029, 0], [0, 0, 0]])).members[0]
    assert torch.allclose(member.weight, torch.tensor([[127, 1, -3], [0.254, 0.002, 0], [0, 0, 0]]))


@pytest.mark.parametrize("size", [1e-9, 1e9])
def test_float16_neither_overflows_nor_underflows(size):
    layer = linear(size * torch.randn(3, 20))
    assert torch.allclose(advms.compact(layer, "float16").members[0].weight, layer.weight, rtol=1e-3, atol=0)


@pytest.mark.parametrize(("kind", "share"), [("int8", 0.26), ("float16", 0.51)])
def test_the_memory_stays_small_through_use(kind, share):
    pool = Pool([advms.build_model("paper-cnn", (1, 28, 28), 10)]).eval()
    before, smaller, x = copy.deepcopy(pool), advms.compact(pool, kind), torch.rand(8, 1, 28, 28)
    smaller.float()(x)
    advms.attack(smaller, x, torch.zeros(8), Threat(0.1), steps=10)
    assert memory_bytes(smaller) < share * memory_bytes(pool)
    assert not [value for part in smaller.modules() for value in vars(part).values() if isinstance(value, torch.Tensor)]
    assert same_weights(pool, before)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("model", MODELS.values(), ids=MODELS)
def test_a_compact_pool_is_near_its_original_and_survives_every_copy(model, kind, tmp_path):
    original, x = model().eval(), torch.rand(16, 1, 28, 28)
    pool = advms.compact(original, kind)
    assert 0 < (pool(x) - original(x)).abs().max() < (0.03 if kind == "int8" else 0.002)
    advms.save_pool(pool, tmp_path)
    loaded = advms.load_pool(tmp_path, model=model)
    for other in (loaded, copy.deepcopy(pool), pickle.loads(pickle.dumps(pool))):
        assert memory_bytes(other) == memory_bytes(pool) and torch.equal(other(x), pool(x))
    assert torch.allclose(widened(pool)(x), pool(x), atol=1e-5) and memory_bytes(widened(pool)) == memory_bytes(
        original
    )


def test_the_audit_scores_the_rounded_weights():
    (layer,), x, y = linear_problem(rows=200)
    layer.weight.data[:, 0], x[:, 0], threat = 200, 0.5, Threat(0.03)
    pool = advms.compact(layer)
    rounded, exact = (linear_robust(model, x, y, threat).double().mean() for model in (pool.members[0], layer))
    assert advms.evaluate(pool, x, y, threat).robust_accuracy == pytest.approx(rounded) != exact


def test_mistakes_name_their_cause():
    with pytest.raises(AdvmsError, match="Member 1 has no dense"):
        advms.compact(Pool([nn.Linear(3, 4), Constant(0)]))
    with pytest.raises(AdvmsError, match="Choose from: float16, int8"):
        advms.compact(nn.Linear(3, 4), "int4")


def test_the_command_keeps_what_is_known_and_training_leaves_the_copy_alone(tmp_path):
    options = {"members": 2, "epochs": 1, "steps": 1}
    pool = advms.train(points(), Threat(0.02), out=tmp_path / "full", **options)
    done = CliRunner().invoke(main, ["compact", str(tmp_path / "full"), "--out", str(tmp_path / "small"), "--json"])
    loaded = advms.load_pool(tmp_path / "small")
    assert json.loads(done.stdout)["memory_bytes"] == memory_bytes(loaded) < 0.3 * memory_bytes(pool)
    assert loaded.info == pool.info and same_weights(loaded, advms.compact(pool))
    with pytest.raises(AdvmsError, match="compact copy"):
        advms.train(points(), Threat(0.02), out=tmp_path / "small", **options)


def test_a_sweep_audits_each_kind_and_the_planner_hands_it_over(tmp_path):
    study, options = SMALL | {"weights": ["float32", "int8"]}, {"data": points(), "model": linear_model}
    assert sum("int8" in job.name for job in advms.estimate_sweep(study, tmp_path, **options)) == 6
    results = advms.sweep(study, tmp_path, **options)
    sizes = {(record.members, record.weights): record.memory_bytes for record in results.records}
    assert sizes == {(1, "float32"): 108, (2, "float32"): 216, (1, "int8"): 48, (2, "int8"): 96}
    assert not advms.estimate_sweep(study, tmp_path, **options) and advms.load_results(tmp_path) == results
    plan = advms.plan(tmp_path, max_memory=100)
    pool, test = advms.load_pool(plan.pool, model=linear_model), points().test.first(24)
    assert plan.chosen.weights == "int8" and memory_bytes(pool) == plan.chosen.memory_bytes
    assert advms.evaluate(pool, test.x, test.y, Threat(0.05)).robust_accuracy == pytest.approx(
        plan.chosen.robust_accuracy
    )


def test_members_that_are_compact_in_part_load_as_they_were_saved(tmp_path):
    def make():
        return nn.Sequential(nn.utils.spectral_norm(nn.Linear(4, 4)), nn.Linear(4, 4), nn.Linear(4, 3))

    (member,), x = advms.compact(make().eval()).members, torch.rand(5, 4)
    member[2] = nn.Linear(4, 3)
    advms.save_pool(member, tmp_path)
    assert torch.equal(advms.load_pool(tmp_path, model=make)(x), member(x))
