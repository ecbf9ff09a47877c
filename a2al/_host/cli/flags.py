"""This module has the flags that may stand anywhere on the line, and the click classes that take them."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import click
import platformdirs
from attrs import define

from a2al._runtime.keys import keys_admin

F = TypeVar("F", bound=Callable[..., Any])


class _Path(click.Path):
    """A path that is not a key given in its place, which any later error about the path would repeat."""

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        try:
            keys_admin.check_path(
                value, param.name if param and param.name else "path", is_folder=self.dir_okay
            )
        except ValueError as error:
            self.fail(str(error), param, ctx)
        return super().convert(value, param, ctx)


class _FileToWrite(_Path):
    """A path to write to, which may not be `-`."""

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        if value == "-":
            self.fail("It takes a file, not standard output. For a file named -, give ./-", param, ctx)
        return super().convert(value, param, ctx)


FILE = _Path(dir_okay=False, path_type=Path)
FOLDER = _Path(file_okay=False, path_type=Path)
FILE_OR_FOLDER = _Path(path_type=Path)
FILE_TO_WRITE = _FileToWrite(dir_okay=False, path_type=Path)


@define
class Flags:
    """The common flags, as they were typed. The environment is asked only where one is missing."""

    api: str = ""
    token: str = ""
    data_dir: Path | None = None
    json: bool = False
    quiet: bool = False

    @property
    def folder(self) -> Path:
        given = self.data_dir or os.environ.get("A2AL_DATA_DIR") or platformdirs.user_data_dir("a2al-node")
        return Path(given).expanduser().absolute()


def flags() -> Flags:
    """Return the common flags of the command that is running."""
    found: Flags = click.get_current_context().meta.setdefault(__name__, Flags())
    return found


class NotEmpty(click.Option):
    """An option that refuses empty text. That comes from an unset variable, and would mean something else."""

    def type_cast_value(self, ctx: click.Context, value: Any) -> Any:
        if value == "":
            raise click.BadParameter("It is empty.", ctx, self)
        return super().type_cast_value(ctx, value)


class _CommonOption(NotEmpty):
    """A common flag. Each command and group has its own copy, and all of them write to the one `Flags`."""

    def __init__(self, name: str, *spellings: str, **settings: Any) -> None:
        def keep(context: click.Context, parameter: click.Parameter, value: object) -> None:
            if value:
                setattr(flags(), name, value)

        super().__init__([f"any_{name}", *spellings], expose_value=False, callback=keep, **settings)

    def type_cast_value(self, ctx: click.Context, value: Any) -> Any:
        if value == "" and self.name == "any_token":  # scripts pass it for a host that needs none
            return value
        return super().type_cast_value(ctx, value)


class Command(click.Command):
    """A command that takes the common flags."""

    def __init__(self, *arguments: Any, **settings: Any) -> None:
        super().__init__(*arguments, **settings)
        self.params += [
            _CommonOption("json", "--json", is_flag=True, help="Print the result as JSON."),
            _CommonOption("quiet", "--quiet", is_flag=True, help="Print only ids and what was asked for."),
            _CommonOption(
                "data_dir",
                "--data-dir",
                "-data-dir",
                type=FOLDER,
                help="The node's data folder.  [default: yours; env: A2AL_DATA_DIR]",
            ),
            _CommonOption(
                "api", "--api", metavar="URL", help="A host other than the folder's.  [env: A2AL_API]"
            ),
            _CommonOption("token", "--token", metavar="TOKEN", help="That host's token.  [env: A2AL_TOKEN]"),
        ]

    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        """List the options. Only the first page of help explains the common flags."""
        own = [
            one for one in self.get_params(ctx) if ctx.parent is None or not isinstance(one, _CommonOption)
        ]
        lines = [one.get_help_record(ctx) for one in own if isinstance(one, click.Option)]
        with formatter.section("Options"):
            formatter.write_dl([line for line in lines if line])
        if isinstance(self, click.Group):
            self.format_commands(ctx, formatter)
        if ctx.parent:
            formatter.write_paragraph()
            formatter.write_text("`a2al --help` explains --json, --quiet, --data-dir, --api and --token.")


class Group(Command, click.Group):
    """A group that takes the common flags, as do the commands and groups that it makes."""

    command_class = Command
    group_class = type  # click's way to say "this same class"


def together(*options: Callable[[F], F]) -> Callable[[F], F]:
    """Combine several options into one decorator."""

    def add(function: F) -> F:
        for option in reversed(options):
            function = option(function)
        return function

    return add


def aid_option(function: F) -> F:
    return click.option(
        "--aid", metavar="AGENT", help="A local agent's name or AID.  [default: the only one]"
    )(function)


def left_out(name: str, instead: str) -> click.Command:
    """Make a stand-in for one of a2ald's commands, which says what to use in its place."""

    def refuse() -> None:
        path = click.get_current_context().command_path
        raise click.ClickException(f"`{path}` is a part of a2ald that a2al-node leaves out. {instead}")

    anything = {"ignore_unknown_options": True, "allow_extra_args": True}
    return Command(name, anything, refuse, help=f"Left out. {instead}", hidden=True)
