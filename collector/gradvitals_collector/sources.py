"""Where the commands find runs: in a store on this machine, or at a collector."""

import http.client
import json
import time
import urllib.error
import urllib.parse
import urllib.request
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager, nullcontext
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from gradvitals_collector.state import FILE_NAME, default_stores
from gradvitals_protocol.addresses import DEFAULT_HTTP

_TIMEOUT_S = 30


class SourceError(Exception):
    pass


class AbsentError(SourceError):
    """Not here, though it may be elsewhere."""


@dataclass
class Collector:
    place: str
    credential: str | None = field(repr=False)

    def runs(self) -> Any:
        return self._json("status")

    def view(self, topic: str, run: str, incident: int = 0) -> Any:
        return self._json(topic, run=run, incident=incident)

    def recording(self, run: str) -> Iterator[str]:
        last = ""
        for last in self._lines("recordings", run=run):
            yield last
        if not last.startswith('{"end": true'):
            raise SourceError(f"{self.place} did not send a whole recording; its log says why")

    def _json(self, topic: str, **query: object) -> Any:
        try:
            return json.loads("".join(self._lines(topic, **query)))
        except ValueError:
            raise AbsentError(f"{self.place} is no gradvitals collector") from None

    def _lines(self, topic: str, **query: object) -> Iterator[str]:
        try:
            request = urllib.request.Request(
                f"{self.place.removesuffix('/metrics').rstrip('/')}/api/{topic}?{urllib.parse.urlencode(query)}"
            )
            if self.credential:
                request.add_unredirected_header("Authorization", f"Bearer {self.credential}")
            with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(
                request, timeout=_TIMEOUT_S
            ) as lines:
                yield from map(bytes.decode, lines)
        except urllib.error.HTTPError as error:
            if error.code == http.HTTPStatus.UNAUTHORIZED:
                raise SourceError(f"{self.place} needs the right GRADVITALS_TOKEN, or GRADVITALS_READ_TOKEN") from None
            if error.code == http.HTTPStatus.NOT_FOUND:
                raise AbsentError(f"{self.place} has no run {query.get('run', '')!r}") from None
            raise SourceError(f"{self.place} answered {error.code} {error.reason}; its log says why") from None
        except (OSError, ValueError, http.client.HTTPException) as error:
            raise AbsentError(f"cannot read from {self.place}: {getattr(error, 'reason', error)}") from None


@dataclass
class StoreFile:
    """It imports the kernels only when it is read, so that asking a collector stays quick."""

    place: Path

    def runs(self) -> Any:
        with self._open() as store:
            return [listing.headline() for listing in store.listings()]

    def view(self, topic: str, run: str, incident: int = 0) -> Any:
        from gradvitals_collector.report import to_json
        from gradvitals_collector.views import VIEWS

        with self._open() as store:
            return json.loads(to_json(VIEWS[topic](self._load(store, run), store, time.time(), incident)))

    def recording(self, run: str) -> Iterator[str]:
        from gradvitals_collector.recording import recording_of

        with self._open() as store:
            yield from recording_of(self._load(store, run), store, time.time(), nullcontext())

    def _load(self, store: Any, name: str) -> Any:
        from gradvitals_collector.config import DEFAULTS
        from gradvitals_collector.sections import load

        if not (sections := store.sections(name)):
            known = ", ".join(repr(listing.run) for listing in store.listings()[-5:]) or "none"
            raise AbsentError(f"{self.place} has no run {name!r}. Its latest runs: {known}")
        return load(name, sections, DEFAULTS, time.time())[0]

    @contextmanager
    def _open(self) -> Iterator[Any]:
        from gradvitals_collector.frozen import DamagedError
        from gradvitals_collector.store import Store, StoreError

        try:
            self.place.stat()  # `is_file` would take a store that we may not read for a missing one
        except (FileNotFoundError, NotADirectoryError):
            raise AbsentError(f"there is no store at {self.place}") from None
        except OSError as error:
            raise SourceError(f"cannot read {self.place}: {error.strerror}") from None
        try:
            with closing(Store(self.place, read_only=True)) as store:
                yield store
        except (StoreError, DamagedError) as error:
            raise SourceError(f"cannot read {self.place}: {error}") from None


Source = Collector | StoreFile


class Search:
    """The places that were given. With none, this user's stores, newest first, and then the default address."""

    def __init__(self, state: Path | None, urls: Sequence[str], credential: str | None) -> None:
        self._is_blind = not (state or urls)
        paths = (
            default_stores() if self._is_blind else [state / FILE_NAME if state.is_dir() else state] if state else []
        )
        urls = [f"http://{DEFAULT_HTTP}"] if self._is_blind else urls
        self._sources: list[Source] = [*map(StoreFile, paths), *(Collector(url, credential) for url in urls)]
        self.problems: list[str] = []

    def listings(self) -> Iterator[tuple[Source, list[dict[str, Any]]]]:
        for source in self._sources:
            try:
                yield source, source.runs()
            except SourceError as error:
                if not (self._is_blind and isinstance(error, AbsentError)):
                    self.problems.append(str(error))

    def holder_of(self, run: str) -> Source:
        known = []
        for source, runs in self.listings():
            if run in (names := [one["run"] for one in runs]):
                return source
            known += names[::-1]
            self.problems += [f"{source.place} has no run {run!r}"] * (not self._is_blind)
        blind = [f"no embedded or default collector has a run {run!r}; give --state or --url"] * self._is_blind
        hint = f". Runs there: {', '.join(map(repr, known[:5]))}" * bool(known)
        raise SourceError("; ".join(blind + self.problems) + hint)
