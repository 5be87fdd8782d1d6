"""The folder that `--state` names. It belongs to one collector at a time, and says where that one listens."""

import fcntl
import json
import os
import re
import socket
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from gradvitals_protocol.folders import private_root

FILE_NAME = "state.db"
FINISHED_FOLDER = "finished"  # in the embedded collectors' root


class StateError(Exception):
    pass


def _default_root() -> Path:
    return Path(os.environ.get("XDG_STATE_HOME") or os.path.expanduser("~/.local/state")) / "gradvitals"


def default_folder(endpoint: str) -> Path | None:
    """One for each machine and address. None for a port that is picked anew each time, which no agent finds again."""
    name = re.sub(r"[^\w.]+", "-", f"{socket.gethostname()}-{endpoint}")
    return None if endpoint.endswith(":0") else _default_root() / name[-200:]


def default_stores() -> list[Path]:
    """Those of the embedded collectors, live or finished, and of `collect` with no `--state`. The newest is first."""
    found: dict[Path, float] = {}
    for path in (*private_root().glob("*/*.db"), *_default_root().glob("*/*.db")):
        with suppress(OSError, ValueError):  # a collector has just moved it
            found[path] = max(one.stat().st_mtime for one in path.parent.glob(f"{path.name}*") if one.stat().st_size)
    return sorted((path for path in found if not path.name.startswith("damaged")), key=lambda path: -found[path])


@contextmanager
def claim(folder: Path) -> Iterator[None]:
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        lock = os.open(folder / "collector.lock", os.O_RDWR | os.O_CREAT, 0o600)
    except OSError as error:
        raise StateError(
            f"cannot use {folder} as the state folder: {error.strerror}. Name another with --state"
        ) from None
    try:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise StateError(f"another collector is using {folder}") from None
        try:
            yield
        finally:
            with suppress(OSError):
                (folder / "address.json").unlink()
    finally:
        os.close(lock)


def publish_address(folder: Path, endpoint: str, url: str) -> None:
    draft = folder / "address.json.new"
    try:
        draft.touch(0o600)
        draft.write_text(json.dumps({"endpoint": endpoint, "url": url, "pid": os.getpid()}) + "\n")
        draft.replace(folder / "address.json")
    except OSError as error:
        raise StateError(f"cannot write address.json in {folder}: {error.strerror}") from None
