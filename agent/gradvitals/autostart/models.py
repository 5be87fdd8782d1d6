"""Finds the model that some optimizers train, among all the modules that the process has."""

import gc
import sys
from collections.abc import Iterable
from typing import Any

from torch.nn import Module, ModuleDict
from torch.nn.parallel import DistributedDataParallel

from gradvitals.integrations.deepspeed.support import is_engine
from gradvitals.pytorch import internals


def parameters_of(optimizers: Iterable[Any]) -> dict[int, int]:
    """The id of each parameter, with its place among them."""
    ids = (id(parameter) for one in optimizers for group in one.param_groups for parameter in group["params"])
    return {identity: place for place, identity in enumerate(ids)}


def holds_any(module: Module, parameters: dict[int, int]) -> bool:
    return any(id(parameter) in parameters for parameter in module.parameters())


def is_trained_by(module: Module, optimizers: list[Any]) -> bool:
    if is_engine(module):
        return any(_belongs_to(module, one) for one in optimizers)
    return holds_any(module, parameters_of(optimizers))


def spans_ranks(model: Module) -> bool:
    """As far as it says so itself."""
    is_wrapped = any(isinstance(one, DistributedDataParallel) or internals.is_fsdp1(one) for one in model.modules())
    return is_wrapped or is_engine(model) or any(map(internals.is_dtensor, model.parameters()))


def by_engine(optimizers: list[Any], called: Module | None) -> list[tuple[Module | None, list[Any]]]:
    """Each DeepSpeed engine with its optimizers, which hold only flat shards, and None with all the others."""
    engines = [one for one in _modules(called) if is_engine(one)] if "deepspeed" in sys.modules else []
    groups: dict[Module | None, list[Any]] = {}
    for optimizer in optimizers:
        groups.setdefault(next((one for one in engines if _belongs_to(one, optimizer)), None), []).append(optimizer)
    return list(groups.items())


def _belongs_to(engine: Any, optimizer: object) -> bool:
    """Its wrapper may keep a second one."""
    held = (
        getattr(engine, "basic_optimizer", None),
        *getattr(getattr(engine, "optimizer", None), "__dict__", {}).values(),
    )
    return any(one is optimizer for one in held)


def without_doubles(optimizers: list[Any]) -> list[Any]:
    """Of an optimizer that wraps another, the inner one steps on the same groups, or else on only a shard of them."""
    doubles = set()
    for outer in optimizers:
        for inner in optimizers:
            if any(value is inner for value in vars(outer).values()):
                doubles.add(id(outer if outer.param_groups is inner.param_groups else inner))
    return [one for one in optimizers if id(one) not in doubles]


def model_of(optimizers: list[Any], called: Module | None) -> Module:
    """The outermost module around their parameters, so that one left out of the optimizer shows. Or several, by name.

    Every rank must find the same, so nothing depends on the order of the objects in memory.
    """
    wanted = parameters_of(optimizers)
    held = {root: {id(one) for one in root.parameters()} for root in _roots(called)}
    chosen: list[tuple[int, Module]] = []

    def merit(root: Module) -> tuple[object, ...]:
        size = sum(1 for _ in root.modules())
        return len(held[root] & wanted.keys()), root is called, -size, type(root).__name__

    while held and (covered := held[best := max(held, key=merit)] & wanted.keys()):
        chosen.append((min(map(wanted.pop, covered)), best))
    if len(chosen) == 1:
        return chosen[0][1]
    several = ModuleDict()
    for place, (_, root) in enumerate(sorted(chosen, key=lambda pair: pair[0])):
        name = _name_of(root)
        several[f"{name}_{place}" if hasattr(several, name) else name] = root
    return several


def _modules(called: Module | None) -> list[Module]:
    # `isinstance` would wake lazy proxies. A module whose constructor is running, or has failed, may have nothing yet.
    modules = [one for one in gc.get_objects() if issubclass(type(one), Module) and hasattr(one, "training")]
    return modules if called is None else [*modules, called]  # `gc.freeze` hides objects


def _roots(called: Module | None) -> list[Module]:
    modules = _modules(called)
    inner = {id(child) for module in modules for child in internals.children(module).values()}
    return [module for module in modules if id(module) not in inner]


def _name_of(root: Module) -> str:
    """The script's global variable for it, or else its class."""
    inner = internals.unwrap(root)
    names = (name for name, value in vars(sys.modules["__main__"]).items() if value is root or value is inner)
    return next(names, type(inner).__name__)
