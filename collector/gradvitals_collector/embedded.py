"""The collector that an agent starts when it has no endpoint: `python -m gradvitals_collector.embedded FOLDER`.

Each agent holds a shared lock on FOLDER, which the kernel releases however the agent ends. When this process can take
that lock for itself, nobody needs it: it puts its store with those of the finished runs, removes the folder and exits.
"""

import fcntl
import os
import shutil
import sys
import time
from contextlib import closing, suppress
from pathlib import Path

from gradvitals_collector.config import DEFAULTS, Retention
from gradvitals_collector.keeper import Keeper
from gradvitals_collector.server import ListenError, Server
from gradvitals_collector.state import FILE_NAME, FINISHED_FOLDER
from gradvitals_collector.store import Store, StoreError
from gradvitals_protocol.addresses import DEFAULT_HTTP, parse_host_port
from gradvitals_protocol.folders import EMBEDDED_SOCKET
from gradvitals_protocol.keys import TOKEN_VARIABLE, Keys

_LONGEST_WAIT_FOR_SCRAPE_S = 90.0
_TIME_TO_READ_LAST_FRAMES_S = 0.2
_RETENTION = Retention(days=7, gigabytes=0.5)  # for one collector, and for all that have finished


class _Exit:
    def __init__(self, server: Server, folder: Path) -> None:
        self._server, self._users = server, os.open(folder, os.O_RDONLY)
        self._alone_since_s: float | None = None

    def is_due(self) -> bool:
        """A job that dies of its NaN must not take the alert with it before Prometheus comes by."""
        web, hub, now_s = self._server.web, self._server.hub, time.time()
        try:
            fcntl.flock(self._users, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            self._alone_since_s = None
            return False
        self._alone_since_s = self._alone_since_s or now_s
        is_over = hub.is_settled and hub.runs and all(run.ended_s is not None for run in hub.runs.values())
        if not is_over and now_s - self._alone_since_s > _TIME_TO_READ_LAST_FRAMES_S:
            with web.lock:
                hub.give_up_on_all(now_s)
                hub.settle(now_s)
            is_over = True
        is_unseen = web.has_been_scraped and hub.keeper.scraped_s <= hub.last_alert_s
        if is_over and not (is_unseen and now_s - hub.last_alert_s < _LONGEST_WAIT_FOR_SCRAPE_S):
            return True
        fcntl.flock(self._users, fcntl.LOCK_UN)  # a restarted job may join meanwhile
        return False


def _keep(store: Path, shelf: Path) -> None:
    """It replaces the store of an earlier run of that name. The oldest others go, to stay within the retention."""
    shelf.mkdir(mode=0o700, exist_ok=True)
    kept = store.replace(shelf / f"{store.parent.name}.db")
    with suppress(FileNotFoundError):  # left only while an export is reading
        Path(f"{store}-wal").replace(f"{kept}-wal")
    size = 0
    for found, path in sorted(((path.stat(), path) for path in shelf.glob("*.db")), key=lambda pair: -pair[0].st_mtime):
        size += found.st_size
        if path != kept and (size > _RETENTION.most_bytes or time.time() - found.st_mtime > _RETENTION.keep_s):
            for suffix in ("", "-wal", "-shm"):
                Path(f"{path}{suffix}").unlink(missing_ok=True)


def main(folder: Path) -> None:
    try:
        keeper = Keeper(Store(folder / FILE_NAME), DEFAULTS, _RETENTION, time.time())
    except StoreError:  # a job is better watched without a store than not at all
        keeper = Keeper(Store(None), DEFAULTS, _RETENTION, time.time())
    endpoint, (host, port) = f"ipc://{folder / EMBEDDED_SOCKET}", parse_host_port(DEFAULT_HTTP)
    keys = Keys.of(os.environ.get(TOKEN_VARIABLE))
    try:
        server = Server(endpoint, (host, port), keeper, keys)
    except ListenError:
        server = Server(endpoint, (host, 0), keeper, keys)
    with closing(keeper.store), server:
        server.serve(_Exit(server, folder).is_due)
    with suppress(OSError):
        _keep(folder / FILE_NAME, folder.parent / FINISHED_FOLDER)
    shutil.rmtree(folder, ignore_errors=True)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
