import math
from typing import NamedTuple

import numpy as np

from gradvitals_collector.alignment import Mask
from gradvitals_collector.detectors.base import Finding, RunView, common_place, name_some
from gradvitals_collector.detectors.points import Follower, Found, Points, worth_telling
from gradvitals_collector.figures import Figures
from gradvitals_kernels import trends
from gradvitals_kernels.formats import NORM, Table
from gradvitals_kernels.trends import HIGHS, IS_OUT, JUMP, LEVEL, SEEN, SINCE, START, TREND, WANDER
from gradvitals_protocol.incidents import Kind, Severity

_NEAR_ZERO = 0.05  # a rise of a loss that is below notice, unless the loss began as small
_LEAST_SETBACK = 0.02  # of the loss at the start
_WANDERS = 0.4  # against the usual jump. Independent noise gives 0.14
_PLAIN = 20.0  # usual jumps, or wanders: a change that is no wandering
_HUGE = 20.0  # times the level
_LEARNING_FACTOR = 5.0  # on the norm's, while the loss is falling: the norm grows as a model leaves a plateau
_LEAST_NORM = 0.1  # of the norm at the start: a converged model's gradient comes and goes
_CONVERGED = 0.01  # of the loss at the start. From there, the norm must pass its own start
_LEAST_LAYER_NORM = 0.3  # of the usual global norm
_RESTART_FACTOR, _RESTART_POINTS = 1.5, 100


class _Norm(NamedTuple):
    value: float
    verdict: Table
    layer: int  # one that is out, or -1


