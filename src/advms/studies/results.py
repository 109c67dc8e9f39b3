"""`results.json`: what a finished sweep measured, and which weights it measured."""

import json
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from advms.errors import AdvmsError
from advms.models.compact import FULL
from advms.report.records import Record
from advms.store.files import PathLike
from advms.store.formats import read_document, stamped

RESULTS_NAME = "results.json"
FORMAT, FORMAT_VERSION = "advms-study", 2


@dataclass(frozen=True)
class TrainedPool:
    """The members trained at one radius, or a compact copy of them. `folder` is relative to the study's."""

    training_radius: float
    folder: str
    sha256: list[str]
    weights: str = FULL


@dataclass(frozen=True)
class StudyResults:
    """What a sweep found.

    Attributes:
        settings: The study, with its defaults filled in.
        pools: The members behind the records, for each training radius and kind of weights.
        records: One for each pool, attack and attack radius.
        notes: What the data's reader chose or left out, and members whose training went wrong.
    """

    settings: dict[str, Any]
    pools: tuple[TrainedPool, ...]
    records: tuple[Record, ...]
    notes: tuple[str, ...]

    def to_dict(self) -> dict[str, Any]:
        """Plain values, ready for JSON."""
        return stamped(FORMAT, FORMAT_VERSION, asdict(self))

    def encoded(self) -> bytes:
        return (json.dumps(self.to_dict(), indent=1) + "\n").encode()


def load_results(path: PathLike) -> StudyResults:
    """Read the results of the last sweep that finished in a folder."""
    file = Path(path).expanduser() / RESULTS_NAME
    if not file.is_file():
        raise AdvmsError(f"There is no finished sweep in {file.parent}: {file} does not exist.")
    with read_document(file, FORMAT, FORMAT_VERSION, "a sweep's results") as content:
        pools = tuple(TrainedPool(**pool) for pool in content["pools"])
        records = tuple(map(Record.from_dict, content["records"]))
        return StudyResults(dict(content["settings"]), pools, records, tuple(content["notes"]))
