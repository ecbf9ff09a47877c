import base64
import json
import stat

import pytest

from a2al import AID, Identity, InvalidIdentity, MasterKey, WalletRequest
from a2al.core import Signer, node_id
from a2al.core.identity import files, wallets
from a2al.core.identity.delegation import Delegation, DelegationVerifier, read_proof
from a2al.core.identity.keys import is_signed
from tests.vectors import IDENTITY, each

FILES = IDENTITY["files"]
EXPORT = FILES["export"]["json"]
STRICTER = {"Ed25519, issued a year in the future", "Ethereum, first two lines replaced by other text"}


@pytest.fixture
def write(tmp_path):
    def write(content):
        path = tmp_path / "key.json"
        path.write_bytes(content if isinstance(content, bytes) else json.dumps(content, indent=2).encode())
        return path

    return write


@each(IDENTITY["generated"])
def test_what_a2ald_mints_is_loaded_and_minted_again_byte_for_byte(case, write):
    identity, master = Identity.load(write(case["json"])), MasterKey.load(write(case["json"]))
    assert str(identity.aid) == str(master.aid) == case["json"]["aid"]
    assert node_id(identity.aid).hex() == case["node_id"]
    assert (identity.issued_at, identity.expires_at) == (case["issued_at"], None)
    proof = bytes.fromhex(case["json"]["delegation_proof_hex"])
    assert master._master.prove(read_proof(proof)) == proof


@each(IDENTITY["proofs"])
def test_proofs_are_judged_as_a2ald_judges_them_or_more_strictly(case):
    def verify():
        proof, key = bytes.fromhex(case["proof"]), bytes.fromhex(case["operational_public_key"])
        return DelegationVerifier().verify(read_proof(proof).aid, key, proof, case["now"])

    if case["a2ald_accepts"] and case["about"] not in STRICTER:
        assert str(verify().aid) == case["aid"]
    else:
        with pytest.raises(InvalidIdentity):
            verify()


def test_the_wallet_message_is_a2alds():
    case = IDENTITY["wallet_message"]
    key = bytes.fromhex(case["operational_public_key"])
    assert (
        Delegation(AID(case["aid"]), key, case["issued_at"], case["expires_at"]).wallet_message
        == case["message"]
    )


def test_a2alds_node_key_and_agents_give_their_aids():
    node = Signer.from_seed(bytes.fromhex(FILES["node_key"]["content"])[:32])
    assert (str(node.aid), node_id(node.aid).hex()) == (
        FILES["node_key"]["aid"],
        FILES["node_key"]["node_id"],
    )
    for agent in json.loads(FILES["agents_json"]["content"])["agents"]:
        signer = files.read_signer({**agent, "operational_private_key_hex": agent["op_private_key_hex"]})
        assert str(signer.aid) == agent["aid"]


def test_a_small_order_key_signs_nothing():
    identity_point = (1).to_bytes(32, "little")
    assert not is_signed(identity_point, b"anything", identity_point + bytes(32))


@pytest.mark.parametrize("encrypted", [False, True])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_exports_load_after_an_editor_has_saved_them(encrypted, encoding, write):
    sealed = FILES["encrypted_export"]
    text = json.dumps(json.loads(sealed["content"]) if encrypted else EXPORT, indent=2) + "\n"
    identity = Identity.load(write(text.replace("\n", "\r\n").encode(encoding)), password=sealed["password"])
    assert str(identity.aid) == EXPORT["aid"]


def test_we_write_a2alds_formats(write, tmp_path):
    identity, path = Identity.load(write(EXPORT)), tmp_path / "new" / "out.json"
    identity.save(path)
    assert json.loads(path.read_text()) == EXPORT
    identity.save(path, password="pässword")
    sealed = json.loads(path.read_text())
    assert (sealed["v"], sealed["kdf"], sealed["iter"]) == (1, "pbkdf2-sha256", 600_000)
    assert [len(base64.b64decode(sealed[name], validate=True)) for name in ("salt", "iv")] == [16, 12]
    assert Identity.load(path, password="pässword") == identity
    assert stat.S_IMODE(path.stat().st_mode) == 0o600
    assert [child.name for child in path.parent.iterdir()] == ["out.json"]


SEALED = json.loads(FILES["encrypted_export"]["content"])
OTHER = IDENTITY["generated"][1]["json"]
KEY = "operational_private_key_hex"


