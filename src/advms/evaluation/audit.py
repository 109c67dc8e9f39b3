"""The audit's stages, in order."""

import torch

from advms.evaluation.alone import Alone
from advms.evaluation.effort import Effort
from advms.evaluation.ledger import Ledger
from advms.evaluation.sanity import Tally
from advms.evaluation.together import Together
from advms.evaluation.trials import Hunt
from advms.progress import Advance


def audit(
    ledger: Ledger, effort: Effort, generator: torch.Generator, tally: Tally, advance: Advance, done_alone: Tally | None
) -> None:
    """Fill the ledger with the worst examples that this effort finds. `advance` takes shares of the work.

    With `done_alone`, the ledger already holds the examples against each member alone.
    """
    hunt = Hunt(ledger, generator)
    members = hunt.panel.members
    for member in members:
        member.ignore_logit_scale()
    masked = any(member.masked for member in members)

    together = Together(hunt, effort)
    if len(members) > 1:
        together.rush()
    if done_alone is None:
        alone = Alone(hunt, effort)
        alone.screen()
        advance(0.3)
        tally.late_finds += alone.press()
        advance(0.25)
        tally.missed_by_gradients += alone.search_blind(masked)
        advance(0.05)
    if len(members) > 1:
        together.whittle()
        advance(0.15)
        tally.late_finds += together.press()
        if masked or (done_alone or tally).missed_by_gradients:
            together.search_blind(masked)
