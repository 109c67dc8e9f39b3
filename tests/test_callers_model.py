"""Whatever the caller's model is like, the figure is right and the model comes back unchanged."""

import copy
import threading

import pytest
import torch
from parts import Wrapped, accuracy, distance, linear, linear_problem, linear_robust, needs_torchscript, small_cnn
from torch import nn

import advms
from advms import AdvmsError, Pool, Threat
from advms.attacks.panel import borrow
from advms.attacks.rewrites import rewrite

THREAT = Threat(0.03)
IMAGES, LABELS = torch.rand(16, 1, 28, 28), torch.arange(16) % 10


def snapshot(model):
    tensors = [*model.parameters(), *model.buffers()]
    return (
        [(type(part), part.training, getattr(part, "inplace", None)) for part in model.modules()],
        [(id(t), t.dtype, t.stride(), t.device, t.requires_grad, t.tolist()) for t in tensors],
        [None if t.grad is None else t.grad.tolist() for t in tensors],
        torch.get_rng_state().tolist(),
    )


def truth(model, x, y):
    return pytest.approx(linear_robust(model, x, y, THREAT).double().mean().item())


@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
@pytest.mark.parametrize("options", [{"attack": "pgd", "steps": 5}, {"effort": "quick"}], ids=["pgd", "audit"])
def test_a_training_model_is_attacked_in_eval_mode_and_left_unchanged(options, precision):
    model = small_cnn()
    model(IMAGES).sum().backward()
    model[1].eval().requires_grad_(False)
    labels = copy.deepcopy(model).eval()(IMAGES).argmax(1)
    before = snapshot(model)
    result = advms.evaluate(Pool([model]), IMAGES, labels, Threat(0.005), precision=precision, **options)
    assert snapshot(model) == before
    assert (result.clean_accuracy, result.random_members) == (1, ())
    assert result.robust_accuracy == accuracy(model.eval(), result.adversarial, labels) < 1


def test_the_model_is_restored_after_an_exception():
    class Failing(nn.Module):
        def __init__(self):
            super().__init__()
            self.inner = nn.Sequential(nn.Flatten(), nn.Dropout(), nn.Linear(784, 10))
            self.register_buffer("calls", torch.zeros(()))

        def forward(self, x):
            self.calls += 1
            if self.calls > 6:
                raise KeyboardInterrupt
            return self.inner(x)

    model = Failing()
    before = snapshot(model)
    with pytest.raises(KeyboardInterrupt):
        advms.attack(model, IMAGES, LABELS, THREAT)
    assert snapshot(model) == before


ENDINGS = {
    "times 10,000": lambda logits: logits * 10_000,
    "over 10,000": lambda logits: logits / 10_000,
    "softmax": lambda logits: logits.softmax(1),
    "saturated softmax": lambda logits: (logits * 1000).softmax(1),
    "softmax by hand": lambda logits: logits.exp() / logits.exp().sum(1, keepdim=True),
    "log-softmax": lambda logits: logits.log_softmax(1),
}


@pytest.mark.parametrize("ending", ENDINGS)
@pytest.mark.parametrize(("attack", "classes"), [("audit", 5), ("pgd", 2)])
def test_the_scale_and_ending_of_the_output_do_not_matter(attack, classes, ending):
    (model,), x, y = linear_problem(classes=classes)
    result = advms.evaluate(Wrapped(model, after=ENDINGS[ending]), x, y, THREAT, attack)
    assert result.robust_accuracy == truth(model, x, y)
    assert not result.gradients_masked


class NanGradient(torch.autograd.Function):
    forward = staticmethod(lambda context, x: x.clone())
    backward = staticmethod(lambda context, gradient: gradient * torch.nan)


MASKS = {
    "rounding": lambda x: (x * 255).round() / 255,
    "bytes": lambda x: (x * 255 + 0.5).byte() / 255,
    "NaN": NanGradient.apply,
    "NumPy": lambda x: torch.from_numpy(x.numpy()),
}


