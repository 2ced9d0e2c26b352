"""Progress bars on stderr. They show nothing unless it is a terminal."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich import progress
from rich.console import Console


class _Console(Console):
    def show_cursor(self, show: bool = True) -> bool:
        """Never hide it: Ctrl-C abandons a download, whose bar would then not bring it back."""
        return False


@contextmanager
def byte_progress(description: str) -> Iterator[Callable[[int, int], None]]:
    """Yields a function that takes the bytes done and their total. The bar appears on its first call."""
    if not sys.stderr.isatty():
        yield lambda done, total: None
        return
    with progress.Progress(
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(),
        progress.DownloadColumn(),
        progress.TransferSpeedColumn(),
        progress.TimeRemainingColumn(),
        console=_Console(stderr=True),
        transient=True,
    ) as bar:
        task = bar.add_task(description, visible=False)
        yield lambda done, total: bar.update(task, completed=done, total=total or None, visible=True)
