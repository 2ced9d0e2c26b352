"""Running a command line in this process."""

import io
from contextlib import redirect_stdout
from typing import NamedTuple

from shardline.cli import COMMANDS, run
from shardline.cli.command_line import parse_command
from shardline.errors import ShardlineError


class Outcome(NamedTuple):
    exit_code: int
    stdout: str
    exception: ShardlineError | None = None


def invoke(words):
    with redirect_stdout(io.StringIO()) as output:
        try:
            run(words)
        except ShardlineError as error:
            return Outcome(1, output.getvalue(), error)
        except SystemExit as ending:
            return Outcome(ending.code, output.getvalue())
    return Outcome(0, output.getvalue())


def arguments_of(command, *words):
    """What the command would be called with, its settings spread among the rest."""
    arguments = parse_command(COMMANDS[command], list(words))
    return vars(arguments.pop("settings")) | arguments
