"""`config.json`: the description of a pool folder."""

import json
import re
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

from advms.columns import TableSchema
from advms.errors import AdvmsError
from advms.models.compact import COMPACT
from advms.pool import PoolInfo
from advms.store.files import write_atomically
from advms.store.formats import read_document, stamped
from advms.threat import Threat

FORMAT = "advms-pool"
FORMAT_VERSION = 2
CONFIG_NAME = "config.json"


@dataclass(frozen=True)
class MemberEntry:
    file: str
    sha256: str
    architecture: dict[str, Any] | None
    history: dict[str, Any] | None = None
    compact: str | None = None

    def __post_init__(self) -> None:
        if not re.fullmatch(r"[\w-]+\.safetensors", self.file):
            raise ValueError(f"{self.file!r} is not a safetensors file inside the folder")
        if self.compact not in (None, *COMPACT):
            raise ValueError(f"{self.compact!r} is not a kind of compact weights")


@dataclass
class PoolConfig:
    input_shape: tuple[int, ...] | None
    class_names: tuple[str, ...] | None
    threat: Threat | None
    training: dict[str, Any] | None
    planned_members: int
    probs: tuple[float, ...] | None = None
    members: list[MemberEntry] = field(default_factory=list)
    table: TableSchema | None = None

    def __post_init__(self) -> None:
        self.table = self.table or (self.threat.table if self.threat else None)

    @property
    def info(self) -> PoolInfo:
        histories = tuple(entry.history for entry in self.members if entry.history)
        return PoolInfo(self.input_shape, self.class_names, self.threat, self.training, histories, self.table)

    def write(self, folder: Path) -> None:
        content = stamped(FORMAT, FORMAT_VERSION, asdict(replace(self, threat=None, table=None)))
        content["threat"] = self.threat and replace(self.threat, table=None).to_dict()
        content["table"] = self.table and self.table.to_dict()
        write_atomically(folder / CONFIG_NAME, (json.dumps(content, indent=2) + "\n").encode())

    @classmethod
    def read(cls, folder: Path) -> "PoolConfig":
        path = folder / CONFIG_NAME
        if not path.is_file():
            raise AdvmsError(f"There is no pool at {folder}: {path} does not exist.")
        with read_document(path, FORMAT, FORMAT_VERSION, "a pool's description") as content:
            table = TableSchema.from_dict(content["table"]) if content.get("table") else None
            return cls(
                input_shape=_optional_tuple(content["input_shape"], int),
                class_names=_optional_tuple(content["class_names"], str),
                threat=content["threat"] and Threat(**content["threat"], table=table),
                training=content["training"] and dict(content["training"]),
                planned_members=int(content["planned_members"]),
                probs=_optional_tuple(content["probs"], float),
                members=[MemberEntry(**member) for member in content["members"]],
                table=table,
            )


def _optional_tuple(values: list[Any] | None, kind: type) -> tuple[Any, ...] | None:
    return None if values is None else tuple(map(kind, values))
