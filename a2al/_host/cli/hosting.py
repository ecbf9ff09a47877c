"""These commands run a host, stop it and reach it by MCP, or print what makes another program do so.

Configuration for other programs is only printed, and never put in place.
"""

import logging
import os
import plistlib
import sys
from collections.abc import Callable, Sequence
from functools import lru_cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

import anyio
import click

from a2al import A2ALError, DataDirInUse
from a2al._host import process
from a2al._host.cli import output
from a2al._host.cli.client import in_flags
from a2al._host.cli.flags import FILE, FOLDER, Command, F, Group, NotEmpty, flags, left_out, together

if TYPE_CHECKING:
    from a2al._host.settings import RunOptions

KEY_VARIABLE = "A2AL_NETWORK_KEY"
KEY_FILE_BYTES_MAX = 4096
MAILBOX_BYTES_MIN = 70_000
SECRET_VARIABLES = {"turn": "A2AL_TURN", "token": "A2AL_API_TOKEN"}
RESETTABLE = [
    *("listen", "api-addr", "bootstrap", "network-key", "announce", "turn"),
    *("port-mapping", "shutdown-timeout", "files", "require-token", "log-level"),
    *("mailboxes", "mailbox-for", "mailbox-bytes"),
]

SERVICE_NAME = "a2al-node"
_SYSTEMD_UNIT = """\
[Unit]
Description=A2AL node

[Service]
ExecStart={line}
Restart=on-failure
RestartSec=5

[Install]
WantedBy=default.target"""


def _absolute(context: click.Context, parameter: click.Parameter, path: Path | None) -> Path | None:
    return path.expanduser().absolute() if path else None


def _listed(context: click.Context, parameter: click.Parameter, texts: tuple[str, ...]) -> str | None:
    """Join the values of a flag that may be repeated."""
    if any("" in map(str.strip, text.split(",")) for text in texts):
        raise click.BadParameter("One of its values is empty. To have none, give `none`.")
    return ",".join(texts) or None


def _size(context: click.Context, parameter: click.Parameter, text: str | None) -> int | None:
    if text is None:
        return None
    import pydantic  # slow to import

    try:
        size = int(pydantic.TypeAdapter(pydantic.ByteSize).validate_python(text))
    except pydantic.ValidationError:
        raise click.BadParameter(f"{text!r} is not a size. Write it like 500MB or 10GiB.") from None
    if size < MAILBOX_BYTES_MIN:
        raise click.BadParameter(
            f"{text!r} is {size:,} bytes, too few for one note. Write it like 500MB or 10GiB."
        )
    return size


def own_folder() -> Path:
    """Return the data folder, for a command that acts on it and so must not seem to obey `--api`."""
    if flags().api or flags().token:
        raise click.UsageError("This acts on a data folder's own host, so it takes no --api or --token.")
    return flags().folder


def _reset_option(names: list[str]) -> Callable[[F], F]:
    return click.option(
        "--reset",
        type=click.Choice(names),
        multiple=True,
        metavar="NAME",
        help=f"Put a remembered flag back to its default: {', '.join(names)}.",
    )


