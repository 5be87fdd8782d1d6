"""`Agent`: publishes gradients from any framework."""

import importlib
import math
import operator
import sys
import threading
import weakref
from collections.abc import Mapping
from time import perf_counter
from types import ModuleType
from typing import Any

from gradvitals.activations import GivenActivations
from gradvitals.activity import overhead_s
from gradvitals.client import Client
from gradvitals.layouts import LayoutBook
from gradvitals.log import guarded
from gradvitals.notes import Note, Number, read_number
from gradvitals.outbox import Entry
from gradvitals.settings import DEFAULT_OUTBOX_BYTES, Endpoints, Globs, Payload, Settings
from gradvitals.stream import Stream
from gradvitals_kernels.later import value_of
from gradvitals_kernels.spans import locate
from gradvitals_kernels.summary import prepare_devices
from gradvitals_protocol.limits import MAX_PARAMETERS, MAX_STEP
from gradvitals_protocol.messages import Facts


class Agent(Client):
    """Raises for a wrong argument here. After that, nothing raises into the loop or waits for the collector."""

    def __init__(
        self,
        run: str | None = None,
        rank: int | None = None,
        world_size: int | None = None,
        *,
        endpoint: Endpoints = None,
        token: str | None = None,
        payload: Payload = "auto",
        include: Globs = None,
        exclude: Globs = None,
        sharded: Globs = None,
        outbox_bytes: int = DEFAULT_OUTBOX_BYTES,
    ) -> None:
        settings = Settings.resolve(
            run, rank, world_size, endpoint, token, payload, outbox_bytes, include, exclude, sharded
        )
        if not settings.starts_dormant:
            prepare_devices(())
        self._stream, self._book, self._lock = Stream(settings), LayoutBook(settings), threading.RLock()
        self._activations = GivenActivations(self._stream)
        super().__init__([self._stream])
        _jax_integration()  # so that the first step does not wait for the import
        weakref.finalize(self, self._stream.close_in_background).atexit = False

    @guarded
    def publish(
        self,
        step: int,
        gradients: Any,
        *,
        loss: Any = None,
        batch: object = None,
        skipped: Any = False,
        loss_scale: Any = None,
        learning_rate: Any = None,
        activations: Mapping[str, Any] | None = None,
    ) -> None:
        """Reads the gradients now, so the loop may change them as soon as this returns.

        They are a mapping from names to arrays, in which None is a missing gradient, or a JAX pytree. With
        `loss_scale`, they are still multiplied by it and the loss is not. `skipped` says that the loop did not apply
        this update. `activations` maps modules, in the order that they ran, to their outputs, or to pairs of a
        function's name and its output.
        """
        stream = self._stream
        if not stream.is_live:
            return
        began_s = perf_counter()
        try:
            jax = _jax_integration()
            named = jax.by_path(gradients) if jax else gradients
            if problem := _problem_with(step, named):
                stream.lose_step(problem.split()[0], problem)
                return
            facts, note = Facts(operator.index(step)), Note()
            note.add(loss, loss_scale, batch, stream.once)
            rate = None if learning_rate is None else read_number("learning_rate", learning_rate, stream.once)
            skip = read_number("skipped", skipped, stream.once) if hasattr(skipped, "shape") else bool(skipped)
            with self._lock:
                split = jax.split_between_ranks(named) if jax and stream.settings.world_size > 1 else frozenset()
                arrays, left_out = self._book.arrange(named, split)
                layout, given = self._book.layout, self._activations
                reading = stream.read(locate(arrays), layout.names, left_out)
                measured = None if activations is None else given.measure(activations)

                def finish() -> Entry:
                    _describe(facts, note, rate, skip)
                    outlined, sample = given.add(measured, layout, facts, value_of(reading))
                    return Entry(outlined, facts, value_of(reading), sample=sample)

                stream.submit(facts, finish)
        except BaseException as error:
            stream.lose_step("error", repr(error))
            raise
        overhead_s[0] += perf_counter() - began_s


def _jax_integration() -> ModuleType | None:
    if sys.modules.get("jax") is None:
        return None
    return sys.modules.get(name := "gradvitals.integrations.jax") or importlib.import_module(name)


def _describe(facts: Facts, note: Note, rate: Number, skipped: Number) -> None:
    facts.loss, facts.loss_scale, facts.batch = value_of(note.loss), value_of(note.loss_scale), value_of(note.batch)
    facts.forward_finite = None if facts.loss is None else math.isfinite(facts.loss)
    facts.scaled, facts.learning_rate, facts.skipped = (
        facts.loss_scale is not None,
        value_of(rate),
        bool(value_of(skipped)),
    )


def _problem_with(step: Any, gradients: object) -> str | None:
    try:
        number = operator.index(step)
    except TypeError:
        number = -1
    if not 0 <= number <= MAX_STEP:
        return f"step must be a whole number from 0 to 2**53, got {step!r}"
    if not isinstance(gradients, Mapping):
        return f"gradients must map names to arrays, got a {type(gradients).__name__}"
    if len(gradients) > MAX_PARAMETERS:
        return f"{len(gradients):,} gradients are over the limit of {MAX_PARAMETERS:,}"
    return None
