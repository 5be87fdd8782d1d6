"""Turns one connection's messages into checked, summarised steps. Raw gradients are scanned here, chunk by chunk."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from gradvitals_collector.alignment import kinds_of
from gradvitals_collector.figures import States
from gradvitals_collector.histograms import Distribution, distribution_of
from gradvitals_kernels import Summaries
from gradvitals_kernels.activations import FUNCTIONS, Activation
from gradvitals_kernels.formats import FORMATS, Integers, Table
from gradvitals_kernels.packing import PackedReader
from gradvitals_kernels.scan import standout
from gradvitals_protocol.codec import ProtocolError
from gradvitals_protocol.limits import MAX_MODULES, MAX_NAME_BYTES, MAX_RANKS, MAX_REDUCTIONS, MAX_STEP, MAX_TERM_BYTES
from gradvitals_protocol.messages import EXCLUDED, Chunk, Evidence, Facts, Layout, Outline, Sample, Step
from gradvitals_protocol.text import is_clean

_COUNTS = slice(0, 4, 3)  # of an `Activation`: `size` and `non_finite_count`
_KNOWN_STATES = np.arange(EXCLUDED, len(FORMATS), dtype=np.int8).tobytes()
_BAD_TEXT = f"holds text that is unprintable or over {MAX_NAME_BYTES} bytes"


@dataclass(slots=True)
class RankStep:
    """One rank's step, unscaled."""

    sequence: int
    layout: Layout
    facts: Facts
    states: States
    summaries: Summaries
    raw: bool
    is_finite: bool = True  # its gradients
    is_thin: bool = False
    own_norms: Sequence[float] = ()
    own_group: int = 0
    weights: tuple[Integers, Table] | None = None  # positions in the layout, and their rows
    terms: Sequence[Table] = ()
    sample: Sample | None = None  # less what the next two hold
    activations: tuple[bytes, Table] | None = None  # places in the outline as int64, and their rows
    updates: tuple[Integers, Table] | None = None  # positions, and the norms of their updates and their weights
    histogram: Distribution | None = None

    @property
    def is_non_finite(self) -> bool:
        return not (self.is_finite and math.isfinite(self.facts.loss or 0))


def count_of(state: int, states: States) -> int:
    return states.tobytes().count(state % 256)  # a tenth of NumPy's time, at these sizes


@functools.lru_cache(maxsize=64)
def _shared(texts: tuple[Any, ...]) -> list[Any]:
    """One list for all the ranks that send it."""
    if not all(map(is_clean, texts)):
        raise ProtocolError(f"a layout {_BAD_TEXT}")
    return list(texts)


@functools.lru_cache(maxsize=32)
def _shared_outline(modules: tuple[str, ...], functions: tuple[str | None, ...], users: tuple[int, ...]) -> Outline:
    if not len(functions) == len(modules) <= MAX_MODULES or not _within(users, -1, len(modules)):
        raise ProtocolError("a layout's outline does not match it")
    if not all(map(is_clean, modules)) or not set(functions) <= {None, *FUNCTIONS}:
        raise ProtocolError("a layout's outline holds a bad name")
    return Outline(list(modules), list(functions), list(users))


class Intake:
    __slots__ = ("_layout", "_rank", "_unfinished")

    def __init__(self, rank: int) -> None:
        self._rank = rank
        self._layout: Layout | None = None
        self._unfinished: tuple[Step, PackedReader] | None = None

    def set_layout(self, layout: Layout) -> None:
        self._layout = self._unfinished = None  # later steps must not borrow the old names if this one is bad
        lists = set(layout.names), layout.names, layout.shapes, layout.dtypes, layout.placements
        if len(set(map(len, (*lists, layout.outline.users if layout.outline else layout.names)))) > 1:
            raise ProtocolError("a layout's names repeat, or its lists differ in length")
        if not is_clean(layout.model):
            raise ProtocolError(f"a layout {_BAD_TEXT}")
        layout = replace(layout)
        layout.names, layout.shapes, layout.dtypes = (_shared(tuple(texts)) for texts in lists[1:4])
        placements, numbers = kinds_of(layout)
        for place in placements:
            in_range = 0 <= place.term < place.terms <= MAX_RANKS and 0 <= (place.group or 0) < MAX_RANKS
            if not (in_range and 0 <= place.shard < (place.shards or MAX_RANKS) <= MAX_RANKS):
                raise ProtocolError("a layout holds a placement that is out of range")
        layout.placements = list(map(placements.__getitem__, numbers.tolist()))
        if (outline := layout.outline) is not None:
            layout.outline = _shared_outline(tuple(outline.modules), tuple(outline.functions), tuple(outline.users))
        self._layout = layout

    def add(self, message: Step | Chunk) -> RankStep | None:
        """Returns the step once all of it has arrived."""
        unfinished, self._unfinished = self._unfinished, None
        try:
            if isinstance(message, Chunk):
                if unfinished is None:
                    raise ValueError("a chunk with no raw step before it")
                step, reader = unfinished
                reader.feed(message.data)
            elif message.table is not None:
                return self._finish(message, Summaries.from_bytes(message.table), raw=False)
            else:
                codes = np.frombuffer(message.states, np.int8)
                step, reader = message, PackedReader(np.frombuffer(message.lengths or b"", np.int64), codes)
            if reader.remaining_bytes:
                self._unfinished = step, reader
                return None
            return self._finish(step, reader.summaries, raw=True)
        except ValueError as error:
            raise ProtocolError(f"bad {type(message).__name__}: {error}") from None

    def _finish(self, step: Step, summaries: Summaries, *, raw: bool) -> RankStep:
        facts, states, layout = step.facts, np.frombuffer(step.states, np.int8), self._layout
        if layout is None or len(layout.names) != len(states):
            raise ValueError("it does not match the connection's layout")
        if len(summaries.table) != (len(kinds_of(layout).placements) if step.is_thin else len(states)):
            raise ValueError("its table does not match the connection's layout")
        if step.states.translate(None, _KNOWN_STATES):
            raise ValueError("unknown gradient state")
        if not 0 < step.sequence <= MAX_STEP:
            raise ValueError(f"sequence {step.sequence} is out of range")
        check_facts(facts)
        scale = facts.loss_scale if facts.scaled else 1.0
        if scale is None or not 0 < scale < math.inf:
            raise ValueError(f"cannot unscale by {scale}")
        summaries = summaries.divided_by(scale) if facts.scaled else summaries
        is_finite = not math.isnan(standout(summaries.table)[1])
        part = RankStep(step.sequence, layout, facts, states, summaries, raw, is_finite, step.is_thin)
        if step.is_thin:
            return part
        if step.evidence is not None:
            _add_evidence(part, step.evidence, scale)
        if step.sample is not None:
            _add_sample(part, step.sample)
        if step.histogram is not None:
            part.histogram = distribution_of(step.histogram, layout.names, summaries, facts.step, scale)
            part.histogram.rank = self._rank
        return part


