"""An agent's access lists."""

import click

from a2al._host.cli import output
from a2al._host.cli.client import connect, part
from a2al._host.cli.flags import Command


@click.command(cls=Command)
@click.argument("agent")
def acl(agent: str) -> None:
    """Show who may use an agent's service."""
    aid = (api := connect()).agent(agent)
    if output.is_for_people(rules := api.get(f"/agents/{aid}/acl")):
        names = api.names(aid)
        rows = [
            (side, one["id"], output.who(one.get("aid") or "whoever has the secret", names))
            for side in ("deny", "allow")
            for one in rules.get(side) or ()
        ]
        others = ("deny" if rules["default"] == "deny" else "allow", "", "anyone else")
        output.table(["RULE", "ID", "WHO"], [*rows, others], empty="")


@click.command("acl-default", cls=Command)
@click.argument("agent")
@click.argument("default", type=click.Choice(["public", "deny"]))
def set_default(agent: str, default: str) -> None:
    """Admit or refuse callers who are on neither list."""
    api = connect()
    result = api.call("PATCH", f"/agents/{api.agent(agent)}/acl", default=default)
    output.done(result, f"Callers on neither list are {'refused' if default == 'deny' else 'admitted'}.")


@click.command("acl-allow", cls=Command)
@click.argument("agent")
@click.argument("visitor", required=False)
@click.option("--secret", help="In place of VISITOR: admit whoever gives this as --access-token.")
def allow(agent: str, visitor: str | None, secret: str | None) -> None:
    """Admit a caller by its AID, or by a secret.

    Whoever shows the secret joins the allow list, and stays there when the secret is changed or deleted.
    """
    if bool(visitor) == bool(secret):
        raise click.UsageError("Give either VISITOR or --secret.")
    aid = (api := connect()).agent(agent)
    peer = api.peer(visitor, contact_of=aid) if visitor else None
    result = api.call("POST", f"/agents/{aid}/acl/allow", aid=peer, secret=secret)
    output.done(result, f"Allowed {peer or 'whoever has the secret'}, as {result['id']}.", result["id"])
    if secret:
        output.hint("Whoever shows it joins the allow list, and stays there when the secret is deleted.")


@click.command("acl-deny", cls=Command)
@click.argument("agent")
@click.argument("visitor")
def deny(agent: str, visitor: str) -> None:
    """Refuse a caller, even if it has the secret."""
    aid = (api := connect()).agent(agent)
    result = api.call("POST", f"/agents/{aid}/acl/deny", aid=api.peer(visitor, contact_of=aid))
    output.done(result, f"Denied {result['aid']}, as {result['id']}.", result["id"])


@click.command("acl-del", cls=Command)
@click.argument("agent")
@click.argument("side", type=click.Choice(["allow", "deny"]))
@click.argument("id")
def forget(agent: str, side: str, id: str) -> None:
    """Delete a rule, by the id that `acl` shows.

    Callers who have used a secret have rules of their own, which deleting the secret leaves.
    """
    route = f"/agents/{(api := connect()).agent(agent)}/acl"
    is_secret = any(one["id"] == id and not one.get("aid") for one in api.get(route).get(side) or ())
    said = "Deleted the secret. Whoever has used it is still allowed: see `a2al agents acl`."
    output.done(api.call("DELETE", f"{route}/{side}/{part(id)}"), said if is_secret else "Deleted the rule.")


COMMANDS = acl, set_default, allow, deny, forget
