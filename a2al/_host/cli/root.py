"""This is the top of the command: its first page of help, and the one place that prints a failure."""

import io
import sys
from collections.abc import Mapping, Sequence
from typing import Any, NoReturn

import click

from a2al import A2ALError, __version__
from a2al._host.cli import output
from a2al._host.cli.flags import Command, Group
from a2al._host.process import HostError

VERSION = {"version": __version__, "commit": ""}


class RootGroup(Group):
    """The `a2al` group itself, whose help lists the commands in titled sections."""

    def __init__(self, help: str, sections: Mapping[str, Sequence[click.Command]]) -> None:
        commands = [one for section in sections.values() for one in section]
        super().__init__(
            "a2al", commands, help=help, context_settings={"help_option_names": ["-h", "--help"]}
        )
        self._sections = sections
        click.version_option(__version__, message="a2al-node %(version)s")(self)

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        for title, commands in self._sections.items():
            lines = [(f"{one.name:9}", one.get_short_help_str(66)) for one in commands if not one.hidden]
            if lines:
                with formatter.section(title):
                    formatter.write_dl(lines)

    def main(self, *arguments: Any, **settings: Any) -> NoReturn:
        """Run the command and exit. A mistyped line exits with 1, not 2, as a2ald's scripts expect."""
        settings["standalone_mode"] = False
        if isinstance(sys.stdout, io.TextIOWrapper):  # `note poll` has taken its notes before it prints them
            sys.stdout.reconfigure(errors="backslashreplace")
        try:
            sys.exit(super().main(*arguments, **settings) or 0)
        except click.exceptions.NoArgsIsHelpError as error:
            error.show()
            sys.exit(1)
        except click.UsageError as error:
            reason = " ".join(error.format_message().split())
            if not reason.endswith((".", "?", "?)")):
                reason += "."
            _fail(f"{reason} See `{error.ctx.command_path if error.ctx else 'a2al'} --help`.")
        except click.ClickException as error:
            _fail(error.format_message(), error.exit_code)
        except click.Abort:
            _fail("Cancelled.")
        except UnicodeError as error:
            _fail(f"Some text cannot be encoded: {getattr(error, 'reason', error)}.")
        except OSError as error:
            _fail(f"{error.filename}: {error.strerror}." if error.filename else str(error))
        except (A2ALError, HostError) as error:
            _fail(str(error))


def _fail(reason: str, status: int = 1) -> NoReturn:
    output.warn(f"Error: {reason}")
    sys.exit(status)


@click.command(cls=Command)
def version() -> None:
    """Print this command's version."""
    output.done(VERSION, f"a2al-node {__version__}", __version__)


@click.command("help", cls=Command)
@click.argument("words", metavar="[COMMAND]...", nargs=-1)
def explain(words: tuple[str, ...]) -> None:
    """Explain a command."""
    context = click.get_current_context().find_root()
    for word in words:
        above = context.command
        if not isinstance(above, click.Group) or word not in above.commands:
            raise click.UsageError(f"No such command {word!r}.", context)
        context = click.Context(above.commands[word], context, word)
    click.echo(context.get_help())
