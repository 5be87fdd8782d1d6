"""The folder that `--state` names. It belongs to one collector at a time, and says where that one listens."""

import fcntl
import json
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path


class StateError(Exception):
    pass


@contextmanager
def claim(folder: Path) -> Iterator[None]:
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        lock = os.open(folder / "collector.lock", os.O_RDWR | os.O_CREAT, 0o600)
    except OSError as error:
        raise StateError(f"cannot use {folder} as the state folder: {error.strerror}") from None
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
        draft.write_text(json.dumps({"endpoint": endpoint, "url": url, "pid": os.getpid()}) + "\n")
        draft.replace(folder / "address.json")
    except OSError as error:
        raise StateError(f"cannot write address.json in {folder}: {error.strerror}") from None
