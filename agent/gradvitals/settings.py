"""The arguments that `attach` and `Agent` share, checked at once."""

import fnmatch
import numbers
import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Literal, Self, get_args

from gradvitals import launch, workers
from gradvitals.log import Once
from gradvitals_protocol.addresses import parse_endpoints
from gradvitals_protocol.keys import TOKEN_VARIABLE, Keys
from gradvitals_protocol.limits import MAX_RANKS
from gradvitals_protocol.text import check_run_name

Payload = Literal["auto", "raw", "summary"]
Globs = str | Iterable[str] | None
Endpoints = str | Sequence[str] | None
DEFAULT_OUTBOX_BYTES = 64 * 2**20
_SMALLEST_OUTBOX_BYTES = 2**16
_SEVERAL_MACHINES = (
    "this job runs on several machines and no endpoint is set, so this machine's embedded collector sees only {here} "
    "of its {world_size} ranks, and every step will be incomplete. Run one `gradvitals collect`, and set "
    "GRADVITALS_ENDPOINT and GRADVITALS_TOKEN on every machine."
)


@dataclass(frozen=True, kw_only=True)
class Settings:
    run: str
    rank: int
    world_size: int
    endpoints: tuple[str, ...]  # of the shards; none for the embedded collector
    keys: Keys | None
    payload: Payload
    include: tuple[str, ...]
    exclude: tuple[str, ...]
    sharded: tuple[str, ...]
    outbox_bytes: int
    starts_dormant: bool  # this is a worker's copy of its parent's agent, and connects only if the worker trains

    @classmethod
    def resolve(
        cls,
        run: str | None,
        rank: int | None,
        world_size: int | None,
        endpoint: Endpoints,
        token: str | None,
        payload: Payload,
        outbox_bytes: int,
        include: Globs,
        exclude: Globs,
        sharded: Globs,
    ) -> Self:
        """Fills in the defaults from the environment, and raises for a wrong value."""
        if rank is None or world_size is None:
            launched_rank, launched_size = launch.rank_and_world_size()
            world_size = launched_size if world_size is None else world_size
            rank = rank if rank is not None else 0 if world_size == 1 else launched_rank
        world_size = whole_number("world_size", world_size, 1, MAX_RANKS)
        rank = whole_number("rank", rank, 0, world_size - 1)
        if run is None:
            run = os.environ.get("GRADVITALS_RUN") or launch.default_run_name(rank, world_size)
        if endpoint is None:
            endpoint = os.environ.get("GRADVITALS_ENDPOINT") or None
        if payload not in get_args(Payload):
            raise ValueError(f"payload must be 'auto', 'raw' or 'summary', got {payload!r}")
        starts_dormant = workers.is_importing()
        if endpoint is None and not starts_dormant and (here := launch.ranks_on_this_machine(world_size)) is not None:
            Once().warn("machines", _SEVERAL_MACHINES.format(here=here, world_size=world_size))
        run, keys = check_run_name(run), Keys.of(os.environ.get(TOKEN_VARIABLE) if token is None else token)
        shards = [] if endpoint is None else parse_endpoints(endpoint, has_token=bool(keys))
        return cls(
            run=run,
            rank=rank,
            world_size=world_size,
            endpoints=tuple(map(_connectable, shards)),
            keys=keys,
            payload=payload,
            include=_globs("include", include),
            exclude=_globs("exclude", exclude),
            sharded=_globs("sharded", sharded),
            outbox_bytes=whole_number("outbox_bytes", outbox_bytes, _SMALLEST_OUTBOX_BYTES, 2**40),
            starts_dormant=starts_dormant,
        )

    def is_sharded(self, name: str) -> bool:
        return self.world_size > 1 and _matches(name, self.sharded)

    def is_chosen(self, name: str) -> bool:
        return (not self.include or _matches(name, self.include)) and not _matches(name, self.exclude)


def whole_number(name: str, value: object, lowest: int, highest: int) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise TypeError(f"{name} must be a whole number, got {value!r}")
    if not lowest <= int(value) <= highest:
        raise ValueError(f"{name} must be from {lowest} to {highest}, got {value!r}")
    return int(value)


def _connectable(endpoint: str) -> str:
    if endpoint.startswith("tcp") and endpoint.endswith(":0"):
        raise ValueError(f"endpoint needs the collector's real port, got {endpoint!r}")
    return endpoint


def _globs(name: str, value: object) -> tuple[str, ...]:
    if value is None:
        return ()
    globs = tuple(value) if isinstance(value, Iterable) and not isinstance(value, str) else (value,)
    if not all(isinstance(glob, str) for glob in globs):
        raise TypeError(f"{name} must be a glob or a list of globs, got {value!r}")
    return tuple(map(str, globs))


def _matches(name: str, globs: tuple[str, ...]) -> bool:
    return any(fnmatch.fnmatchcase(name, glob) for glob in globs)
