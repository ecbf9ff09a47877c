"""The keys that users handle, and their files and text: `Identity`, `MasterKey` and `WalletRequest`."""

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

_FOR_EVER_S = 2**40  # a lifetime this long is written as no expiry at all


@final
@frozen(repr=False)
class Identity:
    """An operational key and the proof that it may act for an AID: all that a node needs to be that agent.

    An identity comes from `generate`, `load`, `from_json`, `MasterKey.delegate`, `WalletRequest.complete` or
    `Agent.identity`. Give it to `Node.agent` or `Agent.rotate`.

    Attributes:
        master_key: The AID's master key, on an identity that is fresh from `generate`, and otherwise None.
            `save` and `to_json` leave it out, so save it as well.
    """

    _signer: Signer
    master_key: "MasterKey | None" = field(default=None, eq=False)

    def __attrs_post_init__(self) -> None:
        if not isinstance(self._signer, Signer):
            raise TypeError("An Identity comes from `Identity.generate`, `Identity.load` or a `MasterKey`.")

    @classmethod
    def generate(cls, *, lifetime: float | None = None) -> Self:
        """Make a new native AID, with its master key and a first operational key.

        Args:
            lifetime: For how many seconds the operational key is valid. With None, it never expires.

        Returns:
            The identity, which has the master key as its `master_key`.

        Raises:
            ValueError: `lifetime` is not a positive number.
        """
        master_key = MasterKey.generate()
        return cls(master_key.delegate(lifetime=lifetime).signer, master_key)

    @classmethod
    def load(cls, path: StrPath, *, password: str | None = None) -> Self:
        """Read an identity from a file that `save` wrote, or that a2ald exported.

        Args:
            path: The file.
            password: The file's password, if it is encrypted.

        Raises:
            InvalidIdentity: The file is damaged or has no identity, or the password is missing or wrong.
            OSError: The file cannot be read.
        """
        return cls(load_document(path, password, files.read_signer))

    def save(self, path: StrPath, *, password: str | None = None) -> None:
        """Write the identity to a file in a2ald's export format, for the owner alone to read.

        An existing file is replaced only if it is empty, or is an identity of the same AID. Any other may
        have the only copy of a key.

        Args:
            path: The file. Its folder is made if need be.
            password: A password to encrypt the file with. With None, the key is written unencrypted.

        Raises:
            FileExistsError: The file exists, and is not an identity of this AID that `password` opens.
            ValueError: The password is empty.
            OSError: The file cannot be written.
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

    @classmethod
    def from_json(cls, text: str | bytes, *, password: str | None = None) -> Self:
        """Read an identity from text, such as that of an environment variable or a secret store.

        Args:
            text: What `to_json` gave, or the content of a key file.
            password: Its password, if it is encrypted.

        Raises:
            InvalidIdentity: The text is damaged or has no identity, or the password is missing or wrong.
                The message repeats none of the text.
        """
        return cls(_read_text(text, password, files.read_signer))

    def to_json(self, *, password: str | None = None) -> str:
        """Give what `save` would write, as one line of text for a secret store. It holds the private key.

        Args:
            password: A password to encrypt the text with. With None, the key is in it unencrypted.

        Raises:
            ValueError: The password is empty.
        """
        return _write_text(files.signer_document(self._signer), password)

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
        """The proof's date, in Unix seconds. For one AID, a later identity supersedes an earlier."""
        return read_proof(self._signer.proof).issued_at

    @property
    def expires_at(self) -> int | None:
        """When the proof expires, in Unix seconds, or None if it never does."""
        return read_proof(self._signer.proof).expires_at or None

    def sign(self, content: bytes, *, purpose: str) -> str:
        """Sign content as this AID, so that anyone can check it offline with `verify_signature`.

        Args:
            content: What to sign.
            purpose: What the signature is for, such as `example.receipt`. It counts for no other purpose.

        Returns:
            The signature as text, which carries the public key, its proof and the time.
        """
        content = arguments.as_bytes(content, "content")
        purpose = arguments.text(purpose, "purpose")
        return signatures.sign(self._signer, content, purpose, current_environment.get().wall())

    def __repr__(self) -> str:
        return f"<Identity {self.aid}>"


