"""The public ways to evaluate a pool."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from torch import nn

from advms.attacks.panel import with_column_rules
from advms.attacks.presets import PAPER_ATTACKS, PRESETS, Attack, resolve_attack
from advms.devices import Device
from advms.errors import AdvmsError, require_choice
from advms.evaluation.effort import EFFORTS, Effort
from advms.evaluation.job import Evaluation
from advms.evaluation.journal import Journal
from advms.evaluation.result import Result
from advms.inputs import checked_inputs
from advms.store.files import PathLike
from advms.threat import Threat, parse_radius


def evaluate(
    model: nn.Module,
    x: Any,
    y: Any,
    threat: Threat,
    attack: str | Attack = "audit",
    *,
    effort: str = "default",
    targeted: bool = False,
    targets: Any = None,
    seed: int = 0,
    resume: PathLike | None = None,
    device: Device = None,
    precision: str = "auto",
    progress: bool | None = None,
    **options: Any,
) -> Result:
    """Measure exact clean and robust accuracy. The model is left exactly as it was.

    Args:
        model: A `Pool`, or one module.
        x: The inputs, one per row, as a tensor or an array.
        y: Their true class numbers.
        threat: The inputs that the attacker may send.
        attack: "audit", or one attack as `advms.attack` takes it.
        effort: Of the audit: "quick", "default" or "thorough".
        targeted: Aim a named attack at a random wrong class per row, and report its success rate.
        targets: Aim at these classes instead: one for all rows, or one per row.
        seed: Decides the search's random choices.
        resume: A folder that keeps finished parts of the work. The same call then resumes after a kill.
        device: Where to compute. The default is the best device.
        precision: Of the search: "auto", "float32" or "bfloat16". Verdicts use the model as it is.
        progress: Show a progress bar. The default shows it on a terminal.
        **options: Fields of a named `Attack` to replace, such as `steps=20` or `knowledge="eot"`.
    """
    plan = resolve_plan(attack, effort, options, targeted or targets is not None)
    evaluation = Evaluation(plan, threat, seed, device, precision, progress, targeted, targets)
    return evaluation.run(model, x, y, Journal(resume, model))


def robustness_curve(
    model: nn.Module,
    x: Any,
    y: Any,
    threat: Threat,
    radii: Iterable[float | str],
    attack: str | Attack = "audit",
    *,
    effort: str = "default",
    seed: int = 0,
    resume: PathLike | None = None,
    device: Device = None,
    precision: str = "auto",
    progress: bool | None = None,
    **options: Any,
) -> list[Result]:
    """Evaluate at each of `radii` in place of the threat's own, smallest first.

    Each radius starts from the examples of the one before, so robust accuracy never rises.
    The other arguments are those of `evaluate`.
    """
    threat = with_column_rules(threat, model, x)
    plan = resolve_plan(attack, effort, options, targeted=False)
    threats = [replace(threat, eps=eps) for eps in sorted(set(map(parse_radius, radii)))]
    if not threats:
        raise AdvmsError("A curve needs at least one radius.")
    checked_inputs(x, threats[-1])
    journal, results = Journal(resume, model), list[Result]()
    for each in threats:
        earlier = results[-1].evidence if results else None
        results.append(Evaluation(plan, each, seed, device, precision, progress).run(model, x, y, journal, earlier))
    return results


def paper_attacks(
    model: nn.Module, x: Any, y: Any, threat: Threat, *, steps: int = 100, **options: Any
) -> list[Result]:
    """The AdvMS paper's six targeted attacks: FGSM, PGD and CW-PGD, each white-box and with EOT.

    `steps` applies to PGD and CW-PGD. `options` go to `evaluate`.
    """
    plans = [replace(PRESETS[name], knowledge=knowledge) for name, knowledge in PAPER_ATTACKS]
    plans = [plan if plan.name == "fgsm" else replace(plan, steps=steps) for plan in plans]
    return [evaluate(model, x, y, threat, plan, targeted=True, **options) for plan in plans]


def resolve_plan(attack: str | Attack, effort: str, options: dict[str, Any], targeted: bool) -> Attack | Effort:
    require_choice("effort", effort, EFFORTS)
    if not isinstance(attack, Attack):
        require_choice("attack", attack, ["audit", *PRESETS])
    if attack != "audit":
        if effort != "default":
            raise AdvmsError("effort belongs to the audit. Give a named attack more steps or restarts instead.")
        return resolve_attack(attack, options, targeted)
    if unused := [*options, *["targeted"] * targeted]:
        raise AdvmsError(f"The audit takes no {', '.join(unused)}. Name an attack, such as pgd, to set that.")
    return EFFORTS[effort]
