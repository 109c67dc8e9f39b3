"""What a user says about a table's columns, and how columns are found by name."""

import math
import re
from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass, replace
from difflib import get_close_matches
from fnmatch import fnmatchcase

from advms.errors import AdvmsError, require_choice

_WORDS = {
    **dict.fromkeys(("free", "fixed", "grow", "shrink"), "change"),
    **dict.fromkeys(("whole", "real", "categorical", "ignore"), "kind"),
}
_NUMBERS = ("min", "max", "radius")
_MOST_NAMES_SHOWN = 8


@dataclass(frozen=True)
class Rules:
    """One column's stated rules, in its own units. None leaves a matter to the default."""

    change: str | None = None
    kind: str | None = None
    min: float | None = None
    max: float | None = None
    radius: float | None = None

    @classmethod
    def parse(cls, text: str, column: str) -> "Rules":
        """From words such as "grow, whole, max=100"."""
        if not isinstance(text, str):
            raise AdvmsError(f'The rules of column {column!r} must be text such as "grow, max=100", not {text!r}.')
        stated: dict[str, str | float] = {}
        for part in filter(str.strip, text.lower().split(",")):
            word, equals, number = map(str.strip, part.partition("="))
            require_choice(f"rule for column {column!r}:", word, _NUMBERS if equals else _WORDS)
            field = word if equals else _WORDS[word]
            if field in stated:
                raise AdvmsError(f"The rules of column {column!r} contradict each other: {text!r}.")
            stated[field] = _number(word, number, column) if equals else word
        return cls(**stated)  # type: ignore[arg-type]

    def under(self, other: "Rules") -> "Rules":
        """These rules, except where `other` says something."""
        return replace(self, **{name: value for name, value in vars(other).items() if value is not None})

    def __str__(self) -> str:
        stated = {name: value for name, value in asdict(self).items() if value is not None}
        return ", ".join(f"{name}={value!r}" if name in _NUMBERS else value for name, value in stated.items())


def rules_by_name(stated: Mapping[str, str], names: Iterable[str]) -> dict[str, Rules]:
    """Each column's rules. Patterns with * and ? apply in order, and a column's own entry after them."""
    keys = {name_key(name): name for name in names}
    found = dict.fromkeys(keys.values(), Rules())
    for pattern in sorted(stated, key=lambda pattern: name_key(pattern) in keys):
        key, rules = name_key(pattern), Rules.parse(stated[pattern], pattern)
        matches = [keys[key]] if key in keys else [name for own, name in keys.items() if fnmatchcase(own, key)]
        if not matches:
            raise AdvmsError(f"There are rules for {pattern!r}, but no such column. {name_hint(pattern, found)}")
        for name in matches:
            found[name] = found[name].under(rules)
    return found


def name_key(name: object) -> str:
    """What is left of a column's name without its letter case and its choice of spaces or underscores."""
    return re.sub(r"[\s_]+", " ", str(name).casefold()).strip()


def name_hint(wanted: str, names: Iterable[str]) -> str:
    keys = {name_key(name): name for name in names}
    near = get_close_matches(name_key(wanted), keys, n=1)
    if near or not keys:
        return f"Did you mean {keys[near[0]]!r}?" if near else "It has no other columns."
    # The label is often the last of many columns.
    *others, last = keys.values()
    return f"The columns are {listed(others)}, then {last[:60]!r}." if others else f"The only column is {last[:60]!r}."


def listed(names: Iterable[str]) -> str:
    names = list(names)
    more = len(names) - _MOST_NAMES_SHOWN
    return ", ".join(repr(name[:60]) for name in names[:_MOST_NAMES_SHOWN]) + (f" and {more:,} more" * (more > 0))


def _number(word: str, text: str, column: str) -> float:
    try:
        number = float(text)
    except ValueError:
        number = math.nan
    if math.isnan(number) or (word == "radius" and not 0 <= number < math.inf):
        wanted = "a finite number of at least 0" if word == "radius" else "a number"
        raise AdvmsError(f"The {word} of column {column!r} must be {wanted}, not {text!r}.")
    return number