def verify_signature(signer: AID | str, content: bytes, signature: str, *, purpose: str) -> int:
    """Check a signature that `Identity.sign` made.

    It needs no network, and so cannot know whether the key has since been rotated away.

    Args:
        signer: The AID that is said to have signed.
        content: What was signed.
        signature: The text that `Identity.sign` gave.
        purpose: The purpose that it must have been signed for.

    Returns:
        The Unix time of signing, which is the signer's own claim.

    Raises:
        InvalidIdentity: This is not that AID's signature of this content for this purpose, or its key was not
            valid at the time that it claims.
        InvalidAID: `signer` is not an AID.
    """
    content = arguments.as_bytes(content, "content")
    purpose = arguments.text(purpose, "purpose")
    arguments.instance(signature, "signature", str)
    return signatures.verify(AID(signer), content, signature.strip(), purpose)


@final
@frozen(repr=False)
class MasterKey:
    """The key that an AID is made from. It comes from `generate`, `load` or `from_json`.

    It is needed only to issue identities, so it can be kept offline.
    """

    _master: MasterSecret

    def __attrs_post_init__(self) -> None:
        if not isinstance(self._master, MasterSecret):
            raise TypeError("A MasterKey comes from `MasterKey.generate` or `MasterKey.load`.")

    @classmethod
    def generate(cls, *, kind: Literal["native", "ethereum", "paralism"] = "native") -> Self:
        """Make a new master key, and so a new AID.

        Args:
            kind: The kind of AID. A native one has an Ed25519 key, and the others are wallets' addresses.

        Raises:
            ValueError: `kind` is none of the three.
        """
        if kind not in ("native", "ethereum", "paralism"):
            raise ValueError(f"The kind {arguments.quoted(kind)} is not 'native', 'ethereum' or 'paralism'.")
        secret = current_environment.get().random.randbytes(32)
        return cls(MasterSecret.from_secret(AidKind[kind.upper()], secret))

    @classmethod
    def load(cls, path: StrPath, *, password: str | None = None) -> Self:
        """Read a master key from a file that `save` wrote, or from a2ald's answer to generating an identity.

        Args:
            path: The file.
            password: The file's password, if it is encrypted.

        Raises:
            InvalidIdentity: The file is damaged or has no master key, or the password is missing or wrong.
            OSError: The file cannot be read.
        """
        return cls(load_document(path, password, files.read_master))

    def save(self, path: StrPath, *, password: str | None = None) -> None:
        """Write the master key to a new file, for the owner alone to read.

        Args:
            path: The file. Its folder is made if need be.
            password: A password to encrypt the file with. With None, the key is written unencrypted.

        Raises:
            FileExistsError: The file exists. It is never replaced, since it may have the only copy of a key.
            ValueError: The password is empty.
            OSError: The file cannot be written.
        """
        if os.path.lexists(_key_file(path, password)):
            raise FileExistsError(f"{path} exists, and may hold the only copy of a key. Choose another name.")
        save_document(path, password, files.master_document(self._master))

    @classmethod
    def from_json(cls, text: str | bytes, *, password: str | None = None) -> Self:
        """Read a master key from text, such as that of an environment variable or a secret store.

        Args:
            text: What `to_json` gave, or the content of a key file.
            password: Its password, if it is encrypted.

        Raises:
            InvalidIdentity: The text is damaged or has no master key, or the password is missing or wrong.
                The message repeats none of the text.
        """
        return cls(_read_text(text, password, files.read_master))

    def to_json(self, *, password: str | None = None) -> str:
        """Give what `save` would write, as one line of text for a secret store. It holds the private key.

        Args:
            password: A password to encrypt the text with. With None, the key is in it unencrypted.

        Raises:
            ValueError: The password is empty.
        """
        return _write_text(files.master_document(self._master), password)

    @property
    def aid(self) -> AID:
        """The AID that is made from this key."""
        return self._master.aid

    def delegate(self, *, lifetime: float | None = None, replacing: Identity | None = None) -> Identity:
        """Issue a new operational key for this AID.

        Args:
            lifetime: For how many seconds the key is valid, or `math.inf` for ever. With None, it gets the
                lifetime of `replacing`, or else never expires.
            replacing: The identity that the new one is to supersede. The new one is dated after it.

        Returns:
            The new key with its proof, for `Node.agent` or `Agent.rotate`.

        Raises:
            InvalidIdentity: `replacing` is for another AID.
            ValueError: `lifetime` is not a positive number.
        """
        key, delegation = _new_delegation(self.aid, lifetime, replacing)
        return Identity(Signer(self.aid, key, self._master.prove(delegation)))

    def __repr__(self) -> str:
        return f"<MasterKey {self.aid}>"


