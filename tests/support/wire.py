"""Speaks to a `Hub` in memory, through the real codec."""

import itertools
from contextlib import contextmanager

import numpy as np

from gradvitals_collector.config import DEFAULTS, Retention
from gradvitals_collector.frozen import freeze
from gradvitals_collector.hub import Hub
from gradvitals_collector.keeper import Keeper
from gradvitals_collector.report import report
from gradvitals_collector.store import Store
from gradvitals_kernels.spans import CODE, locate
from gradvitals_kernels.summary import summarize_spans
from gradvitals_protocol.codec import encode
from gradvitals_protocol.messages import Facts, Hello, Layout, Placement, Query, Step

_streams = itertools.count()


def new_hub(config=DEFAULTS, path=None, now_s=0.0, **retention):
    return Hub("http://127.0.0.1:1", Keeper(Store(path), config, Retention(**retention), now_s))


def _lasting_state(run):
    return freeze(run), [(rank.received, rank.ending, rank.is_silent) for rank in run.ranks.values()]


@contextmanager
def _changes_are_marked(hub):
    """A change that leaves `is_changed` unset would be lost with the collector."""
    stored = {run: _lasting_state(run) for run in itertools.islice(hub.runs.values(), 2) if not run.is_changed}
    yield
    for run, before in stored.items():
        assert run.is_changed or _lasting_state(run) == before, f"{run.name} has changed, and will not be stored"


def deliver(hub, peer, frame, now_s):
    with _changes_are_marked(hub):
        hub.receive(peer, frame, now_s)
    hub.settle(now_s)
    return hub.take_replies().get(peer, [])


def tick(hub, peer, now_s):
    with _changes_are_marked(hub):
        hub.tick(now_s)
    hub.settle(now_s)
    return hub.take_replies().get(peer, [])


class Peer:
    def __init__(
        self,
        hub,
        run="run",
        rank=0,
        world_size=1,
        *,
        sharded=(),
        placements=None,
        whole=False,
        model=None,
        version="1",
        now_s=0.0,
        **identity,
    ):
        number = next(_streams)
        self.hub, self.whole, self.model, self.now_s = hub, whole, model, now_s
        self.placements = dict.fromkeys(sharded, Placement(rank, 0)) | (placements or {})
        self.default = Placement(group=0 if whole else None)  # as under DDP
        self.hello = Hello(
            run, f"stream{number}", float(number), rank, world_size, f"node-{rank}", version, 0, **identity
        )
        self.sequence = 0
        self.connect()

    def connect(self):
        self.address = f"peer{next(_streams)}".encode()
        self.replies = []
        self.send(self.hello)

    def send(self, *messages):
        self.replies += deliver(self.hub, self.address, encode(messages), self.now_s)

    def move_to(self, hub, unstored=()):
        """As an agent does when its collector has been restarted."""
        self.hub = hub
        self.connect()
        self.send(*unstored)

    def messages(self, step, gradients, evidence=None, **facts):
        arrays = [np.array(g, np.float32) if isinstance(g, list) else g for g in gradients.values()]
        shapes = [None if a is None else str(list(a.shape)) for a in arrays]
        dtypes = [None if a is None else str(a.dtype).removeprefix("torch.") for a in arrays]
        placements = [self.placements.get(name, self.default) for name in gradients]
        layout = Layout(list(gradients), shapes, dtypes, placements, self.whole, self.model)
        spans = locate(arrays)
        states, table = spans.rows[:, CODE].astype(np.int8).tobytes(), summarize_spans(spans).table.tobytes()
        self.sequence += 1
        return layout, Step(self.sequence, Facts(step, **facts), states, table, None, evidence)

    def publish(self, step, gradients, evidence=None, **facts):
        self.send(*self.messages(step, gradients, evidence, **facts))

    def close(self, *ending):
        self.send(Query(1, self.sequence, 0.0, True, *ending))

    def tick(self, now_s):
        self.now_s = now_s
        self.replies += tick(self.hub, self.address, now_s)

    def got(self, kind):
        return [reply for reply in self.replies if isinstance(reply, kind)]

    @property
    def run(self):
        return self.hub.runs[self.hello.run]

    def report(self):
        return report(self.run, self.now_s)

    def incidents(self, *fields):
        return told(self.report(), *fields)


def pair(hub=None, **options):
    hub = hub or new_hub()
    return [Peer(hub, rank=rank, world_size=2, **options) for rank in range(2)]


def told(report, *fields):
    return [tuple(incident[field] for field in fields) for incident in report["incidents"]]
