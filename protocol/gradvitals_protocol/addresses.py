"""Parses the addresses that users give, and keeps them on this machine."""

import ipaddress

DEFAULT_ENDPOINT = "tcp://127.0.0.1:5557"
DEFAULT_HTTP = "127.0.0.1:9557"
EMBEDDED_SOCKET = "socket"  # in an embedded collector's folder


def parse_host_port(text: str) -> tuple[str, int]:
    """`HOST:PORT` as a loopback address and a port."""
    host, _, port = text.rpartition(":")
    if not host or "/" in host or not port.isdecimal() or int(port) > 65535:
        raise ValueError(f"expected HOST:PORT, got {text!r}")
    try:
        address = ipaddress.ip_address("127.0.0.1" if host == "localhost" else host.strip("[]"))
    except ValueError:
        address = None
    if address is None or not address.is_loopback:
        raise ValueError(f"{text!r} is not a loopback address; traffic is not encrypted, so it stays on this machine")
    return str(address), int(port)


def join_host_port(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def parse_endpoint(endpoint: object) -> str:
    """The endpoint in the form that ZeroMQ takes."""
    if not isinstance(endpoint, str):
        raise TypeError(f"endpoint must be a string, got {endpoint!r}")
    scheme, _, rest = endpoint.partition("://")
    if scheme == "ipc" and rest:
        return endpoint
    if scheme != "tcp":
        raise ValueError(f"endpoint must be tcp://HOST:PORT or ipc://PATH, got {endpoint!r}")
    try:
        return "tcp://" + join_host_port(*parse_host_port(rest))
    except ValueError as error:
        raise ValueError(f"bad endpoint {endpoint!r}: {error}") from None
