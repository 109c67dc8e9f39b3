import copy

import pytest
import torch
from torch import nn

import advms
from advms.attacks import rectifiers
from advms.attacks.rewrites import rewrite


@pytest.fixture(autouse=True)
def bits_at_any_size(monkeypatch):
    monkeypatch.setattr(rectifiers, "_FEWEST_VALUES", 0)


def output_and_gradient(model, x, seed):
    x = x.detach().requires_grad_()
    output = model(x.clone())
    slope = torch.randn(output.shape, generator=torch.Generator().manual_seed(seed)).to(x.dtype)
    return output, torch.autograd.grad(output, x, slope)[0]


def distinct_values(shape, seed):
    """Of either sign and of every size, with no ties."""
    bits = torch.randperm(0x7F80, generator=torch.Generator().manual_seed(seed))[: torch.Size(shape).numel()]
    return (bits.short().view(torch.bfloat16) * (1 - 2 * (bits % 2)).bfloat16()).view(shape)


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("layout", [torch.channels_last, torch.contiguous_format])
@pytest.mark.parametrize("shape", [(3, 5, 8, 6), (1, 33, 2, 2), (2, 1, 4, 4), (2, 4, 7, 6)])
@pytest.mark.parametrize(
    "layers",
    [
        [nn.ReLU()],
        [nn.ReLU(inplace=True)],
        [nn.ReLU(), nn.MaxPool2d(2)],
        [nn.MaxPool2d((2, 2), 2), nn.ReLU(), nn.Flatten()],
        [nn.ReLU(), nn.MaxPool2d(2, 1)],
        [nn.ReLU(), nn.MaxPool2d(2, ceil_mode=True)],
    ],
)
def test_outputs_and_gradients_are_exactly_torchs(layers, shape, layout, seed):
    model, x = nn.Sequential(nn.Identity(), *layers), distinct_values(shape, seed).to(memory_format=layout)
    rewrite(rewritten := copy.deepcopy(model))
    assert any(isinstance(layer, rectifiers.BitReLU | rectifiers.RectifiedPooling) for layer in rewritten)
    assert all(map(torch.equal, output_and_gradient(rewritten, x, seed), output_and_gradient(model, x, seed)))


def test_of_equal_values_only_the_first_gets_the_gradient():
    x = torch.ones(2, 3, 4, 4, dtype=torch.bfloat16).to(memory_format=torch.channels_last)
    ours, torchs = (output_and_gradient(layer, x, 0) for layer in (rectifiers.RectifiedPooling(), nn.MaxPool2d(2)))
    assert all(map(torch.equal, ours, torchs))


class Purified(nn.Module):
    """It steps down an energy first, so its gradient needs second derivatives."""

    def __init__(self):
        super().__init__()
        self.energy, self.head = nn.Sequential(nn.Linear(20, 2**13), nn.ReLU(), nn.Linear(2**13, 20)), nn.Linear(20, 3)

    @torch.enable_grad()
    def forward(self, x):
        x = x if x.requires_grad else x.detach().requires_grad_()
        return self.head(x - 8 * torch.autograd.grad(self.energy(x).square().sum(), x, create_graph=True)[0])


def test_a_model_that_needs_second_derivatives_keeps_its_gradients(monkeypatch):
    monkeypatch.undo()
    torch.manual_seed(0)
    problem = Purified(), torch.rand(64, 20), torch.zeros(64), advms.Threat(0.05), "fgsm"
    fast, exact = (advms.attack(*problem, precision=precision) for precision in ("bfloat16", "float32"))
    assert (fast == exact).float().mean() > 0.95
