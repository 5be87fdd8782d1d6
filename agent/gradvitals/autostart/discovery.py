"""Attaches to a script's optimizers at their first use.

By then the script has built all of them, wrapped its model and joined its process group, and step 0 is still to come.
Module calls and `Tensor.backward` are wrapped only from an optimizer's construction until that moment.
"""

import functools
import itertools
import logging
import multiprocessing
import os
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch.compiler import is_dynamo_compiling
from torch.nn import Module
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils.data import get_worker_info

from gradvitals import workers
from gradvitals.autostart import WATCHER
from gradvitals.autostart.models import (
    by_engine,
    holds_any,
    is_trained_by,
    model_of,
    parameters_of,
    spans_ranks,
    without_doubles,
)
from gradvitals.integrations.callback import attach_to
from gradvitals.integrations.trainers import NEW_ENGINE, is_lightning_tuning, running, step_of_running_trainer
from gradvitals.launch import rank_and_world_size
from gradvitals.log import Once, guarded, say
from gradvitals.pytorch import internals, patches
from gradvitals.pytorch.monitor import Monitor, before_attach
from gradvitals.pytorch.stopping import has_group

_MOST_ATTACHES = 32
_TOO_MANY = (
    f"the script has built new optimizers {_MOST_ATTACHES} times, and any further ones go unwatched. To choose which "
    "are watched, call gradvitals.attach in the script."
)
_HELPER = (
    "a process that the watched one has started trains a model of its own, which goes unwatched. To watch it, call "
    "gradvitals.attach there with another run name."
)
_LOCAL = (
    "a further model with no DDP, FSDP or DeepSpeed around it goes unwatched, since other ranks may not have it. To "
    "choose which are watched, call gradvitals.attach in the script."
)


class _Watched(NamedTuple):
    monitor: Monitor
    model: weakref.ref[Module]
    optimizers: list[weakref.ref[Any]]


