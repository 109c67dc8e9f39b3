"""Checking the tables of a study file, so that every mistake names its key."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from types import UnionType
from typing import Any, get_args

from advms.errors import AdvmsError, require_choice

Kinds = Mapping[str, type | UnionType]

_KIND_NAMES = {int: "a whole number", float: "a number", str: "text", bool: "true or false"}
_KIND_NAMES |= {list: "a list", dict: "a table"}


def require_table(table: Mapping[str, Any], kinds: Kinds, required: tuple[str, ...] = ()) -> None:
    for key, value in table.items():
        require_choice("key", key, kinds)
        allowed = get_args(kinds[key]) or (kinds[key],)
        if type(value) not in allowed and not (type(value) is int and float in allowed):
            raise AdvmsError(f"{key} must be {' or '.join(_KIND_NAMES[kind] for kind in allowed)}, not {value!r}.")
        if isinstance(value, list) and not value:
            raise AdvmsError(f"{key} is an empty list.")
    for key in required:
        if key not in table:
            raise AdvmsError(f"The key {key} is missing.")


@contextmanager
def within(place: object) -> Iterator[None]:
    try:
        yield
    except AdvmsError as error:
        raise AdvmsError(f"{place}: {error}") from error
