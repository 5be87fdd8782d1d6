"""The options that the commands share, and the checks of their values."""

import functools
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from gradvitals_collector.config import Config, load
from gradvitals_protocol.audit import TRACE_IDENTITY
from gradvitals_protocol.text import printable

if TYPE_CHECKING:
    from gradvitals_protocol.keys import Keys


@contextmanager
def blamed_on(option: str | None) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise click.BadParameter(str(error), param_hint=option) from None


def _load_config(context: click.Context, parameter: click.Parameter, text: str | None) -> Config | None:
    with blamed_on(None):
        return None if text is None else load(Path(text))


def _load_keys(context: click.Context, parameter: click.Parameter, file: Path | None) -> "Keys | None":
    """No option takes the token itself, since other users can read a command line."""
    from gradvitals_protocol.keys import TOKEN_VARIABLE, Keys

    with blamed_on("--token-file" if file else TOKEN_VARIABLE):
        try:
            return Keys(file.read_text("utf-8-sig", "replace")) if file else Keys.of(os.environ.get(TOKEN_VARIABLE))
        except OSError as error:  # without the name, which may be the token by mistake
            raise ValueError(f"cannot read that file: {error.strerror}") from None


FILE, POSITIVE = click.Path(exists=True, dir_okay=False, path_type=Path), click.FloatRange(0, min_open=True)
token_option = click.option(
    "--token-file",
    "keys",
    metavar="FILE",
    type=Path,
    callback=_load_keys,
    help="Holds the token, in place of GRADVITALS_TOKEN.",
)
config_option = click.option(
    "--config",
    metavar="FILE.toml",
    callback=_load_config,
    help="Changes the detectors' thresholds and severities, or silences them.",
)


def parse_expectations(context: click.Context, parameter: click.Parameter, pairs: tuple[str, ...]) -> dict[str, str]:
    for pair in pairs:
        if "=" not in pair or pair.partition("=")[0] not in TRACE_IDENTITY:
            raise click.BadParameter(f"expected analysis_id=VALUE or build_id=VALUE, got {pair!r}")
    return dict(pair.partition("=")[::2] for pair in pairs)


def check_url(context: click.Context, parameter: click.Parameter, given: Any) -> Any:
    for url in [given] if isinstance(given, str) else given or ():
        if not (url.startswith(("http://", "https://")) and url.isprintable()) or set(url) & set("@?# "):
            raise click.BadParameter("expected http://HOST:PORT or https://HOST:PORT")
    return given


def with_search(command: Callable[..., None]) -> Callable[..., None]:
    """Gives a command that reads runs the options that say where they are, as one `search`."""

    @click.option(
        "--state", metavar="DIR", type=click.Path(exists=True, path_type=Path), help="A state folder, or its store."
    )
    @click.option(
        "--url",
        "urls",
        metavar="URL",
        multiple=True,
        callback=check_url,
        help="A collector's HTTP address. Repeat it for shards. With neither option, "
        "this user's embedded and default collectors are searched.",
    )
    @token_option
    @functools.wraps(command)
    def search_for(state: Path | None, urls: tuple[str, ...], keys: "Keys | None", **others: Any) -> None:
        from gradvitals_collector.sources import Search, SourceError

        credential = os.environ.get("GRADVITALS_READ_TOKEN", "").strip() or (keys.read_credential if keys else None)
        if credential and not (credential.isascii() and credential.isalnum()):
            raise click.UsageError("GRADVITALS_READ_TOKEN must be the output of `gradvitals token --read`")
        try:
            command(search=Search(state, urls, credential), **others)
        except (SourceError, PermissionError) as error:
            raise click.ClickException(printable(str(error))) from None

    return search_for
