"""Turns one connection's messages into checked, summarised steps. Raw gradients are scanned here, chunk by chunk."""

import math
from dataclasses import dataclass

import numpy as np
import numpy.typing as npt

from gradvitals_kernels import Summaries
from gradvitals_kernels.formats import FORMATS
from gradvitals_kernels.packing import PackedReader
from gradvitals_protocol.codec import ProtocolError
from gradvitals_protocol.limits import MAX_NAME_BYTES, MAX_STEP
from gradvitals_protocol.messages import EXCLUDED, Chunk, Facts, Layout, Step

States = npt.NDArray[np.int8]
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


def count_of(state: int, states: States) -> int:
    return states.tobytes().count(state % 256)  # a tenth of NumPy's time, at these sizes


class Intake:
    def __init__(self) -> None:
        self._layout: Layout | None = None
        self._unfinished: tuple[Step, PackedReader] | None = None

    def set_layout(self, layout: Layout) -> None:
        self._layout = self._unfinished = None  # later steps must not borrow the old names if this one is bad
        if len(set(map(len, (set(layout.names), layout.names, layout.shapes, layout.dtypes, layout.sharded)))) > 1:
            raise ProtocolError("a layout's names repeat, or its lists differ in length")
        for text in (*layout.names, *layout.shapes, *layout.dtypes):
            if text and (len(text) > MAX_NAME_BYTES or not text.isprintable()):
                raise ProtocolError(f"a layout holds text that is unprintable or over {MAX_NAME_BYTES} bytes")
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
        if facts.batch and (len(facts.batch) > MAX_NAME_BYTES or not facts.batch.isprintable()):
            raise ValueError(f"its batch is unprintable or over {MAX_NAME_BYTES} bytes")
        if facts.scaled:
            if facts.loss_scale is None or not 0 < facts.loss_scale < math.inf:
                raise ValueError(f"cannot unscale by {facts.loss_scale}")
            summaries = summaries.divided_by(facts.loss_scale)
        return RankStep(step.sequence, self._layout, facts, states, summaries, raw)
