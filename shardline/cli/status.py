"""`shardline status`: a running server's gangs, queue and speed."""

import json
import sys
import time
from contextlib import suppress
from typing import Annotated

from shardline.cli.chat import ApiKey, CaFile
from shardline.config.flags import Flag
from shardline.errors import ShardlineError

_REFRESH_SECONDS = 1


def status(
    url: Annotated[str, Flag("The server's HTTP address.")] = "http://127.0.0.1:8000",
    as_json: Annotated[bool, Flag("Print one snapshot as JSON.", name="--json")] = False,
    api_key: ApiKey = None,
    ca_file: CaFile = None,
) -> None:
    """Show a running server's gangs, queue and speed."""
    from rich.console import Console
    from rich.live import Live

    from shardline.status.source import StatusSource
    from shardline.status.view import render

    source = StatusSource(url, api_key, ca_file)
    latest = source.fetch()
    if as_json:
        print(json.dumps(latest, indent=2))
    elif not sys.stdout.isatty():
        time.sleep(_REFRESH_SECONDS)  # Rates take two snapshots.
        Console(width=200).print(render(source.fetch(), latest))
    else:
        with suppress(KeyboardInterrupt), Live(render(latest, None), auto_refresh=False) as live:
            while True:
                time.sleep(_REFRESH_SECONDS)
                try:
                    earlier, latest = latest, source.fetch()
                    live.update(render(latest, earlier), refresh=True)
                except ShardlineError as error:  # The server may be restarting, so keep watching.
                    live.update(render(latest, None, problem=str(error)), refresh=True)