def check_facts(facts: Facts) -> None:
    if not (
        0 <= facts.step <= MAX_STEP
        and 0 <= facts.lap <= MAX_STEP
        and math.isfinite(facts.time_s or 0)
        and 0 <= facts.overhead_s < 1e9
    ):
        raise ValueError(f"step {facts.step} or its time is out of range")
    texts: tuple[str | None, ...] = facts.batch, facts.unobserved_because
    if (origin := facts.origin) is not None:
        if origin.phase not in ("forward", "backward"):
            raise ValueError("unknown phase")
        texts += origin.where, origin.after, origin.before, origin.operation
    if any(texts) and not all(map(is_clean, texts)):
        raise ValueError(f"it {_BAD_TEXT}")


def _within(numbers: Sequence[int], lowest: int, end: int) -> bool:
    return not numbers or (lowest <= min(numbers) and max(numbers) < end)


@functools.lru_cache(maxsize=256)
def _positions(numbers: tuple[int, ...], end: int) -> Integers:
    """Ranks and steps send the same few lists again and again."""
    if not _within(numbers, 0, end):
        raise ValueError("it names a place that is not in the connection's layout")
    return np.array(numbers, np.int64)


def _add_sample(part: RankStep, sample: Sample) -> None:
    table = np.frombuffer(sample.activations).reshape(-1, len(Activation._fields))
    modules = len(part.layout.outline.modules) if part.layout.outline else 0
    matches = len(table) == len(sample.modules) and len(sample.untied) in (0, 2)
    matches &= len(sample.updated) == len(sample.update_norms) == len(sample.weight_norms)
    if not (matches and _within(sample.stuck, 0, len(part.states))):
        raise ValueError("its sample does not match the connection's layout")
    if (
        np.count_nonzero(table < 0)
        or not math.isfinite(table[:, _COUNTS].sum())
        or not all(map(is_clean, (sample.unseen_because, sample.stuck_because, *sample.untied)))
    ):
        raise ValueError("its sample holds an impossible figure or bad text")
    kept = sample.stuck, sample.stuck_because, sample.untied, sample.epsilon
    part.sample = Sample([], b"", sample.unseen_because, [], [], [], *kept)
    if sample.modules:
        part.activations = _positions(tuple(sample.modules), modules).tobytes(), table
    if sample.updated:
        norms = np.array([sample.update_norms, sample.weight_norms]).T
        part.updates = _positions(tuple(sample.updated), len(part.states)), norms


def _add_evidence(part: RankStep, evidence: Evidence, scale: float) -> None:
    if evidence.weighed:
        part.weights = (
            _positions(tuple(evidence.weighed), len(part.states)),
            Summaries.from_bytes(evidence.weights).table,
        )
        if len(part.weights[1]) != len(evidence.weighed):
            raise ValueError("its weights do not match the connection's layout")
    if len(evidence.own_norms) > MAX_REDUCTIONS or any(norm < 0 for norm in evidence.own_norms):
        raise ValueError("its own norms are out of range")
    part.own_norms, part.own_group = evidence.own_norms, evidence.own_group
    if evidence.terms:
        if sum(map(len, evidence.terms)) > MAX_TERM_BYTES:
            raise ValueError(f"its terms are over {MAX_TERM_BYTES} bytes")
        with np.errstate(all="ignore"):
            part.terms = [np.frombuffer(values) / scale for values in evidence.terms]
