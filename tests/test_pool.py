import copy
import os
import pickle
import random

import numpy as np
import pytest
import torch
from parts import Constant, linear_problem, needs_torchscript
from torch import nn

import advms
from advms import AdvmsError, Pool


def telling_pool(**options):
    return Pool([Constant(number) for number in range(4)], **options)


def draws(pool, rows=64):
    return pool(torch.zeros(rows, 1)).argmax(1)


def test_each_row_gets_its_own_members_output_and_gradient():
    members, x, _ = linear_problem(members=3)
    x.requires_grad_()
    drawn = Pool(members, seed=1).draw(len(x))
    output = Pool(members, seed=1)(x)
    assert torch.allclose(output, torch.stack([members[m](row) for m, row in zip(drawn, x, strict=True)]), atol=1e-5)
    (gradient,) = torch.autograd.grad(output[:, 0].sum(), x)
    assert torch.allclose(gradient, torch.stack([members[m].weight[0] for m in drawn]))


def test_each_row_runs_once():
    pool, seen = telling_pool(), []
    for member in pool.members:
        member.register_forward_pre_hook(lambda _, inputs: seen.append(len(inputs[0])))
    draws(pool, 100)
    assert sum(seen) == 100


def test_draws_follow_the_probabilities():
    shares = draws(telling_pool(probs=[0.5, 0, 0.2, 0.3]), 100_000).bincount() / 100_000
    assert shares[1] == 0
    assert torch.allclose(shares, torch.tensor([0.5, 0, 0.2, 0.3]), atol=0.01)


def test_single_rows_switch_and_no_rows_work():
    pool = telling_pool()
    assert {int(draws(pool, 1)) for _ in range(200)} == {0, 1, 2, 3}
    assert pool(torch.zeros(0, 1)).shape == (0, 4)


def test_application_seeds_and_copies_do_not_fix_the_draws():
    def after_seeding(pool):
        torch.manual_seed(0), random.seed(0), np.random.seed(0)
        return tuple(draws(pool).tolist())

    pool = telling_pool()
    assert len({after_seeding(p) for p in (pool, pool, copy.deepcopy(pool), pickle.loads(pickle.dumps(pool)))}) == 4
    assert after_seeding(telling_pool(seed=3)) == after_seeding(telling_pool(seed=3))


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_forked_process_draws_differently():
    pool, (read, write) = telling_pool(), os.pipe()
    if (child := os.fork()) == 0:
        os.write(write, bytes(pool.draw(64).tolist()))
        os._exit(0)
    os.waitpid(child, 0)
    assert os.read(read, 64) != bytes(pool.draw(64).tolist())


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "capture",
    [
        pytest.param(lambda pool, x: torch.jit.trace(pool, x), marks=needs_torchscript),
        pytest.param(lambda pool, x: torch.jit.script(pool), marks=needs_torchscript),
        lambda pool, x: torch.export.export(pool, (x,)),
        lambda pool, x: torch.fx.symbolic_trace(pool),
    ],
)
def test_capturing_a_graph_fails_clearly(capture):
    with pytest.raises(AdvmsError, match="freeze one draw"):
        capture(telling_pool(), torch.zeros(8, 1))


def test_a_compiled_pool_still_switches():
    compiled = torch.compile(telling_pool(), backend="eager")
    assert len({tuple(draws(compiled).tolist()) for _ in range(4)}) == 4


@pytest.mark.parametrize("probs", [[1], [1, 1, 1, 1], [1.5, -0.5, 0, 0], [float("nan"), 1, 0, 0]])
def test_bad_probabilities_are_refused(probs):
    with pytest.raises(AdvmsError, match="sum to 1"):
        telling_pool(probs=probs)


@pytest.mark.parametrize("members", [[], [len], nn.Sequential(nn.Linear(2, 2), nn.ReLU())])
def test_bad_members_are_refused(members):
    with pytest.raises(AdvmsError, match="list of one or more"):
        Pool(members)


@pytest.mark.parametrize(("shape", "weights"), [((1, 28, 28), 312_202), ((3, 32, 32), 1_147_978)])
def test_the_papers_networks_have_their_published_sizes(shape, weights):
    model = advms.build_model("paper-cnn", shape, 10)
    assert sum(weight.numel() for weight in model.parameters()) == weights
    assert model(torch.rand(2, *shape)).shape == (2, 10)


def test_predictions_keep_their_places_across_pieces_of_files(tmp_path, monkeypatch):
    monkeypatch.setattr("advms.prediction._VALUES_AT_ONCE", 100)
    (member,), x, _ = linear_problem(rows=60)
    parts = {tmp_path / "a.npy": x[:3], tmp_path / "b.npy": x[3:58], tmp_path / "c.npy": x[58:]}
    for file, rows in parts.items():
        np.save(file, rows.numpy())
    found = advms.predict(advms.Pool([member, member]), parts)
    assert [each.label for each in found] == member(x).argmax(1).tolist()
    assert [(each.file, each.row) for each in found] == [(str(f), n) for f in parts for n in range(len(parts[f]))]