@pytest.mark.parametrize(
    ("content", "password", "cause"),
    [
        (b"", None, "not JSON"),
        (b"\xff\xfe\xfd", None, "not JSON"),
        (b"[" * 100_000, None, "not JSON"),
        (b"[]", None, "not a JSON object"),
        (b" " * 2**21, None, "not a key file"),
        ({}, None, f"no `{KEY}`"),
        ({**EXPORT, KEY: EXPORT[KEY][:64]}, None, "has 64 digits and should have 128"),
        ({**EXPORT, KEY: EXPORT[KEY][:64] + OTHER[KEY][64:]}, None, "two halves"),
        ({**EXPORT, KEY: OTHER[KEY]}, None, "another operational key"),
        ({**EXPORT, "aid": OTHER["aid"]}, None, "its keys are those of"),
        (
            {**EXPORT, "delegation_proof_hex": EXPORT["delegation_proof_hex"][:-2] + "00"},
            None,
            "not signed by",
        ),
        (SEALED, None, "Pass its password"),
        (SEALED, "wrong", "password is wrong"),
        ({**SEALED, "iter": 2**40}, "x", "`iter`"),
        ({**SEALED, "kdf": "md5"}, "x", "unknown way"),
        ({**SEALED, "iv": 7}, "x", "damaged"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
@pytest.mark.limit("Key file; its rounds of PBKDF2")
def test_a_bad_file_names_itself_and_the_cause_and_no_secret(content, password, cause, write):
    with pytest.raises(InvalidIdentity, match=cause) as caught:
        Identity.load(write(content), password=password)
    assert "key.json" in str(caught.value)
    assert EXPORT[KEY][:16] not in str(caught.value)


@pytest.mark.parametrize(("kind", "start"), [("native", "a0"), ("ethereum", "0x"), ("paralism", "bc1q")])
def test_a_master_key_of_each_kind_is_saved_and_delegates(kind, start, tmp_path):
    master = MasterKey.generate(kind=kind)
    master.save(tmp_path / "master.json")
    with pytest.raises(FileExistsError):
        MasterKey.generate().save(tmp_path / "master.json")
    with pytest.raises(InvalidIdentity, match="holds a master key"):
        Identity.load(tmp_path / "master.json")
    first = MasterKey.load(tmp_path / "master.json").delegate(lifetime=60)
    master.delegate(replacing=first).save(tmp_path / "second.json")
    second = Identity.load(tmp_path / "second.json")
    assert first.aid == second.aid == master.aid
    assert str(master.aid).lower().startswith(start)
    assert first.expires_at == first.issued_at + 60
    assert second.issued_at > first.issued_at


@pytest.mark.parametrize("kind", ["ethereum", "paralism"])
@pytest.mark.parametrize("spell", [bytes, lambda s: f"0x{s.hex()}\n", lambda s: base64.b64encode(s).decode()])
def test_a_wallet_signs_for_an_identity(kind, spell):
    wallet, stranger = (MasterKey.generate(kind=kind)._master for _ in range(2))
    request = WalletRequest(str(wallet.aid))
    for signer, message in [(stranger, request.message), (wallet, request.message.strip())]:
        with pytest.raises(InvalidIdentity, match="Check the wallet's account"):
            request.complete(spell(wallets.sign(wallet.kind, signer.secret, message)))
    with pytest.raises(InvalidIdentity, match="65 bytes"):
        request.complete("0x12")
    assert (
        request.complete(spell(wallets.sign(wallet.kind, wallet.secret, request.message))).aid == wallet.aid
    )


def test_no_repr_shows_a_secret():
    identity = Identity.generate()
    shown = repr([identity, identity.master_key, identity._signer, identity.master_key._master])
    for secret in (identity._signer.key.seed, identity.master_key._master.secret):
        assert secret.hex()[:12] not in shown
        assert repr(secret)[2:14] not in shown


@pytest.mark.parametrize("password", [None, "pw"])
def test_saving_an_identity_never_replaces_another_key(password, tmp_path):
    master, path = MasterKey.generate(), tmp_path / "key.json"
    for other in (master, Identity.generate()):
        path.unlink(missing_ok=True)
        other.save(path, password=password)
        with pytest.raises(FileExistsError):
            master.delegate().save(path)
        assert type(other).load(path, password=password) == other
