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


def _find_models_here(context: click.Context, option: click.Parameter, model: str | None) -> str | None:
    # Unlike `python -m`, an installed command does not look for modules in the working directory.
    if model and ":" in model:
        sys.path.append(os.curdir)
    return model


def model_option(help: str, default: str | None = None) -> Callable[[Command], Command]:
    return click.option("--model", default=default, callback=_find_models_here, help=help)


own_model_option = model_option("package.module:function, if the pool has an architecture of your own.")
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


def given(options: dict[str, Any]) -> dict[str, Any]:
    """The options that the user set, so that the library's own defaults apply to the rest."""
    return {name: value for name, value in options.items() if value is not None}
