"""Audits each file in turn, whatever becomes of the others."""

import os
import sys
from collections.abc import Mapping, Sequence

import click

from gradvitals_collector.config import Config
from gradvitals_collector.offline.columns import Chosen
from gradvitals_collector.offline.source import BadInputError, Source
from gradvitals_collector.offline.verdict import Verdict, has_critical, in_words, verdict_on
from gradvitals_collector.report import to_json
from gradvitals_protocol.text import printable

_LEAST_FOR_A_BAR_BYTES = 2**21


def audit_files(
    paths: Sequence[str], config: Config, chosen: Chosen, expected: Mapping[str, str], *, as_json: bool
) -> int:
    """Returns the exit status."""
    status = 0
    for path in paths:
        name = printable(path)
        try:
            verdict = _audit(path, name, config, chosen, expected)
        except (BadInputError, OSError) as error:
            status, problem = 2, printable(getattr(error, "strerror", None) or str(error))
            click.echo(f"Error: {name}: {problem}", err=True)
            if as_json:
                click.echo(to_json({"run": name, "error": problem}))
            continue
        status = max(status, has_critical(verdict))
        click.echo(to_json(verdict) if as_json else "\n".join(in_words(verdict)))
    return int(status)


def _audit(path: str, name: str, config: Config, chosen: Chosen, expected: Mapping[str, str]) -> Verdict:
    with click.open_file(path, encoding="utf-8-sig", errors="replace") as file:
        size = 0 if path == "-" else os.path.getsize(path)
        hidden = size < _LEAST_FOR_A_BAR_BYTES or not sys.stderr.isatty()
        with click.progressbar(length=size, label=name, file=sys.stderr, hidden=hidden) as bar:
            try:
                return verdict_on(Source(file, bar.update), name, config, chosen, expected)  # type: ignore[arg-type]
            except RecursionError:  # `json` reads values that are too deep to print or compare
                raise BadInputError("a value in it is nested too deeply") from None
