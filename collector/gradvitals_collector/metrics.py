"""A scrape: every run's `families` and the collector's own metrics, built when Prometheus asks."""

from collections.abc import Callable, Iterable, Iterator

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from gradvitals_collector.families import FAMILIES, Family, Moment
from gradvitals_collector.hub import Hub
from gradvitals_collector.run import Run

OF_THE_COLLECTOR: tuple[tuple[str, str, Callable[[Hub], float]], ...] = (
    ("rejected_messages_total", "Malformed or refused messages.", lambda hub: hub.rejections.count),
    ("connected_ranks", "Ranks of all runs that are connected.", lambda hub: hub.peers),
    ("connected_ranks_limit", "Ranks that the limit on open files allows.", lambda hub: hub.most_peers),
    ("store_writable", "0 while checkpoints fail, as on a full disk.", lambda hub: hub.keeper.failure is None),
    ("store_size_bytes", "Space in use in the store.", lambda hub: hub.keeper.size_bytes),
    (
        "store_last_error_timestamp_seconds",
        "When the store last failed or was found damaged, or 0.",
        lambda hub: hub.keeper.last_error_s or 0,
    ),
)


class Snapshot:
    """The hub's metrics at one moment, so that rendering them holds no lock."""

    def __init__(self, hub: Hub, taken_s: float = 0.0) -> None:
        self.taken_s = taken_s
        at = Moment(taken_s, hub.url, hub.keeper)
        self._metrics = [_build(family, hub.runs.values(), at) for family in FAMILIES]
        for name, help, read in OF_THE_COLLECTOR:
            self._metrics.append(_kind_of(name)(f"gradvitals_{name}", help, read(hub)))

    def collect(self) -> Iterator[Metric]:
        return iter(self._metrics)


def _kind_of(name: str) -> type[CounterMetricFamily | GaugeMetricFamily]:
    return CounterMetricFamily if name.endswith("_total") else GaugeMetricFamily


def _build(family: Family, runs: Iterable[Run], at: Moment) -> Metric:
    metric = _kind_of(family.name)(f"gradvitals_{family.name}", family.help, labels=("run", *family.labels))
    for run in runs:
        for labels, value in family.samples(run, at):
            if value is not None:
                metric.add_metric((run.name, *map(str, labels)), value)
    return metric
