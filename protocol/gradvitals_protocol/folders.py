"""Where embedded collectors live: the agent starts them there, and the command finds what they left."""

import os
import stat
import tempfile
from pathlib import Path

EMBEDDED_SOCKET = "socket"  # in an embedded collector's folder
_LONGEST_TEMP_PATH = 50  # a socket's whole path must fit in about 100 bytes


def private_root() -> Path:
    temp = tempfile.gettempdir()
    root = Path(temp if len(os.fsencode(temp)) <= _LONGEST_TEMP_PATH else "/tmp") / f"gradvitals-{os.getuid()}"
    root.mkdir(mode=0o700, exist_ok=True)
    found = root.lstat()
    if not stat.S_ISDIR(found.st_mode) or found.st_uid != os.getuid() or found.st_mode & 0o077:
        raise PermissionError(f"{root} must be a folder that only you can use; remove it, or set TMPDIR")
    return root
