"""The `gradvitals` command. Heavy imports wait inside the commands, so that `--help` is quick."""

import json
import logging
import math
import os
import signal
import subprocess
import sys
import time
from contextlib import ExitStack, closing
from pathlib import Path
from typing import TYPE_CHECKING

import click

from gradvitals_collector.config import DEFAULTS, Config, Retention
from gradvitals_collector.options import (
    FILE,
    POSITIVE,
    blamed_on,
    check_url,
    config_option,
    parse_expectations,
    token_option,
    with_search,
)
from gradvitals_protocol import __version__
from gradvitals_protocol.addresses import (
    DEFAULT_ENDPOINT,
    DEFAULT_HTTP,
    parse_endpoint,
    parse_endpoints,
    parse_host_port,
)
from gradvitals_protocol.incidents import Kind
from gradvitals_protocol.text import printable

if TYPE_CHECKING:
    import ssl

    from gradvitals_collector.sources import Search
    from gradvitals_protocol.keys import Keys

_DEMO_FAULTS = [
    *(Kind.NON_FINITE, Kind.LOSS_SCALE_COLLAPSE, Kind.LOSS_SPIKE, Kind.EXPLODING_GRADIENTS, Kind.NO_PROGRESS),
    *(Kind.VANISHING_GRADIENTS, Kind.MISSING_GRADIENTS, Kind.ZERO_GRADIENTS, Kind.SATURATION, Kind.DEAD_UNITS),
]
_log = logging.getLogger(__package__)


@click.group(context_settings={"show_default": True, "help_option_names": ["-h", "--help"]})
@click.version_option(__version__)
def main() -> None:
    """Checks every gradient of every training step, and says what broke and where."""


@main.command()
@click.option(
    "--listen", default=DEFAULT_ENDPOINT, metavar="ENDPOINT", help="Where agents connect. Port 0 picks a free one."
)
@click.option(
    "--http", default=DEFAULT_HTTP, metavar="HOST:PORT", help="Where the page, /metrics and the API are served."
)
@click.option(
    "--state",
    metavar="DIR",
    type=click.Path(file_okay=False, path_type=Path),
    help="A folder on a local disk, for this collector alone.  [default: one under ~/.local/state/gradvitals]",
)
@config_option
@token_option
@click.option("--keep-days", default=Retention.days, type=POSITIVE, help="How long a finished run stays in the store.")
@click.option(
    "--max-disk-gb", default=Retention.gigabytes, type=POSITIVE, help="The oldest data goes to stay within this."
)
@click.option("--tls-pem", type=FILE, help="A certificate chain and its private key, to serve HTTPS.")
@click.option(
    "--public-url", metavar="URL", callback=check_url, help="How people reach the page, for the links in alerts."
)
def collect(
    listen: str,
    http: str,
    state: Path | None,
    config: Config | None,
    keys: "Keys | None",
    keep_days: float,
    max_disk_gb: float,
    tls_pem: Path | None,
    public_url: str | None,
) -> None:
    """Receive gradients from agents, and serve metrics and incidents. Addresses beyond loopback need a token."""
    with blamed_on("--listen"):
        endpoint = parse_endpoint(listen, has_token=bool(keys))
    with blamed_on("--http"):
        address = parse_host_port(http, has_token=bool(keys))
    if math.isnan(keep_days + max_disk_gb):
        raise click.UsageError("--keep-days and --max-disk-gb must be numbers")
    with blamed_on("--tls-pem"):
        tls = _tls_context(tls_pem) if tls_pem else None

    from gradvitals_collector.keeper import Keeper
    from gradvitals_collector.server import ListenError, Server
    from gradvitals_collector.state import FILE_NAME, StateError, claim, default_folder, publish_address
    from gradvitals_collector.store import Store, StoreError

    logging.basicConfig(format="%(asctime)s %(message)s")
    _log.setLevel(logging.INFO)
    stop_signals: list[int] = []
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda received, frame: stop_signals.append(received))
    state = state or default_folder(endpoint)
    with ExitStack() as stack:
        try:
            if state:
                stack.enter_context(claim(state))
            store = stack.enter_context(closing(Store(state and state / FILE_NAME)))
            keeper = Keeper(store, config or DEFAULTS, Retention(keep_days, max_disk_gb), time.time())
            server = stack.enter_context(
                Server(endpoint, address, keeper, keys, tls, public_url and public_url.rstrip("/"))
            )
            if state:
                publish_address(state, server.endpoint, server.web.url)
        except (ListenError, StateError) as error:
            raise click.ClickException(str(error)) from None
        except StoreError as error:
            raise click.ClickException(f"cannot open {store.path or 'a temporary store'}: {error}") from None
        kept = f"state in {state}" if state else "state is not kept, with port 0 and no --state"
        _log.info("listening on %s; metrics at %s/metrics; %s", server.endpoint, server.web.url, kept)
        server.serve(lambda: bool(stop_signals))