# a2ald's flags are also taken with one dash.
_public_options = together(
    click.option(
        "--listen",
        "-listen",
        cls=NotEmpty,
        metavar="HOST:PORT",
        help="For other nodes.  [default: every interface, and the last port]",
    ),
    click.option(
        "--api-addr",
        "-api-addr",
        cls=NotEmpty,
        metavar="HOST:PORT",
        help="For REST, MCP and the page.  [default: 127.0.0.1:2121, if free]",
    ),
    click.option(
        "--bootstrap",
        "-bootstrap",
        metavar="SEEDS",
        help="`public`, or host:port and dns:NAME with commas, or `none`.  [default: none]",
    ),
    click.option(
        "--network-key-file",
        cls=NotEmpty,
        type=FILE,
        callback=_absolute,
        help=f"A file with the key of a private network: 32 characters or more.  [env: {KEY_VARIABLE}]",
    ),
    click.option("--announce", metavar="HOST:PORT", help="Publish this address in place of those detected."),
    click.option(
        "--files",
        cls=NotEmpty,
        type=FOLDER,
        callback=_absolute,
        help="The one folder that tools may read and write.  [default: DATA_DIR/files]",
    ),
    click.option(
        "--port-mapping/--no-port-mapping", default=None, help="Ask the router to forward the port."
    ),
    click.option(
        "--shutdown-timeout",
        type=float,
        metavar="SECONDS",
        help="How long a stop waits for the calls in progress.  [default: 30]",
    ),
    click.option(
        "--mailboxes",
        multiple=True,
        callback=_listed,
        metavar="HOST:PORT",
        help="Up to three nodes that keep this one's mail and files, with commas.  [default: none]",
    ),
    click.option(
        "--mailbox-for",
        multiple=True,
        callback=_listed,
        metavar="AIDS",
        help="Keep mail and files for these agents, with commas, or `anyone` or `none`.  [default: none]",
    ),
    click.option(
        "--mailbox-bytes",
        metavar="SIZE",
        callback=_size,
        help="The most to keep for them, such as 500MB.  [default: 10GiB]",
    ),
    click.option(
        "--require-token/--no-require-token",
        default=None,
        help="Demand the API's token from your own programs too.",
    ),
    click.option(
        "--log-level", type=click.Choice(["debug", "info", "warning", "error"]), help="[default: warning]"
    ),
)


def host_options(function: F) -> F:
    """Add the flags of `a2al run` to a command that passes them on, and so takes no secret."""
    return _public_options(_reset_option(RESETTABLE)(function))


def as_flags(given: dict[str, Any]) -> list[str]:
    """Turn what `host_options` parsed back into the words that would be typed."""
    words = []
    for name, value in given.items():
        flag = name.replace("_", "-")
        if isinstance(value, bool):
            words.append(f"--{flag}" if value else f"--no-{flag}")
        elif isinstance(value, tuple):
            for one in value:
                words += [f"--{flag}", str(one)]
        elif value is not None:
            words += [f"--{flag}", str(value)]
    return words


def checked_options(given: dict[str, Any]) -> "RunOptions":
    """Return the host's flags, with the environment's secrets. What `run` would refuse is refused now."""
    from a2al._host.settings import RunOptions, setting_names

    fields: dict[str, Any] = {name: os.environ.get(one) or None for name, one in SECRET_VARIABLES.items()}
    fields |= {name: value for name, value in given.items() if value is not None}
    key_file = fields.pop("network_key_file", None)
    for name in fields.keys() & {"bootstrap", "mailboxes", "mailbox_for"}:
        fields[name] = sorted(set(fields[name].replace(",", " ").split()) - {"none"})
    if "files" in fields:
        fields["files"] = str(fields["files"])
    fields["reset"] = setting_names(fields.get("reset", ()))
    options = RunOptions(own_folder(), network_key=_network_key(key_file), key_file=key_file, **fields)
    try:
        if not options.settings().mailbox_for and "mailbox_bytes" in fields:
            raise ValueError("--mailbox-bytes has no effect without --mailbox-for.")
    except ValueError as error:
        source = "The key in --network-key-file" if key_file else f"The key in {KEY_VARIABLE}"
        raise click.ClickException(str(error).replace("`network_key` has", f"{source} has")) from error
    return options


def _network_key(path: Path | None) -> str | None:
    """Read the network key from its file, or else from the environment.

    An empty variable is a key that is too short. Taken for no key, it would leave the network open.
    """
    if path is None:
        key = os.environ.get(KEY_VARIABLE)
        return None if key is None else key.strip()
    try:
        with path.open("rb") as file:
            content = file.read(KEY_FILE_BYTES_MAX + 1)
        if len(content) <= KEY_FILE_BYTES_MAX:
            return content.decode("utf-8-sig").strip()
        reason = f"It is over {KEY_FILE_BYTES_MAX} bytes"
    except OSError as error:
        reason = error.strerror or type(error).__name__
    except UnicodeError:
        reason = "It is not UTF-8 text"
    # The path is not repeated, since it may be the key itself, given by mistake.
    raise click.ClickException(f"--network-key-file takes the path of a file with the key. {reason}.")


