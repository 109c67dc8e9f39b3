"""Batch augmentation, and the choice of one that suits the data."""

import torch
from torch import Tensor
from torch.nn import functional

from advms.data.dataset import to_model_space
from advms.data.disk import Stored, chosen, pieces

AUGMENTATIONS = ("none", "flip", "shift", "flip-shift")
_FEWEST_EPOCHS_TO_SHIFT = 10
_SMALLEST_IMAGE_SIDE = 16


def choose_augmentation(stored: Stored, labels: Tensor, epochs: int) -> str:
    """Flip images whose classes look alike in a mirror, and shift them in runs long enough to overfit."""
    if stored.ndim != 4 or min(stored.shape[2:]) < _SMALLEST_IMAGE_SIDE:
        return "none"
    wanted = {"flip": _mirrors_keep_classes(stored, labels), "shift": epochs >= _FEWEST_EPOCHS_TO_SHIFT}
    return "-".join(name for name, used in wanted.items() if used) or "none"


def augment(images: Tensor, augmentation: str, generator: torch.Generator) -> Tensor:
    if "flip" in augmentation:
        flipped = torch.rand(len(images), 1, 1, 1, generator=generator).to(images.device) < 0.5
        images = torch.where(flipped, images.flip(3), images)
    if "shift" in augmentation:
        height, width = images.shape[2:]
        reach = max(1, min(height, width) // 14)
        windows = functional.pad(images, [reach] * 4, mode="replicate").unfold(2, height, 1).unfold(3, width, 1)
        top, left = torch.randint(2 * reach + 1, (2, len(images)), generator=generator)
        images = windows[torch.arange(len(images)), :, top, left]
    return images


def _mirrors_keep_classes(stored: Stored, labels: Tensor) -> bool:
    """Whether the classes' mean images differ mostly in ways that a mirror keeps. Digits' do not."""
    sample = slice(None, None, max(1, stored.shape.numel() // 2**25))
    _, classes, counts = labels[sample].unique(return_inverse=True, return_counts=True)
    sums, done = torch.zeros(len(counts), *stored.shape[1:]), 0
    for piece in pieces(chosen(stored, sample)):
        sums.index_add_(0, classes[done : done + len(piece)], to_model_space(piece).cpu())
        done += len(piece)
    means = sums / counts[:, None, None, None]
    contrasts = means - means.mean(0)
    lopsided = (contrasts - contrasts.flip(3)) / 2
    return bool(lopsided.square().sum() < 0.04 * contrasts.square().sum())
