"""Identities as users hold them: operational keys, master keys and wallets, and their files."""

import base64
import math
import os
import tempfile
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Literal, Self, TypeVar, final

from attrs import field, frozen

from a2al._base.environment import current_environment
from a2al._base.folder_sync import sync_folder
from a2al.core import arguments
from a2al.core.errors import InvalidIdentity
from a2al.core.identity import files, signatures
from a2al.core.identity.aid import AID, AidKind
from a2al.core.identity.delegation import Delegation, MasterSecret, read_proof, verify_proof
from a2al.core.identity.keys import Signer, SigningKey
from a2al.core.identity.wallets import SIGNATURE_BYTES

T = TypeVar("T")
StrPath = str | os.PathLike[str]


@final
@frozen(repr=False)
class Identity:
    """An operational key and the proof that it acts for an AID: all that a node needs to be that agent."""

    _signer: Signer
    master_key: "MasterKey | None" = field(default=None, eq=False)
    """Only on an identity fresh from `generate`. `save` leaves it out, so save it as well."""

    def __attrs_post_init__(self) -> None:
        if not isinstance(self._signer, Signer):
            raise TypeError("An Identity comes from `Identity.generate`, `Identity.load` or a `MasterKey`.")

    @classmethod
    def generate(cls, *, lifetime: float | None = None) -> Self:
        """A new native AID. Its proof expires after `lifetime` seconds, if that is given."""
        master_key = MasterKey.generate()
        return cls(master_key.delegate(lifetime=lifetime).signer, master_key)

    @classmethod
    def load(cls, path: StrPath, *, password: str | None = None) -> Self:
        """Read what `save` or a2ald's export wrote. A file that cannot be used raises `InvalidIdentity`."""
        return cls(load_document(path, password, files.read_signer))

    def save(self, path: StrPath, *, password: str | None = None) -> None:
        """Write a2ald's export format, for the owner alone to read.

        It replaces only an identity of the same AID. Any other file may hold the only copy of a key, and
        raises `FileExistsError`.
        """
        target = _key_file(path, password)
        with suppress(FileNotFoundError):
            try:
                replaceable = load_document(path, password, partial(files.is_only_signer_of, aid=self.aid))
            except InvalidIdentity:
                replaceable = not target.stat().st_size
            if not replaceable:
                raise FileExistsError(
                    f"{path} exists, and is not an identity of {self.aid}. Choose another name."
                )
        save_document(path, password, files.signer_document(self._signer))

    @property
    def aid(self) -> AID:
        """The AID that the key acts for."""
        return self._signer.aid

    @property
    def signer(self) -> Signer:
        """The key and its proof in the form that `a2al.core` takes. It holds the private key."""
        return self._signer

    @property
    def issued_at(self) -> int:
        """In Unix seconds. Of two identities for one AID, the later supersedes the earlier."""
        return read_proof(self._signer.proof).issued_at

    @property
    def expires_at(self) -> int | None:
        """In Unix seconds, or None if the proof never expires."""
        return read_proof(self._signer.proof).expires_at or None

    def sign(self, content: bytes, *, purpose: str) -> str:
        """Text by which anyone can `verify_signature` offline. It counts only for that `purpose`."""
        content, purpose = arguments.as_bytes(content, "content"), arguments.text(purpose, "purpose")
        return signatures.sign(self._signer, content, purpose, current_environment.get().wall())

    def __repr__(self) -> str:
        return f"<Identity {self.aid}>"


def verify_signature(signer: AID | str, content: bytes, signature: str, *, purpose: str) -> int:
    """Check what `Identity.sign` gave, or raise `InvalidIdentity`. Returns the Unix time that it claims.

    It needs no network, and so cannot know whether the key has since been rotated away.
    """
    content, purpose = arguments.as_bytes(content, "content"), arguments.text(purpose, "purpose")
    arguments.instance(signature, "signature", str)
    return signatures.verify(AID(signer), content, signature.strip(), purpose)


@final
@frozen(repr=False)
class MasterKey:
    """The key that an AID is made from. It is needed only to issue identities, so it can live offline."""

    _master: MasterSecret

    def __attrs_post_init__(self) -> None:
        if not isinstance(self._master, MasterSecret):
            raise TypeError("A MasterKey comes from `MasterKey.generate` or `MasterKey.load`.")

    @classmethod
    def generate(cls, *, kind: Literal["native", "ethereum", "paralism"] = "native") -> Self:
        """A new key, and so a new AID of that kind."""
        if kind not in ("native", "ethereum", "paralism"):
            raise ValueError(f"The kind {arguments.quoted(kind)} is not 'native', 'ethereum' or 'paralism'.")
        return cls(
            MasterSecret.from_secret(AidKind[kind.upper()], current_environment.get().random.randbytes(32))
        )

    @classmethod
    def load(cls, path: StrPath, *, password: str | None = None) -> Self:
        """Read what `save` wrote, or a2ald's answer to generating an identity."""
        return cls(load_document(path, password, files.read_master))

    def save(self, path: StrPath, *, password: str | None = None) -> None:
        """Write a new file, for the owner alone to read. An existing one raises `FileExistsError`."""
        if os.path.lexists(_key_file(path, password)):
            raise FileExistsError(f"{path} exists, and may hold the only copy of a key. Choose another name.")
        save_document(path, password, files.master_document(self._master))

    @property
    def aid(self) -> AID:
        """The AID that is made from this key."""
        return self._master.aid

    def delegate(self, *, lifetime: float | None = None, replacing: Identity | None = None) -> Identity:
        """Issue a new operational key, for `lifetime` seconds or for ever.

        One that is `replacing` another is dated after it, and has its lifetime unless given one (or
        `math.inf`).
        """
        key, grant = _draft_grant(self.aid, lifetime, replacing)
        return Identity(Signer(self.aid, key, self._master.prove(grant)))

    def __repr__(self) -> str:
        return f"<MasterKey {self.aid}>"


