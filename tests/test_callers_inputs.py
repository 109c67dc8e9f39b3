"""Whatever form the caller's inputs take, they give the same result or a message that names the cause."""

import subprocess
import sys
from contextlib import nullcontext

import numpy as np
import pytest
import torch
from parts import Constant, Wrapped, linear_problem, linear_robust, small_cnn

import advms
from advms import AdvmsError, Pool, Threat

THREAT = Threat(0.03)
(MODEL,), X, Y = linear_problem()
TRUTH = linear_robust(MODEL, X, Y, THREAT).double()
FLAT = Wrapped(MODEL, before=lambda x: x.flatten(1))


def changed(tensor, row, value):
    tensor = tensor.float().clone()
    tensor[row] = value
    return tensor


@pytest.mark.parametrize(
    ("x", "y", "message"),
    [
        (X * 8 - 4, Y, r"range over \[-2, 1.999\], but the bounds are \[0, 1\].*normalisation"),
        ((X * 255).byte(), Y, "Divide 8-bit pixels by 255"),
        (changed(X, 5, torch.nan), Y, "row 5 holds NaN"),
        (X[:0], Y[:0], "no inputs"),
        (X[0], Y[:1], "batch axis"),
        (X, Y[:60], "64 inputs but 60 labels"),
        (X, changed(Y, 7, 3), "from 0 to 2, but row 7 is 3"),
        (X, changed(Y, 8, -1), "row 8 is -1"),
        (X, changed(Y, 9, 0.5), "row 9 is 0.5"),
        (X, torch.eye(3)[Y], "one class number per row"),
        (X, ["cat"] * 64, "array of numbers"),
    ],
)
@pytest.mark.parametrize("call", [advms.attack, advms.evaluate])
def test_bad_inputs_are_named(call, x, y, message):
    with pytest.raises(AdvmsError, match=message):
        call(MODEL, x, y, THREAT)


def test_an_l2_radius_past_every_distance_is_refused():
    with pytest.raises(AdvmsError, match="128/255"):
        advms.evaluate(MODEL, X, Y, Threat(128, "l2"))


def test_rounding_slack_is_allowed():
    found = advms.attack(MODEL, changed(X, 0, 1 + 1e-6), Y, THREAT)
    assert found.max() <= 1


@pytest.mark.parametrize("attack", ["audit", "fgsm", "pgd", "apgd", "square", "arc"])
def test_radius_zero_leaves_clean_accuracy(attack):
    members, x, y = linear_problem(members=3)
    result = advms.evaluate(Pool(members), x, y, Threat(0), attack)
    assert result.robust_accuracy == result.clean_accuracy
    assert torch.equal(result.adversarial, x)


@pytest.mark.parametrize("mode", [nullcontext, torch.no_grad, torch.inference_mode, lambda: torch.autocast("cpu")])
def test_calls_work_in_any_autograd_mode(mode):
    with mode():
        result = advms.evaluate(MODEL, X.clone(), Y.clone(), THREAT)
        found = advms.attack(MODEL, X.clone(), Y.clone(), THREAT, targets=(Y + 1) % 3)
    assert result.robust_accuracy == pytest.approx(TRUTH.mean())
    assert not result.gradients_masked and not found.requires_grad


FORMS = {
    "transposed": lambda: (X.T.contiguous().T, Y),
    "NumPy": lambda: (X.double().numpy(), Y.numpy().astype(np.uint8)[:, None]),
    "reversed NumPy": lambda: (X.numpy()[::-1], Y.numpy()[::-1]),
    "(N, 2, 10)": lambda: (X.view(-1, 2, 10), Y.tolist()),
    "channels-last": lambda: (X.view(-1, 2, 2, 5).contiguous(memory_format=torch.channels_last), Y),
    "needs gradient": lambda: (X.clone().requires_grad_(), Y.float()),
}


@pytest.mark.parametrize("form", FORMS)
def test_the_form_of_the_inputs_does_not_matter(form):
    x, y = FORMS[form]()
    before = x.tolist()
    result = advms.evaluate(FLAT, x, y, THREAT)
    assert result.robust_accuracy == pytest.approx(TRUTH.mean())
    assert result.adversarial.shape == x.shape and x.tolist() == before


@pytest.mark.parametrize("rows", [1, 257])
def test_one_input_and_a_last_batch_of_one(rows):
    (model,), x, y = linear_problem(rows=rows)
    result = advms.evaluate(model, x, y, THREAT)
    assert torch.equal(result.predictions[:, 0] == y, linear_robust(model, x, y, THREAT))
    assert advms.attack(small_cnn(), torch.rand(rows, 1, 28, 28), y, THREAT, steps=1).shape == (rows, 1, 28, 28)


def test_inputs_that_are_wrong_already_cost_no_gradients():
    result = advms.evaluate(Pool([MODEL, MODEL]), X, MODEL(X).argmin(1), THREAT)
    assert (result.clean_accuracy, result.robust_accuracy, result.gradients) == (0, 0, 0)


def test_features_without_bounds():
    result = advms.evaluate(Wrapped(MODEL, before=lambda x: x / 100 + 0.5), (X - 0.5) * 100, Y, Threat(3, bounds=None))
    assert result.robust_accuracy == pytest.approx(TRUTH.mean())


def test_inputs_off_the_grid_are_refused_by_an_eight_bit_threat():
    with pytest.raises(AdvmsError, match="row 0 is not on the 8-bit grid"):
        advms.evaluate(Constant(0), X, Y, Threat(0.1, eight_bit=True))


MEMORY = """
import resource, torch, advms
from torch import nn
torch.manual_seed(0)
def run(members, rows):
    nets = [nn.Sequential(nn.Conv2d(1, 16, 3), nn.Flatten(), nn.Linear(16 * 900, 2)) for _ in range(members)]
    x, y = torch.rand(rows, 1, 32, 32), torch.zeros(rows)
    advms.attack(advms.Pool(nets), x, y, advms.Threat(0.3), steps=1, knowledge="eot")
    advms.evaluate(advms.Pool(nets[:2]), x, y, advms.Threat(0.3), effort="quick")
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
first = max(run(2, 256) for _ in range(3))
print(max(*(run(2, 256) for _ in range(30)), run(20, 256), run(2, 2560)) - first)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads Linux's peak memory")
def test_working_memory_stays_flat():
    # Holding the activations of all 2,560 rows, or of all 20 members, would take about 300 MB more.
    grown = subprocess.run([sys.executable, "-c", MEMORY], capture_output=True, text=True, check=True).stdout
    assert float(grown) < 120
