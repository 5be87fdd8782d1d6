"""The compiled kernels that judge a loss or a norm against its own past. Importing this module compiles them.

A point is high when it is above its series' level by more than the series has lately varied. Several high points in
ten, one of them far out, are an episode. High points stay out of the level, until an episode has lasted long enough to
be the new level.
"""

import math

import numpy as np
import numpy.typing as npt

from gradvitals_kernels.compiler import kernel
from gradvitals_kernels.formats import ANY_TABLE, COUNT, INFS, NANS, NORM, ZEROS, Codes, Integers, Table

WARM_UP_POINTS = 20
SETTLED_POINTS = 100  # before these, little is known of how a series wanders
RECENT_POINTS = 10
_SHORT, _LONG = 50, 200  # points in a window
_POINTS_TO_ADAPT = 50
_HIGH_OF_FAR = 0.3  # how far out a high point is, as a share of how far a far one is
_TAIL = 0.94  # a lone spike makes two jumps, so this lets at most 3 points in 100 be high by chance

# A series is a table. Each window takes two rows, its values in order of arrival and sorted, and the last row holds
# these cells. A window's count is in the cell with its own number.
_NEAR, _FAR, _STRAYS, _JUMPS = range(4)
_PREVIOUS, _SMOOTHED, _WANDER, _HIGHS, _FARS, _EPISODE, _SETTLING, _SINCE, _OLD_LEVEL, FIRST_LEVEL = range(4, 14)
_DELAYED = -2  # the row of the strays that are still held back
SERIES_SHAPE = (10, _LONG)

# The columns of a verdict. TREND is the smoothed distance from the level, and WANDER its usual size when it is upward.
# JUMP is the usual change from one point to the next, START the first level, and SEEN the points in the levels so far.
IS_OUT, HIGHS, SINCE, LEVEL, TREND, WANDER, JUMP, START, SEEN = range(9)

# The columns of a layer's record. LAYER_LEVEL is of the log of its norm.
LAYER_LEVEL, LAYER_SINCE, _LAYER_SPREAD, _LAYER_COUNT, _LAYER_HIGHS, _LAYER_EPISODE = range(6)
LAYER_COLUMNS = 6
IS_MISSING = -2.0


@kernel("void(float64[:, ::1], int64, float64)")
def _push(series: Table, window: int, value: float) -> None:
    ring, ordered, pushed = series[2 * window], series[2 * window + 1], int(series[-1, window])
    length = _SHORT if window == _NEAR else _LONG
    count = at = min(pushed, length)
    if count == length:  # the value takes the oldest one's place, and moves up or down from there
        at = 0
        while ordered[at] != ring[pushed % length]:
            at += 1
        while at + 1 < count and ordered[at + 1] < value:
            ordered[at], at = ordered[at + 1], at + 1
    while at and ordered[at - 1] > value:
        ordered[at], at = ordered[at - 1], at - 1
    ordered[at] = ring[pushed % length] = value
    series[-1, window] += 1


@kernel("float64(float64[:, ::1], int64, float64)")
def _quantile(series: Table, window: int, share: float) -> float:
    count = min(int(series[-1, window]), _SHORT if window == _NEAR else _LONG)
    return float(series[2 * window + 1, int(share * count)]) if count else 0.0


@kernel("float64(float64, boolean)")
def _remember(bits: float, bit: bool) -> float:
    return float((int(bits) << 1 | bit) & (2**RECENT_POINTS - 1))


@kernel("int64(float64)")
def _count(bits: float) -> int:
    count = 0
    for place in range(RECENT_POINTS):
        count += int(bits) >> place & 1
    return count


@kernel("float64[::1](float64[::1])")
def logs_of(values: Table) -> Table:
    """With no warning for a zero, whose suppression would take longer than a live run's one logarithm."""
    logs = np.empty(len(values))
    for i in range(len(values)):
        logs[i] = math.log(values[i])
    return logs


