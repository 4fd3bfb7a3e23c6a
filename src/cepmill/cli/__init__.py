"""The `cepmill` command. Its modules import the library inside their commands, to start at once."""

import atexit
import gc
import logging
import sys

import typer

from cepmill import __version__
from cepmill.cli import catalogue, evaluate, export, run, show, store
from cepmill.pipeline.errors import CepmillError

app = typer.Typer(
    name="cepmill",
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)
app.command()(show.demo)
app.command()(run.run)
app.command()(run.plan)
app.command()(export.export)
app.command()(show.report)
app.command()(evaluate.evaluate)
app.command()(evaluate.experiment)
app.command()(catalogue.stages)
app.command()(catalogue.recipes)
app.add_typer(store.app, name="store")


def _show_version(asked: bool) -> None:
    if asked:
        print(f"cepmill {__version__}")
        raise typer.Exit


@app.callback()
def _root(
    version: bool = typer.Option(
        False, "--version", callback=_show_version, is_eager=True, help="Show the version."
    ),
) -> None:
    """Turn speech corpora into noise-robust features. Start with `cepmill demo`."""


class _ToStandardError(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        print(self.format(record), file=sys.stderr)  # looked up each time: the bar redirects it


_MESSAGES = _ToStandardError(logging.WARNING)


def main() -> None:
    """Run the command. Exit status: 0 done, 1 some utterances failed, 2 a wrong call or input."""
    logging.getLogger("cepmill").addHandler(_MESSAGES)
    # Imports make a great many objects and no garbage. Searching them is a third of a short run.
    gc.set_threshold(50_000)
    atexit.register(gc.freeze)
    try:
        app(prog_name="cepmill")
    except CepmillError as error:
        print(f"cepmill: {error}", file=sys.stderr)
        sys.exit(2)
