"""The host's status and configuration."""

from datetime import timedelta

import click

from a2al._host.cli import agents, output, root
from a2al._host.cli.client import connect
from a2al._host.cli.flags import Command, Group, left_out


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
            "Peers": node["dht_peers"],
            "NAT": node.get("nat"),
            "Tunnels": node["tunnel_active_count"] or None,
        }
    )
    output.say("")
    agents.tabulate(api.agents, node.get("pending", {}))
    if not node["dht_peers"]:
        output.hint("This node is alone. `a2al doctor` says why.")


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
