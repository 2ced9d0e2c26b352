"""The `shardline` command. Each subcommand imports what it needs only when it runs, to keep --help quick."""

import argparse
import logging
import sys
from collections.abc import Callable
from importlib.util import find_spec
from itertools import pairwise

from shardline.cli.batch import batch
from shardline.cli.bench import bench
from shardline.cli.chat import chat
from shardline.cli.command_line import parse_command
from shardline.cli.doctor import doctor
from shardline.cli.plan import plan
from shardline.cli.serve import coordinator, serve
from shardline.cli.status import status
from shardline.cli.tune import tune
from shardline.cli.worker import worker
from shardline.errors import ConfigError, ShardlineError
from shardline.system import background
from shardline.system.logs import configure_logging

_ALL: list[Callable[..., None]] = [serve, chat, plan, status, coordinator, worker, batch, bench, doctor, tune]
COMMANDS = {command.__name__: command for command in _ALL}


def run(words: list[str]) -> None:
    """Run a command line. Raises ShardlineError or SystemExit."""
    has_server = find_spec("shardline.coordinator") is not None
    if words and (command := COMMANDS.get(words[0])):
        if not has_server and command is not chat:
            raise ConfigError(
                f"`{words[0]}` needs the server, and only the client is installed. "
                "Run `pip uninstall shardline-client`, and then `pip install .` in a clone of Shardline."
            )
        return command(**parse_command(command, words[1:]))
    from importlib.metadata import distributions

    installed = distributions(name="shardline" if has_server else "shardline-client")
    version = next((each.version for each in installed), "(not installed)")
    parser = argparse.ArgumentParser("shardline", description="Shardline: a distributed LLM inference server.")
    parser.add_argument("--version", action="version", version=f"shardline {version}")
    listing = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for name, command in COMMANDS.items():
        listing.add_parser(name, help=command.__doc__)
    parser.parse_args(words[:1] or ["--help"])


def main() -> None:
    # A command learns its format only once every flag is valid, which is too late for the error about one that is not.
    words = " ".join(sys.argv[1:]).replace("=", " ").replace("_", "-").split()
    configure_logging("json" if ("--log-format", "json") in pairwise(words) else "text")
    try:
        run(sys.argv[1:])
        sys.exit(0)
    except ShardlineError as error:
        logging.getLogger(__name__).error("%s", error)
        background.exit_now_if_busy(1)
        sys.exit(1)
    except SystemExit as ending:
        background.exit_now_if_busy(ending.code if isinstance(ending.code, int) else 1)
        raise