class Discovery:
    def __init__(self, on_found: Callable[[], object]) -> None:
        self._on_found = on_found
        self._known: weakref.WeakSet[Any] = weakref.WeakSet()
        self._new: list[weakref.ref[Any]] = []
        self._watched: list[_Watched] = []
        self._wrapped: list[tuple[type, str, Any, Any]] = []  # with the original and its wrapper
        self._attaches, self._run_numbers = 0, itertools.count(1)
        self._is_attaching = self._has_left = self._has_tuned = self._had_group = False
        self._once = Once()
        self._look = patches.uncompiled(guarded(self._attach_if_used))
        before_attach.append(self._give_way)
        # With a closure, the step comes before forward. A hook cannot be removed while hooks run, so this one stays.
        register_optimizer_step_pre_hook(self._before_step)

    def notice(self, optimizer: Any) -> None:
        if not self._has_left and optimizer not in self._known:
            if self._has_tuned:  # the tuner's own may linger, and would pass for the first of two
                self._new, self._has_tuned = [], False
            self._known.add(optimizer)
            self._new.append(weakref.ref(optimizer))
            if not self._wrapped:
                self._wrap(Module, "__call__")
                self._wrap(torch.Tensor, "backward")

    def _wrap(self, owner: type, name: str) -> None:
        original = getattr(owner, name)

        def method(used: Any, /, *args: Any, **kwargs: Any) -> Any:
            if not is_dynamo_compiling() and self._new:
                self._look(used if owner is Module else None)
            return original(used, *args, **kwargs)

        internals.skip_code(method.__code__)
        setattr(owner, name, functools.update_wrapper(method, original))
        self._wrapped.append((owner, name, original, method))

    def _stop_looking(self) -> None:
        wrapped, self._wrapped, self._new = self._wrapped, [], []
        for owner, name, original, method in wrapped:
            if getattr(owner, name) is method:  # else another library has wrapped ours, which stays
                setattr(owner, name, original)

    def _before_step(self, optimizer: Any, args: Any, kwargs: Any) -> None:
        if not is_dynamo_compiling() and self._new:
            self._look(None)

    def _give_way(self) -> None:
        """A script that attaches by itself has chosen what to watch."""
        self._on_found()
        self._had_group = has_group()
        if not workers.is_importing():
            os.environ[WATCHER] = _inherited_by_workers()[WATCHER] = str(os.getpid())
        if not self._is_attaching:
            self._has_left = True
            self._stop_looking()
            while self._watched:
                self._watched.pop().monitor.close()

    def _attach_if_used(self, called: Module | None) -> None:
        if get_worker_info() is not None:  # the wrappers came by fork or import, and would slow each transform
            self._stop_looking()
            return
        if called is not None and not torch.is_grad_enabled():
            return
        optimizers = without_doubles(_alive(self._new))
        if optimizers and called is not None and not is_trained_by(called, optimizers):
            return
        if workers.is_repeating_parent():
            return
        self._has_tuned = is_lightning_tuning()
        if self._has_tuned or running(NEW_ENGINE) is not None:
            return
        self._stop_looking()
        if not optimizers:
            return
        self._attaches += 1
        if self._attaches > _MOST_ATTACHES:  # as in meta-learning, where each would cost more than it trains
            self._has_left = True
            say(logging.WARNING, _TOO_MANY)
            return
        if self._is_helper():
            next(self._run_numbers)  # it may yet become a rank beside its parent, as Lightning's processes do
            self._once.warn("helper", _HELPER)
            return
        for engine, its_own in by_engine(optimizers, called):
            self._is_attaching = True
            try:
                self._attach(its_own, called, engine)
            except (TypeError, ValueError, RuntimeError) as error:
                self._on_found()
                say(logging.ERROR, f"training goes on unwatched: {error}")
            finally:
                self._is_attaching = False

    def _is_helper(self) -> bool:
        """It has inherited the run's name and a rank, so it would take its parent's place. A new rank joins a group."""
        watcher = _inherited_by_workers().get(WATCHER) or os.environ.get(WATCHER, "")
        has_watching_parent = watcher not in ("", str(os.getpid()))
        return has_watching_parent and (self._had_group or not has_group())

    def _attach(self, optimizers: list[Any], called: Module | None, engine: Module | None) -> None:
        """New optimizers for a watched model carry its run on, beside any old ones that they do not replace."""
        parameters = parameters_of(optimizers)
        self._watched = [one for one in self._watched if one.model() is not None or _alive(one.optimizers)]
        earlier = next((one for one in self._watched if holds_any(one.model() or Module(), parameters)), None)
        run, step = None, None  # an engine numbers its own steps
        if earlier is not None:
            self._watched.remove(earlier)
            earlier.monitor.close()
            run, step = earlier.monitor.run, earlier.monitor.next_step
            kept = [old for old in _alive(earlier.optimizers) if parameters.keys().isdisjoint(parameters_of([old]))]
            optimizers = kept + optimizers
        if (trainers_step := step_of_running_trainer()) is not None:
            step = trainers_step
        model = model_of(optimizers, called) if engine is None else engine
        if earlier is None:
            if self._attaches > 1 and rank_and_world_size()[1] > 1 and not spans_ranks(model):
                self._once.warn("local", _LOCAL)  # its run would take the name of the other ranks' next one
                return
            run = self._new_run_name()
        monitor = attach_to(model, optimizers, run=run, step=step)
        self._watched.append(_Watched(monitor, weakref.ref(model), [weakref.ref(one) for one in optimizers]))

    def _new_run_name(self) -> str | None:
        """A second model under the same name would take the first one's place."""
        name, number = os.environ.get("GRADVITALS_RUN"), next(self._run_numbers)
        return f"{name}-{number}" if name and number > 1 else None


def _inherited_by_workers() -> dict[str, Any]:
    """Each `Process` gets a copy. A worker of the fork server has the environment from when that server started."""
    config: dict[str, Any] = vars(multiprocessing.current_process())["_config"]
    return config


def _alive(references: list[weakref.ref[Any]]) -> list[Any]:
    return [one for reference in references if (one := reference()) is not None]