@final
class WalletRequest:
    """An identity for an Ethereum or Paralism address, whose key never leaves its wallet.

    Have the wallet sign `message`, exactly as it is, and give the signature to `complete`.
    """

    def __init__(
        self, wallet: AID | str, *, lifetime: float | None = None, replacing: Identity | None = None
    ) -> None:
        self._key, self._grant = _draft_grant(AID(wallet), lifetime, replacing)
        if self._grant.kind is AidKind.NATIVE:
            raise InvalidIdentity(f"{self._grant.aid} is not a wallet's address. Use its `MasterKey`.")

    @property
    def message(self) -> str:
        """The text for the wallet to sign."""
        return self._grant.wallet_message

    def complete(self, signature: str | bytes) -> Identity:
        """Take the signature as wallets give it: 65 bytes, or those in hexadecimal or Base64."""
        arguments.instance(signature, "signature", str, bytes, bytearray)
        if isinstance(signature, str):
            text, signature = "".join(signature.split()).strip("\"'"), b""
            with suppress(ValueError):
                in_base64 = text.endswith("=")
                signature = base64.b64decode(text) if in_base64 else bytes.fromhex(text.removeprefix("0x"))
        if len(signature) != SIGNATURE_BYTES:
            raise InvalidIdentity(
                "A wallet's signature is 65 bytes: 130 hexadecimal digits, or 88 of Base64."
            )
        try:
            verify_proof(proof := self._grant.with_wallet_signature(bytes(signature)))
        except InvalidIdentity as error:
            raise InvalidIdentity(
                f"This is not {self._grant.aid}'s signature of this message. Check the wallet's account, "
                "and that the message kept its line breaks, the last one too."
            ) from error
        return Identity(Signer(self._grant.aid, self._key, proof))


def check_lifetime(lifetime: float | None) -> None:
    is_number = isinstance(lifetime, int | float) and not isinstance(lifetime, bool)
    if lifetime is not None and not (is_number and lifetime > 0):
        raise ValueError(f"The lifetime {arguments.quoted(lifetime)} is not a positive number of seconds.")


def _draft_grant(
    aid: AID, lifetime: float | None, replacing: Identity | None
) -> tuple[SigningKey, Delegation]:
    check_lifetime(lifetime)
    arguments.instance(replacing, "replacing", Identity, None)
    if lifetime is None:
        lifetime = (
            replacing.expires_at - replacing.issued_at if replacing and replacing.expires_at else math.inf
        )
    if replacing is not None and replacing.aid != aid:
        raise InvalidIdentity(f"This key is for {aid}, so it cannot replace an identity of {replacing.aid}.")
    environment = current_environment.get()
    key = SigningKey.from_seed(environment.random.randbytes(32))
    issued_at = max(int(environment.wall()), replacing.issued_at + 1 if replacing else 0)
    return key, Delegation(
        aid, key.public, issued_at, issued_at + math.ceil(lifetime) if lifetime < 2**40 else 0
    )


def _key_file(path: StrPath, password: str | None) -> Path:
    """The path, once both arguments are checked."""
    if password is not None:
        arguments.text(password, "password")
    return Path(arguments.path(path, "path")).expanduser()


def load_document(path: StrPath, password: str | None, read: Callable[[files.Document], T]) -> T:
    source = _key_file(path, password)
    if arguments.is_bare_key(str(source)) and not os.path.lexists(source):
        raise FileNotFoundError("`path` names no file. It looks like a key itself, in place of its file.")
    with source.open("rb") as file:
        content = file.read(files.FILE_BYTES_MAX + 1)
    try:
        return read(files.read_document(content, password))
    except InvalidIdentity as error:
        raise InvalidIdentity(f"{path} cannot be loaded. {error}") from None


def save_document(path: StrPath, password: str | None, document: files.Document) -> None:
    target = _key_file(path, password)
    content = files.write_document(document, password, current_environment.get().random.randbytes)
    target.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    handle, draft = tempfile.mkstemp(dir=target.parent, prefix=".key-")  # mode 0600
    try:
        with os.fdopen(handle, "wb") as file:
            file.write(content)
            file.flush()
            os.fsync(handle)
        os.replace(draft, target)
    finally:
        Path(draft).unlink(missing_ok=True)
    sync_folder(target.parent)
