"""These routes serve `a2al import`. They are not tools, since they read whichever folder they are told to."""

import os
from pathlib import Path

from a2al import Agent, InvalidIdentity
from a2al._host.api.access import ExportedRules
from a2al._host.api.operations import Json, Operations
from a2al._host.errors import Refusal
from a2al._host.host import HostContext
from a2al._runtime.a2ald_import import messages, rooms
from a2al._runtime.a2ald_import.files import Tally
from a2al._runtime.keys import keys_admin

operation = Operations()


@operation("POST /host/import/agent", needs_token=True, only_local=True, errors={InvalidIdentity: (409, "")})
async def import_agent(
    host: HostContext,
    folder: str,
    operational_private_key_hex: str,
    delegation_proof_hex: str,
    acl: ExportedRules,
) -> Json:
    """Register an agent of a2ald's, with its contacts, chat and notes. `acl` counts only if it is new."""
    identity = keys_admin.read_identity(
        {
            "operational_private_key_hex": operational_private_key_hex,
            "delegation_proof_hex": delegation_proof_hex,
        }
    )
    source = _folder(folder)
    aid = str(identity.aid)
    if identity.aid not in [one.aid for one in await host.node.agents()]:
        await _save_unfinished(host, {*host.settings.unfinished_imports, aid})
    is_new, tally = await messages.import_agent(host.node, source, identity, acl.policy())
    return {"is_new": is_new, "is_unfinished": aid in host.settings.unfinished_imports, **_view(tally)}


@operation("POST /host/import/finished", needs_token=True, only_local=True)
async def finish_import(host: HostContext, me: Agent) -> Json:
    """Record that an imported agent has its service, secret, profile and listings."""
    await _save_unfinished(host, set(host.settings.unfinished_imports) - {str(me.aid)})
    return {"ok": True}


@operation("POST /host/import/rooms", needs_token=True, only_local=True)
async def import_rooms(host: HostContext, me: Agent, folder: str) -> Json:
    """Give a local agent the rooms and files that it had in a2ald."""
    tally, hidden = await rooms.import_rooms(host.node, me, _folder(folder))
    return {"hidden": hidden, **_view(tally)}


async def _save_unfinished(host: HostContext, aids: set[str]) -> None:
    host.settings.unfinished_imports = sorted(aids)
    await host.bindings.save_settings()


def _folder(given: str) -> Path:
    if not os.path.isabs(given):
        raise Refusal(400, "invalid folder", "`folder` is an absolute path.", code="bad_argument")
    if not (os.path.isdir(given) and os.access(given, os.R_OK | os.X_OK)):
        detail = f"The host cannot read the folder {given}. Put it where the host's own user can."
        raise Refusal(400, "invalid folder", detail, code="bad_argument")
    return Path(given)


def _view(tally: Tally) -> Json:
    left = [{"kind": kind, "count": count, "reason": reason} for (kind, reason), count in tally.left.items()]
    added = {kind: count for kind, count in tally.added.items() if count > 0}
    return {"added": added, "left": left}
