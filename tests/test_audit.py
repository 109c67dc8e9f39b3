import json
from dataclasses import replace

import numpy as np
import pytest
import torch
from parts import Constant, Wrapped, accuracy, distance, linear, linear_problem, linear_robust, true_accuracy
from PIL import Image
from scipy.stats import binomtest

import advms
from advms import AdvmsError, Pool, Threat
from advms.evaluation import job
from advms.evaluation.effort import EFFORTS
from advms.evaluation.intervals import mean_and_interval

THREATS = [Threat(0.04), Threat(0.15, "l2")]


def per_input(result):
    return (result.predictions == result.labels[:, None]).double() @ torch.tensor(result.probs, dtype=torch.float64)


@pytest.mark.parametrize("threat", THREATS, ids=str)
@pytest.mark.parametrize("classes", [2, 3, 5, 30])
def test_one_linear_model_gets_its_closed_form(classes, threat):
    (model,), x, y = linear_problem(classes=classes, rows=200, spread=0)
    result = advms.evaluate(model, x, y, threat)
    assert torch.equal(per_input(result) == 1, linear_robust(model, x, y, threat))
    assert (result.floor, result.switching_gain, result.switching_gain_interval) == (result.robust_accuracy, 0, (0, 0))


@pytest.mark.parametrize("threat", THREATS, ids=str)
@pytest.mark.parametrize(
    ("probs", "classes", "seed"),
    [([0.5, 0.5], 4, 0), ([0.1, 0.6, 0.3], 3, 1), ([0.2] * 5, 2, 2), ([0.4, 0, 0.25, 0.35], 3, 3)],
)
def test_linear_pools_get_the_answer_of_trying_every_subset(probs, classes, seed, threat):
    members, x, y = linear_problem(len(probs), classes, seed=seed)
    result = advms.evaluate(Pool(members, probs), x, y, threat)
    alone = torch.stack([linear_robust(member, x, y, threat) for member in members], dim=1).double()
    weights = torch.tensor(probs, dtype=torch.float64)
    truth = true_accuracy(members, probs, x, y, threat)
    assert torch.allclose(per_input(result), truth)
    assert result.member_robust_accuracy == pytest.approx(alone.mean(0).tolist())
    assert result.floor == pytest.approx((alone @ weights).mean())
    assert result.switching_gain == pytest.approx(truth.mean() - result.floor)
    assert result.switching_gain > 0 or len(probs) == 2
    assert result.retry_accuracy == pytest.approx((truth**10).mean())
    assert result.unlimited_retry_accuracy == pytest.approx(alone[:, weights > 0].amin(1).mean())
    assert result.robust_accuracy == pytest.approx(accuracy(Pool(members, probs), result.adversarial, y))
    assert [entry["robust_accuracy"] for entry in result.class_accuracy] == pytest.approx(
        [truth[y == label].mean().item() for label in y.unique()]
    )


@pytest.mark.parametrize(("eps", "seed"), [(0.01, 0), (1, 1)])
@pytest.mark.parametrize("attack", ["audit", "fgsm", "pgd", "cw-pgd", "apgd", "square", "arc"])
def test_members_that_ignore_their_input_score_exactly_their_share(attack, eps, seed):
    pool = Pool([Constant(0), Constant(0), Constant(1), Constant(0)])
    options = {"effort": "quick"} if attack == "audit" else {"steps": 3, "restarts": 1 + 4 * seed}
    result = advms.evaluate(pool, torch.rand(20, 5), torch.zeros(20), Threat(eps), attack, seed=seed, **options)
    assert result.clean_accuracy == result.robust_accuracy == 0.75


@pytest.mark.parametrize("effort", EFFORTS)
@pytest.mark.parametrize(("probs", "expected"), [([0.5, 0.5], 0.5), ([0.2, 0.8], 0.2)])
def test_one_of_two_members_whose_gradients_cancel_is_fooled(probs, expected, effort):
    pool = Pool([linear([[0.0] * 20, [1.0] * 20], [11.9, 0]), linear([[0.0] * 20, [-1.0] * 20], [0, 8.1])], probs)
    result = advms.evaluate(pool, torch.full((4, 20), 0.5), torch.zeros(4), Threat(0.1), effort=effort)
    assert (result.clean_accuracy, result.floor, result.unlimited_retry_accuracy) == (1, 0, 0)
    assert result.robust_accuracy == pytest.approx(expected)