@click.command(cls=Command, short_help="Host a node, with its REST API, MCP server and web page.")
@_public_options
@click.option("--turn", metavar="URL", help="turn:name:password@host. Better given as A2AL_TURN.")
@click.option(
    "--api-token",
    "token",
    cls=NotEmpty,
    help="In place of the random one in host.json. Better given as A2AL_API_TOKEN.",
)
@_reset_option([*RESETTABLE, "api-token"])
@click.option("--no-open-browser", "-no-open-browser", is_flag=True, expose_value=False, hidden=True)
def run(**given: Any) -> None:
    """Host a node, with its REST API, MCP server and web page.

    The data folder remembers every flag, until it is given again or named in --reset.
    """
    from a2al._host import server
    from a2al._host.host import HostContext

    def say_ready(host: HostContext) -> None:
        seeds = (
            ", ".join(host.settings.bootstrap) or "none, so this is a network of your own; see --bootstrap"
        )
        lines = [f"API and page: {host.settings.api}", f"Node: {host.node.address}", f"Seeds: {seeds}"]
        if host.settings.network_key:
            lines.append("Network: private, for the nodes that have its key")
        if host.settings.mailbox_for:
            lines.append(f"Mailbox for: {', '.join(host.settings.mailbox_for)}")
        if remembered := options.remembered_flags(host.settings):
            lines.append(f"As last time: {' '.join(remembered)}")
        click.echo("\n".join(lines))

    logging.basicConfig(format="%(asctime)s %(levelname)s %(name)s: %(message)s")
    options = checked_options(given)
    logging.getLogger("a2al").setLevel(options.settings().log_level.upper())
    try:
        anyio.run(server.run, options, say_ready)
    except (A2ALError, OSError, ValueError) as error:
        advice = " If that is a host, `a2al stop` closes it." if isinstance(error, DataDirInUse) else ""
        failure = click.ClickException(in_flags(str(error)) + advice)
        failure.exit_code = process.IN_USE if isinstance(error, DataDirInUse) else 1  # type: ignore[misc]
        raise failure from error
    except KeyboardInterrupt:
        pass


@click.command(cls=Command)
def stop() -> None:
    """Stop the data folder's host. An MCP client that is still running starts it again at its next call."""
    folder = own_folder()
    found = process.stop(folder)
    sentence = f"Stopped process {found.pid}." if found else f"No host is running on {folder}."
    output.done({"stopped": found is not None}, sentence)


