"""What a caller asked of a reader."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import TypeVar

from advms.errors import AdvmsError, require_count
from advms.pool import PoolInfo
from advms.store.files import PathLike

Source = TypeVar("Source")

_OPTIONS_OF = {"tables": ("label", "columns", "decimal", "own_units"), "images": ("size",)}


@dataclass(frozen=True)
class Request:
    """The options of `load_data`. With `pool`, only the test rows are wanted, as that pool takes them."""

    label: str | None = None
    columns: Mapping[str, str] | PathLike | None = None
    decimal: str | None = None
    own_units: bool = False
    size: int | str | tuple[int, int] | None = None
    test_share: float | None = None
    split_seed: int = 0
    pool: PoolInfo | None = None

    def __post_init__(self) -> None:
        require_count("split_seed", self.split_seed, least=0)
        share = self.test_share
        if share is not None and not (
            isinstance(share, int | float) and (0 <= share < 1 or (self.pool and share == 1))
        ):
            raise AdvmsError(f"test_share is a share of the rows, from 0 to below 1, such as 0.2, not {share!r}.")

    def allow(self, *options: str) -> None:
        """Refuse the options that this kind of data has no use for."""
        for kind, names in _OPTIONS_OF.items():
            if unused := [name for name in names if getattr(self, name) and name not in options]:
                raise AdvmsError(f"The option {unused[0]} is for {kind} in files, and does not apply to this data.")

    def sources(self, train: Source, test: Source | None) -> tuple[Source, Source | None, "Request"]:
        """What has to be read. Beside a test split, a pool needs no training rows."""
        if test is not None and self.test_share is not None:
            raise AdvmsError("The data has a test split of its own, so test_share does not apply.")
        if test is not None and self.pool:
            return test, None, replace(self, test_share=1)
        return train, test, self