def test_the_worst_case_is_per_input_and_rates_count_every_input():
    # Class 1 wins above 0.8 and class 2 below 0.2, so each group needs a different attack.
    model = linear([[0.0], [1.0], [-1.0]], [0, -0.8, 0.2])
    x = torch.tensor([0.9] * 10 + [0.75] * 20 + [0.25] * 30 + [0.5] * 40)[:, None]
    result = advms.evaluate(model, x, torch.zeros(100), Threat(0.1))
    assert (result.clean_accuracy, result.robust_accuracy) == pytest.approx((0.9, 0.4))
    assert "out of all 100 inputs, including those that were wrong" in advms.summary(result)


def test_every_member_figure_has_a_witness_inside_the_threat():
    members, x, y = linear_problem(members=4, rows=300)
    result = advms.evaluate(Pool(members), x, y, THREATS[0], effort="quick")
    rows, numbers = result.evidence.witness_pairs.unbind(1)
    assert rows.max() >= 256
    assert distance(result.evidence.witnesses, x[rows], "linf").max() <= THREATS[0].eps + 1e-7
    for number, member in enumerate(members):
        right = member(result.adversarial).argmax(1) == y
        own = rows[numbers == number]
        right[own] = member(result.evidence.witnesses[numbers == number]).argmax(1) == y[own]
        assert right.double().mean() == pytest.approx(result.member_robust_accuracy[number])


def test_an_example_outside_the_threat_is_never_scored(monkeypatch):
    monkeypatch.setattr(job, "run_attack", lambda plan, panel, region, *_: region.centre + 0.05)
    (model,), x, y = linear_problem()
    with pytest.raises(RuntimeError, match="outside the threat"):
        advms.evaluate(model, x, y, THREATS[0], "pgd")


def test_a_pool_of_pools_is_scored_exactly():
    pool = Pool([Pool([Constant(0), Constant(1)]), Constant(0)], [0.4, 0.6])
    result = advms.evaluate(pool, torch.rand(8, 2), torch.zeros(8), Threat(0))
    assert (result.robust_accuracy, result.probs, result.random_members) == (0.8, (0.2, 0.2, 0.6), ())


def test_unlucky_draws_of_a_random_member_are_not_successes():
    hidden = Wrapped(Pool([Constant(0), Constant(0), Constant(0), Constant(1)], seed=0))
    result = advms.evaluate(hidden, torch.rand(64, 2), torch.zeros(64), Threat(0.1), effort="quick")
    assert result.robust_accuracy == pytest.approx(0.75, abs=0.04)
    assert result.random_members == (0,) and any("estimates" in warning for warning in result.warnings)


def test_a_noisy_member_is_still_attacked():
    (model,), x, y = linear_problem(classes=2)
    noisy = Wrapped(model, before=lambda x: x + 0.01 * torch.randn_like(x))
    result = advms.evaluate(noisy, x, y, THREATS[0], effort="quick")
    assert result.robust_accuracy == pytest.approx(
        linear_robust(model, x, y, THREATS[0]).double().mean().item(), abs=0.04
    )


def test_a_budget_that_ran_out_is_reported(monkeypatch):
    (model,), x, y = linear_problem(rows=200)
    rough = Wrapped(model, before=lambda x: x + 0.01 * (300 * x).sin())
    monkeypatch.setitem(EFFORTS, "quick", replace(EFFORTS["quick"], least_rounds=1, most_rounds=1))
    result = advms.evaluate(rough, x, y, THREATS[0], effort="quick")
    assert not result.converged and any("still finding" in warning for warning in result.warnings)
    assert advms.evaluate(model, x, y, THREATS[0]).converged


@pytest.mark.parametrize("options", [{"effort": "quick"}, {"attack": "pgd", "steps": 1, "step_size": 1e-6}])
def test_a_curve_never_rises_for_any_input(options):
    members, x, y = linear_problem(members=3, rows=300)
    curve = advms.robustness_curve(Pool(members), x, y, THREATS[0], [0.05, 0, "8/255", 0.0501], **options)
    assert [result.threat.eps for result in curve] == [0, 8 / 255, 0.05, 0.0501]
    assert (torch.stack([per_input(result) for result in curve]).diff(dim=0) <= 0).all()
    assert curve[-1].robust_accuracy < curve[0].robust_accuracy == curve[0].clean_accuracy


