"""These commands make agents and move their keys. A master key is made here, and never sent to the host."""

import json
from pathlib import Path

import click

from a2al import AID, MasterKey
from a2al._host.cli import agents, output
from a2al._host.cli.client import ApiClient, Json, connect
from a2al._host.cli.flags import FILE, FILE_TO_WRITE, Command, F, Group, flags, together
from a2al._runtime.keys import keys_admin

EXPORT_BYTES_MAX = 750_000  # encrypted, and so in base64, it must fit the 1 MiB of a key file


def _name_option(function: F) -> F:
    option = click.option("--name", help="What to call it here, in place of its AID. Invites show it.")
    return option(function)


def _register_options(function: F) -> F:
    return together(
        _name_option,
        click.option("--service-tcp", metavar="HOST:PORT", help="A TCP service for its callers."),
        agents.public_option,
        click.option(
            "--save-master",
            type=FILE_TO_WRITE,
            help="A new file for the master key.  [default: DATA_DIR/master-keys/AID.json]",
        ),
        click.option("--no-publish", is_flag=True, help="Has no effect: the host publishes every agent."),
        click.option(
            "--eth-key", metavar="HEX", help="An Ethereum private key to use. It is saved only if asked."
        ),
    )(function)


def _password_option(function: F) -> F:
    return click.option(
        "--password",
        prompt=True,
        prompt_required=False,
        hide_input=True,
        help="The file's password. With no value, it is asked for.",
    )(function)


@click.command(cls=Command, short_help="Make an agent on this node.")
@_register_options
@click.option("--ethereum", is_flag=True, help="Make its AID an Ethereum address.")
def register(
    name: str | None,
    service_tcp: str | None,
    public: bool,
    save_master: Path | None,
    no_publish: bool,
    eth_key: str | None,
    ethereum: bool,
) -> None:
    """Make an agent on this node, which publishes its address to whatever peers it has.

    Its master key is saved first, for you alone to read. Whoever has that file owns the AID.

    Nobody can reach its service until you give --public, or name callers with `a2al agents acl-allow`.
    """
    api = connect()
    if eth_key is None:
        master = MasterKey.generate(kind="ethereum" if ethereum else "native")
    else:
        master = keys_admin.read_master({"ethereum_private_key_hex": eth_key})
    _check_name(api, name, str(master.aid))
    if save_master is None and eth_key is None:
        flags().folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        save_master = flags().folder / "master-keys" / f"{master.aid}.json"
    if save_master:
        save_master = save_master.expanduser().absolute()
        master.save(save_master)
    try:
        aid = _add(api, keys_admin.document_of(master.delegate()), name=name, service_tcp=service_tcp)["aid"]
    except click.ClickException as error:  # the file stays, since the host may have got as far as storing it
        kept = f" The master key is in {save_master}." if save_master else ""
        raise click.ClickException(error.message + kept) from error
    if no_publish:
        output.warn("--no-publish has no effect: the host publishes every agent.")
    updated = agents.open_if_public(api, aid, public=public)
    result = {"aid": aid, "published": updated["published_to_dht"], "access": agents.reach(updated)["access"]}
    result["master_key_file"] = str(save_master) if save_master else None
    if output.is_for_people(result, [aid]):
        output.fields({"AID": aid, "Name": name, "Service": service_tcp, "Master key": save_master})
        if save_master:
            output.hint("Back up the master key. Whoever has it owns the AID.")
        agents.mention_reach(updated)
        if not updated["published_to_dht"]:
            output.hint("No other node has heard of it yet. `a2al doctor` says why.")


def _add(api: ApiClient, document: Json, **more: object) -> Json:
    """Register an agent. With --api the host may be a2ald, which opens a new one, so it is closed here."""
    is_new = all(AID(one["aid"]) != AID(document["aid"]) for one in api.agents)
    result = api.call("POST", "/agents", **document, **more)
    if is_new and "access" not in result:
        api.call("PATCH", f"/agents/{result['aid']}/acl", default="deny")
    return result


@click.command("new-eth", cls=Command)
@_register_options
@click.option("--ethereum", is_flag=True, hidden=True, expose_value=False)
@click.pass_context
def register_ethereum(context: click.Context, /, **options: object) -> None:
    """Make an agent whose AID is an Ethereum address."""
    context.invoke(register, **options, ethereum=True)


def _check_name(api: ApiClient, name: str | None, aid: str) -> None:
    try:
        keys_admin.check_name(name or "", AID(aid))
    except ValueError as error:
        raise click.ClickException(str(error)) from error
    if name and any(one.get("name") == name and one["aid"] != aid for one in api.agents):
        raise click.ClickException(f"This node has an agent named {name!r} already. Choose another --name.")


@click.group(cls=Group)
def identity() -> None:
    """Print new keys, without saving or registering them."""


@identity.command()
def new() -> None:
    """Print the keys of a new AID."""
    _print_keys(MasterKey.generate())


@identity.command("new-eth")
def new_ethereum() -> None:
    """Print the keys of a new Ethereum address."""
    _print_keys(MasterKey.generate(kind="ethereum"))


def _print_keys(master: MasterKey) -> None:
    output.show(keys_admin.document_of(master) | keys_admin.document_of(master.delegate()))
    output.hint("These keys are stored nowhere. Whoever has the first owns the AID.")


@click.command(cls=Command, short_help="Write out an agent's operational key and access rules.")
@click.argument("agent")
@click.option("-o", "--output", "path", type=FILE_TO_WRITE, help="[default: standard output]")
@_password_option
def export(agent: str, path: Path | None, password: str | None) -> None:
    """Write out an agent's operational key, TCP service and access rules, for `agents import`.

    The master key, listings and messages are not in it. a2ald reads no access rules, so it finds the
    service only of an agent that admits everyone.
    """
    if password is not None and not (password and path):
        raise click.UsageError("--password needs -o FILE, and cannot be empty.")
    api = connect()
    document = api.get(f"/agents/{api.agent(agent)}/export")
    if len(json.dumps(document, indent=2)) > EXPORT_BYTES_MAX:
        raise click.ClickException(
            f"With its access lists the export is over {EXPORT_BYTES_MAX:,} bytes, too large to import. "
            "Shorten the lists, or move the whole node with `a2al backup`."
        )
    if path is None:
        return output.print_json(document)
    keys_admin.read_identity(document).save(path, password=password)  # which refuses to replace any other key
    keys_admin.save_document(path, document, password)
    return output.done({"aid": document["aid"], "path": str(path)}, f"Wrote {path}.")


@click.command("import", cls=Command, short_help="Register an agent from an exported file.")
@click.argument("file", type=FILE)
@_password_option
@_name_option
@agents.public_option
def import_agent(file: Path, password: str | None, name: str | None, public: bool) -> None:
    """Register an agent from an exported file, with its TCP service and access rules.

    A file with no rules, such as a2ald's, gives an agent that admits nobody. An agent that is here already
    keeps its own rules.
    """
    document = keys_admin.load_document(file, password)
    found = keys_admin.read_identity(document)
    api = connect()
    aid = str(found.aid)
    _check_name(api, name, aid)
    carried = {key: document.get(key) for key in ("service_tcp", "restricted_service_tcp", "access_rules")}
    result = _add(api, keys_admin.document_of(found), **carried, name=name)
    updated = agents.open_if_public(api, aid, public=public)
    output.done(result | agents.reach(updated), f"Imported {aid}.", aid)
    if result.get("kept_own_rules"):
        output.warn(
            "It was here already with other access rules. It keeps those, and the service that it had."
        )
    agents.mention_reach(updated)
