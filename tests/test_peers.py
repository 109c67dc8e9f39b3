"""A pool is an ordinary module to other attack libraries."""

import pytest
import torch
from parts import accuracy, distance, small_cnn
from torch import nn

import advms

EPS = {"linf": 0.1, "l2": 2.0}

pytestmark = pytest.mark.filterwarnings("ignore")


def in_torchattacks(pool, x, y, norm):
    torchattacks = pytest.importorskip("torchattacks")
    kind = {"linf": torchattacks.EOTPGD, "l2": torchattacks.PGDL2}[norm]
    return kind(pool, EPS[norm], EPS[norm] / 4, steps=10)(x, y)


def in_foolbox(pool, x, y, norm):
    foolbox = pytest.importorskip("foolbox")
    kind = {"linf": foolbox.attacks.LinfPGD, "l2": foolbox.attacks.L2PGD}[norm]
    return kind(rel_stepsize=0.25, steps=10)(foolbox.PyTorchModel(pool, (0, 1), "cpu"), x, y, epsilons=EPS[norm])[1]


def in_art(pool, x, y, norm):
    evasion = pytest.importorskip("art.attacks.evasion")
    from art.estimators.classification import PyTorchClassifier

    classifier = PyTorchClassifier(pool, nn.CrossEntropyLoss(), x.shape[1:], 10, clip_values=(0, 1), device_type="cpu")
    options = {"eps": EPS[norm], "eps_step": EPS[norm] / 4, "max_iter": 10, "verbose": False}
    attack = evasion.ProjectedGradientDescent(classifier, {"linf": "inf", "l2": 2}[norm], **options)
    return torch.from_numpy(attack.generate(x.numpy(), y.numpy()))


@pytest.fixture(scope="module")
def pool(sample):
    options = {"model": small_cnn, "epochs": 2, "learning_rate": 0.02, "precision": "float32"}
    return advms.train(advms.Data(sample.train.first(1000)), advms.Threat(0), 2, **options)


@pytest.mark.parametrize("norm", EPS)
@pytest.mark.parametrize("attack", [in_torchattacks, in_foolbox, in_art])
def test_other_libraries_attack_a_pool_unchanged(attack, norm, pool, sample):
    test, before = sample.test.first(32), [tensor.clone() for tensor in pool.state_dict().values()]
    found = attack(pool, test.x, test.y, norm)
    assert distance(found, test.x, norm).max() <= EPS[norm] + 1e-4
    assert accuracy(pool, found, test.y) < accuracy(pool, test.x, test.y) - 0.15
    assert all(map(torch.equal, before, pool.state_dict().values()))
    assert not any(part.training for part in pool.modules())


@pytest.mark.parametrize(("members", "rows"), [(1, 2), (2, 1)])
def test_gradients_of_a_channels_last_member_suit_attacks_that_view_them(members, rows):
    pool = advms.Pool([advms.build_model("paper-cnn", (3, 16, 16), 10) for _ in range(members)])
    x = torch.rand(rows, 3, 16, 16, requires_grad=True)
    assert torch.autograd.grad(pool(x).sum(), x)[0].is_contiguous()