@final
class WalletRequest:
    """A request that an Ethereum or Paralism wallet issue an identity, while its key stays in the wallet.

    Have the wallet sign `message`, exactly as it is, and give the signature to `complete`. The request has
    the new operational key, so complete it in the process that made it.

    Args:
        wallet: The wallet's address, which is the AID.
        lifetime: For how many seconds the new key is valid, or `math.inf` for ever. With None, it gets the
            lifetime of `replacing`, or else never expires.
        replacing: The identity that the new one is to supersede. The new one is dated after it.

    Raises:
        InvalidAID: `wallet` is not an AID.
        InvalidIdentity: `wallet` is a native AID, or `replacing` is for another AID.
        ValueError: `lifetime` is not a positive number.
    """

    def __init__(
        self, wallet: AID | str, *, lifetime: float | None = None, replacing: Identity | None = None
    ) -> None:
        self._key, self._delegation = _new_delegation(AID(wallet), lifetime, replacing)
        if self._delegation.kind is AidKind.NATIVE:
            raise InvalidIdentity(f"{self._delegation.aid} is not a wallet's address. Use its `MasterKey`.")

    @property
    def message(self) -> str:
        """The text for the wallet to sign, with its final line break."""
        return self._delegation.wallet_message

    def complete(self, signature: str | bytes) -> Identity:
        """Make the identity from the wallet's signature of `message`.

        Args:
            signature: The signature as wallets give it: 65 bytes, or those in hexadecimal or Base64.

        Returns:
            The new key with its proof, for `Node.agent` or `Agent.rotate`.

        Raises:
            InvalidIdentity: It is not a signature, or not this wallet's signature of this message.
        """
        arguments.instance(signature, "signature", str, bytes, bytearray)
        if isinstance(signature, str):
            signature = _decode_signature(signature)
        if len(signature) != SIGNATURE_BYTES:
            raise InvalidIdentity(
                "A wallet's signature is 65 bytes: 130 hexadecimal digits, or 88 of Base64."
            )
        try:
            proof = self._delegation.with_wallet_signature(bytes(signature))
            verify_proof(proof)
        except InvalidIdentity as error:
            raise InvalidIdentity(
                f"This is not {self._delegation.aid}'s signature of this message. Check the wallet's "
                "account, and that the message kept its line breaks, the last one too."
            ) from error
        return Identity(Signer(self._delegation.aid, self._key, proof))


def check_lifetime(lifetime: float | None) -> None:
    """Raise `ValueError` unless a user's `lifetime` is None or a positive number."""
    is_number = isinstance(lifetime, int | float) and not isinstance(lifetime, bool)
    if lifetime is not None and not (is_number and lifetime > 0):
        raise ValueError(f"The lifetime {arguments.quoted(lifetime)} is not a positive number of seconds.")


