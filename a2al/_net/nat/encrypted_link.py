"""A byte stream to or from a hub, encrypted with the network key."""

from collections.abc import Callable, Mapping
from typing import Any, Self

import anyio
from anyio.abc import ByteStream
from anyio.streams.buffered import BufferedByteReceiveStream

from a2al.core.errors import Malformed
from a2al.core.network_key import HELLO_BYTES, LinkCipher, NetworkCipher

_OTHER_KEY = "it has another `network_key`, or none"


class EncryptedLink(ByteStream):
    """Wraps a stream as `TLSStream` does. Data that fails its check raises `ConnectionError`."""

    def __init__(self, stream: ByteStream, reader: BufferedByteReceiveStream, cipher: LinkCipher) -> None:
        self._stream = stream
        self._reader = reader
        self._cipher = cipher
        self._decrypted = b""

    @classmethod
    async def to_hub(cls, stream: ByteStream, cipher: NetworkCipher) -> Self:
        reader = BufferedByteReceiveStream(stream)
        salt, hello = cipher.begin_link()
        await stream.send(hello)
        try:
            return cls(stream, reader, cipher.finish_link(salt, await reader.receive_exactly(HELLO_BYTES)))
        except (Malformed, anyio.IncompleteRead):
            raise ConnectionError(_OTHER_KEY) from None

    @classmethod
    async def at_hub(cls, stream: ByteStream, cipher: NetworkCipher) -> Self:
        """One who lacks the key hears nothing until cancelled. Hanging up would show how long a hello is."""
        reader = BufferedByteReceiveStream(stream)
        try:
            answer, link = cipher.accept_link(await reader.receive_exactly(HELLO_BYTES))
        except anyio.IncompleteRead:
            raise anyio.EndOfStream from None
        except Malformed:
            while True:
                await stream.receive()
        await stream.send(answer)
        return cls(stream, reader, link)

    async def send(self, item: bytes) -> None:
        await self._stream.send(self._cipher.encrypt(item))

    async def receive(self, max_bytes: int = 65_536) -> bytes:
        while not self._decrypted:
            try:
                self._decrypted = self._cipher.decrypt(await self._reader.receive())
            except Malformed as error:
                raise ConnectionError(str(error)) from None
        data, self._decrypted = self._decrypted[:max_bytes], self._decrypted[max_bytes:]
        return data

    async def send_eof(self) -> None:
        await self._stream.send_eof()

    async def aclose(self) -> None:
        await self._stream.aclose()

    @property
    def extra_attributes(self) -> Mapping[Any, Callable[[], Any]]:
        return self._stream.extra_attributes
