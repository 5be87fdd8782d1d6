"""Writes a run's recording: JSON Lines, which `gradvitals audit` replays and any tool can read."""

import base64
import dataclasses
from collections.abc import Iterator
from contextlib import AbstractContextManager
from typing import Any

import numpy as np

from gradvitals_collector.frozen import thaw
from gradvitals_collector.recorder import Recorded
from gradvitals_collector.report import report, to_json
from gradvitals_collector.run import Run
from gradvitals_collector.store import Store
from gradvitals_kernels import Summaries

FORMAT, VERSION = "gradvitals-recording", 1


def recording_of(run: Run, store: Store, now_s: float, lock: AbstractContextManager[Any]) -> Iterator[str]:
    """Call it with the lock held, and take its lines without. The latest steps are read now, since they soon go."""
    header = {"format": FORMAT, "version": VERSION, "report": report(run, now_s), "history": run.history.to_list()}
    loose, latest_from = list(run.recorder.loose), run.recorder.stretches[-1][0]
    steps: dict[int, Recorded | bytes | None] = {
        position: store.step(run.name, position) if position >= latest_from else None
        for position in store.positions(run.name)
    }
    steps |= {one.position: one for one in run.recorder.unstored}

    def lines() -> Iterator[dict[str, Any]]:
        yield header
        layout: dict[str, Any] = {}
        for position, found in sorted(steps.items()):
            if found is None:
                with lock:
                    found = store.step(run.name, position)
            if found is not None:
                line = _plain(thaw(found) if isinstance(found, bytes) else found)
                before, layout = layout, {key: line["figures"].pop(key) for key in ("names", "is_matrix")}
                line["figures"] |= layout if layout != before else {}
                yield line
        yield {"end": True, "earlier": _plain(loose)}

    return (to_json(line) + "\n" for line in lines())


def _plain(value: Any) -> Any:
    if dataclasses.is_dataclass(value):
        return {one.name: _plain(getattr(value, one.name)) for one in dataclasses.fields(value)}
    if isinstance(value, Summaries | np.ndarray | np.generic):
        return (value.table if isinstance(value, Summaries) else value).tolist()
    if isinstance(value, bytes):
        return base64.b64encode(value).decode()
    if hasattr(value, "_asdict"):
        return value._asdict()
    return list(map(_plain, value)) if isinstance(value, list | tuple) else value