class BlowUp(Follower):
    """`loss_spike` and `exploding_gradients`, which are one incident when they come together.

    Each is an episode as `trends` finds it, after a warm-up of 20 points. The norm alone is a warning, and with the
    loss it is critical. A rise of the loss is only info if the loss is negative, is near zero, has a rival, wanders
    without having learned, or follows a planned restart of the learning rate. It recovers with the series, or once a
    new level holds.
    """

    def __init__(self) -> None:
        self._losses, self._norms = np.zeros(trends.SERIES_SHAPE), np.zeros(trends.SERIES_SHAPE)
        self._names: list[str] = []
        self._layers = np.zeros((0, trends.LAYER_COLUMNS))
        self._rates: list[float] = []  # the latest
        self._highest_old_rate = 0.0
        self._was_negative = False

    def follow(self, points: Points, run: RunView, step: Figures | None = None) -> Found:
        spike, explosion = run.config.loss_spike, run.config.exploding_gradients
        logs = trends.logs_of(points.norms)
        loss = trends.judge(self._losses, points.steps, points.losses, spike.spreads, 0, spike.rise, spike.points)
        rules = explosion.spreads, math.log(explosion.factor), 0, explosion.points
        norm = trends.judge(self._norms, points.steps, logs, *rules)
        detailed = step if step is not None and step.total and not step.is_thin else None
        layer = self._judge_layers(detailed, run, math.exp(norm[0, LEVEL])) if detailed else -1
        if len(loss) > 1 or loss[0, IS_OUT] or norm[0, IS_OUT] or layer >= 0:
            with np.errstate(all="ignore"):
                risen, exploded = loss[:, IS_OUT] > 0, _is_exploded(logs, norm, loss, explosion.factor) | (layer >= 0)
                grave = self._is_grave(points, loss, has_rival=step is not None and step.facts.has_rival)
            for i in worth_telling(risen & ~grave, grave, exploded):
                in_norm = _Norm(points.norms[i], norm[i], layer) if exploded[i] or norm[i, HIGHS] >= 2 else None
                if grave[i] or exploded[i]:
                    yield i, self._tell(points.losses[i], loss[i] if grave[i] else None, in_norm, detailed, run)
                elif risen[i]:
                    text = f"{_loss_rose(points.losses[i], loss[i])}, which is no sure sign of trouble in this run."
                    yield i, Finding(Kind.LOSS_SPIKE, Severity.INFO, int(loss[i, SINCE]), text, cause="excused")
        self._remember(points)

    def _judge_layers(self, step: Figures, run: RunView, usual_norm: float) -> int:
        if step.names is not self._names:
            old, blank = dict(zip(self._names, self._layers, strict=True)), np.zeros(trends.LAYER_COLUMNS)
            self._names = step.names
            self._layers = np.array([old.get(name, blank) for name in step.names]).reshape(-1, trends.LAYER_COLUMNS)
        config, start = run.config.exploding_gradients, math.exp(self._norms[-1, trends.FIRST_LEVEL])
        least = max(_LEAST_LAYER_NORM * usual_norm, _LEAST_NORM * start)
        rules = config.spreads, math.log(config.layer_factor), least, config.points
        return trends.judge_layers(self._layers, step.summaries.table, step.facts.step, *rules)

    def _is_grave(self, points: Points, loss: Table, *, has_rival: bool) -> Mask:
        level, start, rise = loss[:, LEVEL], loss[:, START], points.losses - loss[:, LEVEL]
        is_negative = self._was_negative | np.logical_or.accumulate(points.losses < 0)
        noticeable = np.where(start > 4 * level, np.minimum(start / 2, _NEAR_ZERO), _NEAR_ZERO)
        is_material = rise > np.maximum(noticeable, _LEAST_SETBACK * start)
        wanders = (
            (loss[:, WANDER] > _WANDERS * loss[:, JUMP])
            & (start - level < _PLAIN * loss[:, WANDER])
            & (rise < _HUGE * level)
        )
        may_wander = (loss[:, SEEN] < trends.SETTLED_POINTS) & (
            np.maximum(rise, start - level) < _PLAIN * loss[:, JUMP]
        )
        grave: Mask = (loss[:, IS_OUT] > 0) & is_material & ~(is_negative | wanders | may_wander | has_rival)
        if (suspects := np.flatnonzero(grave & (points.losses < start))).size and (points.rates > 0).any():
            rates = np.fmax(np.concatenate([self._rates, points.rates]), 0)
            highest = np.maximum(np.maximum.accumulate(rates), self._highest_old_rate)
            for i in suspects.tolist():  # a restart goes back to a rate that the run has had before
                end: int = len(self._rates) + i + 1
                window = rates[(first := max(end - _RESTART_POINTS, 0)) : end]
                lowest = int(window.argmin())
                peak = window[lowest:].max()
                grave[i] = not _RESTART_FACTOR * window[lowest] < peak <= 1.01 * highest[first + lowest]
        return grave

    def _remember(self, points: Points) -> None:
        for rate in points.rates.tolist():
            self._rates.append(rate if rate > 0 else 0.0)
        if len(self._rates) > 2 * _RESTART_POINTS:
            self._highest_old_rate = max(self._highest_old_rate, *self._rates[:-_RESTART_POINTS])
            del self._rates[:-_RESTART_POINTS]
        self._was_negative |= min(0, *points.losses.tolist()) < 0

    def _tell(
        self, loss: float, of_loss: Table | None, norm: _Norm | None, step: Figures | None, run: RunView
    ) -> Finding:
        began, seen, where = [], [], None
        if of_loss is not None:
            began, seen = [of_loss[SINCE]], [_loss_rose(loss, of_loss)]
        if norm is not None:
            names = self._most_grown(step) if step is not None else []
            where, chiefly = (
                common_place(names) if names else None,
                f", most of all in {name_some(names)}" if names else "",
            )
            if norm.verdict[HIGHS] >= 2 or step is None:
                began.append(norm.verdict[SINCE])
                seen.append(
                    f"the gradient norm has risen from {math.exp(norm.verdict[LEVEL]):.3g} to {norm.value:.3g}{chiefly}"
                )
            else:
                record, now = self._layers[norm.layer], step.summaries[norm.layer].norm
                began.append(record[trends.LAYER_SINCE])
                usual = math.exp(record[trends.LAYER_LEVEL])
                seen.append(f"the gradient norm of {step.names[norm.layer]} has risen from {usual:.3g} to {now:.3g}")
        kind = Kind.LOSS_SPIKE if norm is None else Kind.EXPLODING_GRADIENTS
        if of_loss is not None and any(run.config.mutes(one, run.name, where) for one in (kind, Kind.LOSS_SPIKE)):
            kind = Kind.LOSS_SPIKE  # it is the loss that makes it page, so the loss's settings decide
        severity = Severity.WARNING if of_loss is None else Severity.CRITICAL
        advice = "Check the learning rate and the data from that step on" + (
            ", and the clipping." if of_loss is None else "; if it does not recover, go back to a checkpoint before it."
        )
        causes = (Kind.NON_FINITE, Kind.STALE_GRADIENTS) if of_loss is None else (Kind.NON_FINITE,)
        text = f"{', and '.join(seen)}. {advice}"
        return Finding(kind, severity, int(min(began)), text, where, symptom_of=causes, family=Kind.EXPLODING_GRADIENTS)

    def _most_grown(self, step: Figures) -> list[str]:
        """None if that is most of the model."""
        norms, levels = step.summaries.table[:, NORM], self._layers[:, trends.LAYER_LEVEL]
        known = (norms > 0) & (levels != 0)
        growth = np.where(known, np.log(np.where(known, norms, 1)) - levels, 0)
        grown = growth > max(growth[norms > norms.max() / 10].max() - math.log(4), math.log(2))
        return [step.names[i] for i in np.flatnonzero(grown)] if 2 * grown.sum() <= known.sum() + 1 else []


def _is_exploded(logs: Table, norm: Table, loss: Table, factor: float) -> Mask:
    is_learning = loss[:, TREND] < -loss[:, JUMP]
    is_far_enough = ~is_learning | (logs - norm[:, LEVEL] > math.log(factor * _LEARNING_FACTOR))
    has_converged = np.abs(loss[:, LEVEL]) < _CONVERGED * loss[:, START]
    least = norm[:, START] + np.where(has_converged, 0, math.log(_LEAST_NORM))
    return np.asarray((norm[:, IS_OUT] > 0) & is_far_enough & (logs > least))


def _loss_rose(loss: float, verdict: Table) -> str:
    return f"the loss has risen from {verdict[LEVEL]:.4g} to {loss:.4g} and stayed up"
