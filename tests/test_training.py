import os

import pytest
import torch
from parts import Wrapped, accuracy, same_weights, small_cnn
from torch import nn

import advms
from advms import AdvmsError, AdvmsWarning, Data, Threat
from advms.data.augment import augment, choose_augmentation
from advms.training import job
from advms.training.checks import Check

THREAT = Threat(0.1)


@pytest.fixture(scope="module")
def train(sample):
    data = Data(sample.train.first(600), class_names=sample.class_names)
    defaults = {"model": small_cnn, "epochs": 2, "steps": 2, "learning_rate": 0.02, "augment": "flip-shift"}
    return lambda threat=THREAT, data=data, **options: advms.train(data, threat, **defaults | options)


@pytest.fixture(scope="module")
def two_members(train):
    return train(members=2)


def test_adversarial_training_earns_robustness(train, sample):
    test, options = sample.test.first(200), {"data": sample, "members": 1, "augment": "none"}
    plain, hardened = (
        advms.evaluate(train(Threat(eps), **options), test.x, test.y, THREAT, "pgd", steps=20) for eps in (0, 0.1)
    )
    assert plain.clean_accuracy > 0.75
    assert hardened.robust_accuracy > max(0.45, plain.robust_accuracy + 0.2)


def test_the_papers_network_does_not_collapse_at_a_large_radius(sample):
    pool = advms.train(Data(sample.train.first(2000)), Threat(0.3), members=1, epochs=2)
    assert len(pool(sample.test.x[:200]).argmax(1).unique()) >= 5


def test_one_seed_gives_one_result_and_small_pools_are_prefixes(train, two_members):
    state = torch.get_rng_state()
    with torch.inference_mode():
        one = train(members=1)
    assert torch.equal(state, torch.get_rng_state())
    assert same_weights(one.members[0], two_members.members[0])
    assert not same_weights(*two_members.members)
    assert not same_weights(one, train(members=1, seed=1))


@pytest.mark.parametrize("good_writes", range(9))
def test_a_run_stopped_at_any_write_resumes_to_the_same_weights(train, two_members, good_writes, tmp_path, monkeypatch):
    writes, epochs, run_epoch = iter(range(good_writes)), [], job.Training._run_epoch

    def fsync(_):
        if next(writes, None) is None:
            raise OSError(28, "No space left on device")

    monkeypatch.setattr(job.Training, "_run_epoch", lambda *arguments: epochs.append(run_epoch(*arguments)))
    with monkeypatch.context() as full_disk:
        full_disk.setattr(os, "fsync", fsync)
        with pytest.raises(AdvmsError, match="No space left"):
            train(members=2, out=tmp_path)
    assert same_weights(train(members=2, out=tmp_path), two_members)
    assert len(epochs) <= 5
    assert advms.load_pool(tmp_path, model=small_cnn).info == two_members.info
    assert not list(tmp_path.glob("checkpoint*"))


def test_bfloat16_training_learns_and_keeps_float32_weights(train, sample):
    pool, exact = (train(members=1, epochs=1, batch_size=16, precision=each) for each in ("bfloat16", "float32"))
    x, y = sample.test.x[:300], sample.test.y[:300]
    assert accuracy(pool, x, y) > max(0.5, accuracy(exact, x, y) - 0.05)
    assert all(weight.dtype == torch.float32 for weight in pool.parameters())


@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
def test_attacks_follow_the_weights_as_they_change(sample, precision):
    x, y = sample.train.x[:64], sample.train.y[:64]
    learner = job.Learner(small_cnn(), x[:8] + 0.1 * torch.rand(8, 1, 28, 28), 10, precision)
    for _ in range(20):
        learner.learn(x, y, 0.01)
    found = learner.attack(advms.Attack(steps=1, random_start=False), x, y, THREAT, torch.Generator())
    expected = advms.attack(learner.module, x, y, THREAT, "fgsm", precision="float32")
    assert torch.isclose(found, expected).float().mean() > 0.93


def test_a_pool_grows_and_never_shrinks(train, two_members, tmp_path):
    train(members=1, out=tmp_path)
    (first,) = tmp_path.glob("member-*")
    written = first.stat().st_mtime_ns
    assert same_weights(train(members=2, out=tmp_path), two_members)
    assert len(train(members=1, out=tmp_path).members) == 1
    assert same_weights(advms.load_pool(tmp_path, model=small_cnn), two_members)
    assert first.stat().st_mtime_ns == written