def tool_options(function: F) -> F:
    function = click.option(
        "--agent",
        cls=NotEmpty,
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
def mcp(context: click.Context, /, tools: str | None, agent: str | None, **given: Any) -> None:
    """Serve MCP on standard input and output, through the data folder's host.

    The host is started, with the flags given, if it is not running. It outlives this command. A running
    host takes up --require-token, and any other flag that it does not obey is refused.
    """
    if context.invoked_subcommand:
        return
    from a2al._host.api import mcp_server
    from a2al._host.errors import Refusal

    def find_host() -> process.RunningHost:
        return checked(process.find(options.data_dir) or process.start(options.data_dir, words, variables))

    @lru_cache(1)  # so that each host is checked, and warned of, once
    def checked(host: process.RunningHost) -> process.RunningHost:
        host.check()
        if options.require_token and options.unmet() == ["require-token"]:
            process.require_token(host)
        if unmet := options.unmet():
            raise process.HostError(
                f"The running host, process {host.pid}, has another setting for {', '.join(unmet)}. "
                "Run `a2al stop` and try again, or leave that out."
            )
        return host

    messaging = messaging_agent(tools, agent)
    options = checked_options(given)
    words = as_flags(given | {"network_key_file": None})  # which may be a pipe, and can be read only once
    variables = {KEY_VARIABLE: options.network_key} if options.network_key else {}
    try:
        find_host()
        anyio.run(mcp_server.run_proxy, find_host, messaging)
    except Refusal as error:
        raise click.ClickException(str(error)) from error


def messaging_agent(tools: str | None, agent: str | None) -> str | None:
    """Return the agent that the messaging tools act as, or None for a2ald's tools."""
    if agent and tools == "all":
        raise click.UsageError("--agent is for the messaging tools, so it cannot go with `--tools all`.")
    if agent:
        return agent
    return "default" if tools == "messaging" else None


def _command_line(command: str, given: dict[str, Any], **more: str | None) -> list[str]:
    """Return the words that run a command with the flags given.

    They name this interpreter by its full path, since whatever runs them has another PATH and working folder.
    """
    options = checked_options(given)
    _check_secrets_are_remembered(options)
    words = as_flags({"data_dir": options.data_dir, **given, **more})
    return [sys.executable, "-P", "-m", "a2al", command, *words]


def _check_secrets_are_remembered(options: "RunOptions") -> None:
    """Fail or warn for each secret in the environment that the data folder does not remember.

    Secrets are never printed, so the host will have them only if its folder does.
    """
    unmet = options.unmet()
    if options.network_key and not options.key_file and "network-key" in unmet:
        raise click.ClickException(
            f"{KEY_VARIABLE} is never printed, so that host would have no key, or another. "
            "Put the key in a file, and give --network-key-file."
        )
    for variable, flag, value in [
        ("A2AL_TURN", "turn", options.turn),
        ("A2AL_API_TOKEN", "api-token", options.token),
    ]:
        if value and flag in unmet:
            output.warn(f"{variable} is never printed. Start `a2al run` with it once, and it is remembered.")


@mcp.command("print")
@host_options
@tool_options
@click.pass_context
def print_entry(context: click.Context, /, **options: Any) -> None:
    """Print the entry for an MCP host's configuration, with the flags given."""
    before = context.parent.params if context.parent else {}
    given = before | {name: one for name, one in options.items() if one is not None}
    given["reset"] = (*before.get("reset", ()), *options["reset"])
    tools = given.pop("tools", None)
    agent = given.pop("agent", None)
    messaging_agent(tools, agent)
    program, *arguments = _command_line("mcp", given, tools=tools, agent=agent)
    output.print_json({"mcpServers": {"a2al": {"command": program, "args": arguments}}})


mcp.add_command(left_out("add", "`a2al mcp print` gives the entry for you to put in place."))


@click.group(cls=Group)
def service() -> None:
    """Have systemd or launchd keep the host running."""


@service.command("print")
@click.option("--kind", type=click.Choice(["systemd", "launchd"]), help="[default: this system's]")
@host_options
def print_unit(kind: str | None, **options: Any) -> None:
    """Print a unit that runs `a2al run` with the flags given."""
    words = _command_line("run", options)
    if not kind and sys.platform == "win32":
        raise click.ClickException("Windows has neither systemd nor launchd. Name one with `--kind`.")
    kind = kind or ("launchd" if sys.platform == "darwin" else "systemd")
    if any(output.harmless(word) != word for word in words):
        raise click.ClickException("A path or a flag has a control character, which a unit cannot hold.")
    if kind == "systemd":
        unit = _systemd(words)
        path = f"~/.config/systemd/user/{SERVICE_NAME}.service"
        advice = f"{path}, and run `systemctl --user enable --now {SERVICE_NAME}`"
    else:
        unit = _launchd(words)
        advice = (
            f"~/Library/LaunchAgents/{SERVICE_NAME}.plist, and give that to `launchctl bootstrap gui/$UID`"
        )
    if output.is_for_people({"kind": kind, "unit": unit}):
        click.echo(unit)
        output.hint(f"Save this as {advice}.")


def _systemd(words: Sequence[str]) -> str:
    """Return a systemd unit. systemd expands `%` in every word, and `$` in all but the program's path."""
    program, *arguments = (
        '"' + word.replace("\\", "\\\\").replace('"', '\\"').replace("%", "%%") + '"' for word in words
    )
    return _SYSTEMD_UNIT.format(line=" ".join([program, *(word.replace("$", "$$") for word in arguments)]))


def _launchd(words: Sequence[str]) -> str:
    job = {
        "Label": SERVICE_NAME,
        "ProgramArguments": words,
        "RunAtLoad": True,
        "KeepAlive": {"SuccessfulExit": False},
        "StandardErrorPath": str(own_folder() / process.LOG_NAME),
    }
    return plistlib.dumps(job).decode().rstrip()


for _name in ("install", "uninstall", "start", "stop", "status"):
    service.add_command(left_out(_name, "`a2al service print` gives a unit for systemctl or launchctl."))
