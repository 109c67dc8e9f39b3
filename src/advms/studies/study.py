"""A study: which pools to train, and which cells to evaluate."""

import json
import tomllib
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from typing import Any, get_type_hints

from advms.attacks.presets import Attack
from advms.data.downloads import SOURCES
from advms.data.finding import SAMPLE
from advms.errors import AdvmsError, require_choice, require_count
from advms.evaluation.effort import Effort
from advms.evaluation.run import resolve_plan
from advms.models.compact import COMPACT, FULL
from advms.store.files import PathLike
from advms.studies.presets import PRESETS
from advms.studies.tables import Kinds, require_table, within
from advms.threat import NORMS, parse_radius
from advms.training.recipe import Recipe

_REQUIRED_AXES = ("training_radii", "members", "attack_radii")
_AXES: Kinds = dict.fromkeys((*_REQUIRED_AXES, "weights"), list)
_STUDY: Kinds = {
    **{"data": str | dict, "model": str, "norm": str, "bounds": list | str, **_AXES},
    **{"limit": int, "clean_limit": int, "seed": int, "precision": str, "training": dict, "attacks": list},
}
_TRAINING: Kinds = {name: kind for name, kind in get_type_hints(Recipe).items() if name != "seed"}
_DATA: Kinds = {
    **{"source": str, "test": str, "test_share": float, "split_seed": int, "size": int | str | list},
    **{"label": str, "columns": str | dict, "decimal": str, "own_units": bool},
}
_ATTACK_OPTIONS: Kinds = {
    **{"knowledge": str, "steps": int, "step_size": float | str, "restarts": int, "draws": int},
    **{"loss": str, "rule": str, "random_start": bool},
}
_ATTACK: Kinds = {"name": str, "label": str, "effort": str, "targeted": bool, **_ATTACK_OPTIONS, **_AXES}
_PATH_KEYS = ("source", "test", "columns")
_DEFAULTS = {"model": "auto", "norm": "linf", "bounds": [0, 1], "limit": 1000, "seed": 0, "precision": "auto"}


@dataclass(frozen=True)
class Cell:
    """One pool under one attack at one radius."""

    label: str
    plan: Attack | Effort
    targeted: bool
    training_radius: float
    members: int
    attack_radius: float
    weights: str


@dataclass(frozen=True)
class Study:
    """`settings` is what a study file holds, checked, and with its defaults filled in."""

    settings: dict[str, Any]
    cells: tuple[Cell, ...]

    @classmethod
    def read(cls, study: PathLike | Mapping[str, Any], budget: str, overrides: dict[str, str]) -> "Study":
        """`overrides` may replace the `model`, and the source of the `data`."""
        if isinstance(study, Mapping):
            return cls._checked(study, Path(), overrides)
        if isinstance(study, str) and study in PRESETS:
            return cls._checked(PRESETS[study](budget == "full"), Path(), overrides)
        path = Path(study).expanduser()
        if not path.is_file():
            raise AdvmsError(f"{path} is neither a study file nor one of the presets: {', '.join(PRESETS)}.")
        with within(path):
            try:
                settings = tomllib.loads(path.read_text(encoding="utf-8-sig"))
            except ValueError as error:
                raise AdvmsError(f"It is not TOML in UTF-8: {error}. Put a radius such as 8/255 in quotes.") from error
            return cls._checked(settings, path.parent, overrides)

    @classmethod
    def _checked(cls, given: Mapping[str, Any], base: Path, overrides: dict[str, str]) -> "Study":
        given = json.loads(json.dumps(dict(given), default=_plain))
        require_table(given, _STUDY, required=(*(["data"] * ("data" not in overrides)), *_REQUIRED_AXES))
        data: Any = given.get("data", {})
        data = moved_paths({"source": data} if isinstance(data, str) else data, lambda path: base / path, base)
        if "data" in overrides:
            # The study's test rows belong to the source that is being replaced.
            data = {key: value for key, value in data.items() if key != "test"} | {"source": overrides["data"]}
        settings: dict[str, Any] = {"data": None, **given}
        settings |= {key: value for key, value in _DEFAULTS.items() if key not in given}
        settings |= {"data": data, "model": overrides.get("model", settings["model"])}
        settings.setdefault("clean_limit", settings["limit"])
        settings.setdefault("weights", [FULL])
        settings.setdefault("attacks", ["audit"])
        require_choice("norm", settings["norm"], NORMS)
        for key, least in (("limit", 1), ("clean_limit", 1), ("seed", 0)):
            require_count(key, settings[key], least)
        with within("[data]"):
            require_table(data, _DATA, ("source",))
        with within("[training]"):
            require_table(settings.setdefault("training", {}), _TRAINING)
        return cls(settings, _cells(settings))

    @property
    def pool_sizes(self) -> dict[float, int]:
        """How many members each training radius needs."""
        return {cell.training_radius: cell.members for cell in sorted(self.cells, key=_pool_of)}


