"""The `shardline` command. Each subcommand imports what it needs only when it runs, to keep --help quick."""

import logging
import sys
from itertools import pairwise
from typing import Annotated

import typer

from shardline.cli.batch import batch
from shardline.cli.bench import bench
from shardline.cli.chat import chat
from shardline.cli.doctor import doctor
from shardline.cli.flags import ServeCommand
from shardline.cli.plan import plan
from shardline.cli.serve import coordinator, serve
from shardline.cli.status import status
from shardline.cli.tune import tune
from shardline.cli.worker import worker
from shardline.errors import ShardlineError
from shardline.system import background
from shardline.system.logs import configure_logging

app = typer.Typer(
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,  # Rich's tables cut long flags short in a narrow terminal.
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)
app.command(cls=ServeCommand)(serve)
app.command(cls=ServeCommand)(coordinator)
app.command()(worker)
app.command(cls=ServeCommand)(plan)
app.command()(doctor)
app.command()(chat)
app.command()(status)
app.command(cls=ServeCommand)(batch)
app.command()(bench)
app.command()(tune)


def _print_version(wanted: bool) -> None:
    if wanted:
        from importlib.metadata import PackageNotFoundError, version

        try:
            print("shardline", version("shardline"))
        except PackageNotFoundError:
            print("shardline (not installed)")
        raise typer.Exit


@app.callback()
def _common_options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    """Shardline: a distributed LLM inference server."""


def main() -> None:
    # A command learns its format only once every flag is valid, which is too late for the error about one that is not.
    words = " ".join(sys.argv[1:]).replace("=", " ").replace("_", "-").split()
    configure_logging("json" if ("--log-format", "json") in pairwise(words) else "text")
    try:
        app(sys.argv[1:], prog_name="shardline")
    except ShardlineError as error:
        logging.getLogger(__name__).error("%s", error)
        background.exit_now_if_busy(1)
        sys.exit(1)
    except SystemExit as ending:
        background.exit_now_if_busy(ending.code if isinstance(ending.code, int) else 1)
        raise
