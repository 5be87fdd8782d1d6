"""Starts, shares and leaves the embedded collector of a run.

Its folder, private to the user, is named after the run, so the machine's ranks all find it. Each holds a shared lock
on the folder for as long as it needs the collector. The collector holds the lock on `owner.lock` while it lives.
"""

import fcntl
import hashlib
import os
import subprocess
import sys
import threading
import time
import weakref
from contextlib import suppress

from gradvitals.log import Once
from gradvitals_protocol.codec import VERSION
from gradvitals_protocol.folders import EMBEDDED_SOCKET, private_root
from gradvitals_protocol.keys import TOKEN_VARIABLE, Keys

_JOIN_WAIT_S = 2.0
_LONGEST_START_S = 20.0
_ONE_THREAD = {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1", "MKL_NUM_THREADS": "1"}
_joined: "weakref.WeakSet[EmbeddedCollector]" = weakref.WeakSet()


class EmbeddedCollector:
    def __init__(self, run: str, keys: Keys | None) -> None:
        self._environment = _ONE_THREAD | {TOKEN_VARIABLE: keys.token if keys else ""}
        self._folder = private_root() / hashlib.sha256(f"{VERSION}/{run}".encode()).hexdigest()[:16]
        self.endpoint = f"ipc://{self._folder / EMBEDDED_SOCKET}"
        self._share: int | None = None
        self._process: subprocess.Popen[bytes] | None = None
        self._ready_by_s = 0.0
        self._once = Once()
        _joined.add(self)

    def expect_start(self) -> None:
        """Gives the collector time to start, whichever rank starts it."""
        self._ready_by_s = time.monotonic() + _LONGEST_START_S

    def is_starting(self) -> bool:
        return time.monotonic() < self._ready_by_s and (self._process is None or self._process.poll() is None)

    def note_ready(self) -> bool:
        """Returns whether this agent started the collector."""
        self._ready_by_s = 0.0
        return self._process is not None

    def ensure_running(self) -> None:
        if self._process is not None and self._process.poll() is not None:
            self._report_exit(self._process.returncode)
        if not self._join():
            return
        owner = os.open(self._folder / "owner.lock", os.O_RDWR | os.O_CREAT, 0o600)
        try:
            with suppress(BlockingIOError):
                fcntl.flock(owner, fcntl.LOCK_EX | fcntl.LOCK_NB)
                self._start(owner)
        finally:
            os.close(owner)

    def leave(self) -> None:
        self.drop_share()
        if self._process is not None:
            with suppress(RuntimeError):  # no new threads at exit, when no zombie can be left either
                threading.Thread(target=self._process.wait, name="gradvitals-reaper", daemon=True).start()

    def drop_share(self) -> None:
        if self._share is not None:
            share, self._share = self._share, None
            os.close(share)

    def _join(self) -> bool:
        """Takes a share of the folder. A collector on its way out holds the folder alone, and then removes it."""
        deadline_s = time.monotonic() + _JOIN_WAIT_S
        while time.monotonic() < deadline_s:
            try:
                if self._share is None:
                    self._folder.mkdir(mode=0o700, exist_ok=True)
                    self._share = os.open(self._folder, os.O_RDONLY)
                    fcntl.flock(self._share, fcntl.LOCK_SH | fcntl.LOCK_NB)
                if os.path.samestat(os.fstat(self._share), self._folder.stat()):
                    return True
            except (BlockingIOError, FileNotFoundError):
                private_root()
                time.sleep(0.01)
            self.drop_share()
        return False

    def _start(self, owner: int) -> None:
        with (self._folder / "log").open("wb") as log:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", "gradvitals_collector.embedded", str(self._folder)],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                pass_fds=[owner],
                env=os.environ | self._environment,
                start_new_session=True,  # Ctrl-C must leave it alive for the last steps
            )
        self.expect_start()

    def _report_exit(self, status: int) -> None:
        last_words = ""
        with suppress(OSError, IndexError):
            last_words = (self._folder / "log").read_text(errors="replace").splitlines()[-1] if status > 0 else ""
        self._once.warn(status, f"the embedded collector ended with status {status}; starting another. {last_words}")
        self._process = None


def _leave_in_child() -> None:
    """A forked worker that outlives its parent must not keep the collector alive."""
    for collector in list(_joined):
        collector.drop_share()


os.register_at_fork(after_in_child=_leave_in_child)