@pytest.mark.parametrize("mask", MASKS)
def test_a_gradient_free_search_takes_over_from_masked_gradients(mask):
    (model,), x, y = linear_problem()
    x, threat = (x * 255).round() / 255, Threat("8/255")
    result = advms.evaluate(Wrapped(model, before=MASKS[mask]), x, y, threat)
    assert result.robust_accuracy == pytest.approx(linear_robust(model, x, y, threat).double().mean(), abs=1 / 64)
    assert result.gradients_masked and "masked" in result.warnings[0]


@pytest.mark.parametrize("rows", [1, 8, 64])
def test_an_attack_of_any_size_passes_gradients_through_rounding(rows):
    (model,), x, y = linear_problem()
    rounding = Wrapped(model, before=lambda x: (x * 255).round() / 255)
    through, plain = (advms.attack(each, x[:rows], y[:rows], THREAT, "fgsm") for each in (rounding, model))
    assert (through == plain).float().mean() > 0.98


@pytest.mark.parametrize("mask", MASKS)
def test_a_small_attack_survives_masked_gradients(mask):
    (model,), x, y = linear_problem()
    found = advms.attack(Wrapped(model, before=MASKS[mask]), x[:2], y[:2], THREAT, steps=2)
    assert distance(found, x[:2], "linf").max() <= THREAT.eps + 1e-7


def test_misleading_gradients_are_caught():
    (model,), x, y = linear_problem(classes=2)
    result = advms.evaluate(Wrapped(model, before=lambda x: 2 * x.detach() - x), x, y, THREAT)
    assert result.robust_accuracy == truth(model, x, y)
    assert result.gradients_masked and "partly masked" in result.warnings[0]


ONE_OUTPUT = {
    "(N, 1)": lambda logit: logit,
    "(N,)": torch.squeeze,
    "sigmoid": torch.sigmoid,
    "clamped sigmoid": lambda logit: logit.sigmoid().clamp(1e-6, 1 - 1e-6),
    "softmax column": lambda logit: torch.cat([0 * logit, logit], dim=1).softmax(1)[:, 1],
}


@pytest.mark.parametrize("form", ONE_OUTPUT)
def test_one_output_means_two_classes(form):
    (model,), x, y = linear_problem(classes=2)
    single = Wrapped(linear(model.weight.data.diff(dim=0), model.bias.data.diff()), after=ONE_OUTPUT[form])
    result = advms.evaluate(single, x, y, THREAT)
    assert (result.robust_accuracy, result.warnings) == (truth(model, x, y), ())
    assert advms.evaluate(single, x[:1], y[:1], THREAT).robust_accuracy == truth(model, x[:1], y[:1])
    assert all(len(Pool([single] * 9)(x[:2])) == 2 for _ in range(9))


def test_an_output_that_may_be_a_probability_is_pointed_out():
    hidden = Wrapped(nn.Linear(20, 1), after=lambda logit: 1 / (1 + (-logit).exp()))
    assert "probability" in advms.evaluate(hidden, *linear_problem(classes=2)[1:], THREAT, "fgsm").warnings[0]


@pytest.mark.parametrize("attack", ["apgd", "square", "arc"])
def test_rounded_logits_never_decide_a_success(attack):
    (model,), x, y = linear_problem(classes=2, rows=256)
    result = advms.evaluate(model, x, y, THREAT, attack, steps=300, precision="bfloat16")
    assert result.robust_accuracy == truth(model, x, y)


def searcher(model, precision):
    with borrow(model, IMAGES, LABELS, THREAT, steps=100, seed=0, device="cpu", precision=precision) as (panel, *_):
        return panel.members[0].search.dtype, panel.members[0].search.layout


