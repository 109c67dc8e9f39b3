"""What advms raises and warns with."""

from collections.abc import Iterable
from difflib import get_close_matches


class AdvmsError(ValueError):
    """A problem that the user can fix. The message names the cause."""


class AdvmsWarning(UserWarning):
    """The work finished, but its outcome is not what the user is likely to expect."""


def require_choice(what: str, value: object, choices: Iterable[str]) -> None:
    choices = list(choices)
    if value not in choices:
        near = get_close_matches(str(value).lower(), choices, n=1)
        hint = f" Did you mean {near[0]!r}?" if near else ""
        raise AdvmsError(f"Unknown {what} {value!r}. Choose from: {', '.join(choices)}.{hint}")


def require_count(what: str, value: object, least: int = 1) -> None:
    if isinstance(value, bool) or not hasattr(value, "__index__") or value.__index__() < least:
        raise AdvmsError(f"{what} must be a whole number of at least {least}, not {value!r}.")
