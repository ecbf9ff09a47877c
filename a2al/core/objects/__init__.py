"""Objects with no I/O: files that are named by their hash, and the protocol that fetches one from a peer.

`ObjectHasher` gives the id of some content, and `ObjectDownload` asks a peer for an object and verifies what
comes. Only the names listed here are public.

The modules of this package are not public. For contributors, they are:

- `refs`: an object's id and name, and how messages and entries refer to it. Start reading there.
- `wire`: the request and the response on an object's stream.
- `transfer`: the machine that decides which source to ask next.
- `download`: the machine that shares an object's ranges among connections and sources.
- `ranges`: the buffer that puts those ranges in order.
- `concurrency`: how many connections a download may use.
- `sealing`: the encryption of a large file for a mailbox.
- `upload`: when such a file is offered to a mailbox, and to which.
"""

from a2al.core.objects.refs import ObjectHasher
from a2al.core.objects.wire import ObjectDownload, ObjectRefused

__all__ = ["ObjectDownload", "ObjectHasher", "ObjectRefused"]
