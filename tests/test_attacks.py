import pytest
import torch
from parts import Constant, Wrapped, accuracy, distance, linear, linear_problem, linear_robust
from torch.nn import functional

import advms
from advms import AdvmsError, Pool, Threat

THREATS = [Threat(0.03), Threat(0.1, "l2")]


@pytest.mark.parametrize("threat", THREATS, ids=str)
@pytest.mark.parametrize("name", ["fgsm", "pgd", "cw-pgd", "apgd", "arc", "square"])
def test_attacks_reach_the_closed_form_on_a_linear_model(name, threat):
    (model,), x, y = linear_problem(classes=2)
    truth = linear_robust(model, x, y, threat)
    found = advms.attack(model, x, y, threat, name, seed=0, **({"steps": 1000} if name == "square" else {}))
    assert 0.2 < truth.float().mean() < accuracy(model, x, y) - 0.1
    assert distance(found, x, threat.norm).max() <= threat.eps + 1e-6
    misses = ((model(found).argmax(1) == y) != truth).sum()
    assert misses <= (3 if (name, threat.norm) == ("square", "l2") else 0)


@pytest.mark.parametrize("targeted", [False, True])
@pytest.mark.parametrize("knowledge", ["exact", "member"])
def test_fgsm_follows_the_expected_cross_entropy(knowledge, targeted):
    members, x, y = linear_problem(members=3)
    probs, targets = [0.2, 0.5, 0.3], (y + 1) % 3
    point = x.clone().requires_grad_()
    loss = sum(
        weight * functional.cross_entropy(member(point), targets if targeted else y)
        for member, weight in zip(members, probs if knowledge == "exact" else [0, 0, 1], strict=True)
    )
    expected = x + 0.05 * torch.autograd.grad(-loss if targeted else loss, point)[0].sign()
    options = {"knowledge": knowledge} | ({"member": 2} if knowledge == "member" else {})
    found = advms.attack(
        Pool(members, probs), x, y, Threat(0.05), "fgsm", targets=targets if targeted else None, **options
    )
    assert torch.allclose(found, expected, atol=1e-6)


@pytest.mark.parametrize(
    ("options", "share"), [({"knowledge": "draw"}, 0.7), ({"knowledge": "eot", "draws": 3}, 0.784)]
)
def test_draws_are_per_row_and_follow_the_probabilities(options, share):
    # The step goes up where most of the draws are the first member: 0.7^3 + 3 * 0.7^2 * 0.3 for three draws.
    pool = Pool([linear([[0.0], [1.0]], [0.5, 0]), linear([[0.0], [-1.0]], [0, 0.5])], [0.7, 0.3])
    x = torch.full((4000, 1), 0.5)
    found = advms.attack(pool, x, torch.zeros(4000), Threat(0.1), "fgsm", seed=0, **options)
    assert (found > x).float().mean() == pytest.approx(share, abs=0.025)


@pytest.mark.parametrize(
    ("knowledge", "least", "most"), [("member", 1, 1), ("draw", 1, 1), ("eot", 2.5, 3), ("exact", 3, 3)]
)
def test_a_step_costs_at_most_one_gradient_per_member(knowledge, least, most):
    members, x, y = linear_problem(members=3)
    result = advms.evaluate(Pool(members), x, y, THREATS[0], "pgd", steps=5, knowledge=knowledge)
    assert least <= result.gradients / (5 * len(x)) <= most


@pytest.mark.parametrize("name", ["pgd", "cw-pgd", "apgd", "square"])
def test_targeted_success_is_exact_and_counts_every_input(name):
    (model,), x, y = linear_problem(classes=2)
    result = advms.evaluate(Pool([model, Constant(0, 2)]), x, y, THREATS[0], name, targeted=True, steps=300)
    assert torch.equal(result.targets, 1 - y)
    hits = (~linear_robust(model, x, y, THREATS[0])).double().mean() + (y == 1).double().mean()
    assert result.targeted_success_rate == pytest.approx(hits / 2)


def test_random_targets_cover_the_wrong_classes():
    result = advms.evaluate(Constant(0), torch.rand(200, 2), torch.ones(200), THREATS[0], "fgsm", targeted=True)
    assert result.targets.unique().tolist() == [0, 2, 3]


def test_restarts_keep_the_worst_case_of_each_input():
    (model,), x, y = linear_problem(rows=200)
    once, often = (
        model(advms.attack(model, x, y, Threat(0.2), steps=1, step_size=1e-6, restarts=restarts, seed=0)).argmax(1) == y
        for restarts in (1, 10)
    )
    assert (often <= once).all()
    assert often.sum() < once.sum() - 20


def test_a_seed_repeats_an_attack_and_evaluate_agrees_with_it():
    members, x, y = linear_problem(members=2)
    options = {"steps": 2, "step_size": 0.01, "knowledge": "draw", "targeted": True}
    first, again, other = (advms.attack(Pool(members), x, y, THREATS[0], seed=seed, **options) for seed in (1, 1, 2))
    assert torch.equal(first, again) and not torch.equal(first, other)
    assert torch.equal(advms.evaluate(Pool(members), x, y, THREATS[0], "pgd", seed=1, **options).adversarial, first)


def test_arc_fools_one_of_two_members_whose_gradients_cancel():
    pool = Pool([linear([[0.0], [1.0]], [0.55, 0]), linear([[0.0], [-1.0]], [0, 0.45])])
    x, y = torch.tensor([[0.5]]), torch.tensor([0])
    assert advms.evaluate(pool, x, y, Threat(0.1), "arc").robust_accuracy == 0.5


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"attack": "pdg"}, "Did you mean 'pgd'"),
        ({"step": 3}, "Did you mean 'steps'"),
        ({"steps": 0}, "at least 1"),
        ({"knowledge": "white-box"}, "member, draw, eot, exact"),
        ({"knowledge": "member", "member": 5}, "no member 5"),
        ({"draws": 5}, "unless knowledge is 'eot'"),
        ({"targets": 7}, "row 0 is 7"),
        ({"attack": "arc", "targeted": True}, "no targeted form"),
        ({"device": "cuda:99"}, "not available"),
        ({"precision": "int8"}, "Unknown precision"),
    ],
)
def test_bad_options_are_named(options, message):
    (model,), x, y = linear_problem()
    with pytest.raises(AdvmsError, match=message):
        advms.attack(model, x, y, THREATS[0], **options)


@pytest.mark.parametrize("name", ["apgd", "square"])
def test_only_inputs_that_are_wrong_for_certain_are_left_alone(name):
    (member,), x, y = linear_problem(rows=200)
    wrong = member(x).argmax(1) != y
    assert torch.equal((advms.attack(member, x, y, Threat(0.05), name, steps=5) == x).all(1), wrong)
    noisy = Wrapped(member, after=lambda logits: logits + torch.randn_like(logits))
    assert not (advms.attack(noisy, x, y, Threat(0.05), name, steps=5) == x).all(1).any()
