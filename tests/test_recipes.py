import json
import os

import pytest
import torch
from parts import accuracy, same_weights
from studies import SMALL, linear_model, points
from torch import nn

import advms
from advms import AdvmsError, Data, Threat
from advms.studies.presets import PRESETS
from advms.training.learner import Learner
from advms.training.optimiser import Optimiser, orthogonalised
from advms.training.recipe import RECIPES

pytestmark = pytest.mark.filterwarnings("ignore:Member . has almost no robustness")


def two_convolutions():
    first, second = nn.Conv2d(1, 8, 4, 4), nn.Conv2d(8, 12, 3, 2)
    return nn.Sequential(first, nn.ReLU(), second, nn.ReLU(), nn.Flatten(), nn.Linear(108, 10))


@pytest.fixture(scope="module")
def train(sample):
    data = Data(sample.train.first(200), class_names=sample.class_names)
    return lambda **options: advms.train(data, Threat(0.05), **{"model": two_convolutions, "epochs": 2} | options)


@pytest.mark.parametrize("shape", [(8, 40), (40, 8)])
def test_orthogonalising_keeps_the_directions_and_evens_their_lengths(shape):
    left, _, right = torch.linalg.svd(torch.randn(shape), full_matrices=False)
    matrix = left * torch.logspace(-1.5, 0, 8) @ right
    lengths = left.T @ orthogonalised(torch.stack([matrix, 1e-6 * matrix]), torch.float32)[1] @ right.T
    assert torch.allclose(lengths, lengths.diag().diag(), atol=1e-3)
    assert lengths.diag().min() > 0.65 and lengths.diag().max() < 1.25
    assert not orthogonalised(0 * matrix[None], torch.bfloat16).any()


def test_without_muon_the_steps_are_adams():
    ours, theirs, x = two_convolutions(), two_convolutions(), torch.rand(4, 1, 28, 28)
    theirs.load_state_dict(ours.state_dict())
    optimiser = Optimiser(ours, None)
    reference = torch.optim.Adam(theirs.parameters(), 0.01, betas=(0.9, 0.99), fused=True)
    for _ in range(3):
        reference.zero_grad()
        for model in (ours, theirs):
            model(x).square().sum().backward()
        optimiser.step(0.01)
        reference.step()
    assert same_weights(ours, theirs)


def test_a_recipe_gives_the_settings_that_are_left_out(train):
    settings = train(members=1, recipe="fast").info.training
    assert (settings["recipe"], settings["epochs"], settings["steps"]) == ("fast", 2, 4)
    assert train(members=1, recipe="strong", steps=1).info.training["steps"] == 1
    assert [RECIPES["default"].epochs(rows) for rows in (100, 60_000, 10**7)] == [40, 7, 4]
    with pytest.raises(AdvmsError, match="Did you mean 'strong'"):
        train(recipe="stron")


def test_only_the_papers_recipe_leaves_muon_out(train):
    fast, default, paper = (train(members=1, recipe=name, steps=1) for name in ("fast", "default", "paper"))
    assert same_weights(fast, default) and not same_weights(default, paper)
    for name in ("paper-mnist", "paper-cifar10"):
        assert PRESETS[name](True)["training"]["recipe"] == "paper"


def test_a_pool_grows_by_its_own_recipe(train, tmp_path):
    train(members=1, recipe="paper", out=tmp_path)
    assert "recipe" not in json.loads((tmp_path / "config.json").read_text())["training"]
    assert same_weights(train(members=2, out=tmp_path), train(members=2, recipe="paper"))
    with pytest.raises(AdvmsError, match="its recipe is paper, not default"):
        train(members=2, recipe="default", out=tmp_path)
    assert train(members=1, out=tmp_path, overwrite=True).info.training["recipe"] == "default"
    with pytest.raises(AdvmsError, match="its recipe is default, not paper"):
        train(members=1, recipe="paper", out=tmp_path)


def test_muons_momentum_survives_a_stop(train, tmp_path, monkeypatch):
    writes = iter([1, 1, 0])
    with monkeypatch.context() as stopping, pytest.raises(ZeroDivisionError):
        stopping.setattr(os, "fsync", lambda _: 1 / next(writes))
        train(members=1, out=tmp_path)
    assert list(tmp_path.glob("checkpoint*"))
    assert same_weights(train(members=1, out=tmp_path), train(members=1))


def test_quicknet_learns_and_loads_without_code(sample, tmp_path):
    data = Data(sample.train.first(800))
    advms.train(data, Threat(0.05), 1, model="quicknet", recipe="fast", epochs=1, batch_size=32, out=tmp_path)
    assert accuracy(advms.load_pool(tmp_path), sample.test.x[:200], sample.test.y[:200]) > 0.6


@pytest.mark.parametrize("shape", [(1, 2, 2), (3, 5, 9), (3, 32, 32), (4, 3, 300), (3, 130, 224)])
def test_quicknet_takes_any_image(shape):
    assert advms.build_model("quicknet", shape, 7)(torch.rand(2, *shape)).shape == (2, 7)


def test_a_sweep_keeps_to_the_recipe_of_its_folder(tmp_path):
    options = {"data": points(), "model": linear_model}
    first = advms.sweep(SMALL | {"training": SMALL["training"] | {"recipe": "paper"}}, tmp_path, **options)
    assert advms.estimate_sweep(SMALL, tmp_path, **options) == []
    assert first.settings["training"]["recipe"] == "paper"


@pytest.mark.parametrize(
    ("recipe", "steps", "radii"), [("fast", 4, 1.25), ("default", 5, 1.25), ("default", 1, 1), ("paper", 5, 2)]
)
def test_the_first_step_follows_the_recipe_and_the_growing_radius(train, monkeypatch, recipe, steps, radii):
    lengths, attack = [], Learner.attack

    def noting(learner, plan, x, y, threat, generator):
        if plan.steps == steps:
            lengths.append(plan.step_length(threat.eps, threat.norm) / threat.eps)
        return attack(learner, plan, x, y, threat, generator)

    monkeypatch.setattr(Learner, "attack", noting)
    train(members=1, recipe=recipe, steps=steps, batch_size=32)
    assert lengths and lengths == pytest.approx([radii] * len(lengths))