def test_the_fast_path_is_used_only_where_it_gives_the_same_answers():
    convolution, head = nn.Conv2d(1, 4, 3), nn.Linear(4 * 26 * 26, 10)
    viewing = nn.Sequential(convolution, Wrapped(head, before=lambda x: x.view(len(x), -1)))
    assert searcher(small_cnn(), "bfloat16") == (torch.bfloat16, torch.channels_last)
    assert searcher(small_cnn(), "float32") == (torch.float32, torch.channels_last)
    assert searcher(viewing, "bfloat16") == (torch.bfloat16, torch.contiguous_format)
    assert searcher(Wrapped(viewing, before=lambda x: x + 300 - 300), "bfloat16")[0] == torch.float32
    assert searcher(Wrapped(viewing, before=lambda x: x.float()), "bfloat16")[0] == torch.float32
    assert searcher(Wrapped(small_cnn(), after=lambda z: z + 300 - 300), "bfloat16")[0] == torch.float32


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "kind", ["uncopyable", "odd state", pytest.param("scripted", marks=needs_torchscript), "in place", "inference mode"]
)
def test_awkward_modules_work(kind):
    (model,), x, y = linear_problem()
    awkward = Wrapped(model, before=lambda x: x.mul_(2).div_(2))
    if kind == "uncopyable":
        awkward.lock = threading.Lock()
    elif kind == "odd state":
        awkward.register_buffer("mean", torch.zeros(1).expand(3))
        awkward.register_state_dict_post_hook(lambda module, state, *_: state.update(note="text"))
    elif kind == "scripted":
        awkward = torch.jit.script(nn.Sequential(model, nn.BatchNorm1d(model.out_features)))
    elif kind == "inference mode":
        with torch.inference_mode():
            awkward = copy.deepcopy(model)
    result = advms.evaluate(awkward, x, y, THREAT, precision="bfloat16")
    assert result.robust_accuracy == truth(model, x, y)
    assert not result.gradients_masked


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64])
def test_models_of_other_precisions_get_float32_examples(dtype):
    (model,), x, y = linear_problem()
    stored = copy.deepcopy(model).to(dtype)
    result = advms.evaluate(stored, x, y, THREAT)
    assert result.adversarial.dtype == torch.float32 and stored.weight.dtype == dtype
    assert distance(result.adversarial, x, "linf").max() <= THREAT.eps + 1e-7
    assert result.robust_accuracy == accuracy(stored, result.adversarial.to(dtype), y)
    assert result.robust_accuracy <= linear_robust(model, x, y, THREAT).double().mean() + 2 / 64


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (nn.Linear(7, 3), r"cannot take inputs of shape \(20,\)"),
        (Wrapped(nn.Linear(20, 3), after=lambda z: (z, z)), "returned a tuple"),
        (Wrapped(nn.Linear(20, 3), after=lambda z: z * torch.nan), "returns NaN"),
        (Pool([nn.Linear(20, 3), nn.Linear(20, 4)]), "disagree on the number of classes"),
        (nn.BatchNorm2d(3), "cannot take inputs"),
        (len, "torch.nn.Module"),
    ],
)
def test_unusable_models_are_explained(model, message):
    _, x, y = linear_problem()
    with pytest.raises(AdvmsError, match=message):
        advms.evaluate(model, x, y, THREAT)


@pytest.mark.parametrize(
    "options", [{}, {"stride": 2, "padding": 1}, {"dilation": 2, "padding": (0, 2), "bias": False}]
)
def test_rewritten_layers_give_the_same_logits_and_gradients(options):
    model = nn.Sequential(nn.Conv2d(3, 5, 3, **options), nn.ReLU(), nn.MaxPool2d(2), nn.Conv2d(5, 2, 1), nn.ReLU())
    rewritten, x = copy.deepcopy(model), torch.rand(4, 3, 12, 15, requires_grad=True)
    rewrite(rewritten)
    assert [type(layer) for layer in rewritten[:2]] != [type(layer) for layer in model[:2]]
    assert torch.allclose(rewritten(x), model(x))
    assert torch.allclose(
        *(torch.autograd.grad(each(x).square().sum(), x)[0] for each in (model, rewritten)), atol=1e-6
    )


@pytest.mark.parametrize(("eps", "dtype"), [("1/255", torch.bfloat16), ("0.1/255", torch.float32)])
def test_a_radius_that_rounding_would_hide_is_searched_in_float32(eps, dtype, monkeypatch):
    monkeypatch.setattr("advms.attacks.fastpath.has_native_bfloat16", lambda device: True)
    x, y = torch.rand(8, 1, 28, 28), torch.zeros(8)
    with borrow(small_cnn(), x, y, Threat(eps), steps=10, seed=0, device="cpu", precision="auto") as (panel, _, _):
        assert panel.members[0].search.dtype == dtype
