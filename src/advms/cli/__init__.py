"""The `advms` command. Each subcommand imports the library only when it runs, which keeps help quick."""

import pkgutil
import warnings
from typing import Any

import click

from advms.errors import AdvmsError
from advms.version import __version__

# Each module here, but `shared`, holds the command of its own name.
_MODULES = [module.name for module in pkgutil.iter_modules(__path__) if module.name != "shared"]


class _Commands(click.Group):
    def invoke(self, ctx: click.Context) -> Any:
        try:
            with warnings.catch_warnings():
                warnings.showwarning = lambda message, *_: click.echo(f"Warning: {message}", err=True)
                return super().invoke(ctx)
        except BrokenPipeError:  # click ends quietly on this.
            raise
        except (AdvmsError, OSError) as error:
            raise click.ClickException(str(error)) from error


@click.group(
    cls=_Commands,
    commands=[pkgutil.resolve_name(f"{__name__}.{name}:{name}") for name in _MODULES],
    context_settings={"help_option_names": ["-h", "--help"], "show_default": True, "max_content_width": 100},
)
@click.version_option(__version__, prog_name="advms")
def main() -> None:
    """Train, audit and use pools of adversarially trained classifiers that switch at random.

    Start with: advms demo
    """
