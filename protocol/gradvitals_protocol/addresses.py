"""Parses the addresses that users give, and keeps them on this machine unless there is a token."""

import hashlib
import ipaddress
import re
from collections.abc import Sequence

DEFAULT_ENDPOINT = "tcp://127.0.0.1:5557"
DEFAULT_HTTP = "127.0.0.1:9557"
_ALIASES = {"localhost": "127.0.0.1", "*": "0.0.0.0"}
_HOST_NAME = re.compile(r"\w[\w.-]*", re.ASCII)


def parse_host_port(text: str, *, has_token: bool = False) -> tuple[str, int]:
    host, _, port = text.rpartition(":")
    if not host or "/" in host or not port.isdecimal() or int(port) > 65535:
        raise ValueError(f"expected HOST:PORT, got {text!r}")
    try:
        address = ipaddress.ip_address(_ALIASES.get(host, host.strip("[]")))
        host, is_loopback = str(address), address.is_loopback
    except ValueError:
        host, is_loopback = host.lower(), False
        if not _HOST_NAME.fullmatch(host):
            raise ValueError(f"expected HOST:PORT, got {text!r}") from None
    if not (is_loopback or has_token):
        raise ValueError(
            f"{text!r} is not a loopback address, so it needs a token: set GRADVITALS_TOKEN to the same output of "
            "`gradvitals token` for the collector and the agents"
        )
    return host, int(port)


def join_host_port(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def parse_endpoint(endpoint: object, *, has_token: bool = False) -> str:
    """The endpoint in the form that ZeroMQ takes."""
    if not isinstance(endpoint, str):
        raise TypeError(f"endpoint must be a string, got {endpoint!r}")
    scheme, _, rest = endpoint.partition("://")
    if scheme == "ipc" and rest:
        return endpoint
    if scheme != "tcp":
        raise ValueError(f"endpoint must be tcp://HOST:PORT or ipc://PATH, got {endpoint!r}")
    try:
        return "tcp://" + join_host_port(*parse_host_port(rest, has_token=has_token))
    except ValueError as error:
        raise ValueError(f"bad endpoint {endpoint!r}: {error}") from None


def parse_endpoints(endpoints: object, *, has_token: bool) -> list[str]:
    """One endpoint, a list of them, or several in one string with commas between."""
    if isinstance(endpoints, str):
        endpoints = re.split(r"\s*,\s*(?=\w+://)", endpoints.strip().rstrip(","))
    if not isinstance(endpoints, list | tuple) or not endpoints:
        raise TypeError(f"endpoint must be a string or a list of one or more strings, got {endpoints!r}")
    return [parse_endpoint(endpoint, has_token=has_token) for endpoint in endpoints]


def shard_of(run: str, endpoints: Sequence[str]) -> str:
    """By rendezvous hashing: the order of the list does not matter, and a new member takes only its own share."""
    return max(endpoints, key=lambda endpoint: hashlib.sha256(f"{endpoint}\n{run}".encode(errors="replace")).digest())
