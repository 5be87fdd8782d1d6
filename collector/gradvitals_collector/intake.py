"""Turns one connection's messages into checked, summarised steps. Raw gradients are scanned here, chunk by chunk."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import numpy.typing as npt

from gradvitals_kernels import Summaries
from gradvitals_kernels.activations import FUNCTIONS, Activation
from gradvitals_kernels.formats import FORMATS, Table
from gradvitals_kernels.packing import PackedReader
from gradvitals_protocol.codec import ProtocolError
from gradvitals_protocol.limits import MAX_NAME_BYTES, MAX_RANKS, MAX_REDUCTIONS, MAX_STEP, MAX_TERM_BYTES
from gradvitals_protocol.messages import EXCLUDED, Chunk, Evidence, Facts, Layout, Outline, Sample, Step
from gradvitals_protocol.text import is_clean

States = npt.NDArray[np.int8]
_COUNTS = [Activation._fields.index(name) for name in ("size", "non_finite_count")]
_KNOWN_STATES = np.arange(EXCLUDED, len(FORMATS), dtype=np.int8).tobytes()


@dataclass(slots=True)
class RankStep:
    """One rank's step, unscaled."""

    sequence: int
    layout: Layout
    facts: Facts
    states: States
    summaries: Summaries
    raw: bool
    own_norms: Sequence[float] = ()
    own_group: int = 0
    weights: tuple[list[int], Table] | None = None  # positions in the layout, and their rows
    terms: Sequence[Table] = ()
    sample: Sample | None = None
    activations: Table | None = None  # a row for each of the sample's modules


def count_of(state: int, states: States) -> int:
    return states.tobytes().count(state % 256)  # a tenth of NumPy's time, at these sizes


class Intake:
    def __init__(self) -> None:
        self._layout: Layout | None = None
        self._unfinished: tuple[Step, PackedReader] | None = None

    def set_layout(self, layout: Layout) -> None:
        self._layout = self._unfinished = None  # later steps must not borrow the old names if this one is bad
        if len(set(map(len, (set(layout.names), layout.names, layout.shapes, layout.dtypes, layout.placements)))) > 1:
            raise ProtocolError("a layout's names repeat, or its lists differ in length")
        if not all(map(is_clean, (*layout.names, *layout.shapes, *layout.dtypes, layout.model))):
            raise ProtocolError(f"a layout holds text that is unprintable or over {MAX_NAME_BYTES} bytes")
        for place in set(layout.placements):
            in_range = 0 <= place.term < place.terms <= MAX_RANKS and 0 <= (place.group or 0) < MAX_RANKS
            if not (in_range and 0 <= place.shard < (place.shards or MAX_RANKS) <= MAX_RANKS):
                raise ProtocolError("a layout holds a placement that is out of range")
        if layout.outline is not None:
            _check_outline(layout.outline, len(layout.names))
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
        facts, states = step.facts, np.frombuffer(step.states, np.int8)
        if self._layout is None or not len(self._layout.names) == len(states) == len(summaries):
            raise ValueError("it does not match the connection's layout")
        if step.states.translate(None, _KNOWN_STATES):
            raise ValueError("unknown gradient state")
        if not 0 <= facts.step <= MAX_STEP or not 0 < step.sequence <= MAX_STEP:
            raise ValueError(f"step {facts.step} or sequence {step.sequence} is out of range")
        origin = facts.origin
        if origin is not None and origin.phase not in ("forward", "backward"):
            raise ValueError("unknown phase")
        places = (origin.where, origin.after, origin.before, origin.operation) if origin else ()
        if not all(map(is_clean, (facts.batch, facts.unobserved_because, *places))):
            raise ValueError(f"it holds text that is unprintable or over {MAX_NAME_BYTES} bytes")
        scale = facts.loss_scale if facts.scaled else 1.0
        if scale is None or not 0 < scale < math.inf:
            raise ValueError(f"cannot unscale by {scale}")
        summaries = summaries.divided_by(scale) if facts.scaled else summaries
        part = RankStep(step.sequence, self._layout, facts, states, summaries, raw)
        if step.evidence is not None:
            _add_evidence(part, step.evidence, scale)
        if step.sample is not None:
            _add_sample(part, step.sample)
        return part


def _check_outline(outline: Outline, parameters: int) -> None:
    count = len(outline.modules)
    if len(outline.functions) != count or len(outline.users) != parameters or not _within(outline.users, -1, count):
        raise ProtocolError("a layout's outline does not match it")
    if not all(map(is_clean, outline.modules)) or not set(outline.functions) <= {None, *FUNCTIONS}:
        raise ProtocolError("a layout's outline holds a bad name")


def _within(numbers: list[int], lowest: int, end: int) -> bool:
    return not numbers or (lowest <= min(numbers) and max(numbers) < end)


def _add_sample(part: RankStep, sample: Sample) -> None:
    table = np.frombuffer(sample.activations).reshape(-1, len(Activation._fields))
    modules = len(part.layout.outline.modules) if part.layout.outline else 0
    matches = len(table) == len(sample.modules) and _within(sample.modules, 0, modules)
    matches &= len(sample.updated) == len(sample.update_norms) == len(sample.weight_norms)
    if not (matches and _within(sample.updated + sample.stuck, 0, len(part.states)) and len(sample.untied) in (0, 2)):
        raise ValueError("its sample does not match the connection's layout")
    if (
        (table < 0).any()
        or not np.isfinite(table[:, _COUNTS]).all()
        or not all(map(is_clean, (sample.unseen_because, sample.stuck_because, *sample.untied)))
    ):
        raise ValueError("its sample holds an impossible figure or bad text")
    part.sample, part.activations = sample, table if len(table) else None


def _add_evidence(part: RankStep, evidence: Evidence, scale: float) -> None:
    weights = Summaries.from_bytes(evidence.weights).table
    if len(weights) != len(evidence.weighed) or not _within(evidence.weighed, 0, len(part.states)):
        raise ValueError("its weights do not match the connection's layout")
    if len(evidence.own_norms) > MAX_REDUCTIONS or any(norm < 0 for norm in evidence.own_norms):
        raise ValueError("its own norms are out of range")
    if sum(map(len, evidence.terms)) > MAX_TERM_BYTES:
        raise ValueError(f"its terms are over {MAX_TERM_BYTES} bytes")
    part.own_norms, part.own_group = evidence.own_norms, evidence.own_group
    part.weights = (evidence.weighed, weights) if evidence.weighed else None
    with np.errstate(all="ignore"):
        part.terms = [np.frombuffer(values) / scale for values in evidence.terms]
