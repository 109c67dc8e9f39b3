"""Options and output that several commands share."""

import json
import os
import shlex
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager, redirect_stdout
from typing import Any, TypeVar

import click

Command = TypeVar("Command", bound=Callable[..., Any])


def _find_models_here(context: click.Context, option: click.Parameter, models: tuple[str, ...]) -> str | None:
    # Unlike `python -m`, an installed command does not look for modules in the working directory.
    if any(":" in model for model in models):
        sys.path.append(os.curdir)
    return ",".join(models) or None


def model_option(help: str, default: str | None = None, required: bool = False) -> Callable[[Command], Command]:
    defaults = [default] if default else []
    return click.option(
        "--model", multiple=True, default=defaults, required=required, callback=_find_models_here, help=help
    )


def worker_options(command: Command) -> Command:
    devices = "auto, cpu, cuda, cuda:N or mps. all, or a list such as cuda:0,cuda:1, runs one worker per device."
    cluster = click.option("--cluster", metavar="ADDRESS", help="Run on this Ray cluster, whose nodes share --out.")
    return click.option("--device", default="auto", help=devices)(cluster(command))


own_model_option = model_option(
    "package.module:function, if the pool has an architecture of your own. Repeat it per member if they differ."
)
data_option = click.option(
    "--data", required=True, help="mnist, fashion-mnist, cifar10, fashion-sample, or the path of a data set."
)
device_option = click.option("--device", default="auto", help="auto, cpu, cuda, cuda:N or mps.")
precision_option = click.option(
    "--precision", default="auto", help="Of the gradients: auto, float32 or bfloat16. Verdicts do not use it."
)
json_option = click.option("--json", "as_json", is_flag=True, help="Print one JSON object instead of text.")
quiet_option = click.option("--quiet", is_flag=True, help="Show no progress.")


def working() -> AbstractContextManager[Any]:
    """Whatever a user's model prints goes to standard error, which keeps the report clean."""
    return redirect_stdout(sys.stderr)


def report(as_json: bool, record: dict[str, Any], text: str) -> None:
    click.echo(json.dumps(record, indent=2) if as_json else text)


def command(*words: object) -> str:
    """A command that can be pasted into a shell."""
    return "  " + shlex.join(["advms", *map(str, words)])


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
