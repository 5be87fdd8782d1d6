"""What a detector sees, and what it says."""

import itertools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Protocol

from gradvitals_collector.gather import Rank
from gradvitals_collector.merge import MergedStep
from gradvitals_protocol.incidents import Kind, Severity


@dataclass(frozen=True, slots=True)
class Finding:
    """Something wrong at one step. Findings of a kind that come close together are one incident."""

    kind: Kind
    severity: Severity
    step: int  # where the trouble began
    text: str  # follows "RUN step N: "
    where: str | None = None
    rank: int | None = None
    phase: str | None = None


class RunView(Protocol):
    @property
    def ranks(self) -> Mapping[int, Rank]: ...

    @property
    def last_clean_step(self) -> int | None: ...

    def is_paging(self, kind: Kind) -> bool: ...


class Detector(Protocol):
    """Made anew for each attempt of a run, and shown each merged step in order."""

    def check(self, step: MergedStep, run: RunView) -> Iterator[Finding]: ...


def common_place(names: list[str]) -> str | None:
    """The one name, or else the path of the innermost module that holds them all."""
    if len(names) == 1:
        return names[0]
    levels = zip(*(name.split(".")[:-1] for name in names), strict=False)
    return ".".join(level[0] for level in itertools.takewhile(lambda level: len(set(level)) == 1, levels)) or None
