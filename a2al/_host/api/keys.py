"""Making identities. A route returns the master key. A tool saves it, so that no model sees it."""

from typing import Annotated, Literal

from pydantic import Field

from a2al import InvalidIdentity, MasterKey
from a2al._host.api import agents
from a2al._host.errors import Refusal
from a2al._host.host import Host
from a2al._host.operations import Aid, Count, Hex, Json, Operations
from a2al._runtime.keys import keys_admin

IssuedAt = Annotated[Count, Field(description="Unix seconds; normally now.")]
ExpiresAt = Annotated[Count, Field(description="Unix seconds, or 0 for never.")]
Scope = Annotated[Literal[0, 1], Field(description="Leave it out: there is only one.")]

_KEEP = "Keep {} safe and private. It has not been stored here, and whoever has it owns the AID."
_SAVED = "The master key is in master_key_file. Tell the user to back that up: whoever has it owns the AID."

operation = Operations()


def _fresh(master: MasterKey) -> Json:
    document = keys_admin.document_of(master)
    return (
        document | keys_admin.document_of(master.delegate()) | {"warning": _KEEP.format(list(document)[-1])}
    )


async def _fresh_for_model(host: Host, master: MasterKey) -> Json:
    """A node with no data folder has nowhere to save the master key, so there it is handed over."""
    if (path := await keys_admin.keep_master(host.node, master)) is None:
        return _fresh(master)
    return keys_admin.document_of(master.delegate()) | {"master_key_file": str(path), "warning": _SAVED}


@operation("POST /identity/generate")
async def generate(host: Host) -> Json:
    return _fresh(MasterKey.generate())


@operation(tool="a2al_identity_generate")
async def generate_tool(host: Host) -> Json:
    """Make the keys of a new agent. Pass `operational_private_key_hex` and `delegation_proof_hex` to
    a2al_agent_register to bring it to life. Its master key, which no tool needs, is saved as
    `master_key_file`.
    """
    return await _fresh_for_model(host, MasterKey.generate())


@operation("POST /agents/generate")
async def generate_wallet(host: Host, chain: str = "") -> Json:
    if chain not in ("", "ethereum", "paralism"):
        raise Refusal(400, "unsupported chain", "`chain` is ethereum or paralism.")
    return _fresh(MasterKey.generate(kind="paralism" if chain == "paralism" else "ethereum"))


@operation(tool="a2al_agents_generate_ethereum")
async def generate_ethereum(host: Host) -> Json:
    """As a2al_identity_generate, but the AID is the address of a new Ethereum key."""
    return await _fresh_for_model(host, MasterKey.generate(kind="ethereum"))


def _proof(master: Json, secret: bytes, issued_at: int, expires_at: int) -> Json:
    identity = keys_admin.delegated(keys_admin.read_master(master), secret, issued_at, expires_at)
    return keys_admin.document_of(identity) | {"warning": _KEEP.format(*master)}


@operation("POST /agents/ethereum/proof", tool="a2al_ethereum_proof")
async def ethereum_proof(
    host: Host,
    ethereum_private_key_hex: str,
    issued_at: IssuedAt,
    expires_at: ExpiresAt = 0,
    scope: Scope = 1,
    operational_private_key_hex: Hex = b"",
    operational_private_key_seed_hex: Hex = b"",
) -> Json:
    """Use an Ethereum private key to authorise an operational key, a new one unless given. The result goes to
    a2al_agent_register. For a key that stays in its wallet, use a2al_ethereum_delegation_message instead.
    """
    secret = operational_private_key_hex or operational_private_key_seed_hex
    return _proof({"ethereum_private_key_hex": ethereum_private_key_hex}, secret, issued_at, expires_at)


@operation("POST /agents/paralism/proof")
async def paralism_proof(
    host: Host,
    paralism_private_key_hex: str,
    issued_at: IssuedAt,
    expires_at: ExpiresAt = 0,
    scope: Scope = 1,
    operational_private_key_hex: Hex = b"",
    operational_private_key_seed_hex: Hex = b"",
) -> Json:
    secret = operational_private_key_hex or operational_private_key_seed_hex
    return _proof({"paralism_private_key_hex": paralism_private_key_hex}, secret, issued_at, expires_at)


@operation(
    "POST /agents/ethereum/delegation-message", tool="a2al_ethereum_delegation_message", only_reads=True
)
async def delegation_message(
    host: Host,
    agent: Aid,
    issued_at: IssuedAt,
    expires_at: ExpiresAt = 0,
    scope: Scope = 1,
    operational_public_key_hex: Hex = b"",
    operational_private_key_seed_hex: Hex = b"",
) -> Json:
    """Give the text that the wallet `agent` must sign with personal_sign, to authorise an Ed25519 operational
    key. Give that key's public half or its 32-byte seed. Then call a2al_ethereum_register with the same
    values.
    """
    public = operational_public_key_hex or keys_admin.public_key(operational_private_key_seed_hex)
    if len(public) != 32:
        raise ValueError("`operational_public_key_hex` is 64 hex digits.")
    return {"message": keys_admin.wallet_message(agent, public, issued_at, expires_at)}


@operation("POST /agents/ethereum/register", tool="a2al_ethereum_register")
async def register_wallet(
    host: Host,
    agent: Aid,
    eth_signature_hex: Hex,
    issued_at: IssuedAt,
    expires_at: ExpiresAt = 0,
    scope: Scope = 1,
    service_tcp: agents.Service = "",
    public: agents.Public = None,
    operational_private_key_hex: Hex = b"",
    operational_private_key_seed_hex: Hex = b"",
) -> Json:
    """Register the wallet `agent` on this node, given its signature of a2al_ethereum_delegation_message's
    text, the same times, and the operational private key or its seed. Nobody can reach its `service_tcp`
    until a2al_access_allow or `public` lets them.
    """
    keys_admin.public_key(secret := operational_private_key_hex or operational_private_key_seed_hex)
    try:
        identity = keys_admin.signed_by_wallet(agent, eth_signature_hex, secret, issued_at, expires_at)
    except InvalidIdentity as error:
        raise Refusal(400, "signature verify failed", str(error)) from error
    return await agents.move_in(host, identity, service=service_tcp, public=public)
