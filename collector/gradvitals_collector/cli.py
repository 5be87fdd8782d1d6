"""The `gradvitals` command. Heavy imports wait inside the commands, so that `--help` is quick."""

import logging
import signal
import subprocess
import sys
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import click

from gradvitals_collector.config import DEFAULTS, Config, load
from gradvitals_protocol.addresses import DEFAULT_ENDPOINT, DEFAULT_HTTP, parse_endpoint, parse_host_port
from gradvitals_protocol.audit import TRACE_IDENTITY
from gradvitals_protocol.incidents import Kind

_DEMO_FAULTS = [
    *(Kind.NON_FINITE, Kind.LOSS_SCALE_COLLAPSE, Kind.LOSS_SPIKE, Kind.EXPLODING_GRADIENTS, Kind.NO_PROGRESS),
    *(Kind.VANISHING_GRADIENTS, Kind.MISSING_GRADIENTS, Kind.ZERO_GRADIENTS, Kind.SATURATION, Kind.DEAD_UNITS),
]
_log = logging.getLogger(__package__)


def _parsed_by(parse: Callable[[str], Any]) -> Callable[[click.Context, click.Parameter, str | None], Any]:
    def callback(context: click.Context, parameter: click.Parameter, text: str | None) -> Any:
        try:
            return None if text is None else parse(text)
        except ValueError as error:
            raise click.BadParameter(str(error)) from None

    return callback


_config_option = click.option(
    "--config",
    metavar="FILE.toml",
    callback=_parsed_by(lambda text: load(Path(text))),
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
    "--listen",
    default=DEFAULT_ENDPOINT,
    metavar="ENDPOINT",
    callback=_parsed_by(parse_endpoint),
    help="Where agents connect. Port 0 picks a free one.",
)
@click.option(
    "--http",
    default=DEFAULT_HTTP,
    metavar="HOST:PORT",
    callback=_parsed_by(parse_host_port),
    help="Where /metrics, /healthz and /api/runs are served.",
)
@click.option(
    "--state",
    metavar="DIR",
    type=click.Path(file_okay=False, path_type=Path),
    help="A folder for this collector alone; address.json in it says where it listens.",
)
@_config_option
def collect(listen: str, http: tuple[str, int], state: Path | None, config: Config | None) -> None:
    """Receive gradients from agents, and serve metrics and incidents."""
    from gradvitals_collector.server import ListenError, Server
    from gradvitals_collector.state import StateError, claim, publish_address

    logging.basicConfig(format="%(asctime)s %(message)s")
    _log.setLevel(logging.INFO)
    stop_signals: list[int] = []
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda received, frame: stop_signals.append(received))
    with ExitStack() as stack:
        try:
            if state:
                stack.enter_context(claim(state))
            server = stack.enter_context(Server(listen, *http, config or DEFAULTS))
            if state:
                publish_address(state, server.endpoint, server.web.url)
        except (ListenError, StateError) as error:
            raise click.ClickException(str(error)) from None
        _log.info("listening on %s; metrics at %s/metrics", server.endpoint, server.web.url)
        server.serve(lambda: bool(stop_signals))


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
    """Give the collector's verdict on training logs and runtime traces.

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
    callback=_parsed_by(parse_endpoint),
    help="Report to this collector, as a drill for the pager, instead of an embedded one.",
)
def demo(fault: str, endpoint: str | None) -> None:
    """Train a small NumPy network until a fault strikes, and show the alert."""
    sys.exit(subprocess.call([sys.executable, "-P", "-m", "gradvitals.demo", fault, *filter(None, [endpoint])]))
