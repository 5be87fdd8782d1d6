"""Lists a model's parameters under the names of the unwrapped model, with the tensor that holds each one's gradient."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.nn import Module
from torch.nn.parallel import DistributedDataParallel

from gradvitals.pytorch import internals, placements
from gradvitals.pytorch.internals import FlatPart
from gradvitals.pytorch.placements import Spread
from gradvitals_protocol.text import clean_name


@dataclass(slots=True)
class Item:
    name: str
    tensor: Any  # its `.grad` is the gradient, or for a part of an FSDP1 flat parameter, holds it
    prefix: str = ""  # of its pipeline stage
    spread: Spread | None = None  # as DDP or FSDP1 has it
    part: FlatPart | None = None
    shape: torch.Size | None = None  # of the whole parameter, if the tensor has another
    optimizers: frozenset[int] = frozenset()
    is_outside: bool = False  # only an optimizer has it
    is_copy: bool = False  # the optimizer's copy, in another dtype, of a parameter of the model


class Inventory:
    """`wrappers` are DDP, FSDP1 and pipeline stage objects that were seen at work, and may lie outside the model."""

    def __init__(self, model: Module | None, optimizers: Sequence[Any], wrappers: Iterable[Any]) -> None:
        modules = [] if model is None else list(model.modules())
        around = list({id(one): one for one in [*modules, *wrappers]}.values())
        self._stages = {id(_innermost(w.submod)): f"stage{w.stage_index}." for w in around if not isinstance(w, Module)}
        self.has_fsdp2 = any(map(internals.is_fsdp2, modules))
        self._stand_ins = {id(a): b for module in modules for a, b in internals.fsdp2_stand_ins(module)}
        self._managed: set[tuple[int, str]] = set()
        self._parts: dict[int, list[tuple[FlatPart, Spread]]] = {}
        for wrapper in filter(internals.is_fsdp1, around):
            self._managed.update((id(module), name) for module, name in internals.fsdp1_managed(wrapper))
            spread = placements.of_fsdp1(wrapper)
            for part in internals.fsdp1_parts(wrapper):
                self._parts.setdefault(id(part.module), []).append((part, spread))

        # Live views, in which a parameter or a module that is replaced shows. FSDP1 replaces its own at every step.
        swapping = {module for module, _ in self._managed}
        self.views: list[Iterable[Any]] = [internals.children(module).values() for module in modules]
        self.views += [internals.own_parameters(module).values() for module in modules if id(module) not in swapping]
        self._seen: set[int] = set()
        self._names: dict[int, str] = {}  # the first of each parameter's
        self.ties: dict[str, str] = {}  # each further name of a parameter, and its first
        self.modules: list[tuple[str, Module]] = []  # those whose calls are seen
        self.items = [] if model is None else list(self._walk(model, "", ""))
        own = [item.tensor for item in self.items]
        # As `model.parameters()`. None under FSDP1, whose shards look whole.
        self.clippable = None if self._parts or any(map(internals.is_flattened, own)) else own
        self._add_optimizers(optimizers)
        self.ddps = [ddp for ddp in around if isinstance(ddp, DistributedDataParallel) and self._add_ddp(ddp)]

    def _walk(self, module: Module, path: str, prefix: str) -> Iterator[Item]:
        outer = module
        if id(module := _innermost(module)) in self._seen:
            return
        self._seen.add(id(module))
        if id(module) in self._stages:  # stages often have the same names
            path, prefix = "", self._stages[id(module)]
        called = outer if internals.is_compiled(outer) else module
        self.modules.append((clean_name((prefix + path).removesuffix(".")), called))
        for part, spread in self._parts.get(id(module), ()):
            yield Item(path + part.name, part.flat if part.original is None else part.original, prefix, spread, part)
        for name, found in internals.own_parameters(module).items():
            parameter = self._stand_ins.get(id(found), found)
            if found is None or (id(module), name) in self._managed:
                continue
            if id(parameter) in self._names:  # a tied parameter counts once
                self.ties[prefix + path + name] = self._names[id(parameter)]
            else:
                self._names[id(parameter)] = prefix + path + name
                yield Item(path + name, parameter, prefix)
        for name, child in module.named_children():
            yield from self._walk(child, f"{path}{name}.", prefix)

    def _add_optimizers(self, optimizers: Sequence[Any]) -> None:
        owners: dict[int, set[int]] = {}
        in_model = {id(item.tensor) for item in self.items}
        outsiders = []
        for index, optimizer in enumerate(optimizers):
            for number, group in enumerate(() if optimizer is None else optimizer.param_groups):
                for place, parameter in enumerate(group["params"]):
                    if id(parameter) not in in_model and id(parameter) not in owners:
                        outsiders.append(Item(f"param_groups.{number}.{place}", parameter, is_outside=True))
                    owners.setdefault(id(parameter), set()).add(index)
        orphans = [item for item in self.items if id(item.tensor) not in owners and item.tensor.requires_grad]
        if _are_copies(outsiders, orphans):  # or each gradient would count twice
            in_order = [item.tensor.shape for item in outsiders] == [item.tensor.shape for item in orphans]
            for i, item in enumerate(outsiders):
                item.name, item.is_copy = orphans[i].name if in_order else item.name, True
            copied = set(map(id, orphans))
            self.items = [item for item in self.items if id(item) not in copied]
        self.items += outsiders
        for item in self.items:
            item.optimizers = frozenset(owners.get(id(item.tensor), ()))

    def _add_ddp(self, ddp: DistributedDataParallel) -> bool:
        reduced, spread = set(map(id, internals.reduced_by(ddp))), placements.of_ddp(ddp)
        items = [item for item in self.items if id(item.tensor) in reduced]
        for item in items:
            item.spread = spread
        return bool(items)


def _innermost(module: Module) -> Module:
    while (inner := internals.unwrap(module)) is not module:
        module = inner
    return module


def _are_copies(these: list[Item], those: list[Item]) -> bool:
    if not these or not those or any(torch.nn.parameter.is_lazy(item.tensor) for item in (*these, *those)):
        return False
    sizes = {sum(item.tensor.numel() for item in items) for items in (these, those)}
    return len(sizes) == 1 and {item.tensor.dtype for item in these} != {item.tensor.dtype for item in those}
