"""The agent's socket, with what keeps libzmq from aborting the process and what says why a handshake fails."""

import errno
import os
import resource

import zmq
from zmq.utils.monitor import recv_monitor_message

from gradvitals_protocol.keys import Keys

_NEEDED_DESCRIPTORS = 24  # libzmq takes about ten, and aborts if it runs out halfway. The rest are left to the job
_MOST_PROBES = 2**16
_FAILURES = zmq.EVENT_HANDSHAKE_FAILED_NO_DETAIL | zmq.EVENT_HANDSHAKE_FAILED_PROTOCOL | zmq.EVENT_HANDSHAKE_FAILED_AUTH
_DROPS_TO_BLAME_THE_TOKEN = 3


def check_descriptors() -> None:
    """Raises `OSError` if few are free. It opens none to find out, since the job may need them at that moment."""
    limit, free = min(resource.getrlimit(resource.RLIMIT_NOFILE)[0] % 2**63, 2**20), 0
    for descriptor in range(limit)[::-1][:_MOST_PROBES]:
        try:
            os.get_inheritable(descriptor)
        except OSError:
            if (free := free + 1) == _NEEDED_DESCRIPTORS:
                return
    raise OSError(errno.EMFILE, os.strerror(errno.EMFILE))


def new_socket(context: "zmq.Context[zmq.Socket[bytes]]", endpoint: str, keys: Keys | None) -> "zmq.Socket[bytes]":
    socket = context.socket(zmq.DEALER)
    # No ZMTP heartbeats: with a full queue they make libzmq abort the process. Silence is noticed by `Link`.
    socket.linger, socket.sndhwm, socket.reconnect_ivl_max, socket.ipv6 = 0, 4, 500, "[" in endpoint
    if keys is not None:
        socket.curve_serverkey, socket.curve_publickey = keys.collector_public, keys.agent_public
        socket.curve_secretkey = keys.agent_secret
    return socket


class Connection:
    def __init__(self, endpoint: str, keys: Keys | None) -> None:
        self._keys, self._drops = keys, 0
        self._context = zmq.Context()
        try:
            socket = self.socket = new_socket(self._context, endpoint, keys)
            self._monitor = socket.get_monitor_socket(_FAILURES, "inproc://failures")
            socket.connect(endpoint)
        except zmq.ZMQError:
            self._context.destroy(linger=0)
            raise

    def problem(self) -> str | None:
        """Why the collector does not let this agent in. `send` succeeds all the same.

        Which side hangs up first is a race, so a mismatch may show only as dropped handshakes, as a wrong key does.
        """
        while self._monitor.poll(0):
            is_mismatch = recv_monitor_message(self._monitor)["value"] == zmq.PROTOCOL_ERROR_ZMTP_MECHANISM_MISMATCH
            self._drops += _DROPS_TO_BLAME_THE_TOKEN if is_mismatch else 1
        if self._drops < _DROPS_TO_BLAME_THE_TOKEN:
            return None
        return "the token is wrong, or the collector has none" if self._keys else "it needs a token, and none is set"

    def close(self) -> None:
        self.problem()  # libzmq's own thread blocks on a full monitor
        self.socket.disable_monitor()
        self._context.destroy(linger=0)
