"""Batch normalisation and dropout in training, and the fast copies that attacks run on."""

import copy
import random

import pytest
import torch
from parts import Wrapped, same_weights, small_cnn
from torch import nn

import advms
from advms import AdvmsError, Attack, Threat
from advms.attacks.folding import Folded, refresh
from advms.attacks.member import Member
from advms.attacks.rewrites import StridedImageConv2d, rewrite
from advms.training.learner import Learner


def with_statistics(model):
    for norm in model.modules():
        if isinstance(norm, nn.BatchNorm2d):
            for tensor in (*norm.parameters(), norm.running_mean, norm.running_var):
                tensor.data.uniform_(0.5, 1.5)
    return model.eval()


def fast_copy(model, x, precision="float32"):
    member = Member(model, x, precision)
    member.speed_up()
    return member.search


def agree(first, second, x):
    x = x.clone().requires_grad_()
    pairs = [(each(x), torch.autograd.grad(each(x).sin().sum(), x)[0]) for each in (first, second)]
    return all(torch.allclose(a, b, atol=1e-4 * float(b.detach().abs().max())) for a, b in zip(*pairs, strict=True))


def folded(reader):
    return [name for name, part in reader.module.named_modules() if isinstance(part, Folded)]


class Knotty(nn.Module):
    """Five convolutions that a normalisation follows. Only the first can take it in."""

    def __init__(self):
        super().__init__()
        self.convolutions = nn.ModuleList(nn.Conv2d(4, 4, 1) for _ in range(5))
        self.norms = nn.ModuleList(nn.BatchNorm2d(4, affine=n > 0) for n in range(5))
        self.convolutions[4].register_forward_hook(lambda layer, inputs, output: output.mul_(1.01))

    def forward(self, x):
        convolve, norm = self.convolutions, self.norms
        x = norm[0](convolve[0](x)).relu_()
        x = norm[1](shared := convolve[1](x)) + 0.01 * shared
        x = norm[2](convolve[2](x)) + 0.01 * convolve[2](x)
        x = norm[3](convolve[3](x).add_(0.01))
        return norm[4](convolve[4](x)).mean((2, 3))


def test_a_normalisation_is_folded_only_where_nothing_else_reads_the_convolution():
    model, x = with_statistics(Knotty()), torch.rand(8, 4, 3, 3)
    before, search = copy.deepcopy(model), fast_copy(model, x)
    assert folded(search) == ["norms.0"] and agree(search, model, x) and same_weights(model, before)


def test_a_folded_copy_follows_the_weights():
    model, x = with_statistics(advms.build_model("preact-resnet", (3, 8, 8), 3)), torch.rand(8, 3, 8, 8)
    search = fast_copy(model, x)
    model.load_state_dict(with_statistics(advms.build_model("preact-resnet", (3, 8, 8), 3)).state_dict())
    refresh(search.module, model)
    assert folded(search) == [f"layer{n}.0.bn2" for n in range(1, 5)] and agree(search, model, x)


def test_a_model_that_reads_its_normalisation_keeps_a_fast_copy():
    class Reading(nn.Sequential):
        def forward(self, x):
            return super().forward(x) * self[1].weight[0]

    search = fast_copy(Reading(*small_cnn()).eval(), torch.rand(8, 1, 28, 28), "bfloat16")
    assert (search.dtype, search.layout, folded(search)) == (torch.bfloat16, torch.channels_last, [])


def test_a_strided_first_layer_sees_changes_that_bfloat16_would_round_away():
    model = advms.Normalised(with_statistics(small_cnn()), 0.75, 1e-3)
    x = 0.75 + 1e-3 * torch.rand(8, 1, 28, 28)
    search = fast_copy(model, x, "bfloat16")
    assert search.dtype == torch.bfloat16 and (search(x) - model(x)).abs().max() < 0.02 * model(x).abs().max()


@pytest.mark.parametrize("seed", range(20))
def test_strided_first_layers_give_the_same_gradients(seed):
    pick = random.Random(seed).randint
    kernel, padding = (pick(1, 7), pick(1, 7)), (pick(0, 4), pick(0, 4))
    layer = nn.Conv2d(pick(1, 3), 5, kernel, pick(2, 5), padding, bias=seed % 2)
    rewritten = copy.deepcopy(layer)
    rewrite(rewritten)
    assert isinstance(rewritten, StridedImageConv2d)
    assert agree(rewritten, layer, torch.rand(2, layer.in_channels, pick(7, 20), pick(7, 20)))


@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
def test_training_attacks_in_eval_mode_and_learns_in_train_mode(precision, sample):
    modes, rows = [], sample.train.first(16)
    model = small_cnn()
    model[5].register_forward_pre_hook(lambda dropout, _: modes.append(dropout.training))
    learner = Learner(model, rows.x, 10, precision)
    for updates in (1, 2):
        modes.clear()
        found = learner.attack(Attack(steps=3), rows.x, rows.y, Threat(0.1), torch.Generator())
        learner.learn(found, rows.y, 0.01)
        assert modes == [False, False, False, True] and model[1].num_batches_tracked == updates


def test_a_short_run_gets_true_running_statistics():
    x = 0.5 + 0.01 * torch.randn(270, 3)

    def make():
        return nn.Sequential(nn.BatchNorm1d(3), nn.Linear(3, 2))

    options = {"model": make, "epochs": 4, "learning_rate": 0.3, "batch_size": 128}
    pool = advms.train((x, x[:, 0] > 0.5), Threat(0), 1, **options)
    norm = pool.members[0][0]
    assert torch.allclose(norm.running_var, x.var(0), rtol=0.1) and norm.momentum == 0.1
    assert (pool(x).argmax(1) == (x[:, 0] > 0.5)).float().mean() > 0.9
    with pytest.raises(AdvmsError, match="two rows or more"):
        advms.train((x, x[:, 0] > 0.5), Threat(0), 1, **options | {"batch_size": 1})


@pytest.mark.filterwarnings("ignore::advms.AdvmsWarning")
def test_a_frozen_part_keeps_its_statistics_and_the_rest_learns(sample):
    backbone = with_statistics(small_cnn()).requires_grad_(False)

    def make():
        return Wrapped(nn.Sequential(copy.deepcopy(backbone), nn.BatchNorm1d(10), nn.Linear(10, 10))).eval()

    layers = advms.train(advms.Data(sample.train.first(140)), Threat(0.01), 1, model=make, epochs=1).members[0].model
    assert same_weights(layers[0], backbone) and layers[1].num_batches_tracked == 2
