"""What the frameworks' callbacks share: `attach`'s options, and one monitor for each time that they train."""

import inspect
from typing import Any

from gradvitals.integrations.deepspeed.support import is_engine
from gradvitals.notifier import check_on_incident
from gradvitals.pytorch.monitor import Monitor, attach
from gradvitals.pytorch.stopping import check_stop_on


def attach_to(model: Any, optimizer: Any, /, **options: Any) -> Monitor:
    """A DeepSpeed engine brings its own optimizer."""
    watched = (model,) if is_engine(model) else (model, optimizer)
    return attach(*watched, **options)


class Attaching:
    def __init__(self, run: str | None = None, **options: Any) -> None:
        """Takes `attach`'s options. Steps count from the trainer's own, unless `step` is given."""
        known = list(inspect.signature(attach).parameters)[2:]
        if unknown := [name for name in options if name not in known]:
            raise TypeError(f"{type(self).__name__} has no option {unknown[0]!r}; it takes {', '.join(known)}")
        check_on_incident(options.get("on_incident"))
        self._options: dict[str, Any] = options | {"run": run, "stop_on": check_stop_on(options.get("stop_on"))}
        self.monitor: Monitor | None = None  # from the start of training; after its end, it has the final verdict
        self._may_stop = False  # while it trains with `stop_on`
        self._optimizer: Any = None  # while it is watched

    def __getstate__(self) -> dict[str, Any]:
        """A copy, as for a spawned worker, makes its own monitor."""
        return vars(self) | {"monitor": None, "_may_stop": False, "_optimizer": None}

    def _begin(self, model: Any, optimizer: Any, step: int, *, carries_on: bool = False) -> None:
        """`carries_on` is for a new monitor within one training."""
        self._end()  # an exception may have ended the last training
        if carries_on and self.monitor is not None and self.monitor.next_step:
            step = self.monitor.next_step
        elif self._options.get("step") is not None:
            step = self._options["step"]
        self.monitor = attach_to(model, optimizer, **self._options | {"step": step})
        self._may_stop, self._optimizer = bool(self._options["stop_on"]), optimizer

    def _should_stop(self, *, before_save: bool) -> bool:
        return self._may_stop and self.monitor is not None and self.monitor.should_stop(before_save=before_save)

    def _end_on_every_rank(self) -> bool:
        """Whether the collector's last word is a new cause to stop. After this, one rank alone may ask the monitor."""
        may_stop = self._may_stop
        self._end()
        return may_stop and self.monitor is not None and self.monitor.stopper.agree(wait=True, is_last=True)

    def _end(self) -> None:
        self._may_stop, self._optimizer = False, None
        if self.monitor is not None:
            self.monitor.close()
