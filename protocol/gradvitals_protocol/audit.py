"""`RuntimeAudit`: the strict facts about a run, and how they follow from observations."""

import dataclasses
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from enum import StrEnum
from typing import Any, Self

TRACE_IDENTITY = ("analysis_id", "build_id")


class GradientState(StrEnum):
    PRESENT = "present"
    MISSING = "missing"
    ZERO = "zero"
    NON_FINITE = "non_finite"


@dataclass(frozen=True, order=True)
class ParamIdentity:
    """In a live run, `root` is "model" and `key` is the parameter's name."""

    root: str
    key: str


@dataclass(frozen=True)
class TensorConflict:
    static_id: str
    kind: str  # "dtype" or "shape"
    values: list[str]
    confidence: str = "unknown"


@dataclass(frozen=True)
class GradientConflict:
    identity: ParamIdentity
    states: list[str]
    event_ids: list[str]  # in a live run, the ranks that disagree
    confidence: str = "unknown"


@dataclass(frozen=True)
class IdentityMismatch:
    field: str
    expected: str
    observed: str


@dataclass(frozen=True, kw_only=True)
class RuntimeAudit:
    missing_gradients: list[ParamIdentity] = field(default_factory=list)
    zero_gradients: list[ParamIdentity] = field(default_factory=list)
    non_finite_gradients: list[ParamIdentity] = field(default_factory=list)
    tensor_conflicts: list[TensorConflict] = field(default_factory=list)
    gradient_conflicts: list[GradientConflict] = field(default_factory=list)
    identity_mismatches: list[IdentityMismatch] = field(default_factory=list)
    first_non_finite_step: int | None = None
    saturating_activations: list[ParamIdentity] = field(default_factory=list)

    @classmethod
    def from_states(cls, states: Mapping[ParamIdentity, GradientState], **others: Any) -> Self:
        """Sorts parameters into the three state lists. One whose replicas conflict is in none of them."""
        disputed = {conflict.identity for conflict in others.get("gradient_conflicts", ())}

        def having(state: GradientState) -> list[ParamIdentity]:
            return sorted(identity for identity in states.keys() - disputed if states[identity] == state)

        return cls(
            missing_gradients=having(GradientState.MISSING),
            zero_gradients=having(GradientState.ZERO),
            non_finite_gradients=having(GradientState.NON_FINITE),
            **others,
        )

    @classmethod
    def combine(cls, audits: Sequence["RuntimeAudit"]) -> Self:
        """One audit of several streams, such as the optimizers of one model."""
        lists = [item.name for item in dataclasses.fields(cls) if item.default_factory is list]
        joined: dict[str, Any] = {name: [x for audit in audits for x in getattr(audit, name)] for name in lists}
        steps = [audit.first_non_finite_step for audit in audits if audit.first_non_finite_step is not None]
        return cls(first_non_finite_step=min(steps, default=None), **joined)

    def finding_counts(self) -> dict[str, int]:
        values = {item.name: getattr(self, item.name) for item in dataclasses.fields(self)}
        return {name: len(v) if isinstance(v, list) else int(v is not None) for name, v in values.items()}

    def is_clean(self) -> bool:
        return not any(self.finding_counts().values())

    def has_unknown_evidence(self) -> bool:
        return bool(self.tensor_conflicts or self.gradient_conflicts or self.identity_mismatches)

    def to_dict(self) -> dict[str, Any]:
        verdicts = {"is_clean": self.is_clean(), "has_unknown_evidence": self.has_unknown_evidence()}
        return dataclasses.asdict(self) | verdicts


class TensorLedger:
    """Remembers the shapes and dtypes that each tensor was seen with, up to a few of each."""

    _MOST_VALUES = 8

    def __init__(self) -> None:
        self._first: dict[tuple[str, str], str] = {}
        self._varying: dict[tuple[str, str], set[str]] = {}

    def __len__(self) -> int:
        return len(self._first)

    def observe(self, static_id: str, kind: str, value: str) -> bool:
        """Returns whether this is a conflicting value not seen before."""
        if value == (first := self._first.setdefault((static_id, kind), value)):
            return False
        values = self._varying.setdefault((static_id, kind), {first})
        if is_new := value not in values and len(values) < self._MOST_VALUES:
            values.add(value)
        return is_new

    def conflicts(self) -> list[TensorConflict]:
        return [TensorConflict(*key, sorted(values)) for key, values in sorted(self._varying.items())]


def identity_mismatches(identities: Iterable[Mapping[str, str | None]]) -> Iterator[IdentityMismatch]:
    """Each distinct way in which later identities differ from the first that has the field. None is unknown."""
    values: dict[str, dict[str, None]] = {}
    for identity in identities:
        for name, value in identity.items():
            if value is not None:
                values.setdefault(name, {})[value] = None
    for name, (expected, *others) in values.items():
        yield from (IdentityMismatch(name, expected, observed) for observed in sorted(others))
