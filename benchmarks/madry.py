"""Train the paper's MNIST network with ART's Madry trainer, and save it as a pool for `advms evaluate`.

    python benchmarks/madry.py DATA OUT --images 320000

The trainer gets PGD-10 and Adam, a radius that rises in three stages, and a last stage at a tenth of the learning rate.
The default is a little more than it trains on in 20 minutes with an ordinary module (see speed.py). It is given a
quicker form of the same float32 network, which changes only how long this script takes.
"""

import argparse
import time

import torch
from art.defences.trainer import AdversarialTrainerMadryPGD
from art.estimators.classification import PyTorchClassifier
from common import machine

import advms

BATCH_SIZE = 64
# Share of the images, radius, learning rate.
STAGES = ((0.05, 0.1, 1e-3), (0.1, 0.2, 1e-3), (0.65, 0.3, 1e-3), (0.2, 0.3, 1e-4))


class FrozenUnderAttack(torch.nn.Sequential):
    """ART would work out the weights' gradients in every attack step, and drop them."""

    def train(self, mode=True):
        return super().train(mode).requires_grad_(mode)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data")
    parser.add_argument("out")
    parser.add_argument("--images", type=int, default=320_000)
    arguments = parser.parse_args()

    torch.manual_seed(0)
    train = advms.load_data(arguments.data).train
    member = advms.build_model("paper-cnn", train.x.shape[1:], 10)
    model = FrozenUnderAttack(member)
    optimizer = torch.optim.Adam(model.parameters())
    classifier = PyTorchClassifier(
        model, torch.nn.CrossEntropyLoss(), train.x.shape[1:], 10, optimizer, clip_values=(0, 1), device_type="cpu"
    )
    passes = torch.cat([torch.randperm(len(train)) for _ in range(arguments.images // len(train) + 1)])
    started, done = time.perf_counter(), 0
    for share, eps, learning_rate in STAGES:
        rows = passes[done : (done := done + round(share * arguments.images))]
        optimizer.param_groups[0]["lr"] = learning_rate
        trainer = AdversarialTrainerMadryPGD(classifier, 1, BATCH_SIZE, eps, eps / 4, 10, num_random_init=1)
        trainer.trainer.attacks[0].set_params(batch_size=BATCH_SIZE)
        trainer.fit(train.x[rows].numpy(), train.y[rows].numpy())
    print(f"{machine()}: {done:,} images in {time.perf_counter() - started:.0f} s")
    advms.save_pool(advms.Pool([member.eval().requires_grad_()]), arguments.out)
