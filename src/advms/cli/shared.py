"""Options and output that several commands share."""

import json
import os
import shlex
import sys
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, redirect_stdout
from typing import Any, TypeVar

import click

from advms.errors import AdvmsError

Command = TypeVar("Command", bound=Callable[..., Any])


def _find_modules_here(context: click.Context, option: click.Parameter, given: str | tuple[str, ...]) -> str | None:
    names = given if isinstance(given, str) else ",".join(given or ())
    # Unlike `python -m`, an installed command does not look for modules in the working directory.
    if ":" in names:
        sys.path.append(os.curdir)
    return names or None


def model_option(help: str, default: str | None = None, shown: str | None = None) -> Callable[[Command], Command]:
    defaults = [default] if default else []
    options: dict[str, Any] = {"default": defaults, "show_default": shown} if default or shown else {"required": True}
    return click.option("--model", multiple=True, callback=_find_modules_here, help=help, **options)


class CommaList(click.ParamType):  # type: ignore[type-arg]  # Older releases of click are not generic.
    name = "a,b,..."

    def __init__(self, kind: type) -> None:
        self._item = click.types.convert_type(kind)

    def convert(self, value: str, param: click.Parameter | None, ctx: click.Context | None) -> tuple[Any, ...]:
        return tuple(self._item.convert(part.strip(), param, ctx) for part in value.split(","))


def input_shape_option(default: str) -> Callable[[Command], Command]:
    help = "The shape of one input, with channels first: 3,32,32."
    return click.option("--input-shape", type=CommaList(int), show_default=default, help=help)


def worker_options(command: Command) -> Command:
    devices = "auto, cpu, cuda, cuda:N or mps. all, or a list such as cuda:0,cuda:1, runs one worker per device."
    cluster = click.option(
        "--cluster",
        metavar="ADDRESS",
        show_default="this machine",
        help="Run on this Ray cluster, whose nodes share --out.",
    )
    return click.option("--device", default="auto", help=devices)(cluster(command))


own_model_option = model_option(
    "package.module:function, if the pool has an architecture of your own. Repeat it per member if they differ.",
    shown="the model that the pool names",
)
decimal_option = click.option(
    "--decimal", metavar="MARK", show_default="from the cells", help="A table's decimal mark: . or ,"
)
bounds_option = click.option(
    "--bounds", metavar="LOW,HIGH", show_default="0,1 or the pool's", help="Of every feature of an array, or none."
)
device_option = click.option("--device", default="auto", help="auto, cpu, cuda, cuda:N or mps.")
precision_option = click.option(
    "--precision", default="auto", help="Of the gradients: auto, float32 or bfloat16. Verdicts do not use it."
)
json_option = click.option("--json", "as_json", is_flag=True, help="Print one JSON object instead of text.")
quiet_option = click.option("--quiet", is_flag=True, help="Show no progress.")


_DATA_OPTIONS = [
    click.option(
        "--data",
        required=True,
        callback=_find_modules_here,
        help="mnist, fashion-mnist, cifar10, fashion-sample; the path of image folders, a CSV or parquet table, or "
        "arrays; or package.module:function that returns a Dataset.",
    ),
    click.option(
        "--test-share",
        type=float,
        show_default="0.2, or the rows that the pool held out",
        help="The share of each class to test on, if the data has no test split.",
    ),
    click.option("--split-seed", type=int, show_default="0", help="Decides which rows are held out."),
    click.option(
        "--size",
        metavar="PIXELS",
        show_default="the pool's, the images' own if small and alike, or 64",
        help="Of image files: one side, or HEIGHTxWIDTH.",
    ),
    click.option("--label", metavar="COLUMN", show_default="label, or the pool's", help="A table's column of classes."),
    click.option(
        "--column",
        multiple=True,
        metavar="NAME:RULES",
        show_default="the pool's, or from the cells",
        help="A column's rules, in its own units: fixed, grow, shrink, free, whole, real, categorical, ignore, "
        "min=, max=, radius=. For example bytes:grow,max=1e6. May be repeated.",
    ),
    click.option(
        "--columns",
        metavar="FILE",
        show_default="none",
        help='A TOML file of rules, with lines such as port = "fixed".',
    ),
    decimal_option,
    click.option("--own-units", is_flag=True, help="Give the model a table's numbers unscaled."),
]


def data_options(command: Command) -> Command:
    """Add --data and the options for reading it, which `reading` takes out of the command's arguments."""
    for option in reversed(_DATA_OPTIONS):
        command = option(command)
    return command


def reading(options: dict[str, Any]) -> dict[str, Any]:
    """Remove the options of `load_data` from a command's, and return those that were given."""
    names = ("test_share", "split_seed", "size", "label", "columns", "decimal", "own_units")
    found = {name: options.pop(name) for name in names}
    if entries := options.pop("column"):
        from advms.data.tables import read_rules

        found["columns"] = rules = dict(read_rules(found["columns"]))
        for entry in entries:
            name, colon, words = entry.rpartition(":")
            if not colon:
                raise AdvmsError(f"--column takes NAME:RULES, such as port:fixed, not {entry!r}.")
            rules[name] = f"{rules[name]}, {words}" if name in rules else words
    return given(found)


def bounds_from(text: str | None) -> dict[str, Any]:
    """The `bounds` argument of a threat, if --bounds was given."""
    return {} if text is None else {"bounds": None if text.lower() == "none" else text.split(",")}


def tell(notes: Iterable[str], quiet: bool) -> None:
    from advms.report.summary import printable

    for note in () if quiet else notes:
        click.echo(printable(note), err=True)


def working() -> AbstractContextManager[Any]:
    """Whatever a user's model prints goes to standard error, which keeps the report clean."""
    return redirect_stdout(sys.stderr)


def report(as_json: bool, record: dict[str, Any], text: str) -> None:
    click.echo(json.dumps(record, indent=2) if as_json else text)


def command(*words: object) -> str:
    """A command that can be pasted into a shell."""
    return "  " + shlex.join(["advms", *map(str, words)])


def own_model(model: str) -> list[str]:
    """The words that a later command needs to load a pool of this model, or of these joined by commas."""
    from advms.models import is_named

    return [] if all(map(is_named, model.split(","))) else ["--model", model]


def this_command() -> str:
    """The running command with the arguments and options that the user gave."""
    context, words = click.get_current_context(), list[object]()
    for parameter in context.command.params:
        name = parameter.name or ""
        if context.get_parameter_source(name) is not click.core.ParameterSource.COMMANDLINE:
            continue
        value = context.params[name]
        for each in value if isinstance(value, tuple) else [value]:
            words += [parameter.opts[0]] * isinstance(parameter, click.Option) + [each] * (each is not True)
    return command(context.command.name, *words).strip()


def given(options: dict[str, Any]) -> dict[str, Any]:
    """The options that the user set, so that the library's own defaults apply to the rest."""
    return {name: value for name, value in options.items() if value is not None}
