"""PGD on a pretrained timm model at 224 pixels, beside torchattacks, on the CPU.

    python benchmarks/pretrained.py [--model resnet18.a1_in1k]

timm downloads the weights once. The images are crops of scikit-learn's two sample photos, labelled by
the model itself. torchattacks first gets its best batch size from a short trial.
"""

import argparse
from functools import partial

import torch
import torchattacks
from common import accuracy, alternate, machine, timed
from sklearn.datasets import load_sample_images

import advms

SIDE = 224
STEPS = 10
BATCH_SIZES = (2, 4, 8, 16)


def crops(count):
    photos = [torch.tensor(photo).permute(2, 0, 1) / 255 for photo in load_sample_images().images]
    corners = torch.randint(200, (count, 2), generator=torch.Generator().manual_seed(0)).tolist()
    return torch.stack([photos[n % 2][:, top:, 2 * left :][:, :SIDE, :SIDE] for n, (top, left) in enumerate(corners)])


def peer(model, x, y, eps, steps, size):
    attack = torchattacks.PGD(model, eps, eps / 4, steps)
    return torch.cat([attack(*batch) for batch in zip(x.split(size), y.split(size), strict=True)])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="resnet18.a1_in1k")
    parser.add_argument("--images", type=int, default=32)
    parser.add_argument("--eps", default="4/255")
    parser.add_argument("--runs", type=int, default=3)
    arguments = parser.parse_args()
    model = advms.build_model(f"timm:{arguments.model}", (3, SIDE, SIDE), 1000).eval().requires_grad_(False)
    x, threat = crops(arguments.images), advms.Threat(arguments.eps)
    y = model(x).argmax(1)

    trial = partial(peer, model, x[:16], y[:16], threat.eps, 1)
    size = min(BATCH_SIZES, key=lambda size: min(timed(partial(trial, size))[0] for _ in range(2)))
    options = {"steps": STEPS, "step_size": threat.eps / 4, "device": "cpu"}
    contenders = {
        "advms": partial(advms.attack, model, x, y, threat, **options),
        f"torchattacks, batches of {size}": partial(peer, model, x, y, threat.eps, STEPS, size),
    }
    results = alternate(contenders, arguments.runs)
    print(f"{machine()}\nPGD-{STEPS} on {arguments.model}, {len(x)} images, {threat}")
    for name, (seconds, found) in results.items():
        loss = torch.nn.functional.cross_entropy(model(found), y)
        print(
            f"  {name:28} {STEPS * len(x) / seconds:6.1f} gradients/s, advms {seconds / results['advms'][0]:.2f}x, "
            f"accuracy {accuracy([model], found, y):.1f}, mean loss {loss:.3f}"
        )
