"""The collector that an agent starts when it has no endpoint: `python -m gradvitals_collector.embedded FOLDER`.

Each agent holds a shared lock on FOLDER, which the kernel releases however the agent ends. When this process can take
that lock for itself, nobody needs it: it removes the folder and exits.
"""

import fcntl
import os
import shutil
import sys
import time
from pathlib import Path

from gradvitals_collector.server import ListenError, Server
from gradvitals_collector.web import WebServer
from gradvitals_protocol.addresses import DEFAULT_HTTP, EMBEDDED_SOCKET, parse_host_port

_LONGEST_WAIT_FOR_SCRAPE_S = 90.0


def owes_a_scrape(web: WebServer, now_s: float) -> bool:
    """A job that dies of its NaN must not take the alert with it before Prometheus comes by."""
    scraped_s, alert_s = web.last_prometheus_scrape_s, web.hub.last_alert_s
    return scraped_s is not None and scraped_s <= alert_s and now_s - alert_s < _LONGEST_WAIT_FOR_SCRAPE_S


def _lock_alone(descriptor: int) -> bool:
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def main(folder: Path) -> None:
    users = os.open(folder, os.O_RDONLY)
    endpoint, (host, port) = f"ipc://{folder / EMBEDDED_SOCKET}", parse_host_port(DEFAULT_HTTP)
    try:
        server = Server(endpoint, host, port)
    except ListenError:
        server = Server(endpoint, host, 0)
    with server:
        server.serve(lambda: not owes_a_scrape(server.web, time.time()) and _lock_alone(users))
    shutil.rmtree(folder, ignore_errors=True)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
