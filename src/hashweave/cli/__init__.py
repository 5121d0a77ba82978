"""The `hashweave` command. A command imports its machinery when it runs, so that `--help` need not."""

import gc
import sys
from typing import Annotated

import typer

from hashweave.cli.demo import demo
from hashweave.cli.doctor import doctor
from hashweave.cli.evaluate import evaluate
from hashweave.cli.export import export
from hashweave.cli.inspect import inspect
from hashweave.cli.options import StrictCommand, as_flag
from hashweave.cli.predict import predict
from hashweave.cli.recommend import recommend
from hashweave.cli.sweep import sweep
from hashweave.cli.train import train
from hashweave.errors import InputError, spelling_settings
from hashweave.terminal import printable
from hashweave.version import __version__

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)
for _command in (demo, train, evaluate, predict, recommend, inspect, sweep, export, doctor):
    app.command(cls=StrictCommand)(_command)


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"hashweave {__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    """Train ranking models and recommenders whose embeddings fit a memory budget."""


def main(arguments: list[str] | None = None) -> None:
    try:
        with spelling_settings(as_flag):
            app(arguments, prog_name="hashweave")
    except (InputError, OSError) as error:
        print(printable(f"error: {error}"), file=sys.stderr)
        sys.exit(1)
    finally:
        if arguments is None:
            gc.freeze()  # or Python spends half a second on torch's objects as it exits