@kernel("float64[:, ::1](float64[:, ::1], float64[::1], float64[::1], float64, float64, float64, int64)")
def judge(series: Table, steps: Table, values: Table, spreads: float, rise: float, share: float, points: int) -> Table:
    """A verdict on each value. A high one passes the level by `rise` and by `share` of it; a far one by `spreads`.

    IS_OUT marks the high points of an episode. A non-finite value changes nothing, and its verdict is all zeros.
    """
    verdicts, cells = np.zeros((len(values), 9)), series[-1]
    for i in range(len(values)):
        value = values[i]
        if not abs(value) < 1e300:
            continue
        seen, near, jump = cells[_NEAR], _quantile(series, _NEAR, 0.5), _quantile(series, _JUMPS, 0.5)
        level = min(near, _quantile(series, _FAR, 0.5))  # the longer window does not follow a ramp
        spread = max(_quantile(series, _STRAYS, 0.9), jump)  # a fall adds nothing to the strays
        noise = max(_HIGH_OF_FAR * spreads * spread, _quantile(series, _JUMPS, _TAIL))
        noise *= 1 + WARM_UP_POINTS / max(seen, 1)  # a few points say little of it
        allowed = max(noise, rise, share * abs(level))
        is_adapting = cells[_EPISODE] > _POINTS_TO_ADAPT  # then it goes on for as long as the series still climbs
        is_high = seen >= WARM_UP_POINTS and value - level > (noise if is_adapting else allowed)
        cells[_OLD_LEVEL] = cells[_OLD_LEVEL] if cells[_EPISODE] else level
        if is_high and not (cells[_HIGHS] % 2 or cells[_FARS] or cells[_EPISODE]):
            cells[_SINCE] = steps[i]
        cells[_HIGHS] = _remember(cells[_HIGHS], is_high)
        cells[_FARS] = _remember(cells[_FARS], is_high and value - level > noise / _HIGH_OF_FAR)
        highs = _count(cells[_HIGHS])
        in_episode = 2 * highs >= points if cells[_EPISODE] else highs >= points and cells[_FARS] > 0
        cells[_EPISODE] = (cells[_EPISODE] + 1) * in_episode
        cells[_SETTLING] = _POINTS_TO_ADAPT if in_episode else max(cells[_SETTLING] - 1, 0)
        cells[FIRST_LEVEL] = near if seen <= WARM_UP_POINTS else cells[FIRST_LEVEL]

        row = verdicts[i]
        row[SEEN] = seen
        row[IS_OUT], row[HIGHS], row[SINCE], row[LEVEL] = (
            in_episode and is_high,
            highs,
            cells[_SINCE],
            cells[_OLD_LEVEL],
        )
        row[TREND], row[WANDER], row[JUMP], row[START] = cells[_SMOOTHED], cells[_WANDER], jump, cells[FIRST_LEVEL]

        if seen and not in_episode and cells[_HIGHS] % 4 != 3:  # lone high points count: a heavy tail raises the bar
            _push(series, _JUMPS, abs(value - cells[_PREVIOUS]))
        if seen and not cells[_SETTLING]:  # an episode's long tail must not hide the next one
            cells[_SMOOTHED] += 0.2 * (min(max(value - near, -2 * allowed), 2 * allowed) - cells[_SMOOTHED])
            slot = int(cells[_STRAYS]) % _SHORT  # held back, so that a ramp cannot raise its own bar
            stray = series[_DELAYED, slot] if cells[_STRAYS] >= SETTLED_POINTS else cells[_SMOOTHED]
            series[_DELAYED, slot] = cells[_SMOOTHED]
            _push(series, _STRAYS, stray)
            if not highs or cells[_STRAYS] > SETTLED_POINTS:
                cells[_WANDER] += (max(stray, 0) - cells[_WANDER]) / min(cells[_STRAYS], 500)
        if not is_high or is_adapting:
            _push(series, _NEAR, value)
            for _ in range(_LONG // _SHORT if is_adapting else 1):
                _push(series, _FAR, value)
        cells[_PREVIOUS] = value
    return verdicts


@kernel(f"int64(float64[:, ::1], {ANY_TABLE}, float64, float64, float64, float64, int64)")
def judge_layers(
    records: Table, table: Table, step: float, spreads: float, rise: float, least_norm: float, points: int
) -> int:
    """As `judge` for the log of each row's norm, with running means for windows. Returns a row that is out, or -1."""
    out = -1
    for i in range(len(table)):
        norm = table[i, NORM]
        if not 0 < norm < math.inf:
            continue
        record = records[i]
        excess = math.log(norm) - record[LAYER_LEVEL]
        is_far = record[_LAYER_COUNT] >= WARM_UP_POINTS and excess > max(rise, spreads * record[_LAYER_SPREAD])
        is_high = is_far and norm >= least_norm
        if is_high or record[_LAYER_HIGHS]:
            record[LAYER_SINCE] = record[LAYER_SINCE] if record[_LAYER_HIGHS] else step
            record[_LAYER_HIGHS] = _remember(record[_LAYER_HIGHS], is_high)
            record[_LAYER_EPISODE] = (record[_LAYER_EPISODE] + 1) * (_count(record[_LAYER_HIGHS]) >= points)
            out = i if is_high and record[_LAYER_EPISODE] and (out < 0 or norm > table[out, NORM]) else out
        if not is_high or record[_LAYER_EPISODE] > _POINTS_TO_ADAPT:
            record[_LAYER_COUNT] += 1
            weight = 1 / min(record[_LAYER_COUNT], _SHORT / 2)
            record[LAYER_LEVEL] += weight * excess
            if record[_LAYER_COUNT] > 1:
                record[_LAYER_SPREAD] += weight * (max(excess, 0) - record[_LAYER_SPREAD])
    return out


@kernel(f"void({ANY_TABLE}, Array(int8, 1, 'C', True), boolean[::1], int64, float64[::1])")
def rms_of_rows(table: Table, states: Codes, unknown: npt.NDArray[np.bool_], missing: int, out: Table) -> None:
    """The RMS of each row's values that are not zero. IS_MISSING for a row in that state, and -1 for any other gap."""
    for i in range(len(out)):
        if states[i] >= 0 and table[i, COUNT] > 0 and not unknown[i]:
            out[i] = table[i, NORM] / math.sqrt(max(table[i, COUNT] - table[i, ZEROS], 1.0))
        else:
            out[i] = IS_MISSING if states[i] == missing and not unknown[i] else -1.0


@kernel(
    "void(float64[:, ::1], float64[::1], float64[::1], float64[::1], boolean[::1], int64[::1], float64, float64, "
    "float64, boolean[:, ::1])"
)
def mark_vanishing(
    rms: Table,
    peak: Table,
    baseline: Table,
    level: Table,
    waking: npt.NDArray[np.bool_],
    streak: Integers,
    floor: float,
    behind: float,
    fall: float,
    low: npt.NDArray[np.bool_],
) -> None:
    """Marks each step's RMS that is at the floor with a peak no higher than `behind`, or that has fallen by `fall`
    beyond the least fall of any parameter. Brings the four records of each parameter up to date.
    """
    common_fall = 0.0
    for i in range(len(peak)):
        if baseline[i] > 0:
            common_fall = min(max(common_fall, peak[i] / baseline[i]), 1.0)
    for i in range(len(peak)):
        waking[i] = waking[i] and peak[i] <= floor  # it began at zero, as one half of a LoRA pair does
        own_floor = floor if peak[i] <= behind and not waking[i] else -1.0
        is_healthy = peak[i] > 0
        for step in range(len(rms)):
            is_weak = rms[step, i] <= own_floor or rms[step, i] < fall * common_fall * baseline[i]
            low[step, i] = is_weak and rms[step, i] >= 0 and peak[i] > 0
            is_healthy = is_healthy and not low[step, i]
        if peak[i] > 2 * level[i]:  # it is growing, as under a small layer scale
            streak[i] = 0
        if streak[i] == 0:
            level[i] = peak[i]
        if is_healthy:
            baseline[i] = baseline[i] * (peak[i] / baseline[i]) ** 0.2 if baseline[i] > 0 else peak[i]


@kernel(
    f"void({ANY_TABLE}, Array(int8, 1, 'C', True), boolean[::1], int64[::1], float64, float64, "
    "float64[::1], float64[::1], float32[::1])"
)
def norms_of_groups(
    table: Table,
    states: Codes,
    unknown: npt.NDArray[np.bool_],
    groups: Integers,
    norm: float,
    loss: float,
    out: Table,
    peak: Table,
    column: npt.NDArray[np.float32],
) -> None:
    """Fills `out` with each group's norm and then the two numbers, and raises `peak` and `column` to them.

    A group with a non-finite value gets infinity. One with an unknown row, or with no gradient, gets NaN.
    """
    for i in range(len(out)):
        out[i] = -1.0
    for i in range(len(table)):
        so_far = out[groups[i]]
        if table[i, NANS] + table[i, INFS] > 0:
            out[groups[i]] = math.inf
        elif unknown[i] and so_far != math.inf:
            out[groups[i]] = math.nan
        elif states[i] >= 0:
            out[groups[i]] = (0.0 if so_far < 0 else so_far) + table[i, NORM] ** 2
    for i in range(len(out) - 2):
        out[i] = math.sqrt(out[i]) if out[i] >= 0 else math.nan
    out[-2], out[-1] = norm, loss
    for i in range(len(out)):
        if out[i] > peak[i] or math.isnan(peak[i]):
            peak[i] = out[i]
        if out[i] > column[i] or math.isnan(column[i]):
            column[i] = out[i]
