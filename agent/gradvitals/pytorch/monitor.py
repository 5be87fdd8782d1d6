"""`attach`: watches a PyTorch training loop that stays as it is."""

import hashlib
import sys
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from gradvitals.client import Client
from gradvitals.integrations.deepspeed.engine import Engine
from gradvitals.integrations.deepspeed.support import is_engine, refuse_parts_of_an_engine
from gradvitals.log import guarded, swallow
from gradvitals.notifier import OnIncident, check_on_incident
from gradvitals.pytorch import internals, missing_hooks, patches
from gradvitals.pytorch.capture import Capture
from gradvitals.pytorch.clipper import Clipper, Limit, check_limit
from gradvitals.pytorch.forward import Forward
from gradvitals.pytorch.inventory import Inventory
from gradvitals.pytorch.parameters import Parameters
from gradvitals.pytorch.stopping import Kinds, Stopper, check_stop_on, has_group
from gradvitals.pytorch.watch import Watch
from gradvitals.settings import DEFAULT_OUTBOX_BYTES, Endpoints, Globs, Payload, Settings, whole_number
from gradvitals.stream import Stream
from gradvitals_kernels.devices.ports import is_capturing
from gradvitals_kernels.summary import prepare_devices
from gradvitals_protocol.limits import MAX_STEP
from gradvitals_protocol.text import check_run_name, clean_name

_MOST_OPTIMIZERS = 32


