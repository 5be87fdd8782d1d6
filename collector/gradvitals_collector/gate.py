"""Lets in only the agents that hold the token. Without this check, CURVE would encrypt for anybody."""

import hmac
from contextlib import suppress

import zmq
from zmq.utils import z85

from gradvitals_protocol.keys import Keys


class Gate:
    """The ZAP handler of a context. Make it before its server socket binds."""

    def __init__(self, server: "zmq.Socket[bytes]", keys: Keys) -> None:
        self.socket = server.context.socket(zmq.REP)
        self.socket.linger = 0
        self.socket.bind("inproc://zeromq.zap.01")
        self._agent_key = z85.decode(keys.agent_public)
        server.curve_server, server.curve_secretkey, server.zap_domain = True, keys.collector_secret, b"gradvitals"
        with suppress(zmq.ZMQError):  # a draft option: refuse everybody if this handler should go away
            server.zap_enforce_domain = 1

    def answer_all(self) -> None:
        with suppress(zmq.Again):
            while True:
                version, number, _, _, _, mechanism, *credentials = self.socket.recv_multipart(zmq.DONTWAIT)
                is_ours = mechanism == b"CURVE" and hmac.compare_digest(b"".join(credentials), self._agent_key)
                self.socket.send_multipart([version, number, b"200" if is_ours else b"400", b"", b"", b""])
