"""Attacks, training and prediction beside torchattacks, Foolbox and ART, on the CPU.

    python benchmarks/speed.py POOL DATA [--only pgd eot training predict]

POOL is a trained paper-cnn pool. Each peer first gets its best batch size from a short trial.
"""

import argparse
import copy
import warnings
from functools import partial

import foolbox
import torch
import torchattacks
from art.attacks.evasion import ProjectedGradientDescent
from art.defences.trainer import AdversarialTrainerMadryPGD
from art.estimators.classification import PyTorchClassifier
from common import OneDrawPerBatch, accuracy, alternate, machine, ordinary, timed
from torch.nn import functional

import advms

BATCH_SIZES = (16, 32, 64, 128, 256)
STEPS = 10


def in_batches(attack, x, y, size):
    return torch.cat([attack(*batch) for batch in zip(x.split(size), y.split(size), strict=True)])


def art_classifier(model, x, **options):
    loss = torch.nn.CrossEntropyLoss()
    return PyTorchClassifier(model, loss, x.shape[1:], 10, clip_values=(0, 1), device_type="cpu", **options)


def torchattacks_pgd(model, x, y, eps, size, steps):
    return in_batches(torchattacks.PGD(model, eps, eps / 4, steps), x, y, size)


def foolbox_pgd(model, x, y, eps, size, steps):
    attack, wrapped = (
        foolbox.attacks.LinfPGD(rel_stepsize=0.25, steps=steps),
        foolbox.PyTorchModel(model, (0, 1), "cpu"),
    )
    return in_batches(lambda x, y: attack.run(wrapped, x, y, epsilon=eps), x, y, size)


def art_pgd(model, x, y, eps, size, steps):
    options = {"eps_step": eps / 4, "max_iter": steps, "num_random_init": 1, "batch_size": size, "verbose": False}
    attack = ProjectedGradientDescent(art_classifier(model, x), eps=eps, **options)
    return torch.from_numpy(attack.generate(x.numpy(), y.numpy()))


def best_size(work):
    work(BATCH_SIZES[0])
    return min(BATCH_SIZES, key=lambda size: timed(partial(work, size))[0])


def show(title, results, amount, unit, members=None, y=None):
    print(f"\n{title}")
    for name, (seconds, found) in results.items():
        left = f", accuracy {accuracy(members, found, y):.2f}" if members else ""
        print(
            f"  {name:32} {amount / seconds:9,.0f} {unit}/s, advms {seconds / results['advms'][0]:.2f}x{left}",
            flush=True,
        )


def pgd(members, data, threat, runs):
    model, test = copy.deepcopy(members[0]).requires_grad_(False), data.test.first(256)
    contenders = {"advms": partial(advms.attack, model, test.x, test.y, threat, steps=STEPS, device="cpu")}
    for name, peer in (("torchattacks", torchattacks_pgd), ("Foolbox", foolbox_pgd), ("ART", art_pgd)):
        work = partial(peer, model, test.x, test.y, threat.eps)
        size = best_size(partial(work, steps=2))
        contenders[f"{name}, batches of {size}"] = partial(work, size, STEPS)
    show(f"PGD-{STEPS}, one module", alternate(contenders, runs), STEPS * len(test), "gradients", [model], test.y)


def eot(members, data, threat, runs):
    test, steps = data.test.first(128), 3
    size = best_size(lambda size: torchattacks_pgd(members[0], test.x, test.y, threat.eps, size, 2))
    for count in (3, 5):
        pool = [copy.deepcopy(members[n % len(members)]).requires_grad_(False) for n in range(count)]
        peer = torchattacks.EOTPGD(OneDrawPerBatch(pool).eval(), threat.eps, threat.eps / 4, steps, eot_iter=10)
        options = {"steps": steps, "step_size": threat.eps / 4, "knowledge": "eot", "device": "cpu"}
        contenders = {
            "advms": partial(advms.attack, advms.Pool(pool), test.x, test.y, threat, **options),
            f"torchattacks, batches of {size}": partial(in_batches, peer, test.x, test.y, size),
        }
        show(
            f"PGD-{steps}, EOT of 10 draws, M = {count}",
            alternate(contenders, runs),
            steps * len(test),
            "steps",
            pool,
            test.y,
        )


def training(members, data, threat, runs):
    rows = data.train.first(2048 if data.train.stored.shape[1] == 1 else 512)
    fresh = partial(copy.deepcopy, members[0])

    def plain_loop(size, x=rows.x, y=rows.y, steps=STEPS):
        model = fresh()
        optimizer, attack = (
            torch.optim.Adam(model.parameters()),
            torchattacks.PGD(model, threat.eps, threat.eps / 4, steps),
        )
        for batch, labels in zip(x.split(size), y.split(size), strict=True):
            optimizer.zero_grad()
            functional.cross_entropy(model(attack(batch, labels)), labels).backward()
            optimizer.step()

    def art(size, x=rows.x, y=rows.y, steps=STEPS):
        model = fresh()
        classifier = art_classifier(model, x, optimizer=torch.optim.Adam(model.parameters()))
        trainer = AdversarialTrainerMadryPGD(classifier, 1, size, threat.eps, threat.eps / 4, steps, num_random_init=1)
        trainer.trainer.attacks[0].set_params(batch_size=size)
        trainer.fit(x.numpy(), y.numpy())

    # The held-out rows are attacked and not learnt from, and the time includes that and all set-up.
    options = {
        "model": fresh,
        "recipe": "paper",
        "epochs": 1,
        "steps": STEPS,
        "ramp": 0,
        "device": "cpu",
        "progress": False,
    }
    contenders = {"advms": partial(advms.train, advms.Data(rows), threat, 1, **options)}
    for name, peer in (("torchattacks loop", plain_loop), ("ART", art)):
        size = best_size(partial(peer, x=rows.x[:256], y=rows.y[:256], steps=2))
        contenders[f"{name}, batches of {size}"] = partial(peer, size)
    show(f"PGD-{STEPS} training", alternate(contenders, runs), len(rows), "images")


@torch.no_grad()
def predict(members, data, threat, runs):
    x = data.test.first(256).x
    built_in = [advms.build_model("paper-cnn", x.shape[1:], 10).eval() for _ in range(5)]
    contenders = {
        "advms": partial(advms.Pool(built_in), x),
        "a pool of ordinary modules": partial(advms.Pool([ordinary(member) for member in built_in]), x),
        "one built-in member": partial(built_in[0], x),
        "one ordinary member": partial(members[0], x),
    }
    show("pool(x), M = 5", alternate(contenders, 7 * runs), len(x), "images")


if __name__ == "__main__":
    parts = {part.__name__: part for part in (pgd, eot, training, predict)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pool")
    parser.add_argument("data")
    parser.add_argument("--only", nargs="+", choices=parts, default=parts)
    parser.add_argument("--eps", help="if the pool records no radius")
    parser.add_argument("--runs", type=int, default=3)
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    loaded, dataset = advms.load_pool(arguments.pool), advms.load_data(arguments.data)
    threat = advms.Threat(arguments.eps) if arguments.eps else loaded.info.threat
    print(machine())
    for part in arguments.only:
        parts[part]([ordinary(member) for member in loaded.members], dataset, threat, arguments.runs)
