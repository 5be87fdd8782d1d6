"""The collector process: one ROUTER socket, read on the calling thread, and the web server beside it."""

import errno
import os
import socket
import ssl
import threading
import time
from collections import OrderedDict
from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path
from types import TracebackType
from typing import Self

import zmq

from gradvitals_collector.gate import Gate
from gradvitals_collector.hub import Hub
from gradvitals_collector.keeper import Keeper
from gradvitals_collector.process import raise_file_limit, tune_memory
from gradvitals_collector.web import MOST_CLIENTS, WebServer
from gradvitals_kernels.summary import load_kernels
from gradvitals_protocol.addresses import join_host_port
from gradvitals_protocol.codec import ProtocolError, encode, seems_urgent
from gradvitals_protocol.keys import Keys
from gradvitals_protocol.limits import MAX_FRAME_BYTES

_TICK_S = 0.05
_BATCH_S = 0.005
_LEAST_QUEUE = 4
_CHECKPOINT_S = 1.0
_LONGEST_LAPSE_S = 2.0  # between two ticks. Any more is time that the collector was stopped, or the clock was set
_RANKS_OF_A_LONG_MERGE = 500
_NOW, _NOW_AND_MORE = int(zmq.DONTWAIT), int(zmq.DONTWAIT | zmq.SNDMORE)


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


def _most_peers(limit: int) -> int:
    if limit < 64:
        raise ListenError(f"the limit on open files is {limit}, and a collector needs 64: raise `ulimit -n`")
    return limit - 32 - min(limit // 4, MOST_CLIENTS)


class Server:
    def __init__(
        self,
        endpoint: str,
        http: tuple[str, int],
        keeper: Keeper,
        keys: Keys | None,
        tls: ssl.SSLContext | None = None,
        public_url: str | None = None,
    ) -> None:
        load_kernels()
        tune_memory()
        most_peers = _most_peers(raise_file_limit())
        if endpoint.startswith("ipc://"):
            _check_path_is_free(endpoint)
        with ExitStack() as stack:
            try:
                self.web = stack.enter_context(WebServer(*http, keys, tls))
            except OSError as error:
                raise ListenError(f"cannot serve HTTP on {join_host_port(*http)}: {error.strerror}") from None
            self.hub = self.web.hub = Hub(public_url or self.web.url, keeper, most_peers)
            context = zmq.Context()
            stack.callback(context.destroy)
            router = self._socket = context.socket(zmq.ROUTER)
            # No ZMTP heartbeats: with a full queue they make libzmq abort the process, the agent's included.
            router.linger, router.ipv6, router.router_mandatory, router.backlog = 200, "[" in endpoint, 1, 8192
            router.maxmsgsize, router.rcvhwm, router.sndhwm = MAX_FRAME_BYTES, 4, 256
            router.tcp_keepalive, router.tcp_keepalive_idle, router.tcp_keepalive_intvl = 1, 30, 10
            router.tcp_keepalive_cnt = 3
            self._gate = keys and Gate(router, keys)
            try:
                router.bind(_with_address(endpoint))
            except (zmq.ZMQError, OSError) as error:
                raise ListenError(f"cannot listen on {endpoint}: {error.strerror}") from None
            self.endpoint = router.getsockopt_string(zmq.LAST_ENDPOINT)
            self._resources = stack.pop_all()
        self._poller = zmq.Poller()
        for source in (router, *([self._gate.socket] if self._gate else [])):
            self._poller.register(source, zmq.POLLIN)
        self._queue: OrderedDict[bytes, list[memoryview]] = OrderedDict()  # by peer
        self._queued, self._settle_from_s = 0, 0.0

    def serve(self, should_stop: Callable[[], bool]) -> None:
        """Work on the store is paced by its own cost, so that a slow disk or a storm of incidents starves nothing."""
        threading.Thread(target=self.web.serve_forever, args=(_TICK_S,), daemon=True).start()
        hub, ticked_s, tend_from_s = self.hub, time.time(), time.monotonic() + _CHECKPOINT_S
        try:
            while not should_stop():
                until_s = time.monotonic() + _TICK_S
                while (left_s := until_s - time.monotonic()) > 0:
                    if self._queue or self._poller.poll(
                        round(1000 * (left_s if hub.is_settled else min(left_s, _BATCH_S)))
                    ):
                        ticked_s = self._excuse_lapse(ticked_s)
                        self._receive_batch()
                    self._settle()
                ticked_s = self._excuse_lapse(ticked_s)
                with self.web.lock:
                    hub.tick(ticked_s)
                    self._send()
                self._settle()
                if (began_s := time.monotonic()) >= tend_from_s:
                    with self.web.lock:
                        hub.tend(time.time())
                    if hub.peers > _RANKS_OF_A_LONG_MERGE + 50 * len(hub.runs):  # so that it costs little beside them
                        self.web.snapshot()
                    tend_from_s = began_s + max(_CHECKPOINT_S, min(5 * (time.monotonic() - began_s), 10))
        finally:
            self.web.shutdown()
            with self.web.lock:
                hub.keeper.flush(time.time())

    def _excuse_lapse(self, since_s: float) -> float:
        if not 0 <= (lapse_s := (now_s := time.time()) - since_s) < _LONGEST_LAPSE_S:
            with self.web.lock:
                self.hub.excuse(lapse_s, now_s)
        return now_s

    def _receive_batch(self) -> None:
        """Takes up to a round of frames off the socket first, so that a NaN need not wait for thousands of ranks."""
        if self._gate:
            self._gate.answer_all()
        receive, queue, until_s = self._socket.recv, self._queue, time.monotonic() + _BATCH_S
        with self.web.lock:
            with suppress(zmq.Again):
                for _ in range(self.hub.peers + _LEAST_QUEUE - self._queued):
                    peer, frame = receive(_NOW), receive(copy=False)
                    if frame.more:
                        self._socket.recv_multipart(copy=False)
                        self.hub.rejections.add(ProtocolError("a message has more than one part"))
                        continue
                    queue.setdefault(peer, []).append(buffer := frame.buffer)
                    self._queued += 1
                    if seems_urgent(buffer):
                        queue.move_to_end(peer, last=False)
            while queue:
                peer, frames = queue.popitem(last=False)
                self._queued -= len(frames)
                for buffer in frames:
                    self.hub.receive(peer, buffer, time.time())
                if time.monotonic() > until_s:
                    break
            self._send()

    def _settle(self) -> None:
        if not self.hub.is_settled and (began_s := time.monotonic()) >= self._settle_from_s:
            with self.web.lock:
                self.hub.settle(time.time())
                self._send()
            self._settle_from_s = began_s + min(3 * (time.monotonic() - began_s), 1)

    def _send(self) -> None:
        """All at once, which wakes ZeroMQ's thread only once."""
        for peer, data in [(peer, encode(messages)) for peer, messages in self.hub.take_replies().items()]:
            try:
                self._socket.send(peer, _NOW_AND_MORE)
                self._socket.send(data, _NOW)
            except zmq.ZMQError as error:  # an agent that misses a reply asks again
                if error.errno == zmq.EHOSTUNREACH and peer not in self._queue:
                    self.hub.disconnected(peer, time.time())

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type | None, error: BaseException | None, traceback: TracebackType | None) -> None:
        self._resources.close()


def _with_address(endpoint: str) -> str:
    """ZeroMQ binds to an address or an interface, but not to a host's name."""
    host, _, port = endpoint.removeprefix("tcp://").rpartition(":")
    return f"tcp://{socket.gethostbyname(host)}:{port}" if endpoint.startswith("tcp") and "[" not in host else endpoint