class Monitor(Client):
    """What `attach` returns. Watching goes on without it, until it is closed or the model and optimizers are gone."""

    def __init__(
        self,
        model: torch.nn.Module,
        optimizers: list[Any],
        settings: Settings,
        step: int,
        engine: Engine | None,
        stop_on: frozenset[str],
        on_incident: OnIncident | None,
        *,
        activations: bool,
        trace: bool,
    ) -> None:
        targets, missing = patches.targets(
            parallel=settings.world_size > 1 or has_group(), forward=activations or trace
        )
        names = [check_run_name(f"{settings.run}.opt{i}" if i else settings.run) for i in range(len(optimizers))]
        tracked, obstacle = _track(model, optimizers, settings, engine)
        if not settings.starts_dormant:
            prepare_devices(tensor for parameters in tracked for tensor in parameters.tensors)
        identity = {"code": _script_digest(), "framework": clean_name(f"torch {torch.__version__}")}
        streams = [Stream(replace(settings, run=name), collector_of=settings.run, **identity) for name in names]
        super().__init__(streams, on_incident)
        self.stopper = Stopper(streams, stop_on, model)
        self._model, self._is_for_an_engine = weakref.ref(model), engine is not None
        self._clippers: defaultdict[int | None, Clipper] = defaultdict(Clipper)  # by their first parameter

        unseen = next((missing_hooks.lacks(target) for target in internals.FORWARD_TARGETS if target in missing), None)
        self._forward = Forward(for_trace=trace, unseen_because=unseen)
        for parameters in tracked if activations or trace else ():
            parameters.tell_modules_to(self._forward.follow)
        watch = Watch(model, self._streams, self._forward, missing, trace=trace)
        self._watch, self._optimizers = weakref.ref(watch), [weakref.ref(optimizer) for optimizer in optimizers]
        # The model keeps the watch, so that training with another optimizer does not go unnoticed.
        self._tie = weakref.finalize(model, lambda *kept: None, watch, self)
        self._tie.atexit = False
        self._handles: list[Any] = []
        if obstacle is not None:
            self._go_unchecked(optimizers, obstacle)
            return
        captures = []
        for stream, parameters, optimizer in zip(self._streams, tracked, optimizers, strict=True):
            captures.append(
                capture := (engine.capture if engine else Capture)(watch, stream, parameters, optimizer, step)
            )
            self._handles += [
                optimizer.register_step_pre_hook(patches.hook(capture.before_step)),
                optimizer.register_step_post_hook(patches.hook(capture.after_step)),
            ]
            stream.before_close = weakref.WeakMethod(capture.finish)
        watch.captures.update(captures)
        targets |= engine.targets if engine else {}
        patches.add([watch, *captures, *(capture.reductions for capture in captures)], targets)

    def _go_unchecked(self, optimizers: list[Any], because: str) -> None:
        """The job trains on, with no hook that needs a private name."""
        missing_hooks.report_unchecked(stream := self._streams[0], because)
        hook = patches.uncompiled(guarded(lambda *arguments: stream.pass_over_step()))
        self._handles = [optimizer.register_step_post_hook(hook) for optimizer in optimizers]

    @patches.uncompiled
    def note(self, *, loss: Any = None, batch: object = None, skipped: bool = False, loss_scale: Any = None) -> None:
        """Adds to the coming step; call it before `optimizer.step()`.

        `loss_scale` is for a loop that multiplies its loss by hand. `skipped` ends the step, for a loop that will not
        apply this update.
        """
        if (watch := self._watch()) is not None and watch.stream.is_live:
            patches.enter(watch.note, loss, batch, skipped, loss_scale)

    @patches.uncompiled
    def clip_grad_norm_(
        self,
        max_norm: Limit,
        norm_type: float = 2.0,
        error_if_nonfinite: bool = False,
        foreach: bool | None = None,
        *,
        parameters: torch.Tensor | Iterable[torch.Tensor] | None = None,
    ) -> torch.Tensor:
        """As torch's function of this name, on the model's parameters, without its two passes.

        "adaptive" clips at twice the median of the last 100 norms, from the 21st on. Under DTensors it makes the
        all-reduce that torch's does, so every rank must call it.
        """
        check_limit(max_norm)
        watch = None if is_capturing() else self._watch()
        captures = [capture for capture in watch.captures if capture.stream.is_live] if watch else []
        if parameters is None:
            chosen = self._parameters_of_model(captures)
        else:
            chosen = (
                [parameters] if isinstance(parameters, torch.Tensor) else list({id(p): p for p in parameters}.values())
            )
        if self._is_for_an_engine:
            raise TypeError("only DeepSpeed can clip its shards: set `gradient_clipping`")
        if chosen is None or (parameters is not None and any(map(internals.is_flattened, chosen))):
            raise TypeError("only FSDP1 can clip its shards: call the wrapper's own `clip_grad_norm_`")
        if float(norm_type) != 2:
            if isinstance(max_norm, str):
                raise ValueError(f"'adaptive' needs norm_type=2, got {norm_type!r}")
            return torch.nn.utils.clip_grad_norm_(chosen, float(max_norm), norm_type, error_if_nonfinite, foreach)
        clipper = self._clippers[None if parameters is None or not chosen else id(chosen[0])]
        with torch.no_grad():
            return clipper.clip(chosen, captures, max_norm, error_if_nonfinite)

    def _parameters_of_model(self, captures: list[Capture]) -> list[torch.Tensor] | None:
        if (model := self._model()) is None:  # a list of modules that was made just for `attach`
            raise ValueError("the model that was attached is gone, so pass `parameters=`")
        if not captures:
            return Inventory(model, (), ()).clippable
        captures[0].parameters.refresh(thoroughly=True)
        return captures[0].parameters.clippable

    def should_stop(self, *, before_save: bool = False) -> bool:
        """Whether any rank knows of an incident in `stop_on`. Once true, it stays so.

        With `stop_on` it is one small all-reduce, so every rank must call it at the same point. `before_save` also
        waits for any step that is still being checked on the device.
        """
        return self.stopper.agree(wait=before_save)

    @property
    def next_step(self) -> int:
        """The number after the last step reported, or 0."""
        return max(stream.last_step + stream.link.has_steps for stream in self._streams)

    def close(self, timeout_s: float | None = None) -> None:
        """Also leaves the model, the optimizers and torch as they were found."""
        try:
            super().close(timeout_s)
        finally:
            for capture in watch.captures if (watch := self._watch()) is not None else ():
                capture.own.unhook()
            for handle in self._handles:
                handle.remove()
            self._tie.detach()
            self._forward.stop()
            patches.remove_if_unused()

    def _gives_way_to(self, model: torch.nn.Module, optimizers: list[Any]) -> bool:
        """As when a notebook's cell is run again, with the same optimizers or new ones in their place."""
        tie, mine = self._tie.peek(), [reference() for reference in self._optimizers]
        return tie is not None and tie[0] is model and all(old is None or old in optimizers for old in mine)


