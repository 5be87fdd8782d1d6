"""The detectors' thresholds, severities and silences, and the TOML file that changes them."""

import difflib
import fnmatch
import math
import tomllib
from collections.abc import Iterable
from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from typing import Any

from gradvitals_protocol.incidents import Kind, Severity


def _at_most(default: float, most: float) -> Any:
    return field(default=default, metadata={"most": most})


@dataclass(frozen=True)
class Section:
    """Every threshold is a positive number."""

    severity: Severity | None = None  # in place of warning and critical


@dataclass(frozen=True)
class NonFinite(Section):
    skips: int = 10


@dataclass(frozen=True)
class LossScaleCollapse(Section):
    skips: int = 10
    skips_at_any_scale: int = 40  # more halvings than any search from a real scale needs


@dataclass(frozen=True)
class Episode(Section):
    spreads: float = 6.0
    points: int = _at_most(5, 10)


@dataclass(frozen=True)
class LossSpike(Episode):
    rise: float = 0.2


@dataclass(frozen=True)
class ExplodingGradients(Episode):
    factor: float = 4.0
    layer_factor: float = 20.0


@dataclass(frozen=True)
class NoProgress(Section):
    points: int = _at_most(200, 100_000)
    fall: float = _at_most(0.02, 1)
    high_loss: float = 4.0


@dataclass(frozen=True)
class Lasting(Section):
    steps: int = 30


@dataclass(frozen=True)
class VanishingGradients(Lasting):
    rms: float = 1e-8  # Adam's usual epsilon. A larger one is a choice to behave like SGD, which has no such floor
    fall: float = _at_most(1e-4, 1)


@dataclass(frozen=True)
class Saturation(Section):
    share: float = _at_most(2 / 3, 1)
    steps: int = 20
    headroom: float = 2.0


@dataclass(frozen=True)
class DeadUnits(Section):
    share: float = _at_most(0.8, 1)


@dataclass(frozen=True)
class StaleGradients(Section):
    times: int = _at_most(8, 20)


@dataclass(frozen=True)
class SuspectRank(Section):
    factor: float = 5.0


@dataclass(frozen=True)
class RankSilent(Section):
    seconds: float = 30.0  # once its connection has closed
    connected_seconds: float = 300.0  # a call that holds the GIL, as when a checkpoint is pickled, silences it too


@dataclass(frozen=True)
class RunStalled(Section):
    seconds: float = 600.0
    critical_seconds: float = 1800.0


@dataclass(frozen=True)
class Silence:
    """Globs, all of which must match."""

    kind: str = "*"
    run: str = "*"
    where: str = "*"


@dataclass(frozen=True)
class Config:
    """A section for each `Kind`."""

    non_finite: NonFinite = NonFinite()
    loss_scale_collapse: LossScaleCollapse = LossScaleCollapse()
    loss_spike: LossSpike = LossSpike()
    exploding_gradients: ExplodingGradients = ExplodingGradients()
    no_progress: NoProgress = NoProgress()
    vanishing_gradients: VanishingGradients = VanishingGradients()
    missing_gradients: Lasting = Lasting()
    zero_gradients: Lasting = Lasting()
    saturation: Saturation = Saturation()
    dead_units: DeadUnits = DeadUnits()
    stale_gradients: StaleGradients = StaleGradients()
    not_optimized: Section = Section()
    replica_mismatch: Section = Section()
    tensor_conflict: Section = Section()
    identity_mismatch: Section = Section()
    suspect_rank: SuspectRank = SuspectRank()
    rank_silent: RankSilent = RankSilent()
    run_stalled: RunStalled = RunStalled()
    monitoring_gap: Section = Section()
    silence: tuple[Silence, ...] = ()

    def severity_of(self, kind: Kind, found: Severity) -> Severity:
        return found if found == Severity.INFO else getattr(self, kind).severity or found

    def mutes(self, kind: Kind, run: str, where: str | None) -> bool:
        return self.silences(kind, run, where) or self.severity_of(kind, Severity.CRITICAL) != Severity.CRITICAL

    def silences(self, kind: Kind, run: str, where: str | None) -> bool:
        texts = kind, run, where or ""
        return any(all(map(fnmatch.fnmatchcase, texts, (rule.kind, rule.run, rule.where))) for rule in self.silence)


DEFAULTS = Config()


@dataclass(frozen=True)
class Retention:
    days: float = 30.0  # after a run ends
    gigabytes: float = 2.0

    @property
    def keep_s(self) -> float:
        return self.days * 86_400

    @property
    def most_bytes(self) -> float:
        return self.gigabytes * 1e9


def load(path: Path) -> Config:
    try:
        return _config_from(tomllib.loads(path.read_text(encoding="utf-8-sig")))
    except OSError as error:
        raise ValueError(f"cannot read {path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise ValueError(f"{path} is not UTF-8 text") from None
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path}: {error}") from None


def _config_from(document: dict[str, Any]) -> Config:
    changes: dict[str, Any] = {}
    for name, table in document.items():
        _check_name(name, [*Kind, "silence"], "section")
        if name != "silence":
            changes[name] = _changed(getattr(DEFAULTS, name), table, f"[{name}]")
        elif isinstance(table, list):
            changes[name] = tuple(map(_silence_from, table))
        else:
            raise ValueError("write each silence as [[silence]], with two pairs of brackets")
    return Config(**changes)


def _silence_from(table: object) -> Silence:
    rule: Silence = _changed(Silence(), table, "[[silence]]")
    if not table:
        raise ValueError("[[silence]] needs a kind, a run or a where")
    if not fnmatch.filter(list(Kind), rule.kind):
        _check_name(rule.kind, Kind, "kind")
    return rule


def _changed(defaults: Any, table: object, title: str) -> Any:
    if not isinstance(table, dict):
        raise ValueError(f"{title} must be a table, got {table!r}")
    known, changes = {one.name: one for one in fields(defaults)}, {}
    for key, value in table.items():
        _check_name(key, known, "key", f" in {title}")
        kind, most = known[key].type, known[key].metadata.get("most", 1e15)
        if kind in (int, float):
            if type(value) not in (int, kind) or not 0 < value <= most or not math.isfinite(value):
                bound = f" and at most {most:,}" if "most" in known[key].metadata else ""
                raise ValueError(
                    f"{key} in {title} must be a {'whole ' * (kind is int)}number above 0{bound}, got {value!r}"
                )
        elif not isinstance(value, str):
            raise ValueError(f"{key} in {title} must be a string, got {value!r}")
        elif key == "severity":
            _check_name(value, Severity, "severity", f" in {title}")
        changes[key] = Severity(value) if key == "severity" else float(value) if kind is float else value
    return replace(defaults, **changes)


def _check_name(name: str, known: Iterable[str], noun: str, place: str = "") -> None:
    if name not in (names := list(map(str, known))):
        [nearest] = difflib.get_close_matches(name.lower(), names, 1, 0)
        raise ValueError(f"unknown {noun} {name!r}{place}; the nearest is {nearest!r}")
