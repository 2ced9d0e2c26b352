"""The life of `shardline worker`: a supervisor of this host's ranks, with a log and probes. It never imports torch."""

import asyncio
import logging
import signal
from contextlib import suppress
from pathlib import Path

from shardline.contracts.worker import RankOptions
from shardline.errors import ConfigError, UnavailableError
from shardline.system.supervisor import Supervisor

log = logging.getLogger(__name__)

_TICK_SECONDS = 0.1
_ECHO_SECONDS = 5.0  # Ranks say the same things at about the same time.


def run(options: RankOptions, ready_file: Path | None, alive_file: Path | None) -> None:
    """Until a signal says to stop. Raises UnavailableError if the ranks are refused."""
    for flag, file in (("--ready-file", ready_file), ("--alive-file", alive_file)):
        try:
            if file and file.exists() and (file.stat().st_size or not file.is_file()):
                raise ConfigError(f"{flag} is {file}, which is not an empty file and would be removed. Choose another.")
            _mark(file, True)
            _mark(file, False)
        except OSError as error:
            raise ConfigError(f"{flag} is {file}, which cannot be written: {error.strerror}.") from error
    asyncio.run(_supervise(options, ready_file, alive_file))


async def _supervise(options: RankOptions, ready_file: Path | None, alive_file: Path | None) -> None:
    loop = asyncio.get_running_loop()
    recent: set[str] = set()
    signals: list[int] = []
    logged_refusals: set[str] = set()

    def note(text: str) -> None:
        if text not in recent:
            recent.add(text)
            loop.call_later(_ECHO_SECONDS, recent.discard, text)
            log.info("%s", text)

    def on_exit(slot: int, pid: int, ending: str) -> None:
        if not signals:
            log.warning("The rank in slot %d %s", slot, ending)

    def on_signal(number: int) -> None:
        signals.append(number)
        supervisor.leave()

    supervisor = Supervisor(options, on_exit, note)
    for number in (signal.SIGINT, signal.SIGTERM):
        loop.add_signal_handler(number, on_signal, number)
    supervisor.start()
    try:
        while not supervisor.finished and signals in ([], [signal.SIGTERM]):
            with suppress(OSError):  # A full disk should fail the probe, not the ranks.
                _mark(alive_file, True)
                _mark(ready_file, all(slot.holding for slot in supervisor.slots))
            if any(slot.holding for slot in supervisor.slots):  # Otherwise the reason comes with the exit.
                for reason in {slot.refusal for slot in supervisor.slots if slot.refusal} - logged_refusals:
                    logged_refusals.add(reason)
                    log.warning("Some of this worker's ranks are given up. %s", reason)
            await asyncio.sleep(_TICK_SECONDS)
    finally:
        await supervisor.end()
        for file in (ready_file, alive_file):
            with suppress(OSError):
                _mark(file, False)
    if refusal := next((slot.refusal for slot in supervisor.slots if slot.refusal), None):
        raise UnavailableError(f"This worker cannot serve {options.coordinator}. {refusal}")


def _mark(file: Path | None, present: bool) -> None:
    if file and present:
        file.touch()
    elif file:
        file.unlink(missing_ok=True)