def test_an_unfinished_pool_says_so(train, tmp_path, monkeypatch):
    train(members=1, out=tmp_path)
    monkeypatch.setattr(job.Training, "_run_epoch", lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        train(members=2, out=tmp_path)
    with pytest.warns(AdvmsWarning, match="1 of 2 members"):
        advms.load_pool(tmp_path, model=small_cnn)


def test_other_settings_never_touch_a_folder(train, sample, tmp_path):
    first = train(members=1, out=tmp_path)
    for options, message in [
        ({"epochs": 3}, "epochs is 2, not 3"),
        ({"threat": Threat(0.2)}, "radius 0.1, not L-infinity radius 0.2"),
        ({"data": Data(sample.test.first(600))}, "other data"),
        ({"model": "paper-cnn"}, "its model"),
    ]:
        with pytest.raises(AdvmsError, match=message):
            train(members=1, out=tmp_path, **options)
    assert same_weights(first, advms.load_pool(tmp_path, model=small_cnn))
    second = train(members=1, out=tmp_path, seed=1, overwrite=True)
    assert same_weights(second, advms.load_pool(tmp_path, model=small_cnn)) and not same_weights(first, second)


def test_the_best_epoch_is_kept_when_robustness_vanishes(train, monkeypatch):
    scores, weights = iter([0.3, 0.6, 0.0]), []

    def scripted(learner, *_):
        weights.append(learner.module[0].weight.detach().clone())
        return Check(0.9, next(scores), collapsed=False)

    monkeypatch.setattr(job, "run_check", scripted)
    pool = train(members=1, epochs=3)
    assert pool.info.histories[0]["best_epoch"] == 2
    assert torch.equal(pool.members[0][0].weight, weights[1])


@pytest.mark.parametrize("rows", [30, 600])
def test_a_collapsed_member_is_announced(train, sample, rows):
    def dead():
        return Wrapped(small_cnn(), after=lambda logits: logits.tanh() + 10 * torch.eye(10)[0])

    with pytest.warns(AdvmsWarning, match="Member 0 collapsed"):
        train(members=1, model=dead, data=Data(sample.train.first(rows)))


def test_test_rows_are_never_read(train, sample):
    unreadable = advms.Split(lambda: 1 / 0, [0, 1])
    assert len(train(members=1, data=Data(sample.train.first(600), unreadable)).members) == 1


def test_flat_features_and_one_logit_train_in_l2():
    x = torch.randn(500, 4)
    y = x[:, 0] > 0
    pool = advms.train((x, y), Threat(0.1, "l2", None), 1, model=lambda: nn.Linear(4, 1), epochs=5, learning_rate=0.1)
    assert advms.evaluate(pool, x, y, Threat(0, bounds=None)).clean_accuracy > 0.95


ONLY = small_cnn()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"members": 0}, "members must be"),
        ({"epochs": 1.5}, "epochs must be"),
        ({"learning_rate": -1}, "positive"),
        ({"model": "resnet"}, "Unknown model"),
        ({"model": "nowhere:net"}, "Cannot import"),
        ({"model": ONLY}, "function that returns"),
        ({"model": lambda: ONLY}, "fresh module"),
        ({"model": lambda: nn.Sequential(nn.Flatten(), nn.Linear(784, 3))}, "3 outputs, but the data has 10"),
        ({"data": (torch.randn(50, 1, 28, 28), torch.arange(50) % 2)}, "bounds are"),
        ({"data": (torch.rand(50, 1, 28, 28), torch.zeros(50))}, "one class"),
        ({"model": lambda: Wrapped(small_cnn(), before=torch.detach)}, "no gradient"),
        ({"threat": 0.1}, "must be a Threat"),
    ],
)
def test_mistakes_are_caught_before_anything_is_written(train, options, message, tmp_path):
    with pytest.raises(AdvmsError, match=message):
        train(out=tmp_path / "pool", **options)
    assert not (tmp_path / "pool").exists()


def test_only_classes_that_look_alike_in_a_mirror_are_flipped(sample):
    images, labels = sample.train.stored, sample.train.y
    assert choose_augmentation(images, labels, epochs=4) == "none"  # The shoes all point one way.
    assert choose_augmentation(torch.cat([images, images.flip(3)]), labels.repeat(2), epochs=20) == "flip-shift"


def test_shifts_move_each_image_by_at_most_two_pixels():
    images = torch.zeros(500, 3, 28, 28)
    images[:, :, 10, 20] = 1
    lit = augment(images, "shift", torch.Generator()).nonzero()
    assert len(lit) == 1500
    assert {tuple(place) for place in lit[:, 2:].tolist()} == {(i, j) for i in range(8, 13) for j in range(18, 23)}


def test_a_small_lead_on_the_short_check_does_not_keep_an_earlier_epoch():
    earlier = Check(0.994, 0.978, collapsed=False)
    assert Check(0.994, 0.962, collapsed=False).replaces(earlier, 500)
    assert not Check(0.994, 0.93, collapsed=False).replaces(earlier, 500)
