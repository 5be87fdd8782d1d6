"""A TCP proxy on loopback, whose link can be cut."""

import socket
import threading
from contextlib import suppress


class Proxy:
    def __init__(self, endpoint):
        self._target = "127.0.0.1", int(endpoint.rpartition(":")[2])
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.endpoint = f"tcp://127.0.0.1:{self._listener.getsockname()[1]}"
        self.seen = bytearray()
        self.swallows = False  # everything, and tells neither side
        self._sockets = []
        threading.Thread(target=self._accept, daemon=True).start()

    def reset(self):
        """Ends every connection. New ones are served again."""
        sockets, self._sockets, self.swallows = self._sockets, [], False
        for one in sockets:
            _end(one)

    def _accept(self):
        with suppress(OSError):
            while True:
                near, _ = self._listener.accept()
                try:
                    far = socket.create_connection(self._target)
                except OSError:
                    near.close()
                    continue
                self._sockets += near, far
                for pair in ((near, far), (far, near)):
                    threading.Thread(target=self._copy, args=pair, daemon=True).start()

    def _copy(self, source, sink):
        is_cut = False
        with suppress(OSError):
            while data := source.recv(2**16):
                self.seen += data
                if not (is_cut := is_cut or self.swallows):
                    sink.sendall(data)
        _end(sink)

    def __enter__(self):
        return self

    def __exit__(self, *error):
        _end(self._listener)
        self._listener.close()
        self.reset()


def _end(one):
    with suppress(OSError):
        one.shutdown(socket.SHUT_RDWR)
