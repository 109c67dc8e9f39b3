import copy

import pytest
import torch
from parts import same_weights
from torch import nn

import advms
from advms import AdvmsError, Pool, Threat
from advms.models import describe_model
from advms.models.mlp import Standardise


@pytest.mark.parametrize(
    ("shape", "name"),
    [
        ((30,), "mlp"),
        ((2, 10), "mlp"),
        ((1, 8, 8), "mlp"),
        ((1, 28, 28), "paper-cnn"),
        ((3, 32, 32), "paper-cnn"),
        ((3, 64, 64), "preact-resnet"),
        ((1, 17, 225), "preact-resnet"),
    ],
)
def test_the_default_model_suits_the_shape_and_loads_without_code(shape, name, tmp_path):
    model, x = advms.build_model("auto", shape, 3).eval(), torch.rand(2, *shape)
    assert describe_model(model) == {"model": name, "input_shape": shape, "classes": 3}
    advms.save_pool(model, tmp_path)
    assert model(x).shape == (2, 3) and torch.equal(advms.load_pool(tmp_path)(x), model(x))


def test_preact_resnet18_has_the_published_size():
    with torch.device("meta"):
        model = advms.build_model("preact-resnet18", (3, 32, 32), 10)
    assert sum(weight.numel() for weight in model.parameters()) == 11_172_170


@pytest.mark.parametrize("name", ["paper-cnn", "mlp"])
def test_a_model_can_be_sliced(name):
    model, x = advms.build_model(name, (1, 16, 16), 3).eval(), torch.rand(2, 1, 16, 16)
    assert model[:3][2] is model[2] and model[-1].out_features == 3
    assert torch.allclose(model[3:](model[:3](x)), model(x), atol=1e-6)


def test_only_an_unchanged_model_goes_by_its_name():
    model = advms.build_model("mlp", (4,), 2)
    assert describe_model(copy.deepcopy(model).half()) == describe_model(model) is not None
    assert describe_model(type("Subclass", (type(model),), {})((4,), 2)) is None
    assert describe_model(model.append(nn.Softmax(1))) is None


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("resnet", (3, 32, 32), 2), "Unknown model 'resnet'"),
        (("paper-cnn", (30,), 2), "takes images"),
        (("preact-resnet", (30,), 2), "takes images"),
        (("mlp",), "input_shape must be"),
        (("mlp", (3, 0), 2), "Each size"),
        (("mlp", (3,)), "classes must be"),
    ],
)
def test_a_model_that_cannot_be_built_is_explained(arguments, message):
    with pytest.raises(AdvmsError, match=message):
        advms.build_model(*arguments)


def test_standardising_uses_all_training_rows_and_none_later():
    x = torch.randn(200, 4) * torch.tensor([1e-3, 1, 1e5, 0]) + torch.tensor([0, -5, 1e6, 0.1])
    layer = Standardise(4)
    for batch in x.split([1, 64, 0, 135]):
        layer(batch)
    before = copy.deepcopy(layer.eval())
    spread, mean = torch.std_mean(layer(x), dim=0, correction=0)
    assert torch.allclose(spread, torch.tensor([1.0, 1, 1, 0]), atol=1e-4) and mean.abs().max() < 1e-4
    assert layer.scale[3] == 1 and same_weights(layer, before)


def test_the_default_model_learns_features_of_very_different_scales():
    signal = torch.randn(600, 2)
    x, y = signal * torch.tensor([1e-2, 1e4]) + torch.tensor([0, 5e4]), (signal.sum(1) > 0).long()
    pool = advms.train((x[:500], y[:500]), Threat(1e-4, bounds=None), 1, epochs=4, steps=1)
    assert isinstance(pool, Pool) and (pool(x[500:]).argmax(1) == y[500:]).float().mean() > 0.93
