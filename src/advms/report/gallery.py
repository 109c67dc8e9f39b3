"""A few inputs beside their adversarial examples, as plain values that a page can show."""

import base64
from collections import Counter
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from advms.data.images import encode_png, is_image_shape
from advms.evaluation.result import Result
from advms.evaluation.scoring import share_voting
from advms.pool import class_name

_MOST_EXAMPLES = 8
_LONGEST_SIDE = 160


def gallery(result: Result, x: Tensor, class_names: tuple[str, ...] | None) -> list[dict[str, Any]]:
    """The first images on which the attack cost the pool accuracy. Other inputs have no gallery."""
    if not is_image_shape(tuple(x.shape[1:])):
        return []
    evidence, probs = result.evidence, torch.tensor(result.probs)
    before, after = (share_voting(votes, result.labels) @ probs for votes in (evidence.clean_votes, evidence.votes))
    low, high = result.threat.bounds or (float(x.min()), float(x.max()))

    def shown(images: Tensor, votes: Tensor, row: int) -> dict[str, Any]:
        odds: Counter[int] = Counter()
        for answer, prob in zip(votes[row].mode(-1).values.tolist(), result.probs, strict=True):
            odds[answer] += prob  # type: ignore[assignment]
        answers = [(class_name(class_names, answer), prob) for answer, prob in odds.most_common(3) if prob]
        return {"image": _data_address((images[row] - low) / (high - low)), "answers": answers}

    return [
        {
            "row": row,
            "label": class_name(class_names, int(result.labels[row])),
            "clean": shown(x, evidence.clean_votes, row),
            "adversarial": shown(result.adversarial, evidence.votes, row),
        }
        for row in (after < before).nonzero()[:_MOST_EXAMPLES, 0].tolist()
    ]


def _data_address(image: Tensor) -> str:
    if (side := max(image.shape[1:])) > _LONGEST_SIDE:
        size = [max(1, length * _LONGEST_SIDE // side) for length in image.shape[1:]]
        image = functional.interpolate(image[None], size, mode="nearest")[0]
    content = encode_png((image * 255).round().clamp(0, 255).byte().cpu().numpy())
    return f"data:image/png;base64,{base64.b64encode(content).decode()}"
