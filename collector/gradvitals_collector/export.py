"""Finds a run, in a store on this machine or at a collector, and copies out its recording."""

import http.client
import itertools
import os
import re
import shutil
import sys
import tempfile
import time
import urllib.error
import urllib.parse
import urllib.request
from collections.abc import Iterator, Sequence
from contextlib import closing, nullcontext
from pathlib import Path

import click

from gradvitals_collector.config import DEFAULTS
from gradvitals_collector.frozen import DamagedError
from gradvitals_collector.recording import recording_of
from gradvitals_collector.sections import load
from gradvitals_collector.state import default_stores
from gradvitals_collector.store import FILE_NAME, Store, StoreError
from gradvitals_protocol.addresses import DEFAULT_HTTP

_TIMEOUT_S = 30


class ExportError(Exception):
    pass


class _AbsentError(ExportError):
    """Not here, though it may be elsewhere."""


def save_recording(
    run: str, state: Path | None, urls: Sequence[str], credential: str | None, output: str | None
) -> str:
    """Returns a line for the user. Nothing is written unless the whole recording can be read."""
    if output is None:
        output = re.sub(r"[^\w.-]+", "_", run).lstrip(".-")[:60] + ".jsonl" if sys.stdout.isatty() else "-"
        if output != "-" and os.path.lexists(output):
            raise ExportError(f"{output} exists; name it with -o to replace it")
    try:
        place, lines = _find(run, state, urls, credential)
        with tempfile.TemporaryFile("w+") as draft:
            draft.writelines(lines)
            draft.seek(0)
            with click.open_file(output, "w") as file:
                shutil.copyfileobj(draft, file)
    except BrokenPipeError:
        raise
    except OSError as error:
        raise ExportError(f"cannot write {output}: {error.strerror or error}") from None
    return f"wrote the recording of {run} from {place}" + f" to {output}" * (output != "-")


def _find(run: str, state: Path | None, urls: Sequence[str], credential: str | None) -> tuple[str, Iterator[str]]:
    """Where it was found, and its lines. With no place given, the default ones are tried, newest first."""
    places: list[Path | str] = [*([state / FILE_NAME if state.is_dir() else state] if state else []), *urls]
    is_searching, problems = not places, []
    for place in places or [*default_stores(), f"http://{DEFAULT_HTTP}"]:
        lines = _from_store(run, place) if isinstance(place, Path) else _from_collector(run, place, credential)
        try:
            first = next(lines)
        except ExportError as error:
            if not (is_searching and isinstance(error, _AbsentError)):
                problems.append(str(error))
            continue
        return str(place), itertools.chain([first], lines)
    searched = f"no embedded or default collector has a run {run!r}; give --state or --url"
    raise ExportError("; ".join([searched] * is_searching + problems))


def _from_store(name: str, path: Path) -> Iterator[str]:
    if not path.is_file():
        raise _AbsentError(f"there is no store at {path}")
    try:
        with closing(Store(path, read_only=True)) as store:
            if not (sections := store.sections(name)):
                known = ", ".join(repr(listing.name) for listing in store.listings()[-5:]) or "none"
                raise _AbsentError(f"{path} has no run {name!r}. Its latest runs: {known}")
            run, _ = load(name, sections, DEFAULTS, time.time())
            yield from recording_of(run, store, time.time(), nullcontext())
    except (StoreError, DamagedError) as error:
        raise ExportError(f"cannot read {path}: {error}") from None


def _from_collector(name: str, url: str, credential: str | None) -> Iterator[str]:
    last = ""
    try:
        request = urllib.request.Request(f"{url.rstrip('/')}/api/recordings/{urllib.parse.quote(name, safe='')}")
        if credential:
            request.add_unredirected_header("Authorization", f"Bearer {credential}")
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request, timeout=_TIMEOUT_S) as response:
            for line in response:
                yield (last := line.decode())
    except urllib.error.HTTPError as error:
        if error.code == http.HTTPStatus.UNAUTHORIZED:
            raise ExportError(f"{url} needs the right GRADVITALS_TOKEN, or GRADVITALS_READ_TOKEN") from None
        if error.code == http.HTTPStatus.NOT_FOUND:
            raise _AbsentError(f"{url} has no run {name!r}") from None
        raise ExportError(f"{url} answered {error.code} {error.reason}; its log says why") from None
    except (OSError, ValueError, http.client.HTTPException) as error:
        raise _AbsentError(f"cannot read from {url}: {getattr(error, 'reason', error)}") from None
    if not last.startswith('{"end": true'):
        raise ExportError(f"{url} did not send a whole recording; its log says why")
