"""Studies that have names, as the settings that a study file would hold."""

from typing import Any

from advms.attacks.presets import PAPER_ATTACKS
from advms.data.finding import SAMPLE

BUDGETS = ("reduced", "full")


def _demo(full: bool) -> dict[str, Any]:
    return {
        "data": SAMPLE,
        "training_radii": [0, 0.05, 0.1],
        "members": [1, 2, 3],
        "attack_radii": [0.05, 0.1],
        "limit": 100,
        "clean_limit": 1000,
        "training": {"epochs": 2, "steps": 1, "batch_size": 32},
        "attacks": ["audit", *(_paper_attack("pgd", knowledge, 10) for knowledge in ("draw", "eot"))],
    }


def _paper_mnist(full: bool) -> dict[str, Any]:
    training = {"epochs": 30, "steps": 20} if full else {"epochs": 2, "steps": 3}
    return _paper("mnist", [0, 0.2, 0.3] if full else [0, 0.2], [0.1, 0.2, 0.25, 0.3], training, full)


def _paper_cifar10(full: bool) -> dict[str, Any]:
    radii: list[Any] = [f"{levels}/255" for levels in (2, 4, 6, 8)]
    training = {"epochs": 40, "steps": 7} if full else {"epochs": 3, "steps": 1}
    return _paper("cifar10", [0, *radii[:3]], radii, training, full)


def _paper(
    data: str, training_radii: list[Any], attack_radii: list[Any], training: dict[str, int], full: bool
) -> dict[str, Any]:
    """PGD and the audit cover every pool. The rest only compares AdvMS with its two parts."""
    steps, parts = 100 if full else 20, {"training_radii": training_radii[:2], "members": [1, 5]}
    attacks = [
        _paper_attack(name, knowledge, steps) | ({} if name == "pgd" else parts) for name, knowledge in PAPER_ATTACKS
    ]
    audits = [{"name": "audit", "attack_radii": attack_radii[-1:]}, {"name": "audit", **parts}]
    return {
        "data": data,
        "model": "paper-cnn",
        "training_radii": training_radii,
        "members": [1, 2, 3, 4, 5] if full else [1, 2, 5],
        "attack_radii": attack_radii,
        "limit": 2000 if full else 300,
        "clean_limit": 10000,
        "training": {"recipe": "paper", **training},
        "attacks": [*attacks, *(["audit"] if full else audits)],
    }


def _paper_attack(name: str, knowledge: str, steps: int) -> dict[str, Any]:
    label = f"{name.upper()}, {'white-box' if knowledge == 'draw' else 'EOT'}"
    attack = {"name": name, "label": label, "knowledge": knowledge, "targeted": True}
    return attack if name == "fgsm" else attack | {"steps": steps}


PRESETS = {"demo": _demo, "paper-mnist": _paper_mnist, "paper-cifar10": _paper_cifar10}
