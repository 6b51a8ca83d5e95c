"""The `longtail` command. Each subcommand imports what it needs when it runs, so help is quick."""

import sys
import warnings
from typing import NoReturn

import typer

from longtail.cli.demo import demo
from longtail.cli.evaluate import evaluate
from longtail.cli.export import export
from longtail.cli.inspect import inspect
from longtail.cli.predict import predict
from longtail.cli.ranks import let_the_leader_speak
from longtail.cli.serve import serve
from longtail.cli.train import train
from longtail.errors import LongtailError

app = typer.Typer(
    help="Train and serve recommendation models whose ids never stop growing.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)
for command in (demo, train, evaluate, predict, inspect, export, serve):
    app.command()(command)


def main() -> None:
    """Run the command line. A user's mistake ends in one message and exit status 2."""
    warnings.formatwarning = lambda message, *_, **__: f"warning: {message}\n"
    try:
        app(prog_name="longtail")
    except LongtailError as error:
        _fail(str(error))
    except OSError as error:
        _fail(f"{error.filename}: {error.strerror}" if error.filename else str(error))


def _fail(message: str) -> NoReturn:
    let_the_leader_speak()
    print(f"error: {message}", file=sys.stderr)
    sys.exit(2)
