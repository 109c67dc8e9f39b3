"""The audit's stages, in order."""

import torch

from advms.evaluation.alone import Alone
from advms.evaluation.effort import Effort
from advms.evaluation.ledger import Ledger
from advms.evaluation.sanity import Tally
from advms.evaluation.together import Together
from advms.evaluation.trials import Hunt
from advms.progress import Advance


def audit(ledger: Ledger, effort: Effort, generator: torch.Generator, tally: Tally, advance: Advance) -> None:
    """Fill the ledger with the worst examples that this effort finds. `advance` takes shares of the work."""
    if ledger.region.threat.eps == 0:
        return
    hunt = Hunt(ledger, generator)
    members = hunt.panel.members
    for member in members:
        member.ignore_logit_scale()
    masked = any(member.masked for member in members)

    together = Together(hunt, effort)
    if len(members) > 1:
        together.rush()
    alone = Alone(hunt, effort)
    alone.screen()
    advance(0.3)
    tally.late_finds += alone.press()
    advance(0.25)
    tally.missed_by_gradients += (missed := alone.search_blind(masked))
    advance(0.05)
    if len(members) > 1:
        together.whittle()
        advance(0.15)
        tally.late_finds += together.press()
        if masked or missed:
            together.search_blind()