def _track(
    model: torch.nn.Module, optimizers: list[Any], settings: Settings, engine: Engine | None
) -> tuple[list[Parameters], str | None]:
    """Each optimizer's parameters, or else why they cannot be watched on this torch."""
    if internals.missing_essentials:
        return [], missing_hooks.lacks(internals.missing_essentials[0])
    try:
        if engine is None:
            tracked = [Parameters(model, optimizers, i, settings) for i in range(len(optimizers))]
        else:
            tracked = [engine.parameters(settings)]
    except AttributeError as error:  # a private attribute of DDP or FSDP has gone
        swallow(_track, error)
        return [], missing_hooks.cannot_read("the model", error)
    # Another rank, such as another stage of a pipeline, may hold what the globs are meant for.
    if settings.world_size == 1 and (settings.include or settings.exclude) and not any(p.items for p in tracked):
        raise ValueError(f"include={list(settings.include)} and exclude={list(settings.exclude)} leave no parameter")
    return tracked, None


_asked_for: weakref.WeakKeyDictionary[Monitor, object] = weakref.WeakKeyDictionary()
before_attach: list[Callable[[], None]] = []  # how `gradvitals.run` learns that the script attaches by itself


def attach(
    model: torch.nn.Module,
    optimizer: torch.optim.Optimizer | Sequence[torch.optim.Optimizer] | None = None,
    run: str | None = None,
    *,
    step: int | None = None,
    endpoint: Endpoints = None,
    token: str | None = None,
    payload: Payload = "auto",
    include: Globs = None,
    exclude: Globs = None,
    sharded: Globs = None,
    outbox_bytes: int = DEFAULT_OUTBOX_BYTES,
    activations: bool = True,
    trace: bool = False,
    stop_on: Kinds = None,
    on_incident: OnIncident | None = None,
) -> Monitor:
    """Reports each optimizer step's gradients: accumulated, unscaled and before clipping.

    A DeepSpeed engine takes the model's place, needs no optimizer, and numbers the steps unless `step` is given.

    Steps count from `step`, skipped ones included. Optimizers after the first report as `RUN.opt1` and on. Raises for
    a wrong argument here. After that, nothing raises into the loop or waits for the collector.

    `stop_on` names the kinds of incident that make `should_stop` true. `on_incident` is called with each new incident,
    on a thread of its own.
    """
    stop_on, on_incident = check_stop_on(stop_on), check_on_incident(on_incident)
    for listener in before_attach:
        listener()
    if not isinstance(model, torch.nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, got {_shown(model)}")
    if engine := Engine(model, optimizer, numbers_steps=step is None) if is_engine(model) else None:
        model, optimizer = engine.model, engine.optimizer
    else:
        refuse_parts_of_an_engine(model, optimizer)
    optimizers = list(optimizer) if isinstance(optimizer, list | tuple) else [optimizer]
    for one in optimizers or [optimizer]:
        if not isinstance(one, torch.optim.Optimizer):
            raise TypeError(f"optimizer must be a torch.optim.Optimizer or a list of them, got {_shown(one)}")
    optimizers = [internals.unwrap_optimizer(one) for one in optimizers]
    if not len(set(map(id, optimizers))) == len(optimizers) <= _MOST_OPTIMIZERS:
        raise ValueError(f"optimizer must list at most {_MOST_OPTIMIZERS} optimizers, once each, got {len(optimizers)}")
    for name, value in (("activations", activations), ("trace", trace)):
        if not isinstance(value, bool):
            raise TypeError(f"{name} must be True or False, got {_shown(value)}")
    step = whole_number("step", 0 if step is None else step, 0, MAX_STEP)
    settings = Settings.resolve(run, None, None, endpoint, token, payload, outbox_bytes, include, exclude, sharded)
    asked = run, settings.endpoints
    for earlier, asked_then in list(_asked_for.items()):
        if asked_then == asked and earlier._gives_way_to(model, optimizers):
            earlier.close()
    monitor = Monitor(
        model, optimizers, settings, step, engine, stop_on, on_incident, activations=activations, trace=trace
    )
    _asked_for[monitor] = asked
    return monitor


def _script_digest() -> str | None:
    with suppress(OSError):  # a notebook has no script
        script = Path(getattr(sys.modules.get("__main__"), "__file__", None) or "")
        return hashlib.sha256(script.read_bytes()).hexdigest()[:12] if script.is_file() else None
    return None


def _shown(value: object) -> str:
    return repr(value).split("\n")[0][:100]
