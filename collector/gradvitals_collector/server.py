"""The collector process: one ROUTER socket, read on the calling thread, and the web server beside it."""

import errno
import os
import socket
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from types import TracebackType
from typing import Self

import zmq

from gradvitals_collector.config import DEFAULTS, Config
from gradvitals_collector.hub import Replies
from gradvitals_collector.web import WebServer
from gradvitals_kernels.summary import load_kernels
from gradvitals_protocol.addresses import join_host_port
from gradvitals_protocol.codec import ProtocolError, encode
from gradvitals_protocol.limits import MAX_FRAME_BYTES

_TICK_S = 0.05


class ListenError(Exception):
    """An address cannot be bound."""


def _check_path_is_free(endpoint: str) -> None:
    """ZeroMQ would delete whatever is there. Only the socket of a collector that has died may go."""
    path = endpoint.removeprefix("ipc://")
    if os.path.lexists(path):
        if not Path(path).is_socket():
            raise ListenError(f"cannot listen on {endpoint}: a file is in the way")
        with socket.socket(socket.AF_UNIX) as probe:
            probe.setblocking(False)
            if probe.connect_ex(path) != errno.ECONNREFUSED:
                raise ListenError(f"cannot listen on {endpoint}: Address already in use")


class Server:
    def __init__(self, endpoint: str, host: str, port: int, config: Config = DEFAULTS) -> None:
        load_kernels()
        if endpoint.startswith("ipc://"):
            _check_path_is_free(endpoint)
        try:
            self.web = WebServer(host, port, config)
        except OSError as error:
            raise ListenError(f"cannot serve HTTP on {join_host_port(host, port)}: {error.strerror}") from None
        self._context = zmq.Context()
        self._socket = self._context.socket(zmq.ROUTER)
        # No ZMTP heartbeats: with a full queue they make libzmq abort the process, the agent's included.
        self._socket.linger, self._socket.ipv6 = 200, "[" in endpoint
        self._socket.maxmsgsize, self._socket.rcvhwm = MAX_FRAME_BYTES, 8
        try:
            self._socket.bind(endpoint)
        except zmq.ZMQError as error:
            self.close()
            raise ListenError(f"cannot listen on {endpoint}: {error.strerror}") from None
        self.endpoint = self._socket.getsockopt_string(zmq.LAST_ENDPOINT)

    def serve(self, should_stop: Callable[[], bool]) -> None:
        threading.Thread(target=self.web.serve_forever, args=(_TICK_S,), daemon=True).start()
        try:
            while not should_stop():
                until = time.monotonic() + _TICK_S
                while (left_s := until - time.monotonic()) > 0 and self._socket.poll(round(left_s * 1000)):
                    self._receive()
                with self.web.lock:
                    replies = self.web.hub.tick(time.time())
                self._send(replies)
        finally:
            self.web.shutdown()

    def _receive(self) -> None:
        peer, frame, *extra = self._socket.recv_multipart(copy=False)
        with self.web.lock:
            if extra:
                self.web.hub.reject(ProtocolError("a message has more than one part"))
                return
            replies = self.web.hub.receive(peer.bytes, frame.buffer, time.time())
        self._send(replies)

    def _send(self, replies: Replies) -> None:
        for peer, messages in replies.items():
            with suppress(zmq.Again):  # an agent that misses a reply asks again
                self._socket.send_multipart([peer, encode(messages)], zmq.DONTWAIT)

    def close(self) -> None:
        self.web.server_close()
        self._context.destroy()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type | None, error: BaseException | None, traceback: TracebackType | None) -> None:
        self.close()
