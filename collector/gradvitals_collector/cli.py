"""The `gradvitals` command. Heavy imports wait inside the commands, so that `--help` is quick."""

import logging
import math
import os
import signal
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

import click

from gradvitals_collector.config import DEFAULTS, Config, Retention, load
from gradvitals_protocol.addresses import (
    DEFAULT_ENDPOINT,
    DEFAULT_HTTP,
    parse_endpoint,
    parse_endpoints,
    parse_host_port,
)
from gradvitals_protocol.audit import TRACE_IDENTITY
from gradvitals_protocol.incidents import Kind
from gradvitals_protocol.text import check_run_name, printable

if TYPE_CHECKING:
    import ssl

    from gradvitals_protocol.keys import Keys

_DEMO_FAULTS = [
    *(Kind.NON_FINITE, Kind.LOSS_SCALE_COLLAPSE, Kind.LOSS_SPIKE, Kind.EXPLODING_GRADIENTS, Kind.NO_PROGRESS),
    *(Kind.VANISHING_GRADIENTS, Kind.MISSING_GRADIENTS, Kind.ZERO_GRADIENTS, Kind.SATURATION, Kind.DEAD_UNITS),
]
_log = logging.getLogger(__package__)


@contextmanager
def _blamed_on(option: str | None) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise click.BadParameter(str(error), param_hint=option) from None


def _load_config(context: click.Context, parameter: click.Parameter, text: str | None) -> Config | None:
    with _blamed_on(None):
        return None if text is None else load(Path(text))


def _load_keys(context: click.Context, parameter: click.Parameter, file: Path | None) -> "Keys | None":
    """No option takes the token itself, since other users can read a command line."""
    from gradvitals_protocol.keys import TOKEN_VARIABLE, Keys

    with _blamed_on("--token-file" if file else TOKEN_VARIABLE):
        try:
            return Keys(file.read_text("utf-8-sig", "replace")) if file else Keys.of(os.environ.get(TOKEN_VARIABLE))
        except OSError as error:  # without the name, which may be the token by mistake
            raise ValueError(f"cannot read that file: {error.strerror}") from None


_FILE, _POSITIVE = click.Path(exists=True, dir_okay=False, path_type=Path), click.FloatRange(0, min_open=True)
_token_option = click.option(
    "--token-file",
    "keys",
    metavar="FILE",
    type=Path,
    callback=_load_keys,
    help="Holds the token, in place of GRADVITALS_TOKEN.",
)
_config_option = click.option(
    "--config",
    metavar="FILE.toml",
    callback=_load_config,
    help="Changes the detectors' thresholds and severities, or silences them.",
)


def _parse_expectations(context: click.Context, parameter: click.Parameter, pairs: tuple[str, ...]) -> dict[str, str]:
    for pair in pairs:
        if "=" not in pair or pair.partition("=")[0] not in TRACE_IDENTITY:
            raise click.BadParameter(f"expected analysis_id=VALUE or build_id=VALUE, got {pair!r}")
    return dict(pair.partition("=")[::2] for pair in pairs)


@click.group(context_settings={"show_default": True, "help_option_names": ["-h", "--help"]})
@click.version_option(package_name="gradvitals")
def main() -> None:
    """Checks every gradient of every training step, and says what broke and where."""


@main.command()
@click.option(
    "--listen", default=DEFAULT_ENDPOINT, metavar="ENDPOINT", help="Where agents connect. Port 0 picks a free one."
)
@click.option("--http", default=DEFAULT_HTTP, metavar="HOST:PORT", help="Where /metrics, /healthz and /api are served.")
@click.option(
    "--state",
    metavar="DIR",
    type=click.Path(file_okay=False, path_type=Path),
    help="A folder on a local disk, for this collector alone.  [default: one under ~/.local/state/gradvitals]",
)
@_config_option
@_token_option
@click.option("--keep-days", default=Retention.days, type=_POSITIVE, help="How long a finished run stays in the store.")
@click.option(
    "--max-disk-gb", default=Retention.gigabytes, type=_POSITIVE, help="The oldest data goes to stay within this."
)
@click.option("--tls-pem", type=_FILE, help="A certificate chain and its private key, to serve HTTPS.")
def collect(
    listen: str,
    http: str,
    state: Path | None,
    config: Config | None,
    keys: "Keys | None",
    keep_days: float,
    max_disk_gb: float,
    tls_pem: Path | None,
) -> None:
    """Receive gradients from agents, and serve metrics and incidents. Addresses beyond loopback need a token."""
    with _blamed_on("--listen"):
        endpoint = parse_endpoint(listen, has_token=bool(keys))
    with _blamed_on("--http"):
        address = parse_host_port(http, has_token=bool(keys))
    if math.isnan(keep_days + max_disk_gb):
        raise click.UsageError("--keep-days and --max-disk-gb must be numbers")
    with _blamed_on("--tls-pem"):
        tls = _tls_context(tls_pem) if tls_pem else None

    from gradvitals_collector.keeper import Keeper
    from gradvitals_collector.server import ListenError, Server
    from gradvitals_collector.state import StateError, claim, default_folder, publish_address
    from gradvitals_collector.store import FILE_NAME, Store, StoreError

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
            server = stack.enter_context(Server(endpoint, address, keeper, keys, tls))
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
@_token_option
def token(read: bool, keys: "Keys | None") -> None:
    """Print a new shared secret, for GRADVITALS_TOKEN."""
    from gradvitals_protocol.keys import new_token

    if read and keys is None:
        raise click.UsageError("--read needs the token, in GRADVITALS_TOKEN or --token-file")
    click.echo(keys.read_credential if read and keys else new_token())


@main.command()
@click.argument("run")
@click.option(
    "--state", metavar="DIR", type=click.Path(exists=True, path_type=Path), help="A state folder, or its store."
)
@click.option("--url", "urls", metavar="URL", multiple=True, help="A collector's HTTP address. Repeat it for shards.")
@click.option(
    "-o",
    "--output",
    type=click.Path(dir_okay=False, allow_dash=True),
    help="The file to write.  [default: RUN.jsonl, or standard output if that is not a terminal]",
)
@_token_option
def export(run: str, state: Path | None, urls: tuple[str, ...], output: str | None, keys: "Keys | None") -> None:
    """Write a run's recording, which `gradvitals audit` replays.

    With neither --state nor --url, looks in this user's embedded and default collectors.
    """
    from gradvitals_collector.export import ExportError, save_recording

    with _blamed_on("RUN"):
        check_run_name(run)
    if any(not url.startswith(("http://", "https://")) or "@" in url for url in urls):
        raise click.BadParameter("expected http://HOST:PORT or https://HOST:PORT", param_hint="--url")
    credential = os.environ.get("GRADVITALS_READ_TOKEN", "").strip() or (keys.read_credential if keys else None)
    try:
        click.echo(printable(save_recording(run, state, urls, credential, output)), err=True)
    except ExportError as error:
        raise click.ClickException(printable(str(error))) from None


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
    callback=_parse_expectations,
    help="The analysis_id or build_id that a runtime trace should have.",
)
@_config_option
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
@_token_option
def demo(fault: str, endpoint: str | None, keys: "Keys | None") -> None:
    """Train a small NumPy network until a fault strikes, and show the alert."""
    if endpoint:
        with _blamed_on("--endpoint"):
            parse_endpoints(endpoint, has_token=bool(keys))
    command = [sys.executable, "-P", "-m", "gradvitals.demo", fault, *filter(None, [endpoint])]
    sys.exit(subprocess.call(command, env=os.environ | {"GRADVITALS_TOKEN": keys.token if keys else ""}))
