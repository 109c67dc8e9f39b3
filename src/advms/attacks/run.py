"""Running one attack."""

import secrets
from typing import Any

import torch
from torch import Tensor, nn

from advms.attacks.arc import arc_search
from advms.attacks.loop import Record, climb
from advms.attacks.losses import aim_at, aim_away, loss_named
from advms.attacks.panel import Panel, borrow
from advms.attacks.presets import Attack, resolve_attack
from advms.attacks.rules import AnnealedSteps, AutoSteps, FixedSteps
from advms.attacks.sources import DrawingSource, Source
from advms.attacks.square import square_search, stripes
from advms.devices import Device
from advms.errors import AdvmsError
from advms.inputs import as_tensor, checked_labels
from advms.region import Region
from advms.seeds import generator_for
from advms.threat import Threat

_REPEATED_ROWS = 4


def attack(
    model: nn.Module,
    x: Any,
    y: Any,
    threat: Threat,
    attack: str | Attack = "pgd",
    *,
    targeted: bool = False,
    targets: Any = None,
    seed: int | None = None,
    device: Device = None,
    precision: str = "auto",
    **options: Any,
) -> Tensor:
    """Search for adversarial inputs. The model is left exactly as it was.

    Args:
        model: A `Pool`, or one module.
        x: The inputs, one per row, as a tensor or an array.
        y: Their true class numbers.
        threat: The inputs that the attacker may send.
        attack: "fgsm", "pgd", "cw-pgd", "apgd", "square", "arc", or an `Attack`.
        targeted: Aim each row at a random wrong class.
        targets: Aim at these classes instead: one for all rows, or one per row.
        seed: Makes the attack repeatable. The default is a fresh seed.
        device: Where to compute. The default is the best device.
        precision: Of the gradients: "auto", "float32" or "bfloat16".
        **options: Fields of `Attack` to replace, such as `steps=20` or `knowledge="eot"`.

    Returns:
        Float32 inputs inside the threat, with the shape and device of `x`.
    """
    plan = resolve_attack(attack, options, targeted or targets is not None)
    seed = secrets.randbits(48) if seed is None else seed
    lent = borrow(
        model, x, y, threat, steps=plan.gradients, seed=seed, device=device, precision=precision, judging=False
    )
    with lent as (panel, inputs, labels):
        aims = choose_targets(labels, panel.classes, targeted, targets, seed)
        found = torch.empty_like(inputs)
        for rows in panel.chunks(inputs):
            region, generator = panel.region(inputs[rows], threat), generator_for(seed, "attack", rows.start)
            found[rows] = run_attack(plan, panel, region, labels[rows], None if aims is None else aims[rows], generator)
        return found


def choose_targets(labels: Tensor, classes: int, targeted: bool, targets: Any, seed: int) -> Tensor | None:
    if targets is not None:
        given = as_tensor(targets, "targets")
        return checked_labels(
            given.expand(len(labels)) if given.numel() == 1 else given, len(labels), classes, "targets"
        )
    if targeted:
        return (labels + torch.randint(1, classes, labels.shape, generator=generator_for(seed, "targets"))) % classes
    return None


def run_attack(
    plan: Attack, panel: Panel, region: Region, labels: Tensor, targets: Tensor | None, generator: torch.Generator
) -> Tensor:
    """The attack's examples for one batch of checked rows."""
    labels = labels.to(panel.device)
    goal = aim_away(labels, panel.classes) if targets is None else aim_at(targets.to(panel.device), panel.classes)
    known = Source(panel, loss_named(plan.loss, targets is not None), goal, _known_weights(plan, panel, len(labels)))
    if region.threat.eps == 0:
        return region.centre
    if plan.rule not in ("auto", "square"):
        return _restart(plan, known, region, labels, generator)
    # These searches end at their first success, and an input that is already answered wrongly is one.
    rows = (~_lost_already(known, region.centre)).nonzero()[:, 0]
    if not len(rows):
        return region.centre
    return region.centre.index_copy(0, rows, _restart(plan, known.of_rows(rows), region[rows], labels[rows], generator))


def _lost_already(known: Source, x: Tensor) -> Tensor:
    """No row is, if a member is itself random: its wrong answer may have been bad luck."""
    first = known.read(x, gradient=False)
    some = first.complete.nonzero()[:_REPEATED_ROWS, 0]
    again = known.of_rows(some).read(x[some], gradient=False)
    is_steady = all(member.draws == 1 for member in known.panel.members)
    return first.complete & (is_steady and torch.allclose(first.margins[some], again.margins, rtol=1e-3))


def _restart(plan: Attack, known: Source, region: Region, labels: Tensor, generator: torch.Generator) -> Tensor:
    source = known
    if plan.knowledge in ("draw", "eot"):
        draws = plan.draws if plan.knowledge == "eot" else 1
        source = DrawingSource(known.panel, known.loss, known.goal, draws, generator)
    if plan.restarts == 1:
        return region.snap(_search(plan, source, region, labels, generator))
    worst = Record(region.centre)
    for _ in range(plan.restarts):
        found = region.snap(_search(plan, source, region, labels, generator))
        worst.see(found, known.read(found, worst.active, gradient=False))
    return worst.x


def _known_weights(plan: Attack, panel: Panel, rows: int) -> Tensor:
    count = len(panel.members)
    if plan.knowledge != "member":
        return panel.probs.expand(rows, count)
    if plan.member >= count:
        raise AdvmsError(f"There is no member {plan.member}: the pool's members are numbered 0 to {count - 1}.")
    return torch.eye(count, device=panel.device)[plan.member].expand(rows, count)


def _search(plan: Attack, source: Source, region: Region, labels: Tensor, generator: torch.Generator) -> Tensor:
    size = plan.step_length(region.threat.eps, region.threat.norm)
    if plan.rule == "arc":
        return arc_search(source, region, labels, plan.steps, size)

    def confirm(rows: Tensor, x: Tensor) -> Tensor:
        return source.of_rows(rows).read(region[rows].snap(x), gradient=False).complete

    if plan.rule == "square":
        return square_search(source, region, Record(stripes(region, generator), confirm), plan.steps, generator)
    start = region.sample(generator) if plan.random_start else region.centre
    if plan.rule == "auto":
        return climb(source, region, AutoSteps(region, plan.steps, size), start, plan.steps, Record(start, confirm))
    rule = FixedSteps(region, size) if plan.rule == "fixed" else AnnealedSteps(region, plan.steps, size)
    return climb(source, region, rule, start, plan.steps)
