"""This module does the command's printing. All text passes through `harmless`, whoever wrote it."""

import errno
import io
import json
import os
import stat
import sys
import unicodedata
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from datetime import datetime
from typing import Any

import click

from a2al._host.cli.flags import flags

LAST_COLUMN_MIN = 24
_UNSEEN = {"Cc", "Cf", "Cs", "Zl", "Zp"}  # controls, bidi and other format marks, surrogates, separators
_JOINERS = "\u200c\u200d"  # emoji and several scripts need them, and they move nothing

ProgressCallback = Callable[[int, int | None], None]
"""Takes the bytes so far, and the total if that is known."""


def harmless(text: str, *, keep: str = "") -> str:
    """Spell out whatever could steer a terminal, or hide or reorder what it shows."""
    if text.isprintable():
        return text
    return "".join(
        one.encode("unicode_escape").decode()
        if unicodedata.category(one) in _UNSEEN and one not in keep + _JOINERS
        else one
        for one in text
    )


def as_text(value: object) -> str:
    """Format a value of a result for a person."""
    match value:
        case None:
            return ""
        case bool():
            return "yes" if value else "no"
        case list() | tuple():
            return ", ".join(map(as_text, value))
        case dict():
            return json.dumps(value, ensure_ascii=False)
    return str(value)


def say(line: object) -> None:
    click.echo(harmless(as_text(line)))


def warn(line: str) -> None:
    click.echo(harmless(line), err=True)


def hint(line: str) -> None:
    """Print advice for a person, on standard error, unless `--quiet` or `--json` was given."""
    if not (flags().quiet or flags().json):
        warn(line)


def print_json(value: object) -> None:
    """Print a value as JSON. That is all printable ASCII, and so harmless as it is."""
    click.echo(json.dumps(value, indent=2))


def flush() -> None:
    """Return once all that was printed has left the process, and is on disk if it goes to a file.

    Otherwise raise `OSError`. Some file systems report a full disk only when they sync.
    """
    if sys.stdout is None:  # to which click prints nothing, and says nothing
        raise OSError(errno.EBADF, os.strerror(errno.EBADF), "Standard output")
    sys.stdout.flush()
    try:
        descriptor = sys.stdout.fileno()
    except io.UnsupportedOperation:
        return
    if stat.S_ISREG(os.fstat(descriptor).st_mode):
        try:
            os.fsync(descriptor)
        except OSError as error:
            if error.errno not in (errno.EINVAL, errno.ENOTSUP):  # a file system that cannot sync
                raise


def is_for_people(result: object, quietly: Iterable[object] | None = None) -> bool:
    """Print what `--json` or `--quiet` asks for, or else return True for the caller to print the result.

    `quietly` has the lines for `--quiet`. With None, all is essential, and `--quiet` changes nothing.
    """
    if flags().json:
        print_json(result)
    elif flags().quiet and quietly is not None:
        for line in quietly:
            say(line)
    else:
        return True
    return False


def done(result: object, sentence: str, *quietly: object) -> None:
    """Report a change: by `sentence`, by `result` for `--json`, or by `quietly` for `--quiet`."""
    if is_for_people(result, quietly):
        say(sentence)


def show(result: Mapping[str, Any]) -> None:
    """Print a result whose own field names say enough."""
    if is_for_people(result):
        fields({name: value for name, value in result.items() if name != "pending"})


def fields(values: Mapping[str, object]) -> None:
    """Print names and values in two columns. Empty values are left out."""
    texts = {name: as_text(value) for name, value in values.items()}
    shown = {name: text for name, text in texts.items() if text}
    width = max(map(len, shown), default=0)
    for name, text in shown.items():
        say(f"{name:{width}}  {text}")


def message(heading: str, text: str) -> None:
    """Print a message. Each line of the text is indented, so that none can pass for the next heading."""
    say(heading)
    if not text:
        return
    for line in text.replace("\r\n", "\n").split("\n"):
        say(f"  | {line.expandtabs(4)}")


def table(headings: Sequence[str], rows: Iterable[Sequence[object]], *, empty: str) -> None:
    """Print a table, or the hint `empty` if it has no rows.

    Only the last column wraps, and only on a terminal, so that ids can be copied whole.
    """
    cells = [[harmless(as_text(cell)) for cell in row] for row in rows]
    if not cells:
        return hint(empty)
    widths = [max(map(len, column)) for column in zip(headings, *cells, strict=True)]
    if sys.stdout.isatty():
        return _draw(headings, cells)
    for row in [headings, *cells]:
        click.echo("  ".join(map(str.ljust, row, widths)).rstrip())
    return None


def _draw(headings: Sequence[str], cells: Sequence[Sequence[str]]) -> None:
    from rich.cells import cell_len
    from rich.console import Console
    from rich.table import Column, Table
    from rich.text import Text

    *fixed, last = [max(map(cell_len, column)) for column in zip(headings, *cells, strict=True)]
    columns = [*(Column(name, no_wrap=True) for name in headings[:-1]), Column(headings[-1], overflow="fold")]
    drawn = Table(*columns, box=None, pad_edge=False)
    console = Console()
    for row in cells:
        drawn.add_row(*map(Text, row))  # a Text is never read as markup
    console.width = max(console.width, sum(fixed) + 2 * len(fixed) + min(last, LAST_COLUMN_MIN))
    console.print(drawn)


def body(data: bytes) -> None:
    """Print a response's body: untouched to a pipe or a file, and made harmless for a terminal."""
    if not sys.stdout.isatty():
        click.echo(data, nl=False)
    elif text := data.decode(errors="backslashreplace").replace("\r\n", "\n"):
        click.echo(harmless(text, keep="\n\t").removesuffix("\n"))


def who(aid: str, names: Mapping[str, str]) -> str:
    """Format an AID with its name. The AID comes first, since a name may be a peer's own choice."""
    return f"{aid} ({names[aid]})" if aid in names else aid


def when(unix_s: float) -> str:
    """Format a time in the local zone. It is clamped, since a peer's clock may say anything."""
    return datetime.fromtimestamp(min(max(unix_s, 86400), 2**37)).isoformat(" ", "seconds")


def counted(number: int, noun: str) -> str:
    """Format a number with its noun, in the singular or the plural."""
    return f"1 {noun}" if number == 1 else f"{number:,} {noun}s"


@contextmanager
def progress(label: str) -> Iterator[ProgressCallback]:
    """Draw a bar on standard error, if a person is watching, and yield the function that moves it.

    Until it is given a total, the bar only shows that time is passing.
    """
    if flags().quiet or not sys.stderr.isatty():
        yield lambda count, total: None
        return
    import rich.progress
    from rich.console import Console

    columns = (
        rich.progress.TextColumn("{task.description}", markup=False),
        rich.progress.BarColumn(),
        rich.progress.DownloadColumn(),
        rich.progress.TransferSpeedColumn(),
        rich.progress.TimeElapsedColumn(),
    )
    with rich.progress.Progress(
        *columns, console=Console(stderr=True), transient=True, redirect_stdout=False
    ) as bar:
        task = bar.add_task(harmless(label)[:32], total=None)
        yield lambda count, total: bar.update(task, completed=count, total=total)
