"""Reads files that other people wrote. The guard loads this, so it imports little."""

import errno
import os
import stat

SETTINGS_BYTES = 2**20  # of a config file of any program
RECORDS_BYTES = 2**25  # of a file that a program wrote


def read(path: str | os.PathLike[str], most: int = SETTINGS_BYTES) -> bytes:
    """Raises OSError, also for what is too large, or would wait for a writer."""
    with open(path, "rb", opener=lambda name, flags: os.open(name, flags | os.O_NONBLOCK)) as file:
        if stat.S_ISFIFO(os.fstat(file.fileno()).st_mode):
            raise OSError(errno.EINVAL, "it is a pipe")
        content = file.read(most + 1) or b""
    if len(content) > most:
        raise OSError(errno.EFBIG, f"it is over the limit of {most // 2**20} MiB")
    return content
