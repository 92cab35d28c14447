"""Writing files that others may be reading or writing."""

import fcntl
import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Keeps other writers out of a folder. The lock isn't on a file, because a write replaces the file."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
    finally:
        os.close(descriptor)


def write_atomically(path: Path, data: bytes) -> None:
    """Writes a file so that a reader sees all of the old content or all of the new.

    A new file is for its owner only. An existing one keeps its mode and, where we may set it, its owner.
    """
    with tempfile.NamedTemporaryFile(dir=path.parent, prefix=f".{path.name}.", delete=False) as file:
        try:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
            with suppress(FileNotFoundError, PermissionError):
                old = path.stat()
                os.chmod(file.name, old.st_mode)
                os.chown(file.name, old.st_uid, old.st_gid)
            os.replace(file.name, path)
        except BaseException:
            os.unlink(file.name)
            raise