@pytest.mark.parametrize("change", [None, "weights", "threat"])
def test_a_killed_audit_resumes_and_never_reads_stale_work(change, tmp_path, monkeypatch):
    members, x, y = linear_problem(members=2, rows=600)
    pool, threat, audit, calls = Pool(members), THREATS[0], job.audit, []

    def counted(*arguments):
        calls.append(None)
        if len(calls) == 3:
            raise KeyboardInterrupt
        audit(*arguments)

    monkeypatch.setattr(job, "audit", counted)
    with pytest.raises(KeyboardInterrupt):
        advms.evaluate(pool, x, y, threat, effort="quick", resume=tmp_path)
    if change == "weights":
        members[1].bias.data[0] += 0.1
    threat = Threat(0.03) if change == "threat" else threat
    resumed = advms.evaluate(pool, x, y, threat, effort="quick", resume=tmp_path)
    assert len(calls) == (6 if change else 4)
    unbroken = advms.evaluate(pool, x, y, threat, effort="quick")
    assert torch.equal(resumed.adversarial, unbroken.adversarial)
    assert resumed.to_dict() | {"seconds": 0} == unbroken.to_dict() | {"seconds": 0}


@pytest.mark.parametrize("threat", [Threat(0.021, eight_bit=True), Threat(0.1, "l2", eight_bit=True)], ids=str)
def test_png_files_score_as_reported(threat, tmp_path):
    members, x, y = linear_problem(members=3, features=48)
    pool = Pool([Wrapped(member, before=lambda x: x.flatten(1)) for member in members])
    x = (x.view(-1, 3, 4, 4) * 255).round() / 255
    result = advms.evaluate(pool, x, y, threat)
    advms.save_evidence(result, tmp_path, png=True)
    pixels = np.stack([np.asarray(Image.open(file)) for file in sorted((tmp_path / "adversarial").iterdir())])
    saved = torch.tensor(pixels).permute(0, 3, 1, 2) / 255
    assert distance(saved, x, threat.norm).max() <= threat.eps + 1e-6
    assert np.array_equal(np.load(tmp_path / "evidence.npz")["adversarial"], saved)
    reported = json.loads((tmp_path / "result.json").read_text())["robust_accuracy"]
    assert reported == pytest.approx(accuracy(pool, saved, y)) and reported < result.clean_accuracy - 0.1
    with pytest.raises(AdvmsError, match="not empty"):
        advms.save_evidence(result, tmp_path)
    with pytest.raises(AdvmsError, match="eight_bit=True"):
        advms.save_evidence(advms.evaluate(pool, x, y, Threat(0)), tmp_path / "other", png=True)


@pytest.mark.parametrize("right", [0, 7, 50])
def test_right_or_wrong_values_get_wilsons_interval(right):
    expected = binomtest(right, 50).proportion_ci(method="wilson")
    assert mean_and_interval((torch.arange(50) < right).double())[1] == pytest.approx(tuple(expected), abs=1e-6)


@pytest.mark.parametrize("odds", [[0.9, 0.08, 0.02, 0], [0.2, 0.1, 0.1, 0.6], [0.02, 0, 0.98, 0]])
def test_intervals_cover_the_true_mean(odds):
    values, odds = torch.arange(4, dtype=torch.float64) / 3, torch.tensor(odds, dtype=torch.float64)
    spans = [mean_and_interval(values[odds.multinomial(100, True)])[1] for _ in range(1000)]
    assert np.mean([low <= values @ odds <= high for low, high in spans]) > 0.93


@pytest.mark.parametrize("options", [{"steps": 3}, {"targeted": True}, {"attack": "pgd", "effort": "quick"}])
def test_options_that_would_be_ignored_are_refused(options):
    with pytest.raises(AdvmsError, match="audit"):
        advms.evaluate(Constant(0), torch.rand(2, 2), [0, 0], THREATS[0], **options)
