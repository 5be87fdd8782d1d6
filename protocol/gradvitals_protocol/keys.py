"""Everything that follows from the shared token. Each secret is an HMAC of it, so none reveals another."""

import hmac
import secrets
from typing import Self

import zmq
from zmq.utils import z85

TOKEN_VARIABLE = "GRADVITALS_TOKEN"
_SHORTEST_TOKEN = 22  # 128 bits of base64. Anyone who sees one handshake can try guesses offline


def new_token() -> str:
    return secrets.token_hex(24)


class Keys:
    """The CURVE keys in Z85, and the credential for HTTP. Neither the repr nor an error ever shows a secret."""

    def __init__(self, token: str) -> None:
        if not isinstance(token, str):
            raise TypeError(f"the token must be a string, got a {type(token).__name__}")
        self.token = token.strip()
        if len(self.token) < _SHORTEST_TOKEN or not self.token.isprintable():
            raise ValueError(
                f"the token must be {_SHORTEST_TOKEN} or more printable characters: use `gradvitals token`"
            )
        self.collector_secret, self.agent_secret = (z85.encode(self._derive(role)) for role in ("collector", "agent"))
        self.collector_public, self.agent_public = map(zmq.curve_public, (self.collector_secret, self.agent_secret))
        self.read_credential = self._derive("read").hex()[:40]

    @classmethod
    def of(cls, token: str | None) -> Self | None:
        return None if token is None or token == "" else cls(token)

    def _derive(self, role: str) -> bytes:
        return hmac.digest(self.token.encode(), f"gradvitals/{role}".encode(), "sha256")
