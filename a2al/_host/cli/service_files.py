"""Text for other programs' configuration. It is printed, and never put in place."""

import plistlib
import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import click

from a2al._host import process
from a2al._host.cli import hosting, output
from a2al._host.cli.flags import Command, Group, left_out

if TYPE_CHECKING:
    from a2al._host.options import Options

LABEL = "a2al-node"
_UNIT = """\
[Unit]
Description=A2AL node

[Service]
ExecStart={line}
Restart=on-failure
RestartSec=5

[Install]
WantedBy=default.target"""


def _command_line(command: str, given: dict[str, Any], **more: str | None) -> list[str]:
    """By this interpreter's full path, since whatever runs it has another PATH and working folder."""
    options = hosting.checked_options(given)
    _check_secrets_are_remembered(options)
    words = hosting.as_flags({"data_dir": options.data_dir, **given, **more})
    return [sys.executable, "-P", "-m", "a2al", command, *words]


def _check_secrets_are_remembered(options: "Options") -> None:
    """Those in this environment are not printed, so the host will have them only if its folder does."""
    unmet = options.unmet()
    if options.network_key and not options.key_file and "network-key" in unmet:
        raise click.ClickException(
            f"{hosting.KEY_VARIABLE} is never printed, so that host would have no key, or another. "
            "Put the key in a file, and give --network-key-file."
        )
    for variable, flag, value in [
        ("A2AL_TURN", "turn", options.turn),
        ("A2AL_API_TOKEN", "api-token", options.token),
    ]:
        if value and flag in unmet:
            output.warn(f"{variable} is never printed. Start `a2al run` with it once, and it is remembered.")


@click.command("print", cls=Command)
@hosting.host_options
@hosting.tool_options
@click.pass_context
def print_entry(context: click.Context, /, **options: Any) -> None:
    """Print the entry for an MCP host's configuration, with the flags given."""
    before = context.parent.params if context.parent else {}
    given = before | {name: one for name, one in options.items() if one is not None}
    given["reset"] = (*before.get("reset", ()), *options["reset"])
    tools, agent = given.pop("tools", None), given.pop("agent", None)
    hosting.messaging_agent(tools, agent)
    program, *arguments = _command_line("mcp", given, tools=tools, agent=agent)
    output.print_json({"mcpServers": {"a2al": {"command": program, "args": arguments}}})


@click.group(cls=Group)
def service() -> None:
    """Have systemd or launchd keep the host running."""


@service.command("print")
@click.option("--kind", type=click.Choice(["systemd", "launchd"]), help="[default: this system's]")
@hosting.host_options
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
        advice = f"~/.config/systemd/user/{LABEL}.service, and run `systemctl --user enable --now {LABEL}`"
    else:
        unit = _launchd(words)
        advice = f"~/Library/LaunchAgents/{LABEL}.plist, and give that to `launchctl bootstrap gui/$UID`"
    if output.is_for_people({"kind": kind, "unit": unit}):
        click.echo(unit)
        output.hint(f"Save this as {advice}.")


def _systemd(words: Sequence[str]) -> str:
    """systemd expands `%` in every word, and `$` in all but the program's path."""
    program, *arguments = (
        '"' + word.replace("\\", "\\\\").replace('"', '\\"').replace("%", "%%") + '"' for word in words
    )
    return _UNIT.format(line=" ".join([program, *(word.replace("$", "$$") for word in arguments)]))


def _launchd(words: Sequence[str]) -> str:
    job = {
        "Label": LABEL,
        "ProgramArguments": words,
        "RunAtLoad": True,
        "KeepAlive": {"SuccessfulExit": False},
        "StandardErrorPath": str(hosting.own_folder() / process.LOG_NAME),
    }
    return plistlib.dumps(job).decode().rstrip()


for _name in ("install", "uninstall", "start", "stop", "status"):
    service.add_command(left_out(_name, "`a2al service print` gives a unit for systemctl or launchctl."))
