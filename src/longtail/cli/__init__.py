"""The `longtail` command. Each subcommand imports what it needs when it runs, so help is quick."""

from longtail.cli import pid1  # noqa: F401  # First, since the others take 0.2 s.

# isort: split

import sys
import warnings
from typing import Annotated, Any, NoReturn, TextIO

import typer
from typer.core import TyperCommand

from longtail import __version__
from longtail.cli.compare import compare
from longtail.cli.demo import demo
from longtail.cli.evaluate import evaluate
from longtail.cli.explain import explain
from longtail.cli.export import export
from longtail.cli.inspect import inspect
from longtail.cli.output import let_the_leader_speak
from longtail.cli.predict import predict
from longtail.cli.recommend import recommend, similar
from longtail.cli.serve import serve
from longtail.cli.train import train
from longtail.cli.versions import rollback, versions
from longtail.cpus import confine
from longtail.errors import LongtailError
from longtail.urls import redacted

# A server may lack them.
_FOR_TRAINING = ("jinja2", "onnx", "onnxscript", "safetensors", "tomli_w", "torch")


class _Command(TyperCommand):
    def collect_usage_pieces(self, ctx: Any) -> list[str]:
        """Lists the arguments as the manual does. Typer would add braces, and a second `...`."""
        arguments = [one for one in self.params if one.param_type_name == "argument"]
        return ["[OPTIONS]", *(str(one.metavar) for one in arguments)]


app = typer.Typer(
    help="Train and serve recommendation models whose ids never stop growing.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)
_MODELS = (demo, train, evaluate, explain, compare, predict, recommend, similar, inspect)
for command in (*_MODELS, export, serve, versions, rollback):
    app.command(cls=_Command)(command)


def _print_version(asked: bool) -> None:
    if asked:
        print(f"longtail {__version__}")
        raise typer.Exit


@app.callback()
def _options(
    context: typer.Context,
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Show the version and exit.")
    ] = False,
) -> None:
    if context.invoked_subcommand not in ("train", "serve"):  # Those add their own flags.
        confine()


class _Redacting:
    """A stream that shows no URL's secret, even in a traceback or in a library's own message."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def write(self, text: str) -> int:
        self._stream.write(redacted(text) if isinstance(text, str) else text)
        return len(text)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


def main() -> None:
    """Run the command line. A user's mistake ends in one message and exit status 2."""
    warnings.formatwarning = lambda message, *_, **__: f"warning: {message}\n"
    sys.stderr = sys.stderr and _Redacting(sys.stderr)
    try:
        app(prog_name="longtail")
    except LongtailError as error:
        _fail(str(error))
    except OSError as error:
        _fail(f"{error.filename}: {error.strerror}" if error.filename else str(error))
    except ModuleNotFoundError as error:
        if (package := str(error.name).partition(".")[0]) not in _FOR_TRAINING:
            raise
        _fail(
            f"{package} is not installed, so this Longtail can only read bundles; name a bundle, "
            "or install Longtail with all its dependencies"
        )


def _fail(message: str) -> NoReturn:
    let_the_leader_speak()
    print(f"error: {message}", file=sys.stderr)
    sys.exit(2)