def _tls_context(pem: Path) -> "ssl.SSLContext":
    import ssl

    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    try:
        context.load_cert_chain(pem, password="")
    except OSError:
        raise ValueError(f"{pem} must hold a certificate and its unencrypted private key, as PEM") from None
    return context


@main.command()
@click.option("--read", is_flag=True, help="Print the credential for HTTP that goes with the token instead.")
@token_option
def token(read: bool, keys: "Keys | None") -> None:
    """Print a new shared secret, for GRADVITALS_TOKEN."""
    from gradvitals_protocol.keys import new_token

    if read and keys is None:
        raise click.UsageError("--read needs the token, in GRADVITALS_TOKEN or --token-file")
    click.echo(keys.read_credential if read and keys else new_token())


@main.command()
@with_search
def status(search: "Search") -> None:
    """List the runs, with their states and incidents."""
    from gradvitals_collector.terminal import status_lines

    for line in status_lines(search):
        click.echo(line)
    if search.problems:
        raise click.ClickException(printable("; ".join(search.problems)))


@main.command()
@click.argument("run")
@click.option("--json", "as_json", is_flag=True, help="Print the run's object of the HTTP API instead.")
@with_search
def explain(run: str, as_json: bool, search: "Search") -> None:
    """Say what went wrong in a run, with the evidence."""
    from gradvitals_collector.terminal import explain_lines

    source = search.holder_of(run)
    for line in [json.dumps(source.view("runs", run))] if as_json else explain_lines(source, run):
        click.echo(line)


@main.command()
@click.argument("run")
@click.option(
    "-o",
    "--output",
    type=click.Path(dir_okay=False, allow_dash=True),
    help="The file to write.  [default: RUN.jsonl, or standard output if that is not a terminal]",
)
@with_search
def export(run: str, output: str | None, search: "Search") -> None:
    """Write a run's recording, which `gradvitals audit` replays."""
    from gradvitals_collector.export import save_recording

    click.echo(printable(save_recording(run, search, output)), err=True)


@main.command("init-deploy")
@click.argument("folder", metavar="DIR", type=click.Path(file_okay=False, path_type=Path))
def init_deploy(folder: Path) -> None:
    """Write the files for Prometheus, Alertmanager, Grafana, Docker, Kubernetes, Slurm and systemd."""
    from gradvitals_collector.init_deploy import init_deploy

    try:
        init_deploy(folder)
    except OSError as error:
        raise click.ClickException(printable(f"cannot write {folder}: {error.strerror or error}")) from None
    click.echo(printable(f"wrote {folder}, with new secrets. Start with {folder / 'README.md'}"))


@main.command()
@click.argument("files", metavar="FILE...", nargs=-1, required=True)
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object for each file.")
@click.option("--step", metavar="NAME", help="The step's column, key or label, where the guess is wrong or ambiguous.")
@click.option("--loss", metavar="NAME", help="Likewise for the loss.")
@click.option("--norm", metavar="NAME", help="Likewise for the gradient norm.")
@click.option(
    "--expect",
    metavar="FIELD=VALUE",
    multiple=True,
    callback=parse_expectations,
    help="The analysis_id or build_id that a runtime trace should have.",
)
@config_option
def audit(files: tuple[str, ...], as_json: bool, expect: dict[str, str], config: Config | None, **chosen: str) -> None:
    """Give the collector's verdict on training logs, recordings and runtime traces.

    Exits with 0, or 1 on a critical incident, or 2 on bad input.
    """
    from gradvitals_collector.offline.command import audit_files

    sys.exit(audit_files(files, config or DEFAULTS, chosen, expect, as_json=as_json))


@main.command()
@click.option(
    "--fault",
    type=click.Choice([*(kind.value for kind in _DEMO_FAULTS), "none"]),
    default=Kind.NON_FINITE.value,
    help="The kind of incident to cause.",
)
@click.option(
    "--endpoint",
    envvar="GRADVITALS_ENDPOINT",
    show_envvar=True,
    metavar="ENDPOINT",
    help="Report to this collector, as a drill for the pager, instead of an embedded one.",
)
@token_option
def demo(fault: str, endpoint: str | None, keys: "Keys | None") -> None:
    """Train a small NumPy network until a fault strikes, and show the alert."""
    if endpoint:
        with blamed_on("--endpoint"):
            parse_endpoints(endpoint, has_token=bool(keys))
    command = [sys.executable, "-P", "-m", "gradvitals.demo", fault, *filter(None, [endpoint])]
    sys.exit(subprocess.call(command, env=os.environ | {"GRADVITALS_TOKEN": keys.token if keys else ""}))
