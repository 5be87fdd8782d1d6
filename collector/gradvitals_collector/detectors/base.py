"""What a detector sees, and what it says."""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from typing import Protocol

from gradvitals_collector.auditor import Auditor
from gradvitals_collector.config import Config
from gradvitals_collector.gather import Rank
from gradvitals_collector.merge import MergedStep
from gradvitals_collector.progress import Progress
from gradvitals_collector.samples import Samples
from gradvitals_protocol.incidents import Kind, Severity
from gradvitals_protocol.text import common_module, counted


@dataclass(frozen=True, slots=True)
class Finding:
    """Something wrong at one step. Findings of a kind and a cause that come close together are one incident."""

    kind: Kind
    severity: Severity
    step: int  # where the trouble began
    text: str  # follows "RUN step N: "
    where: str | None = None
    rank: int | None = None
    phase: str | None = None
    cause: str | int | None = None
    corrects: bool = False  # it may know better where and when the open incident began
    symptom_of: tuple[Kind, ...] = ()  # while one of these is open, it opens nothing
    sequel_of: tuple[Kind, ...] = ()  # nor if the run has ever had a critical one of these
    family: Kind | None = None  # findings of a family are one incident, which a graver one takes over
    is_timed: bool = False  # a clock finds it and closes it, not steps
    is_provisional: bool = False  # it is from ahead of the merged steps


class RunView(Protocol):
    name: str

    @property
    def ranks(self) -> Mapping[int, Rank]: ...

    @property
    def last_clean_step(self) -> int | None: ...

    @property
    def step_number(self) -> int: ...

    @property
    def longest_pause_s(self) -> float: ...

    @property
    def away_until_s(self) -> float: ...

    @property
    def ending(self) -> str | None: ...

    @property
    def auditor(self) -> Auditor: ...

    @property
    def samples(self) -> Samples: ...

    @property
    def config(self) -> Config: ...

    @property
    def progress(self) -> Progress: ...

    def is_open(self, kind: Kind) -> bool: ...

    def is_paging(self, kind: Kind) -> bool: ...


class Detector(Protocol):
    """Made anew for each attempt of a run, and shown each merged step in order."""

    def check(self, step: MergedStep, run: RunView) -> Iterator[Finding]: ...


class Watch(Protocol):
    """Shown the run once a second, steps or no steps. Its incidents close as soon as it stops finding them."""

    def check(self, run: RunView, now_s: float) -> Iterator[Finding]: ...


def common_place(names: list[str]) -> str | None:
    """The one name, or else the path of the innermost module that holds them all."""
    if len(names) == 1:
        return names[0]
    return common_module(name.rpartition(".")[0] for name in names) or None


def name_some(names: list[str]) -> str:
    """Parameters: the one name, or else their count, their module and the first few."""
    if len(names) == 1:
        return names[0]
    under = f" under {place}" if (place := common_place(names)) else ""
    return f"{counted(len(names), 'parameter')}{under} ({', '.join(names[:3])}{', ...' * (len(names) > 3)})"


def and_others(names: Collection[str], noun: str) -> str:
    return f" (likewise {counted(len(names) - 1, f'other {noun}')})" if len(names) > 1 else ""
