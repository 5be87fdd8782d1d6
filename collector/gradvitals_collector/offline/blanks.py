"""pandas writes NaN as an empty cell, or null. So do loggers for a figure that is not due, or for another row."""

import math
import re
from collections.abc import Iterable, Iterator

from gradvitals_collector.offline.columns import Row

BLANK = float("nan")  # known by its identity: a figure's place is there, and empty
OF_OTHER_ROWS = re.compile(r"loss|norm|val|test|acc", re.IGNORECASE)  # names whose figures make a row no training row
_ROWS_TO_TRUST = 10


def resolve_blanks(rows: Iterable[Row], notes: list[str]) -> Iterator[Row]:
    """A blank is NaN if the first ten rows of training all had that figure. Rows with no figure at all must also go on
    for ten rows, or follow a NaN.
    """
    always, seen, is_bad = [True, True], 0, False
    held: list[Row] = []
    note = "an empty loss or norm in a row of training is read as NaN, first on line {}"
    for row in rows:
        line, step, loss, norm, rate = row
        has_loss, has_norm = loss is not None and loss is not BLANK, norm is not None and norm is not BLANK
        if seen < _ROWS_TO_TRUST or (loss is not BLANK and norm is not BLANK):
            if has_loss or has_norm:
                if seen < _ROWS_TO_TRUST:
                    always, seen = [always[0] and has_loss, always[1] and has_norm], seen + 1
                held, is_bad = [], not math.isfinite(loss if has_loss else norm)  # type: ignore[arg-type]
            yield line, step, loss if has_loss else None, norm if has_norm else None, rate
            continue
        loss = loss if has_loss else math.nan if loss is BLANK and always[0] else None
        norm = norm if has_norm else math.nan if norm is BLANK and always[1] else None
        if not ((loss is not None and not has_loss) or (norm is not None and not has_norm)):
            yield line, step, loss, norm, rate
            continue
        held = [] if has_loss or has_norm else held
        held.append((line, step, loss, norm, rate))
        if is_bad := is_bad or has_loss or has_norm or len(held) >= _ROWS_TO_TRUST:
            if note:
                notes.append(note.format(held[0][0]))
                note = ""
            yield from held
            held = []
