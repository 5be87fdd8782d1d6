"""Measures the activations that are given to `Agent.publish`."""

import math
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from gradvitals.outlines import Modules, Outliner
from gradvitals.reading import Reading
from gradvitals.stream import Stream
from gradvitals_kernels.activations import FUNCTIONS, Activation, Meter, View
from gradvitals_kernels.arrays import as_numpy, is_torch_tensor
from gradvitals_kernels.interrupts import reraise_if_signalled
from gradvitals_kernels.later import Soon, value_of
from gradvitals_kernels.spans import locate
from gradvitals_protocol.limits import MAX_MODULES
from gradvitals_protocol.messages import Facts, Layout, Origin, Sample
from gradvitals_protocol.text import clean_name

_NAMED_FOR_FUNCTION = re.compile(rf"(?:^|[\W_\d])(?<!leaky_)(?<!log_)({'|'.join(FUNCTIONS)})[\W_\d]*$", re.IGNORECASE)


class Measured(NamedTuple):
    figures: dict[str, Soon[Activation]]
    modules: Modules
    problem: str | None  # why any could not be read


class GivenActivations:
    def __init__(self, stream: Stream) -> None:
        self._stream, self._outliner = stream, Outliner()
        self._modules: Modules = {}
        self._masked: set[str] = set()  # not finite at the last healthy step either
        self._meters: dict[str, Meter] = {}

    def add(
        self, given: Measured | None, layout: Layout, facts: Facts, reading: Reading
    ) -> tuple[Layout, Sample | None]:
        """For when the step's figures are known."""
        if given is None:
            return self._outliner.outline(layout, self._modules, {}), None
        measured, problem = {name: value_of(figures) for name, figures in given.figures.items()}, given.problem
        if given.modules.items() - self._modules.items():
            self._modules = given.modules
        bad = [name for name, activation in measured.items() if activation.non_finite_count]
        if not bad or (math.isfinite(facts.loss or 0) and reading.is_finite()):
            self._masked = set(bad)
        elif (first := next((name for name in bad if name not in self._masked), None)) is not None:
            # Only the modules that are given are known, so it may have been made anywhere since the one before.
            names = list(measured)
            facts.origin = Origin("forward", first, names[at - 1] if (at := names.index(first)) else None, first)
        layout, sample = self._outliner.outline(layout, self._modules, {}), Sample(unseen_because=problem)
        self._outliner.fill(sample, measured)
        return layout, sample

    def measure(self, activations: object) -> Measured:
        measured, problem = {}, None
        if not isinstance(activations, Mapping):
            activations, problem = {}, f"activations must map names to arrays, got a {type(activations).__name__}"
        elif len(activations) > MAX_MODULES:
            activations, problem = {}, f"{len(activations):,} activations are over the limit of {MAX_MODULES:,}"
        for key, value in activations.items():
            try:
                name = clean_name(str(key))
                function, values = value if isinstance(value, tuple) else (_function_in(name), value)
                if function is not None and function not in FUNCTIONS:
                    raise ValueError(f"its function is {function!r}, not one of {', '.join(FUNCTIONS)}")
                owner, view = _view_of(values)
                if name not in self._meters or self._meters[name].function != function:
                    self._meters[name] = Meter(function)
                if view[1]:
                    measured[name] = self._meters[name].measure_tensor(owner, view)
            except Exception as error:  # a foreign array can raise anything
                reraise_if_signalled(error)
                problem = problem or f"cannot read the activation {key}: {error}"
        if len(self._meters) > MAX_MODULES:  # a loop that keeps inventing names
            self._meters = {name: self._meters[name] for name in measured}
        if problem:
            self._stream.once.warn("activations", f"{problem} (repeats are not logged)")
        modules = {name: self._meters[name].function for name in measured}
        return Measured(measured, modules, problem and clean_name(problem))


def _function_in(name: str) -> str | None:
    return found[1].lower() if (found := _NAMED_FOR_FUNCTION.search(name)) else None


def _view_of(values: Any) -> tuple[object, View]:
    """Units lie along the last axis."""
    values = values.detach().contiguous() if is_torch_tensor(values) else np.asarray(as_numpy(values), order="C")
    spans = locate([values])
    if spans.errors:
        raise TypeError(spans.errors[0])
    address, count, code = spans.cells
    return spans.owners[0], (address, count, code, values.shape[-1] if values.ndim else 1, 1)
