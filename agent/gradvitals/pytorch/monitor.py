"""`attach`: watches a PyTorch training loop that stays as it is."""

import weakref
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

import torch

from gradvitals.client import Client
from gradvitals.pytorch import patches
from gradvitals.pytorch.capture import Capture
from gradvitals.pytorch.parameters import Parameters
from gradvitals.settings import DEFAULT_OUTBOX_BYTES, Payload, Settings, whole_number
from gradvitals.stream import Stream
from gradvitals_protocol.limits import MAX_STEP
from gradvitals_protocol.text import check_run_name

_MOST_OPTIMIZERS = 32


class Monitor(Client):
    """What `attach` returns. Watching goes on without it, until it is closed or the optimizers are gone."""

    def __init__(self, model: torch.nn.Module, optimizers: list[Any], settings: Settings, step: int) -> None:
        names = [check_run_name(f"{settings.run}.opt{i}" if i else settings.run) for i in range(len(optimizers))]
        tracked = [Parameters(model, optimizers, i, settings) for i in range(len(optimizers))]
        super().__init__([Stream(replace(settings, run=name), collector_of=settings.run) for name in names])
        self._captures: weakref.WeakSet[Capture] = weakref.WeakSet()
        self._handles = []
        for stream, parameters, optimizer in zip(self._streams, tracked, optimizers, strict=True):
            capture = Capture(stream, parameters, optimizer, step)
            self._captures.add(capture)
            self._handles += [
                optimizer.register_step_pre_hook(patches.step_hook(capture.before_step)),
                optimizer.register_step_post_hook(patches.step_hook(capture.after_step)),
            ]
            stream.before_close = weakref.WeakMethod(capture.finish)
            weakref.finalize(capture, stream.close_in_background).atexit = False
            patches.add(capture)

    @patches.uncompiled
    def note(self, *, loss: Any = None, batch: object = None, skipped: bool = False, loss_scale: Any = None) -> None:
        """Adds to the coming step; call it before `optimizer.step()`.

        `loss_scale` is for a loop that multiplies its loss by hand. `skipped` ends the step, for a loop that will not
        apply this update.
        """
        for capture in self._captures:
            if capture.stream.is_live:
                patches.enter(capture.note, loss, batch, skipped, loss_scale)

    def close(self, timeout_s: float | None = None) -> None:
        """Also leaves the optimizers and torch as they were found."""
        try:
            super().close(timeout_s)
        finally:
            for handle in self._handles:
                handle.remove()
            patches.remove_if_unused()


def attach(
    model: torch.nn.Module,
    optimizer: torch.optim.Optimizer | Sequence[torch.optim.Optimizer],
    run: str | None = None,
    *,
    step: int = 0,
    endpoint: str | None = None,
    payload: Payload = "auto",
    sharded: str | Iterable[str] | None = None,
    outbox_bytes: int = DEFAULT_OUTBOX_BYTES,
) -> Monitor:
    """Reports each optimizer step's gradients: accumulated, unscaled and before clipping.

    Steps count from `step`, skipped ones included. Optimizers after the first report as `RUN.opt1` and on. Raises for
    a wrong argument here. After that, nothing raises into the loop or waits for the collector.
    """
    if not isinstance(model, torch.nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, got {_shown(model)}")
    optimizers = list(optimizer) if isinstance(optimizer, list | tuple) else [optimizer]
    for one in optimizers or [optimizer]:
        if not isinstance(one, torch.optim.Optimizer):
            raise TypeError(f"optimizer must be a torch.optim.Optimizer or a list of them, got {_shown(one)}")
    optimizers = [patches.unwrap_optimizer(one) for one in optimizers]
    if not len(set(map(id, optimizers))) == len(optimizers) <= _MOST_OPTIMIZERS:
        raise ValueError(f"optimizer must list at most {_MOST_OPTIMIZERS} optimizers, once each, got {len(optimizers)}")
    step = whole_number("step", step, 0, MAX_STEP)
    settings = Settings.resolve(run, None, None, endpoint, payload, sharded, outbox_bytes)
    patches.check_torch()
    return Monitor(model, optimizers, settings, step)


def _shown(value: object) -> str:
    return repr(value).split("\n")[0][:100]
