"""The host's status, backups and configuration."""

from datetime import timedelta
from pathlib import Path

import anyio
import click

from a2al import DataDirInUse
from a2al._host import process
from a2al._host.cli import agents, output, root
from a2al._host.cli.client import connect
from a2al._host.cli.doctor import clock_fault
from a2al._host.cli.flags import FOLDER, Command, Group, left_out
from a2al._host.cli.hosting import own_folder


@click.command(cls=Command)
def status() -> None:
    """Show the node, its network and its agents."""
    api = connect()
    node = api.get("/status")
    result = {"status": node, "agents": api.agents, "cli": root.VERSION}
    if not output.is_for_people(result, [node["node_aid"]]):
        return
    output.fields(
        {
            "Node": node["node_aid"],
            "Version": node["version"],
            "Up for": timedelta(seconds=node["uptime_seconds"]),
            "API": api.url,
            "Data folder": node["data_dir"],
            "Address": node.get("address"),
            "Seeds": node.get("seeds", "") if node.get("seeds") != [] else "none",
            "Network": "private, for the nodes that have its key" if node.get("is_private") else None,
            "Peers": node["dht_peers"],
            "NAT": node.get("nat"),
            "Clock": clock_fault(node),
            "Tunnels": node["tunnel_active_count"] or None,
        }
    )
    output.say("")
    agents.tabulate(api.agents, node.get("pending", {}))
    if not node["dht_peers"]:
        output.hint("This node is alone. `a2al doctor` says why.")


@click.command(cls=Command, short_help="Copy the data folder, whether or not its host is running.")
@click.argument("folder", type=FOLDER)
def backup(folder: Path) -> None:
    """Copy the data folder to FOLDER, which is new or empty. The host may be running.

    The copy has the master keys, so keep it private. To restore it, run a host with it as --data-dir.
    """
    source, target = own_folder(), folder.expanduser().absolute()
    if process.find(source):
        connect(only_own=True).send("POST", "/host/backup", json={"folder": str(target)}, timeout=None)
    else:
        _back_up_without_host(source, target)
    output.done({"folder": str(target)}, f"Copied {source} to {target}.", str(target))


def _back_up_without_host(source: Path, target: Path) -> None:
    from a2al._host.settings import Settings
    from a2al._runtime import backup_admin

    settings = Settings.load(source)
    try:
        settings.check_backup_goes_to(target)
        anyio.run(backup_admin.of_folder, source, target, settings.save_copy)
    except DataDirInUse as error:
        raise click.ClickException(
            f"A program that is not a host has {source} open. Close it, or have it call `node.backup`."
        ) from error
    except ValueError as error:
        raise click.ClickException(str(error)) from error


@click.group(cls=Group, invoke_without_command=True)
@click.pass_context
def config(context: click.Context) -> None:
    """Show the host's settings."""
    if not context.invoked_subcommand:
        context.invoke(get)


@config.command()
@click.argument("key", required=False)
def get(key: str | None) -> None:
    """Show one setting, or all of them."""
    settings = connect().get("/config")
    if key is None:
        output.show(settings)
    elif key not in settings:
        raise click.ClickException(f"There is no setting {key!r}. `a2al config get --json` has them all.")
    elif output.is_for_people({key: settings[key]}):
        output.say(settings[key])


config.add_command(left_out("set", "Settings are flags of `a2al run`."))
