"""What an accelerator needs of the code. These run on the best device that the machine has, which may be its CPU."""

import pytest
import torch
from parts import Wrapped, accuracy, linear_problem, linear_robust, same_weights, small_cnn
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import advms
from advms import Pool, Threat
from advms.attacks import loop
from advms.devices import choose_device

DEVICE = choose_device()
THREAT = Threat(0.03)


class Waits(TorchDispatchMode):
    """Counts the operations whose result the host must have before it can go on."""

    count = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        is_masking = func.__name__.startswith("index.") and any(getattr(i, "dtype", 0) == torch.bool for i in args[1])
        self.count += is_masking or func.__name__.startswith(("nonzero", "_local_scalar_dense", "equal", "_unique"))
        return func(*args, **(kwargs or {}))


def with_little_memory(model, rows):
    def limited(x):
        if len(x) > rows:
            raise torch.OutOfMemoryError
        return x

    return Wrapped(model, before=limited)


@pytest.fixture
def rare_stops(monkeypatch):
    monkeypatch.setitem(loop._STEPS_PER_STOP, "cpu", loop._STEPS_PER_STOP["accelerator"])


@pytest.mark.parametrize(
    ("name", "knowledge"),
    [*(("pgd", each) for each in ("exact", "member", "draw", "eot")), ("apgd", "exact"), ("square", "exact")],
)
def test_a_step_does_not_wait_for_the_device(name, knowledge, rare_stops):
    members, x, y = linear_problem(3)
    pool, counts = Pool(members).to(DEVICE), []
    for steps in (12, 19):
        with Waits() as waits:
            advms.attack(pool, x, y, Threat(1e-5), name, steps=steps, knowledge=knowledge, seed=0)
        counts.append(waits.count)
    assert counts[0] == counts[1] > 0


@pytest.mark.parametrize("name", ["audit", "apgd"])
def test_searches_that_rarely_stop_rows_still_find_the_truth(name, rare_stops):
    (member,), x, y = linear_problem(classes=2)
    expected = linear_robust(member, x, y, THREAT).double().mean()
    assert advms.evaluate(member.to(DEVICE), x, y, THREAT, name).robust_accuracy == pytest.approx(expected)


def test_running_out_of_memory_leads_to_smaller_batches():
    (member,), x, y = linear_problem(rows=200)
    expected = linear_robust(member, x, y, THREAT).double().mean()
    assert advms.evaluate(with_little_memory(member, 20), x, y, THREAT).robust_accuracy == pytest.approx(expected)
    with pytest.raises(torch.OutOfMemoryError):
        advms.evaluate(with_little_memory(member, 0), x, y, THREAT)


def test_an_update_that_runs_out_of_memory_is_made_in_pieces():
    _, x, y = linear_problem(rows=200)
    whole, cut = (
        advms.train((x, y), Threat(0), 1, model=lambda n=n: with_little_memory(nn.Linear(20, 3), n), epochs=2)
        for n in (1000, 20)
    )
    assert torch.allclose(whole.members[0].model.weight, cut.members[0].model.weight, atol=1e-5)


def test_a_pool_is_trained_audited_and_used_on_the_device(sample, tmp_path):
    data, test = advms.Data(sample.train.first(500)), sample.test.first(16)
    trained = advms.train(data, THREAT, 2, model=small_cnn, epochs=2, learning_rate=0.02, device=DEVICE, out=tmp_path)
    pool = advms.load_pool(tmp_path, model=small_cnn, device=DEVICE)
    assert pool(test.x.to(DEVICE)).device == DEVICE
    result = advms.evaluate(pool, test.x, test.y, THREAT, effort="quick")
    assert result.adversarial.device == test.x.device and same_weights(pool.cpu(), trained)
    assert result.robust_accuracy < result.clean_accuracy == pytest.approx(accuracy(trained, test.x, test.y))
    assert result.clean_accuracy > 0.5


def test_short_attention_is_searched_in_the_form_that_is_quick():
    class Attending(nn.Module):
        def __init__(self):
            super().__init__()
            self.attention, self.head = nn.MultiheadAttention(8, 2, batch_first=True), nn.Linear(8, 3)

        def forward(self, x):
            return self.head(self.attention(x, x, x, need_weights=False)[0].mean(1))

    model, x, y = Attending(), torch.rand(64, 5, 8), torch.zeros(64, dtype=torch.long)
    options = {"attack": "fgsm", "device": "cpu"}
    with torch.profiler.profile() as profile:
        halved = advms.attack(model, x, y, THREAT, precision="bfloat16", **options)
    assert "aten::_scaled_dot_product_attention_math" in {event.name for event in profile.events()}
    assert (halved == advms.attack(model, x, y, THREAT, precision="float32", **options)).float().mean() > 0.95
    assert torch.backends.cuda.flash_sdp_enabled()
