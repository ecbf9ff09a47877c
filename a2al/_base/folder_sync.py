"""Making the names in a folder durable."""

import errno
import os
from pathlib import Path

# What file systems answer that cannot sync a folder, as some network shares cannot.
_CANNOT_SYNC = {errno.EINVAL, errno.EBADF, errno.ENOSYS, errno.ENOTSUP, errno.EOPNOTSUPP}


def sync_folder(folder: Path) -> None:
    """Put a folder's new names on disk, where the system has a way to. A failed write raises `OSError`."""
    try:
        descriptor = os.open(folder, os.O_RDONLY)
    except PermissionError:  # Windows opens no folder, and nor does POSIX one that may only be written to
        return
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in _CANNOT_SYNC:
            raise
    finally:
        os.close(descriptor)
