"""The parameters of one stream, by the names of the unwrapped model, kept up with as the model changes."""

import itertools
import operator
import weakref
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch

from gradvitals.layouts import make_layout, with_forms
from gradvitals.pytorch import patches
from gradvitals.settings import Settings
from gradvitals_kernels.spans import CODE, LENGTH, Spans, locate
from gradvitals_protocol.limits import MAX_PARAMETERS


class Parameters:
    """An optimizer's parameters. The first optimizer also gets those of the model that no optimizer has."""

    def __init__(
        self, model: torch.nn.Module, optimizers: Sequence[torch.optim.Optimizer], index: int, settings: Settings
    ) -> None:
        self._model = weakref.ref(model)
        self._optimizers = [weakref.ref(optimizer) for optimizer in optimizers]
        self._index, self._settings = index, settings
        self.layout = make_layout([], settings)
        self._forms: tuple[list[int], list[int]]  # each gradient's length and format, when last seen
        self._rescan()

    def refresh(self) -> None:
        """Follows parameters that were replaced, added or removed. A tenth of the cost of `named_parameters`."""
        members = self._members()
        if len(members) != len(self._seen) or not all(map(operator.is_, members, self._seen)):
            self._rescan()

    def locate_gradients(self) -> tuple[Spans, list[int]]:
        """The gradients, and the positions of the frozen parameters."""
        spans = locate([p.grad if p.requires_grad else None for p in self.tensors])
        lengths, codes = spans.cells[LENGTH::3], spans.cells[CODE::3]
        for i in spans.absent:
            lengths[i], codes[i] = self._forms[0][i], self._forms[1][i]
        if (lengths, codes) != self._forms:  # as after `.half()`, or a lazy module's first forward
            self._forms = lengths, codes
            self._describe()
        return spans, [i for i in spans.absent if not self.tensors[i].requires_grad]

    def _members(self) -> list[Any]:
        members = list(itertools.chain.from_iterable(self._views))
        for reference in self._optimizers:
            for group in optimizer.param_groups if (optimizer := reference()) else ():
                members += group["params"]
        return members

    def _rescan(self) -> None:
        model = self._model()
        modules = list(model.modules()) if model is not None else []
        self._views: list[Iterable[Any]] = [view for module in modules for view in patches.members_of(module)]
        self._seen = self._members()
        named: dict[int, tuple[str, torch.Tensor]] = {}
        for name, parameter in _named_parameters(model, "", set()) if model is not None else ():
            named.setdefault(id(parameter), (name, parameter))  # a tied parameter counts once
        owners: dict[int, set[int]] = {}
        for index, reference in enumerate(self._optimizers):
            for number, group in enumerate(optimizer.param_groups if (optimizer := reference()) else ()):
                for place, parameter in enumerate(group["params"]):
                    owners.setdefault(id(parameter), set()).add(index)
                    named.setdefault(id(parameter), (f"param_groups.{number}.{place}", parameter))
        mine = [pair for key, pair in named.items() if self._index in owners.get(key, {0})]
        if len(mine) > MAX_PARAMETERS:
            raise ValueError(f"{len(mine):,} parameters are over the limit of {MAX_PARAMETERS:,}")
        self.tensors = [parameter for _, parameter in mine]
        self.positions = {id(parameter): position for position, parameter in enumerate(self.tensors)}
        self._forms = [0] * len(mine), [0] * len(mine)
        layout = make_layout([name for name, _ in mine], self._settings)
        if layout.names != self.layout.names:
            layout.whole = _is_replicated(model) and not any(layout.sharded)
            self.layout = layout
        self._describe()

    def _describe(self) -> None:
        self.layout = with_forms(self.layout, [None if torch.nn.parameter.is_lazy(p) else p for p in self.tensors])


def _named_parameters(module: torch.nn.Module, prefix: str, visited: set[int]) -> Iterator[tuple[str, torch.Tensor]]:
    while (inner := patches.unwrap(module)) is not module:
        module = inner
    if id(module) not in visited:
        visited.add(id(module))
        yield from ((prefix + name, parameter) for name, parameter in module.named_parameters(recurse=False))
        for name, child in module.named_children():
            yield from _named_parameters(child, f"{prefix}{name}.", visited)


def _is_replicated(model: torch.nn.Module | None) -> bool:
    """Whether DDP keeps the whole model's gradient the same on every rank."""
    while model is not None and not isinstance(model, torch.nn.parallel.DistributedDataParallel):
        model = inner if (inner := patches.unwrap(model)) is not model else None
    return model is not None and model.process_group.size() == torch.distributed.get_world_size()
