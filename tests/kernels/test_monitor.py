import logging
import math

import numpy as np
import pytest

from gradvitals import Callback, CallbackList, GradientMonitor, GradientSummary, TrainingState


def feed(monitor, norms):
    for batch, norm in enumerate(norms):
        monitor.on_batch_end(batch, TrainingState(gradients={"w": np.array([norm], float)}))
    return monitor


def test_figures_come_from_all_the_real_gradients():
    monitor = GradientMonitor()
    monitor.on_batch_end(0, TrainingState(gradients={"a": np.array([1.0, 2]), "b": None, "c": np.array([-2.0])}))
    monitor.on_batch_end(1, TrainingState())
    assert list(monitor.gradient_norms) == pytest.approx([3])
    assert list(monitor.gradient_means) == pytest.approx([1 / 3])
    assert list(monitor.gradient_stds) == pytest.approx([np.std([1, 2, -2])])


def test_comparisons_are_strict_and_non_finite_counts_as_exploding():
    monitor = feed(GradientMonitor(), [1e-7, 100, 0, 101, math.nan, math.inf])
    assert monitor.summary() == GradientSummary(6, pytest.approx(201 / 4), vanishing_count=1, exploding_count=3)


def test_histories_are_bounded_and_the_average_is_not():
    monitor = feed(GradientMonitor(), range(1500))
    assert len(monitor.gradient_norms) == len(monitor.gradient_means) == len(monitor.gradient_stds) == 1000
    assert monitor.summary().average_norm == pytest.approx(749.5)


def test_it_logs_at_its_frequency(caplog):
    with caplog.at_level(logging.INFO):
        feed(GradientMonitor(log_frequency=3), [2] * 7)
    assert [message.split(":")[0] for message in caplog.messages] == ["batch 3", "batch 6"]


@pytest.mark.parametrize("arguments", [(0,), (1, -1), (1, 5, 1), (1, math.nan)])
def test_wrong_settings_are_refused(arguments):
    with pytest.raises(ValueError, match="got"):
        GradientMonitor(*arguments)


@pytest.mark.parametrize("event", [name for name in vars(Callback) if name.startswith("on_")])
def test_a_list_passes_each_event_on_in_order(event):
    calls, callbacks = [], [Callback(), Callback()]
    for number, callback in enumerate(callbacks):
        setattr(callback, event, lambda *arguments, number=number: calls.append((number, arguments)))
    arguments = (7, TrainingState()) if "epoch" in event or "batch" in event else (TrainingState(),)
    getattr(CallbackList(callbacks), event)(*arguments)
    assert calls == [(0, arguments), (1, arguments)]


def test_a_list_stops_when_any_member_does():
    class Stop(Callback):
        def should_stop(self):
            return True

    callbacks = CallbackList([feed(GradientMonitor(), [math.nan])])
    assert not callbacks.should_stop()
    callbacks.add(Stop())
    assert callbacks.should_stop()
