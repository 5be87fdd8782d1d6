import math

import numpy as np
import pytest

from gradvitals import GradientStatistics


def statistics_after(norms):
    statistics = GradientStatistics()
    for norm in norms:
        statistics.update(norm)
    return statistics


def test_the_average_starts_at_the_first_norm():
    assert statistics_after([4]).avg_norm == 4
    assert statistics_after([4, 24]).avg_norm == pytest.approx(5)
    assert statistics_after([0, 20]).avg_norm == pytest.approx(1)


def test_the_history_is_the_last_hundred_with_their_sample_deviation():
    statistics = statistics_after(range(250))
    assert statistics.norm_history == list(range(150, 250))
    assert statistics.std_norm == pytest.approx(np.std(range(150, 250), ddof=1))
    assert statistics.total_updates == 250
    assert statistics_after([3]).std_norm == 0
    assert statistics_after([1e200, 3e200]).std_norm == pytest.approx(2**0.5 * 1e200)


def test_the_threshold_is_infinite_before_twenty_norms():
    assert statistics_after([1] * 19).adaptive_threshold == math.inf
    assert statistics_after([1] * 20).adaptive_threshold == 2


def test_a_spike_does_not_raise_its_own_threshold():
    assert statistics_after([0.5] * 50 + [500]).adaptive_threshold == 1


@pytest.mark.parametrize("bad", [math.nan, math.inf])
def test_a_non_finite_norm_is_only_shown_and_counted(bad):
    statistics, clean = statistics_after([1, 2]), statistics_after([1, 2]).to_dict()
    statistics.update(bad, clipped=True)
    assert statistics.to_dict() == clean | {"current_norm": bad, "total_updates": 3}


def test_clips_are_counted_only_when_seen():
    statistics = statistics_after([1] * 30 + [1000])
    statistics.update(1, clipped=True)
    assert statistics.clip_count == 1


def test_a_negative_norm_is_refused():
    with pytest.raises(ValueError, match="-1"):
        GradientStatistics().update(-1)
