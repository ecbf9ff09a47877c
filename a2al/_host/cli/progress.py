"""A bar on standard error, drawn only if a person is watching."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from a2al._host.cli import output
from a2al._host.cli.flags import flags

Moved = Callable[[int, int | None], None]
"""Takes the bytes so far, and the total if that is known."""


@contextmanager
def progress(label: str) -> Iterator[Moved]:
    """Until it is given a total, the bar only shows that time is passing."""
    if flags().quiet or not sys.stderr.isatty():
        yield lambda count, total: None
        return
    from rich import progress as bars
    from rich.console import Console

    columns = (
        bars.TextColumn("{task.description}", markup=False),
        bars.BarColumn(),
        bars.DownloadColumn(),
        bars.TransferSpeedColumn(),
        bars.TimeElapsedColumn(),
    )
    with bars.Progress(*columns, console=Console(stderr=True), transient=True, redirect_stdout=False) as bar:
        task = bar.add_task(output.harmless(label)[:32], total=None)
        yield lambda count, total: bar.update(task, completed=count, total=total)
