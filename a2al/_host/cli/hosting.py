"""Running a host, stopping it, and reaching it by MCP."""

import logging
from functools import lru_cache
from pathlib import Path
from typing import Any

import anyio
import click

from a2al import A2ALError, DataDirInUse, Node
from a2al._host import locating
from a2al._host.cli import output
from a2al._host.cli.flags import FOLDER, Command, F, Group, flags
from a2al._host.underside import network

LOG_LEVELS = click.Choice(["debug", "info", "warning", "error"])


def _folder(context: click.Context, parameter: click.Parameter, path: Path | None) -> Path | None:
    return path and path.expanduser().absolute()


def own_folder() -> Path:
    """For a command that acts on a data folder, and so must not seem to obey `--api`."""
    if flags().api or flags().token:
        raise click.UsageError("This acts on a data folder's own host, so it takes no --api or --token.")
    return flags().folder


def host_options(function: F) -> F:
    """a2ald's flags are also taken with one dash."""
    options = [
        click.option(
            "--listen",
            "-listen",
            metavar="HOST:PORT",
            help="For other nodes.  [default: every interface, and the last port]",
        ),
        click.option(
            "--api-addr",
            "-api-addr",
            metavar="HOST:PORT",
            help="For REST, MCP and the page.  [default: 127.0.0.1:2121, if free]",
        ),
        click.option(
            "--bootstrap",
            "-bootstrap",
            metavar="SEEDS",
            help="`public`, or host:port and dns:NAME with commas, or `none`. It is remembered.",
        ),
        click.option(
            "--announce", metavar="HOST:PORT", help="Publish this address in place of those detected."
        ),
        click.option(
            "--files",
            type=FOLDER,
            callback=_folder,
            help="The one folder that tools may read and write. It is remembered.  [default: DATA_DIR/files]",
        ),
        click.option("--port-mapping", is_flag=True, help="Ask the router to forward the port."),
        click.option(
            "--require-token/--no-require-token",
            default=None,
            help="Demand the API's token from this machine's programs too. It is remembered.",
        ),
    ]
    for option in reversed(options):
        function = option(function)
    return function


def as_flags(options: dict[str, Any]) -> list[str]:
    """What `host_options` parsed, as they would be typed."""
    given = {
        f"--{name.replace('_', '-')}": value for name, value in options.items() if value not in (None, False)
    }
    if options.get("require_token") is False:
        given["--no-require-token"] = True
    return [
        word for flag, value in given.items() for word in ([flag] if value is True else [flag, str(value)])
    ]


def check(options: dict[str, Any]) -> None:
    """Refuse now what `run` would refuse later, where nobody is watching. Nothing is opened."""
    try:
        Node(
            own_folder(),
            bootstrap=_seeds(options["bootstrap"] or ""),
            listen=options["listen"] or ":0",
            announce=[options["announce"]] if options["announce"] else (),
        )
        if options["api_addr"] is not None:
            network.parse_address(options["api_addr"])
    except ValueError as error:
        raise click.ClickException(str(error)) from error


def _seeds(bootstrap: str) -> list[str]:
    return sorted(set(bootstrap.replace(",", " ").split()) - {"none"})


@click.command(cls=Command)
@host_options
@click.option(
    "--turn", envvar="A2AL_TURN", metavar="URL", help="turn:name:password@host. Better given as A2AL_TURN."
)
@click.option(
    "--api-token",
    "token",
    envvar="A2AL_API_TOKEN",
    help="In place of the random one in host.json.  [env: A2AL_API_TOKEN]",
)
@click.option(
    "--log-level",
    type=LOG_LEVELS,
    default="warning",
    show_default=True,
)
@click.option("--no-open-browser", "-no-open-browser", is_flag=True, expose_value=False, hidden=True)
def run(
    listen: str | None, bootstrap: str | None, announce: str | None, log_level: str, **options: Any
) -> None:
    """Host a node, with its REST API, MCP server and web page."""
    from a2al._host import running
    from a2al._host.host import Host

    def say_ready(host: Host) -> None:
        seeds = ", ".join(host.settings.bootstrap) or "none, so this is a private network; see --bootstrap"
        click.echo(f"API and page: {host.settings.api}\nNode: {host.node.address}\nSeeds: {seeds}")

    logging.basicConfig(format="%(asctime)s %(levelname)s %(name)s: %(message)s")
    logging.getLogger("a2al").setLevel(log_level.upper())
    seeds = None if bootstrap is None else _seeds(bootstrap)
    try:
        given = running.Options(
            own_folder(),
            listen=listen or ":0",
            bootstrap=seeds,
            announce=(announce,) if announce else (),
            **options,
        )
        anyio.run(running.run, given, say_ready)
    except (A2ALError, OSError, ValueError) as error:
        failure = click.ClickException(str(error))
        failure.exit_code = locating.IN_USE if isinstance(error, DataDirInUse) else 1  # type: ignore[misc]
        raise failure from error
    except KeyboardInterrupt:
        pass


@click.command(cls=Command)
def stop() -> None:
    """Stop the data folder's host. An MCP client that is still running starts it again at its next call."""
    found = locating.stop(folder := own_folder())
    said = f"Stopped process {found.pid}." if found else f"No host is running on {folder}."
    output.done({"stopped": found is not None}, said)


def tool_options(function: F) -> F:
    function = click.option(
        "--agent",
        metavar="NAME",
        help="Whom the messaging tools act as, made if need be. Peers see its name.  [default: default]",
    )(function)
    return click.option(
        "--tools",
        type=click.Choice(["all", "messaging"]),
        help="a2ald's tools, or eight for messages.  [default: all]",
    )(function)


@click.group(cls=Group, invoke_without_command=True, short_help="Serve MCP on standard input and output.")
@host_options
@tool_options
@click.pass_context
def mcp(context: click.Context, /, tools: str | None, agent: str | None, **options: Any) -> None:
    """Serve MCP on standard input and output, through the data folder's host.

    The host is started, with the flags given, if it is not running. It outlives this command.
    """
    if context.invoked_subcommand:
        return
    from a2al._host import proxy
    from a2al._host.refusals import Refusal

    def reach() -> locating.Found:
        return checked(locating.find(data_dir) or locating.start(data_dir, as_flags(options)))

    data_dir = own_folder()
    checked = lru_cache(1)(locating.Found.check)  # so that each host is warned of once
    try:
        reach()
        if options["bootstrap"] is not None and _seeds(options["bootstrap"]) != locating.seeds(data_dir):
            click.echo(
                "The host is running with other seeds. For --bootstrap to count, run `a2al stop`.", err=True
            )
        anyio.run(proxy.run, reach, agent or ("default" if tools == "messaging" else None))
    except Refusal as error:
        raise click.ClickException(str(error)) from error