def moved_paths(data: Mapping[str, Any], move: Callable[[Path], PathLike], base: Path = Path()) -> dict[str, Any]:
    """The [data] table, with `move` applied to each relative path that exists under `base`."""

    def moved(value: Any) -> Any:
        if not isinstance(value, str) or value in (SAMPLE, *SOURCES) or not (base / value).exists():
            return value
        path = value if Path(value).is_absolute() else Path(move(Path(value))).as_posix()
        # A bare name would be taken for the public data set.
        return f"./{path}" if path in (SAMPLE, *SOURCES) else path

    return {key: moved(value) if key in _PATH_KEYS else value for key, value in data.items()}


def _plain(value: Any) -> Any:
    """What a study file could hold in place of a path, a range or a NumPy value."""
    if isinstance(value, Path | range):
        return str(value) if isinstance(value, Path) else list(value)
    if not hasattr(value, "tolist"):
        raise AdvmsError(f"A study cannot hold a {type(value).__name__}. Pass data= or model= to sweep instead.")
    return value.tolist()


def _cells(settings: dict[str, Any]) -> tuple[Cell, ...]:
    axes, cells, attacks = _axes(settings), list[Cell](), dict[str, object]()
    for number, entry in enumerate(settings["attacks"], start=1):
        with within(f"Attack {number}"):
            for cell in _cells_of(entry if isinstance(entry, dict) else {"name": entry}, axes):
                if attacks.setdefault(cell.label, (cell.plan, cell.targeted)) != (cell.plan, cell.targeted):
                    raise AdvmsError(f"Another attack is also called {cell.label!r}. Give each its own label.")
                cells.append(cell)
    return tuple(dict.fromkeys(cells))


def _cells_of(entry: dict[str, Any], axes: dict[str, list[Any]]) -> Iterator[Cell]:
    require_table(entry, _ATTACK, required=("name",))
    targeted, options = entry.get("targeted", False), {key: entry[key] for key in _ATTACK_OPTIONS if key in entry}
    plan = resolve_plan(entry["name"], entry.get("effort", "default"), options, targeted)
    own = _axes(entry)
    for key in ("training_radii", "members", "weights"):
        if not set(own.get(key, ())) <= set(axes[key]):
            raise AdvmsError(f"{key} may only narrow the study's own {key}.")
    if isinstance(plan, Attack):
        label = str(plan) + ", targeted" * targeted
    else:
        label = "Audit" if plan.name == "default" else f"Audit, {plan.name}"
    return (Cell(entry.get("label", label), plan, targeted, *point) for point in product(*(axes | own).values()))


def _axes(table: dict[str, Any]) -> dict[str, list[Any]]:
    for size in table.get("members", ()):
        require_count("Each of members", size)
    for kind in table.get("weights", ()):
        require_choice("weights", kind, (FULL, *COMPACT))
    return {
        key: sorted({parse_radius(value, f"values of {key}") if "radii" in key else value for value in table[key]})
        for key in _AXES
        if key in table
    }


def _pool_of(cell: Cell) -> tuple[float, int]:
    return cell.training_radius, cell.members