def _new_delegation(
    aid: AID, lifetime: float | None, replacing: Identity | None
) -> tuple[SigningKey, Delegation]:
    """Make a new operational key, and the delegation to it that the master key has yet to sign."""
    check_lifetime(lifetime)
    arguments.instance(replacing, "replacing", Identity, None)
    if lifetime is None:
        if replacing and replacing.expires_at:
            lifetime = replacing.expires_at - replacing.issued_at
        else:
            lifetime = math.inf
    if replacing and replacing.aid != aid:
        raise InvalidIdentity(f"This key is for {aid}, so it cannot replace an identity of {replacing.aid}.")
    environment = current_environment.get()
    key = SigningKey.from_seed(environment.random.randbytes(32))
    # Dates are whole seconds, and only a later one supersedes.
    earliest_date = replacing.issued_at + 1 if replacing else 0
    issued_at = max(int(environment.wall()), earliest_date)
    expires_at = issued_at + math.ceil(lifetime) if lifetime < _FOR_EVER_S else 0
    return key, Delegation(aid, key.public, issued_at, expires_at)


def _decode_signature(pasted: str) -> bytes:
    """Decode a wallet's signature as people paste it, or give no bytes if it cannot be read."""
    text = "".join(pasted.split()).strip("\"'")
    try:
        if text.endswith("="):  # as 65 bytes in Base64 always do
            return base64.b64decode(text)
        return bytes.fromhex(text.removeprefix("0x"))
    except ValueError:
        return b""


def _check_password(password: str | None) -> None:
    if password is not None:
        arguments.text(password, "password")


def _read_text(text: str | bytes, password: str | None, read: Callable[[files.Document], T]) -> T:
    """Decrypt the text of a key file, and return what `read` makes of its JSON fields."""
    if not isinstance(text, str | bytes | bytearray):
        raise TypeError(f"`text` is text or bytes, not {type(text).__name__}. {_way_to_text(text)}".rstrip())
    _check_password(password)
    content = text.strip().encode(errors="replace") if isinstance(text, str) else bytes(text)
    try:
        return read(files.read_document(content, password))
    except InvalidIdentity as error:
        raise InvalidIdentity(f"The key's text cannot be loaded. {error}") from None


def _way_to_text(given: object) -> str:
    """Say what to do about something that was given in place of a key's text."""
    if given is None:
        return "Check that the variable or the secret is set."
    if isinstance(given, os.PathLike):
        return "Use `load` for a path."
    if isinstance(given, dict):
        return "It has already been parsed, so pass `json.dumps` of it."
    if hasattr(given, "get_secret_value"):
        return "Pass its `get_secret_value()`."
    return ""


def _write_text(document: files.Document, password: str | None) -> str:
    _check_password(password)
    random = current_environment.get().random.randbytes
    return files.write_document(document, password, random, one_line=True).decode()


def _key_file(path: StrPath, password: str | None) -> Path:
    """Check the two arguments that name a key file, and give its path."""
    _check_password(password)
    return Path(arguments.path(path, "path")).expanduser()


def load_document(path: StrPath, password: str | None, read: Callable[[files.Document], T]) -> T:
    """Read and decrypt a key file, and return what `read` makes of its JSON fields."""
    source = _key_file(path, password)
    # The system's own error would repeat the key.
    if arguments.is_bare_key(str(source)) and not os.path.lexists(source):
        raise FileNotFoundError("`path` names no file. It looks like a key itself, in place of its file.")
    with source.open("rb") as file:
        content = file.read(files.FILE_BYTES_MAX + 1)  # one more, so that a larger file is noticed
    try:
        return read(files.read_document(content, password))
    except InvalidIdentity as error:
        raise InvalidIdentity(f"{path} cannot be loaded. {error}") from None


def save_document(path: StrPath, password: str | None, document: files.Document) -> None:
    """Write a key file durably, whole or not at all, and for the owner alone to read."""
    target = _key_file(path, password)
    content = files.write_document(document, password, current_environment.get().random.randbytes)
    target.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    handle, temporary = tempfile.mkstemp(dir=target.parent, prefix=".key-")  # mode 0600
    try:
        with os.fdopen(handle, "wb") as file:
            file.write(content)
            file.flush()
            os.fsync(handle)
        os.replace(temporary, target)
    finally:
        Path(temporary).unlink(missing_ok=True)
    sync_folder(target.parent)
